"""Prints what the launcher needs to know of the kernels, in the terms of `optdsl.runtime.backends.triton.pipeline`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from optdsl.backends.flow import indented
from optdsl.backends.text import literal
from optdsl.backends.triton.pipeline import Kernel, Numbering, Pipeline
from optdsl.ir import Guard
from optdsl.schedule import Keep, Reduction


def describe(parts: Mapping[str, Sequence[Pipeline]]) -> list[str]:
    entries = (_listing(f"{literal(name)}: Pipelines(", map(_pipeline, pipelines)) for name, pipelines in parts.items())
    return _listing("PARTS = {", entries, "}")


def define(numbering: Numbering[Any]) -> str:
    return f"{numbering.name} = Numbering({', '.join(map(literal, numbering.members.values()))})"


def _listing(opening: str, items: Iterable[list[str]], closing: str = ")") -> list[str]:
    """Each item on lines of its own, with a comma after it."""
    lines = [line for *first, last in items for line in (*first, f"{last},")]
    return [opening, *indented(lines), closing]


def _pipeline(pipeline: Pipeline) -> list[str]:
    rounds = (_listing("(", (_kernel(pipeline, each) for each in kernels)) for kernels in pipeline.rounds)
    addresses = [f"addresses={pipeline.addresses}"]
    return _listing(f"{pipeline.name}=Pipeline(", [addresses, _listing("rounds=(", rounds)])


def _kernel(pipeline: Pipeline, kernel: Kernel) -> list[str]:
    loop = kernel.loop
    arguments = [[kernel.name], [literal(str(loop.level))]]
    if kernel.flags:
        arguments.append([f"flags={literal(tuple(pipeline.unit.group_values[var] for var in kernel.flags))}"])
    for name, buffers in (("keeps", loop.keeps), ("reductions", loop.reductions)):
        if buffers:
            arguments.append(_listing(f"{name}=(", ([_buffer(pipeline, each)] for each in buffers)))
    if kernel is not pipeline.kernels[0] and loop.runs_when != ((),):
        arguments.append([f"runs_when={literal(tuple(_guard(pipeline, each) for each in loop.runs_when))}"])
    if all(len(lines) == 1 for lines in arguments):
        return [f"Kernel({', '.join(line for (line,) in arguments)})"]
    return _listing("Kernel(", arguments)


def _buffer(pipeline: Pipeline, statement: Keep | Reduction) -> str:
    var = statement.var
    arguments = [pipeline.fields[var], literal(str(var.level))]
    if isinstance(statement, Reduction):
        arguments.append(f"operator={literal(statement.operator)}")
    if statement.guard:
        arguments.append(f"guard={literal(_guard(pipeline, statement.guard))}")
    return f"Buffer({', '.join(arguments)})"


def _guard(pipeline: Pipeline, guard: Guard) -> tuple[tuple[str, bool], ...]:
    return tuple((pipeline.unit.group_values[test.var], test.holds) for test in guard)

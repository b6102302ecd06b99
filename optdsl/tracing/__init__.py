"""`optimizer.trace(param)`: runs the interpreter on copies of what a live optimizer holds."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from optdsl import interpret
from optdsl.compiler.header import hash_of
from optdsl.ir import Program
from optdsl.loading.wrappers import program_of
from optdsl.runtime.base import BaseOptimizer
from optdsl.runtime.integrations.adapters import grad_scaler
from optdsl.runtime.integrations.unwrapping import ours_in
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import max_grad_norm_of, one_limit
from optdsl.tracing import ranks
from optdsl.tracing.members import Member, Part
from optdsl.tracing.result import Row, Trace

__all__ = ["Row", "Trace", "trace"]


def trace(optimizer: Any, param: Tensor) -> Trace:
    """As `optimizer.trace(param)`. It also works if a trainer's wrapper or a spec's own method hides that."""
    if (ours := ours_in(optimizer)) is None:
        raise TypeError(f"trace() takes an optimizer that optdsl built from a spec, not {type(optimizer).__name__}")
    return _trace(ours, param)


def _trace(optimizer: BaseOptimizer, param: Tensor) -> Trace:
    with optimizer._optdsl_lock, torch.no_grad():
        parts = _parts_of(optimizer)
        part, member = _find(parts, param)
        for each in parts:
            each.check()
        program = _program_of(type(part.optimizer).__mro__)
        limit = one_limit(filter(None, (max_grad_norm_of(each.rule, each.groups) for each in parts)))
        blocks = (program, *(each for each in program.methods if each.method in program.opening))
        has_totals = any(variant.terms for block in blocks for variant in block.variants)
        measured = [x for each in parts for x in each.members if limit and x.param.grad is not None]
        read = part.members if has_totals else [member]
        if has_totals or limit:
            ranks.refuse_partitions(parts)
        ranks.meet(member, read, measured)
        # Every rank must gather in the same order, so that can't wait for the interpreter to ask.
        for kept in dict.fromkeys([member, *(x for x in read if x.spread_over)]):
            kept.keep()
        scale, skipped = _scale_of(optimizer, measured, limit)
        return _run(program, part, member, scale, skipped)


def _parts_of(optimizer: BaseOptimizer) -> list[Part]:
    optimizer.param_groups  # noqa: B018  A combined optimizer passes on to its parts what a scheduler has written.
    loss_scale, _ = grad_scaler.scale_and_skip(optimizer)
    return [Part(each, 1.0 if loss_scale is None else float(loss_scale)) for each in optimizer._optdsl_parts]


def _find(parts: Sequence[Part], param: Tensor) -> tuple[Part, Member]:
    if not isinstance(param, Tensor):
        raise TypeError(f"trace() takes one of the optimizer's parameters, not {type(param).__name__}")
    part, member = next(((each, x) for each in parts for x in each.members if x.param is param), (None, None))
    if part is None or member is None:
        raise ValueError("this tensor is not one of the optimizer's parameters")
    if param.grad is None:
        in_backward = part.optimizer._optdsl.steps_in_backward
        advice = (
            "remove step_in_backward, which frees it" if in_backward else "call trace() between backward() and step()"
        )
        raise RuntimeError(f"{member.label} has no gradient, so a step would not update it: {advice}")
    return part, member


@lru_cache(maxsize=32)
def _program_of(lineage: tuple[type, ...]) -> Program:
    """The spec of the first of these classes that optdsl has built."""
    cls: Any = next(each for each in lineage if "_sources" in vars(each) or isinstance(vars(each).get("rule"), Rule))
    if hash_of((program := program_of(cls)).sources) not in cls.rule.c_source:
        raise RuntimeError(
            f"the spec in the folder of {cls.__name__} is no longer the one that this process has imported: "
            "build it again and restart, or use optdsl.load"
        )
    return program


def _scale_of(optimizer: BaseOptimizer, measured: Sequence[Member], limit: float) -> tuple[float, str]:
    """What clipping multiplies the gradients by, and why the step would be skipped, if it would."""
    if (found_inf := grad_scaler.scale_and_skip(optimizer)[1]) is not None and found_inf.any():
        return 1.0, "GradScaler has found a gradient that is not finite"
    squares = {each: each.squared_norm() for each in measured}
    if not math.isfinite(norm := math.sqrt(sum(squares[each] for each in measured))):
        blamed = next((f"the gradient of {x.label}" for x in squares if not math.isfinite(squares[x])), "their sum")
        return 1.0, f"max_grad_norm is set, and the norm of {blamed} is not finite"
    return interpret.clipping_factor(norm, limit) if limit else 1.0, ""


def _run(program: Program, part: Part, member: Member, scale: float, skipped: str) -> Trace:
    records: list[interpret.Record] = []
    groups, copies = part.for_interpreter()
    own, options = copies[member], groups[member.number].options
    given = _options_of(program, options) | {"step": int(own.state.get("step", 0)) + 1}
    run = partial(interpret.run, program, manner=interpret.Manner(overflows=True))
    run(groups, watch=lambda _, record: records.append(record), only=own, scale=scale)
    if skipped:  # The values above show what it would have computed. Only its opening methods write.
        groups, copies = part.for_interpreter()
        own, options = copies[member], groups[member.number].options
        run(groups, only=own, scale=math.nan)
    settings = interpret.settings_of(program, options)
    changing = [*(each.name for each in program.shared), *(each.name for each in program.options if each.is_mode)]
    stored = {name: settings[name] for name in changing if name.isidentifier()}
    stored |= {name: value for name, value in own.state.items() if name != "step"} | {"param": own.value}
    return Trace(program, member.label, member.param, records, given, stored, scale, skipped)


def _options_of(program: Program, options: dict[str, Any]) -> dict[str, Any]:
    """The value of each option, and of each member of a tuple."""
    settings, found = interpret.settings_of(program, options), dict[str, Any]()
    for option in (each for each in program.options if not each.is_mode):
        found |= {each.name: settings[each.name] for each in option.fields}
        found.setdefault(option.name, options.get(option.name, option.default))
    return found

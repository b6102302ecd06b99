"""`optdsl explain`: shows what the compiler makes of a spec, and what that costs."""

import argparse
from collections.abc import Iterator

from optdsl.compiler import units_of
from optdsl.diagnostics import listing
from optdsl.ir import Level, Variant
from optdsl.schedule.printer import format_schedule
from optdsl.tools import inputs
from optdsl.tools.console import counted, paint, table
from optdsl.tools.costs import SIZES, Costs
from optdsl.tools.reading import read_optimizer
from optdsl.tools.trials import spelled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_spec(parser)
    parser.add_argument("--dtype", choices=SIZES, default="float32", help="of the parameters (default: %(default)s)")
    parser.add_argument("--schedule", action="store_true", help="also print every loop, for all options")


def run(arguments: argparse.Namespace) -> int:
    program = read_optimizer(arguments.spec)
    options = inputs.chosen_options(program, arguments.set)
    print(f"{program.name} in {arguments.dtype}, with {spelled(options)}")
    for unit in units_of(program):
        costs = Costs(program, unit, options, arguments.dtype)
        print(f"\n{paint(_ranks(unit.variant), 'bold')}")
        for heading, *lines in (_stages(costs), _state(costs), _levels(unit.checked)):
            print("", f"  {heading}", *(f"    {line}" for line in lines), sep="\n")
        if arguments.schedule:
            print(*(f"\n{format_schedule(part.schedule)}" for part in unit.parts), sep="", end="")
    return 0


def _ranks(variant: Variant) -> str:
    if variant.and_above and len(variant.ranks) == variant.ranks[-1] + 1:
        return "Parameters of any rank"
    return f"Parameters of rank {listing([*map(str, variant.ranks), *['more'] * variant.and_above], 'or')}"


def _stages(costs: Costs) -> Iterator[str]:
    sweeps = costs.sweeps
    total = sum(sweep.bytes_per_element for sweep in sweeps)
    yield f"{counted(len(sweeps), 'stage')}: the kernels move {total} bytes per element"
    rows: list[tuple[str, ...]] = [("stage", "bytes", "reads", "writes", "reduces")]
    for number, sweep in enumerate(sweeps, 1):
        reductions = [f"{reduction.var.name} per {reduction.var.level}" for reduction in sweep.reductions]
        lists = (", ".join(names) or "-" for names in (sweep.reads, sweep.writes, reductions))
        rows.append((str(number), str(sweep.bytes_per_element), *lists))
    yield from table(rows, ">><<<")
    yield from (f"Between them, {name} runs as torch operations, which are not counted." for name in costs.routines)


def _state(costs: Costs) -> Iterator[str]:
    total = sum(costs.size_of(state.name) for state in costs.states if state.level is Level.ELEMENT)
    yield f"State: {total} bytes per element"
    rows = [(state.name, f"{costs.size_of(state.name)} bytes per {state.level}") for state in costs.states]
    yield from table([*rows, ("step", "8 bytes per tensor")], "<<")


def _levels(variant: Variant) -> Iterator[str]:
    yield "Values, by level"
    names: dict[Level, dict[str, None]] = {level: {} for level in Level}
    for statement in variant.body:
        names[statement.var.level][statement.var.name] = None
    yield from table([(str(level), ", ".join(each)) for level, each in names.items() if each], "<<")

"""`optdsl explain`: shows what the compiler makes of a spec, and what that costs."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import PurePath

from optdsl import interpret
from optdsl.backends.unit import Unit
from optdsl.common.interface import IDLE
from optdsl.common.tables import table
from optdsl.compiler import units_of
from optdsl.diagnostics import listing
from optdsl.ir import Binding, Const, Expr, Level, Program, Reduce, Scope, Select, State, Var, Variant
from optdsl.ir.printer import format_expr
from optdsl.ir.sharing import scope_of
from optdsl.passes.family import family_of
from optdsl.passes.sparsity import only_named_rows_change
from optdsl.schedule.printer import format_schedule
from optdsl.tools import inputs
from optdsl.tools.console import counted, paint
from optdsl.tools.costs import SIZES, Costs
from optdsl.tools.reading import read_optimizer
from optdsl.tools.trials import Options, spelled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_spec(parser)
    parser.add_argument("--dtype", choices=SIZES, default="float32", help="of the parameters (default: %(default)s)")
    parser.add_argument("--state-dtype", choices=["int8"], help="with 8-bit state, for parameters large enough")
    parser.add_argument("--exact-weights", action="store_true", help="with exact_weights=True, as a spec may prefer")
    parser.add_argument("--schedule", action="store_true", help="also print every loop, for all options")


def run(arguments: argparse.Namespace) -> int:
    program = read_optimizer(arguments.spec)
    options = inputs.chosen_options(program, arguments.set)
    print(f"{program.name} in {arguments.dtype}, with {spelled(options)}")
    exact_weights = arguments.exact_weights or program.prefers_exact_weights
    family, storage = family_of(program), (arguments.dtype, bool(arguments.state_dtype), exact_weights)
    for block in (family, *family.methods):
        if method := block.program.method:
            print(f"\n{paint('Parameters without a gradient' if method == IDLE else f'{method}()', 'bold')}")
        for units in zip(*map(units_of, (*block.measures, block)), strict=True):
            members = zip((*block.measures, block), units, strict=True)
            costs = [Costs(member.program, unit.viewed or unit, options, *storage) for member, unit in members]
            print(f"\n{paint(_ranks(units[-1].variant), 'bold')}")
            sections = [_stages(costs), *([] if method else [_state(costs[-1])]), _levels(units[-1].checked)]
            if block.program.accepts_sparse and not method:
                sections.insert(-1, _sparse(block.program, units[-1].checked, options))
            for heading, *lines in sections:
                print("", f"  {heading}", *(f"    {line}" for line in lines), sep="\n")
            if arguments.schedule:
                print(
                    *(f"\n{format_schedule(part.schedule)}" for each in costs for part in each.unit.parts),
                    sep="",
                    end="",
                )
    return 0


def _ranks(variant: Variant) -> str:
    if variant.and_above and len(variant.ranks) == variant.ranks[-1] + 1:
        return "Parameters of any rank"
    return f"Parameters of rank {listing([*map(str, variant.ranks), *['more'] * variant.and_above], 'or')}"


def _stages(costs: Sequence[Costs]) -> Iterator[str]:
    """Those of each measure, and then of the rest."""
    sweeps = [(each.unit, sweep) for each in costs for sweep in each.sweeps]
    total = sum(sweep.bytes_per_element for _, sweep in sweeps)
    yield f"{counted(len(sweeps), 'stage')}: the kernels move {total:g} bytes per element"
    rows: list[tuple[str, ...]] = [("stage", "bytes", "reads", "writes", "reduces")]
    for number, (unit, sweep) in enumerate(sweeps, 1):
        reductions = dict.fromkeys(f"{_reduced(each.var, unit)} per {sweep.unit_of(each)}" for each in sweep.reductions)
        lists = (", ".join(x) or "-" for x in (_slots(sweep.reads, unit), _slots(sweep.writes, unit), reductions))
        rows.append((str(number), f"{sweep.bytes_per_element:g}", *lists))
    yield from table(rows, ">><<<")
    if any(each.has_matrix_stage for each in costs):
        yield "Between them, a matrix stage runs as torch operations, which are not counted."
    if any(part.frame == "views" for each in costs for part in each.unit.parts):
        yield "Where the kernels can't follow the views, a matrix stage does the work on rows and columns."


def _slots(slots: Sequence[str], unit: Unit) -> list[str]:
    """The author's names, and a count of the tensors that pass to or from a matrix stage."""
    own = [each for each in slots if each in ("param", "grad", *(state.name for state in unit.checked.states))]
    return [*own, counted(len(slots) - len(own), "buffer")] if len(own) < len(slots) else own


def _reduced(var: Var, unit: Unit) -> str:
    """The name that the author gave a reduction, or else its line."""
    lowered = (each for part in unit.parts for each in part.variant.body)
    span = next((each.span for each in lowered if each.var == var), None)
    if span is None:
        return "a value"
    written = {each.var for each in unit.checked.body if each.span == span and isinstance(each.value, Reduce)}
    names = (each.name for each in _bindings(unit.checked) if each.kind == "assignment" and each.value in written)
    return next(names, f"{PurePath(span.source.path).name}:{span.line}")


def _state(costs: Costs) -> Iterator[str]:
    total = sum(costs.size_of(state.name) for state in costs.states if state.level is Level.ELEMENT)
    yield f"State: {total + costs.remainder_size:g} bytes per element"
    rows = [(state.name, f"{costs.size_of(state.name):g} bytes per {_unit_of(state)}") for state in costs.states]
    rows += [("(the low bits of param)", "2 bytes per element")] * bool(costs.remainder_size)
    shared = [(state.name, f"8 bytes per {state.scope}") for state in costs.program.shared]
    yield from table([*rows, ("step", "8 bytes per tensor"), *shared], "<<")


def _sparse(program: Program, variant: Variant, options: Options) -> Iterator[str]:
    spares = only_named_rows_change(program, variant)
    # From rank 3 on, a rank makes no difference to what stays within a row.
    ranks = [rank for rank in range(max(*variant.ranks, 3) + 1) if variant.serves(rank)]
    dense = [rank for rank in ranks if not interpret.evaluate(program, spares, options, rank=rank, shape=(2,) * rank)]
    if dense == ranks:
        yield "A sparse gradient is made dense"
    else:
        yield "A sparse gradient: only the rows that it holds are read and written"
        if dense:
            yield f"At rank {listing(list(map(str, dense)), 'or')} it is made dense."


def _unit_of(state: State) -> str:
    if state.sides is None:
        return str(state.level)
    return f"value, of {' by '.join(map(_size, state.sides))} for each matrix"


def _size(size: Expr) -> str:
    """Spells a size. Of one that depends on a condition, it gives only the alternatives."""
    if isinstance(size, Select):
        return f"({_size(size.then)} or {_size(size.otherwise)})"
    return f"{size.value:g}" if isinstance(size, Const) else format_expr(size).replace("$", "")


def _levels(variant: Variant) -> Iterator[str]:
    yield "Values, by level"
    names: dict[str, dict[str, None]] = {str(level): {} for level in (Scope.OPTIMIZER, *Level)}
    scopes: dict[Var, Scope] = defaultdict(lambda: Scope.PARAMETER)
    for statement in variant.body:
        scopes[statement.var] = scope_of(statement.value, scopes)
    for each in (x for x in _bindings(variant) if x.kind != "result"):
        scope = scope_of(each.value, scopes) if isinstance(each.value, Expr) else Scope.PARAMETER
        is_shared = each.level is Level.TENSOR and scope is not Scope.PARAMETER
        names[str(scope if is_shared else each.level)][each.name] = None
    yield from table([(level, ", ".join(each)) for level, each in names.items() if each], "<<")


def _bindings(variant: Variant) -> Iterator[Binding]:
    return chain.from_iterable(variant.bindings.values())

"""A schedule as text, for golden files and for people."""

from optdsl.ir import Assign, Store
from optdsl.ir.printer import format_assign, format_expr, format_guard
from optdsl.schedule.loops import Fetch, Keep, Loop, Reduction, Schedule, Statement


def format_schedule(schedule: Schedule) -> str:
    lines = []
    for number, stage in enumerate(schedule.stages(), 1):
        lines.append(f"stage {number}:")
        lines += [line for loop in stage for line in _loop(loop)]
    for number, phase in enumerate(schedule.phases, 1):
        lines.append(f"phase {number}, for a batch of small matrices:")
        lines += [line for loop in (phase.scalars, *phase.loops) for line in _loop(loop)]
    return "\n".join(lines) + "\n"


def _loop(loop: Loop) -> list[str]:
    return [f"  for each {loop.level}, in round {loop.round}:", *(f"    {_line(each)}" for each in loop.body)]


def _line(statement: Statement) -> str:
    match statement:
        case Assign():
            return format_assign(statement)
        case Fetch(var):
            text = f"fetch {format_expr(var)}"
        case Keep(var):
            text = f"keep {format_expr(var)}"
        case Reduction(var, operator, operand):
            text = f"reduction {format_expr(var)}: {var.level} = {operator} of {format_expr(operand)}"
        case Store(slot, var):
            text = f"store {slot} = {format_expr(var)}"
    return f"{text}  when {format_guard(statement.guard)}" if statement.guard else text

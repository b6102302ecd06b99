"""Prints the modules whose updates are made of torch operations."""

from collections.abc import Iterable, Sequence

from optdsl.backends.names import names_read
from optdsl.backends.python.description import group_type
from optdsl.backends.python.foreach import ForeachPrinter
from optdsl.backends.python.function import UpdatePrinter
from optdsl.backends.python.general import GeneralPrinter
from optdsl.backends.python.sharded import round_printers
from optdsl.backends.python.single import SinglePrinter
from optdsl.backends.render import render
from optdsl.backends.unit import Unit
from optdsl.ir import Program


def print_single(program: Program, units: Sequence[Unit]) -> str:
    printers = (SinglePrinter(unit, capturable) for capturable in (False, True) for unit in units)
    return _module("single", program, units, printers)


def print_foreach(program: Program, units: Sequence[Unit]) -> str:
    printers = (ForeachPrinter(unit, capturable) for capturable in (False, True) for unit in units)
    return _module("foreach", program, units, printers)


def print_general(program: Program, units: Sequence[Unit]) -> str:
    return _module("general", program, units, (GeneralPrinter(program, unit) for unit in units))


def print_sharded(program: Program, units: Sequence[Unit]) -> str:
    """For the variants that are not elementwise. To the others, a shard is a tensor like any other."""
    return _module("sharded", program, units, (printer for unit in units for printer in round_printers(unit)))


def _module(form: str, program: Program, units: Sequence[Unit], printers: Iterable[UpdatePrinter]) -> str:
    functions = [printer.print() for printer in printers]
    uses = names_read(line for function in functions for line in function.body)
    return render(
        f"torch/{form}.py",
        name=program.name,
        form=form,
        functions=functions,
        uses=uses,
        runtime_modules=sorted(uses & {"each", "ops"}),
        group_types=sorted(set(map(group_type, units))),
    )

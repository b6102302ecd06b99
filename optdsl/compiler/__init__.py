"""The pipeline: a checked program in, the files of its package out. Nothing is written here."""

from pathlib import PurePath

from optdsl.backends.c import print_c
from optdsl.backends.python.description import print_rule
from optdsl.backends.python.optimizer import print_optimizer
from optdsl.backends.python.routines import print_routines
from optdsl.backends.python.torch_modules import print_foreach, print_general, print_sharded, print_single
from optdsl.backends.render import render
from optdsl.backends.triton import print_triton
from optdsl.backends.unit import Unit
from optdsl.common.interface import INTERFACE
from optdsl.compiler.header import header, without_header
from optdsl.ir import Program, Variant
from optdsl.passes import lower
from optdsl.passes.split import split
from optdsl.schedule import schedule


def units_of(program: Program) -> list[Unit]:
    """Each variant, lowered and scheduled."""
    pairs = zip(program.variants, lower(program).variants, strict=True)
    return [_unit(checked, lowered) for checked, lowered in pairs]


def _unit(checked: Variant, lowered: Variant) -> Unit:
    calls, last = split(lowered)
    before = tuple((call, Unit(checked, call.before, schedule(call.before), lowered, is_last=False)) for call in calls)
    return Unit(checked, last, schedule(last), lowered, before)


def generate(program: Program, spec_path: str) -> dict[str, str]:
    """The text of each file, by its path in the package. `spec_path` is how the headers name the spec."""
    units = units_of(program)
    parts = [part for unit in units for part in unit.parts]
    files = {
        "__init__.py": render("package/__init__.py", name=program.name, interface=INTERFACE),
        "optimizer.py": print_optimizer(program),
        "rule.py": print_rule(program, units),
        "single.py": print_single(program, parts),
        "foreach.py": print_foreach(program, parts),
        "general.py": print_general(program, parts),
        "kernels.c": print_c(program, units),
        "triton_kernels.py": print_triton(program, parts),
    }
    if in_rounds := [part for part in parts if not part.is_elementwise]:
        files["sharded.py"] = print_sharded(program, in_rounds)
    if program.routines:
        files["routines.py"] = print_routines(program)
    # With its sources inside, a later release can rebuild the folder.
    files |= {f"spec/{PurePath(source.path).name}": without_header(source.text) for source in program.sources}
    return {path: header(path, spec_path, program.sources) + text for path, text in files.items()}

"""The pipeline: a checked program in, the files of its package out. Nothing is written here."""

from pathlib import PurePath

from optdsl.backends.c import print_c
from optdsl.backends.python.description import folders_of, print_rule
from optdsl.backends.python.optimizer import print_optimizer
from optdsl.backends.python.routines import print_routines
from optdsl.backends.python.torch_modules import print_foreach, print_general, print_sharded, print_single
from optdsl.backends.render import render
from optdsl.backends.triton import print_triton
from optdsl.backends.unit import Unit
from optdsl.common.interface import INTERFACE
from optdsl.compiler.header import header, without_header
from optdsl.ir import Level, Program, Variant
from optdsl.passes import lower, neurons
from optdsl.passes.family import Family, family_of
from optdsl.passes.split import split
from optdsl.schedule import schedule


def units_of(program: Program | Family) -> list[Unit]:
    """Each variant, lowered and scheduled. For a checked program, those of the update, after its measures."""
    family = family_of(program) if isinstance(program, Program) else program
    pairs = zip(family.checked.variants, lower(family.program).variants, strict=True)
    return [_unit(checked, lowered, family.program) for checked, lowered in pairs]


def _unit(checked: Variant, lowered: Variant, program: Program) -> Unit:
    parts = split(lowered, program)
    whole, last, stage = parts.whole, parts.last, parts.stage

    def unit_of(part: Variant, before: Unit | None, advances: bool) -> Unit:
        frame = "neurons" if Level.NEURON in neurons.levels_in(part) else None
        part = neurons.as_rows(part) if frame else part
        return Unit(checked, part, schedule(part), whole, stage, before, advances, frame)

    return unit_of(last, unit_of(stage.before, None, advances=False) if stage else None, program.advances)


def generate(program: Program, spec_path: str) -> dict[str, str]:
    """The text of each file, by its path in the package. `spec_path` is how the headers name the spec."""
    files = {
        "__init__.py": render("package/__init__.py", name=program.name, interface=INTERFACE),
        "optimizer.py": print_optimizer(program),
        **_code(family_of(program)),
    }
    # With its sources inside, a later release can rebuild the folder.
    files |= {f"spec/{PurePath(source.path).name}": without_header(source.text) for source in program.sources}
    return {path: header(path, spec_path, program.sources) + text for path, text in files.items()}


def _code(family: Family) -> dict[str, str]:
    program, units = family.program, units_of(family)
    parts = [part for unit in units for part in unit.parts]
    files = {
        "rule.py": print_rule(family, units),
        "single.py": print_single(program, parts),
        "foreach.py": print_foreach(program, parts),
        "general.py": print_general(program, parts),
        "kernels.c": print_c(program, units),
        "triton_kernels.py": print_triton(program, parts),
    }
    if in_rounds := [part for part in parts if not part.is_elementwise]:
        files["sharded.py"] = print_sharded(program, in_rounds)
    if staged := [unit for unit in units if unit.stage]:
        files["routines.py"] = print_routines(program, staged)
    for folder, member in folders_of(family).items():
        what = "Each parameter's terms of some totals" if member.totals else f"The method {member.program.method}"
        opening = render("package/member.py", doc=f"{what} of {program.name}.")
        files |= {f"{folder}/{path}": text for path, text in {"__init__.py": opening, **_code(member)}.items()}
    return files

"""The pipeline: a checked program in, the files of its package out. Nothing is written here."""

from dataclasses import replace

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
from optdsl.ir import OF_MATRICES, Level, Program, Variant, levels_in
from optdsl.passes import lower, neurons
from optdsl.passes.family import Family, family_of
from optdsl.passes.split import Split, split
from optdsl.schedule import schedule


def units_of(program: Program | Family) -> list[Unit]:
    """Each variant, lowered and scheduled. For a checked program, those of the update, after its measures."""
    family = family_of(program) if isinstance(program, Program) else program
    pairs = zip(family.checked.variants, lower(family.program).variants, strict=True)
    return [_unit(checked, lowered, family.program) for checked, lowered in pairs]


def _unit(checked: Variant, lowered: Variant, program: Program) -> Unit:
    unit = _form(checked, split(lowered, program), program, rows_of=None)
    if not (program.views and unit.stage):
        return unit
    parts = split(replace(lowered, name=f"{lowered.name}_viewed"), program, kernels_follow_views=True)
    return replace(unit, viewed=_form(checked, parts, program, rows_of="views")) if parts.gains_by_views else unit


def _form(checked: Variant, parts: Split, program: Program, rows_of: str | None) -> Unit:
    def unit_of(part: Variant, before: Unit | None, advances: bool) -> Unit:
        levels = levels_in(part)
        frame = "neurons" if Level.NEURON in levels else None if levels.isdisjoint(OF_MATRICES) else rows_of
        part = neurons.as_rows(part) if frame == "neurons" else part
        return Unit(
            checked, part, schedule(part), parts.whole, parts.stage, before, advances, frame, program.accepts_sparse
        )

    before = unit_of(parts.stage.before, None, advances=False) if parts.stage else None
    return unit_of(parts.last, before, program.advances)


def generate(program: Program, spec_path: str) -> dict[str, str]:
    """The text of each file, by its path in the package. `spec_path` is how the headers name the spec."""
    files = {
        "__init__.py": render("package/__init__.py", name=program.name, interface=INTERFACE),
        "optimizer.py": print_optimizer(program),
        **_code(family_of(program)),
    }
    # With its sources inside, a later release can rebuild the folder.
    files |= {f"spec/{source.module}.opt": without_header(source.text) for source in program.sources}
    return {path: header(path, spec_path, program.sources) + text for path, text in files.items()}


def _code(family: Family) -> dict[str, str]:
    program, units = family.program, units_of(family)
    forms = [*units, *(unit.viewed for unit in units if unit.viewed)]
    parts = [part for unit in forms for part in unit.parts]
    files = {
        "rule.py": print_rule(family, units),
        "single.py": print_single(program, parts),
        "foreach.py": print_foreach(program, parts),
        "general.py": print_general(program, parts),
        "kernels.c": print_c(program, forms),
        "triton_kernels.py": print_triton(program, parts),
    }
    if in_rounds := [part for part in parts if not part.is_elementwise]:
        files["sharded.py"] = print_sharded(program, in_rounds)
    if staged := [unit for unit in forms if unit.stage and not unit.stage.is_relay]:
        files["routines.py"] = print_routines(program, staged)
    for folder, member in folders_of(family).items():
        what = "Each parameter's terms of some totals" if member.totals else f"The method {member.program.method}"
        opening = render("package/member.py", doc=f"{what} of {program.name}.")
        files |= {f"{folder}/{path}": text for path, text in {"__init__.py": opening, **_code(member)}.items()}
    return files

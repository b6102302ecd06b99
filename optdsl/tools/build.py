"""`optdsl build`: compiles specs into packages."""

import argparse
import keyword
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from optdsl.common import output
from optdsl.common.output import Changes, OutputError
from optdsl.compiler import generate
from optdsl.diagnostics import SpecError
from optdsl.ir import Program
from optdsl.tools import console, inputs, naming, project
from optdsl.tools.reading import read_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", nargs="+", type=Path, metavar="SPEC", help=naming.HELP)
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        metavar="DIR",
        help="where to write DIR/<stem>/ (default: 'out' under [tool.optdsl] in pyproject.toml, else generated)",
    )
    extra = parser.add_mutually_exclusive_group()
    extra.add_argument("--check", action="store_true", help="write nothing, and fail if the output is stale")
    extra.add_argument(
        "--kernels", action="store_true", help="also compile the C kernels, so that the package needs no compiler"
    )
    inputs.add_settings(parser, "with --kernels, also compile for this argument, as in state_dtype=int8")


def run(arguments: argparse.Namespace) -> int:
    if arguments.set and not arguments.kernels:
        raise console.UsageError("--set chooses the kernels to compile, so it needs --kernels")
    out = arguments.out or project.default_output()
    packages: dict[Path, Changes] = {}
    programs: dict[Path, Program] = {}
    failed = False
    for spec in dict.fromkeys(arguments.specs):
        try:
            program = read_spec(spec).program
        except SpecError as error:
            console.diagnose(error)
            failed = True
            continue
        if program is not None and _is_new(folder := out / _path_of(program).stem, program, programs):
            packages[folder] = output.compare(folder, generate(program, _label(spec, program)))
    if failed:
        return 1
    if arguments.check:
        stale = [path for changes in packages.values() for path in changes.paths]
        for path in stale:
            print(f"{path} is stale", file=sys.stderr)
        return 1 if stale else 0
    build_kernels = _plan_kernels(programs, dict(arguments.set)) if arguments.kernels else None
    output.apply(list(packages.values()))
    for folder, changes in packages.items():
        print(f"{console.paint('built', 'green') if changes.paths else 'up to date:'} {folder}")
        if not folder.name.isidentifier() or keyword.iskeyword(folder.name):
            print(f"optdsl: warning: an import statement can't name '{folder.name}': rename the spec", file=sys.stderr)
    if build_kernels:
        build_kernels()
    return 0


def _plan_kernels(programs: dict[Path, Program], chosen: dict[str, Any]) -> Callable[[], None]:
    """It refuses a wrong option or a missing compiler before anything is written."""
    # This imports torch, which a plain build does without.
    from optdsl.tools import kernels

    compiler = kernels.find_compiler()
    recipes = {folder: kernels.recipes_of(program, chosen) for folder, program in programs.items()}
    return partial(kernels.build, compiler, recipes)


def _path_of(program: Program) -> Path:
    return Path(program.sources[0].path)


def _is_new(folder: Path, program: Program, programs: dict[Path, Program]) -> bool:
    """Enters a program under its folder, and tells whether it is the first there."""
    first = programs.setdefault(folder, program)
    path, earlier = _path_of(program), _path_of(first)
    if "." in folder.name:
        raise OutputError(f"{path}: a package can't have a dot in its name, so rename the file")
    if earlier.resolve() != path.resolve() or first.sources[0].text != program.sources[0].text:
        raise OutputError(f"{earlier} and {path} would both be built into '{folder.name}'")
    return first is program


def _label(spec: Path, program: Program) -> str:
    """What generated files call their spec. A bundled one keeps its name, which is the same on every machine."""
    if naming.has_brackets(spec) or (naming.is_name(spec) and _path_of(program).is_absolute()):
        return spec.name
    return project.spec_label(_path_of(program))

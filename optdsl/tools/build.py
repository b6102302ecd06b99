"""`optdsl build`: compiles specs into packages."""

import argparse
import keyword
import sys
from pathlib import Path

from optdsl.common import output
from optdsl.common.output import Changes, OutputError
from optdsl.compiler import generate
from optdsl.diagnostics import SpecError
from optdsl.tools import console, project
from optdsl.tools.reading import read_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", nargs="+", type=Path, metavar="SPEC", help="a .opt file")
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        metavar="DIR",
        help="where to write DIR/<stem>/ (default: 'out' under [tool.optdsl] in pyproject.toml, else generated)",
    )
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the output is stale")


def run(arguments: argparse.Namespace) -> int:
    out = arguments.out or project.default_output()
    packages: dict[Path, Changes] = {}
    failed = False
    for spec in _distinct(arguments.specs):
        try:
            program = read_spec(spec).program
        except SpecError as error:
            console.diagnose(error)
            failed = True
            continue
        if program is not None:
            packages[out / spec.stem] = output.compare(out / spec.stem, generate(program, project.spec_label(spec)))
    if failed:
        return 1
    if arguments.check:
        stale = [path for changes in packages.values() for path in changes.paths]
        for path in stale:
            print(f"{path} is stale", file=sys.stderr)
        return 1 if stale else 0
    output.apply(list(packages.values()))
    for folder, changes in packages.items():
        print(f"{console.paint('built', 'green') if changes.paths else 'up to date:'} {folder}")
        if not folder.name.isidentifier() or keyword.iskeyword(folder.name):
            print(f"optdsl: warning: an import statement can't name '{folder.name}': rename the spec", file=sys.stderr)
    return 0


def _distinct(specs: list[Path]) -> list[Path]:
    by_stem: dict[str, Path] = {}
    for spec in specs:
        if "." in spec.stem:
            raise OutputError(f"{spec}: a package can't have a dot in its name, so rename the file")
        if by_stem.setdefault(spec.stem, spec).resolve() != spec.resolve():
            raise OutputError(f"{by_stem[spec.stem]} and {spec} would both be built into '{spec.stem}'")
    return list(by_stem.values())

"""`optdsl new`: writes a starter spec, or a copy of another spec."""

import argparse
import keyword
import re
import shlex
from pathlib import Path

from optdsl.backends.render import render
from optdsl.diagnostics import SpecError
from optdsl.diagnostics.source import Source
from optdsl.frontend import analyse, find_on_disk, source_from_text
from optdsl.syntax import parse, tree
from optdsl.tools import naming
from optdsl.tools.console import CommandError, UsageError
from optdsl.tools.copying import copy_of
from optdsl.tools.reading import read_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the optimizer's name: SignSGD is written to sign_sgd.opt")
    parser.add_argument("--from", dest="model", type=Path, metavar="SPEC", help=f"start from a copy of {naming.HELP}")
    parser.add_argument("-o", "--out", type=Path, default=Path(), metavar="DIR", help="where to write (default: here)")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name
    if not name.isidentifier():
        raise UsageError(f"'{name}' can't name a class: use letters, digits and underscores, as in SignSGD")
    path = arguments.out / f"{_stem(name)}.opt"
    text = render("new/spec.opt", name=name)
    _check_name(name, source := source_from_text(text, str(path)))
    if arguments.model:
        read_spec(arguments.model)
        text, copied = copy_of(naming.source_named(arguments.model), name)
        _check_imports(source := source_from_text(text, str(path)), copied)
        _check_name(name, source)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise CommandError(f"{path} exists already, and is left alone") from None
    spec = f"{path.stem}[adamw]" if naming.optimizer_in(source).inner else str(path)
    print(f"wrote {path}\nEdit it, and then run: optdsl verify {shlex.quote(spec)}")
    return 0


def _check_name(name: str, spec: Source) -> None:
    try:
        analyse(spec)
    except SpecError as failure:
        raise UsageError(f"'{name}' can't name an optimizer: {failure.diagnostics[0].message}") from None


def _check_imports(copy: Source, copied: Source) -> None:
    """Refuses a copy that would import other files than its original does."""
    for module in (each.module.text for each in parse(copy) if isinstance(each, tree.Import)):
        if module == Path(copy.path).stem:
            raise UsageError(f"{copy.path} would hide the {module}.opt that it imports: choose another name")
        meant, found = find_on_disk(module, copied), find_on_disk(module, copy)
        if meant and not (found and found.text == meant.text):
            instead = f"import {found.path} instead" if found else "not find it"
            message = f"{copied.path} imports {meant.path}, and {copy.path} would {instead}"
            raise CommandError(f"{message}: choose another folder with -o")


def _stem(name: str) -> str:
    """Snake case, in which a last capital stays with its word: StableAdamW gives stable_adamw."""
    stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z].)", "_", name).lower()
    # It names the package too, which must be importable.
    return f"{stem}_" if keyword.iskeyword(stem) else stem

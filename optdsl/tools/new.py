"""`optdsl new`: writes a starter spec."""

import argparse
import keyword
import re
import shlex
from pathlib import Path

from optdsl.backends.render import render
from optdsl.diagnostics import SpecError
from optdsl.frontend import analyse, source_from_text
from optdsl.tools.console import CommandError, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the optimizer's name: SignSGD is written to sign_sgd.opt")
    parser.add_argument("-o", "--out", type=Path, default=Path(), metavar="DIR", help="where to write (default: here)")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name
    if not name.isidentifier():
        raise UsageError(f"'{name}' can't name a class: use letters, digits and underscores, as in SignSGD")
    path = arguments.out / f"{_stem(name)}.opt"
    text = render("new/spec.opt", name=name)
    try:
        analyse(source_from_text(text, str(path)))
    except SpecError as failure:
        raise UsageError(f"'{name}' can't name an optimizer: {failure.diagnostics[0].message}") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise CommandError(f"{path} exists already, and is left alone") from None
    print(f"wrote {path}\nEdit it, and then run: optdsl verify {shlex.quote(str(path))}")
    return 0


def _stem(name: str) -> str:
    """Snake case, in which a last capital stays with its word: StableAdamW gives stable_adamw."""
    stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z].)", "_", name).lower()
    # It names the package too, which must be importable.
    return f"{stem}_" if keyword.iskeyword(stem) else stem

"""What several commands take from the command line: a spec, values for its options, and a peer."""

import argparse
import ast
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from optdsl.common.settings import SETTINGS
from optdsl.diagnostics import did_you_mean, listing
from optdsl.ir import Program
from optdsl.tools import naming
from optdsl.tools.console import UsageError
from optdsl.tools.trials import Options, objection

BACKENDS = tuple(name for name in SETTINGS["backend"].choices if name != "auto")

Number = TypeVar("Number", int, float)


def add_spec(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", type=Path, metavar="SPEC", help=naming.HELP)
    add_settings(parser, "give an option a value, as in lr=0.01 or 'betas=(0.9, 0.95)'")


def add_settings(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--set", type=_setting, action="append", default=[], metavar="NAME=VALUE", help=f"{purpose}; may be repeated"
    )


def add_contestants(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--against",
        type=_class_path,
        metavar="MODULE:CLASS",
        help="another implementation, as in torch.optim:AdamW or mine.py:Mine",
    )
    parser.add_argument(
        "--backend", choices=BACKENDS, action="append", help="only this back end; may be repeated (default: all)"
    )
    parser.add_argument("--device", help="as torch names it (default: cuda if there is one, else cpu)")


def chosen_options(program: Program, settings: Sequence[tuple[str, Any]]) -> Options:
    """The values given with `--set`, once it is known that the optimizer takes them."""
    options = dict(settings)
    names = [option.name for option in program.arguments]
    for name in options:
        if name not in names:
            advice = did_you_mean(name, names, f"it has {listing(names or ['none'])}")
            raise UsageError(f"{program.name} has no option '{name}': {advice}")
    if options and (reason := objection(program, options)):
        raise UsageError(reason)
    return options


def choosing(program: Program, backend: str) -> dict[str, Any]:
    """The argument that chooses a back end: `backend`, or torch's flag if the spec hides that setting."""
    flag = ("foreach", backend == "foreach") if backend in ("single", "foreach") else ("fused", True)
    for name, value in (("backend", backend), flag):
        if name not in program.own_keys:
            return {name: value}
    raise UsageError(f"{program.name} hides both 'backend' and '{flag[0]}', so nothing can choose {backend}")


def positive(kind: Callable[[str], Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not '{text}'")
    try:
        return name.strip(), ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError):
        return name.strip(), value  # A choice needs no quotes.


def _class_path(text: str) -> str:
    module, _, name = text.rpartition(":")
    if not (module and name):
        raise argparse.ArgumentTypeError(f"write MODULE:CLASS, as in torch.optim:AdamW, not '{text}'")
    return text

"""How the commands talk: results on standard output, and errors and progress on standard error."""

import sys
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.style import Style
from rich.text import Text

from optdsl.diagnostics import Diagnostic, SpecError

_STYLES = {"bold": "bold", "red": "bold red", "green": "green", "yellow": "bold yellow"}


class CommandError(Exception):
    """The work can't be done. The message is for the user."""


class UsageError(CommandError):
    """The command line is wrong in a way that shows only once the spec has been read."""


def has_colour(stream: TextIO) -> bool:
    console = Console(file=stream)
    return console.color_system is not None and not console.no_color


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    return Style.parse(_STYLES[style]).render(text) if has_colour(stream or sys.stdout) else text


def error(message: object) -> None:
    print(f"optdsl: {paint('error:', 'red', sys.stderr)} {message}", file=sys.stderr)


def warning(message: str) -> None:
    print(f"optdsl: {paint('warning:', 'yellow', sys.stderr)} {message}", file=sys.stderr)


def diagnose(fault: Diagnostic | SpecError) -> None:
    print(fault.render(colour=has_colour(sys.stderr)), file=sys.stderr)


def progress(message: str) -> Live:
    """Shows what is being waited for, on a terminal only, and erases it afterwards."""
    text = Text(f"{message} ...", no_wrap=True)
    return Live(text, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

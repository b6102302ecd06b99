"""How the commands talk: results on standard output, and errors and progress on standard error."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count, islice, takewhile
from typing import TextIO, TypeVar

from rich.console import Console
from rich.live import Live
from rich.style import Style
from rich.text import Text

from optdsl.diagnostics import Diagnostic, SpecError

REMINDER_SECONDS = 10.0  # The longest that a command is silent when its output is not a terminal.

_Item = TypeVar("_Item")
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


def progress(message: str) -> AbstractContextManager[object]:
    """Shows what is being waited for. A terminal erases it afterwards. A log gets lines only in a long wait."""
    if not (screen := Console(stderr=True)).is_interactive:
        return _reminding(message)
    text = Text(f"{message} ...", no_wrap=True)
    return Live(text, console=screen, transient=True, auto_refresh=False, redirect_stdout=False)


def awaited(message: str, items: Iterator[_Item]) -> Iterator[_Item]:
    """Shows progress while each item is being made."""
    while True:
        with progress(message):
            made = list(islice(items, 1))
        if not made:
            return
        yield made[0]


@contextmanager
def _reminding(message: str) -> Iterator[None]:
    done, interval = threading.Event(), REMINDER_SECONDS

    def remind() -> None:
        for times in takewhile(lambda _: not done.wait(interval), count(1)):
            print(f"{message} ... {times * interval:g} s", file=sys.stderr, flush=True)

    (thread := threading.Thread(target=remind, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

"""How the commands talk: results on standard output, and errors and progress on standard error."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from optdsl.diagnostics import Diagnostic, SpecError

_STYLES = {"bold": "1", "red": "1;31", "green": "32", "yellow": "1;33"}
_ERASE_LINE = "\r\x1b[K"


class CommandError(Exception):
    """The work can't be done. The message is for the user."""


class UsageError(CommandError):
    """The command line is wrong in a way that shows only once the spec has been read."""


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def has_colour(stream: TextIO) -> bool:
    return not os.environ.get("NO_COLOR") and (bool(os.environ.get("FORCE_COLOR")) or _is_terminal(stream))


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if has_colour(stream or sys.stdout) else text


def error(message: object) -> None:
    print(f"optdsl: {paint('error:', 'red', sys.stderr)} {message}", file=sys.stderr)


def warning(message: str) -> None:
    print(f"optdsl: {paint('warning:', 'yellow', sys.stderr)} {message}", file=sys.stderr)


def diagnose(fault: Diagnostic | SpecError) -> None:
    print(fault.render(colour=has_colour(sys.stderr)), file=sys.stderr)


@contextmanager
def progress(message: str) -> Iterator[None]:
    """Shows what is being waited for, on a terminal only, and erases it afterwards."""
    shown = _is_terminal(sys.stderr)
    if shown:
        print(f"{message} ..."[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if shown:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """Lines in columns. `align` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, align, widths, strict=True) for row in rows)
    return ["  ".join(f"{cell:{side}{width}}" for cell, side, width in row).rstrip() for row in cells]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

"""Tells whoever is watching what a long wait is for."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Work that may have a cache of its own is announced once it has taken this long.
_PATIENCE_SECONDS = 1.0

_said: dict[str, object] = {}


def announce(subject: str) -> None:
    """Says once that `subject` is being compiled, on a terminal or in a notebook. One rank speaks for each machine."""
    # Builds run side by side, and only one of their threads finds its own token here.
    is_news = _said.setdefault(subject, token := object()) is token
    if not is_news or os.environ.get("LOCAL_RANK", "0") not in ("0", "-1"):
        return
    from rich.console import Console  # A start that compiles nothing doesn't pay for this import.

    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        with suppress(OSError):  # The terminal may have gone, and the work goes on without it.
            console.out(f"optdsl: compiling {subject} (cached for later runs)", highlight=False)


@contextmanager
def announced_if_slow(subject: str) -> Iterator[None]:
    """Announces the work in the block if it takes long, for a compiler that doesn't tell us when its cache misses."""
    timer = threading.Timer(_PATIENCE_SECONDS, announce, [subject])
    with suppress(RuntimeError):  # Python starts no thread while it shuts down.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()

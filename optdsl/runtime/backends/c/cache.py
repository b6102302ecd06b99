"""The folder of built libraries. It is private to the user, and several processes may fill it at once.

An entry is named `<key>-<digest of its content>`, so a truncated one is noticed before it is loaded.
"""

import contextlib
import ctypes
import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path


def load(key: str, build: Callable[[Path], None], folder: Path) -> ctypes.CDLL:
    """The library for `key`, which may be a pattern. If there is none, `build` is asked to write it to a path."""
    for entry in folder.glob(f"{key}-*{_suffix()}"):
        with contextlib.suppress(OSError):
            if entry.stem.endswith(_digest(entry)):
                return ctypes.CDLL(str(entry))
    # A TemporaryDirectory would also be removed when a forked child exits.
    workshop = tempfile.mkdtemp(dir=folder, prefix="building-")
    try:
        built = Path(workshop, f"kernels{_suffix()}")
        build(built)
        entry = built.replace(folder / f"{key}-{_digest(built)}{_suffix()}")
    finally:
        shutil.rmtree(workshop, ignore_errors=True)
    return ctypes.CDLL(str(entry))


def _digest(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()[:16]


def _suffix() -> str:
    return ".dll" if sys.platform == "win32" else ".so"

"""The folder of built libraries. It is private to the user, and several processes may fill it at once.

An entry is named `<key>-<digest of its content>.so`, so a truncated one is noticed before it is loaded.
"""

import contextlib
import ctypes
import hashlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def load(key: str, build: Callable[[Path], None], folder: Path) -> ctypes.CDLL:
    """The library for `key`. If there is none, `build` is asked to write it to a path."""
    for entry in folder.glob(f"{key}-*.so"):
        with contextlib.suppress(OSError):
            if entry.name == _name(key, entry):
                return ctypes.CDLL(str(entry))
    # A TemporaryDirectory would also be removed when a forked child exits.
    workshop = tempfile.mkdtemp(dir=folder, prefix="building-")
    try:
        built = Path(workshop, "kernels.so")
        build(built)
        entry = built.replace(folder / _name(key, built))
    finally:
        shutil.rmtree(workshop, ignore_errors=True)
    return ctypes.CDLL(str(entry))


def _name(key: str, library: Path) -> str:
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"

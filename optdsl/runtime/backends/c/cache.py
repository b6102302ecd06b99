"""A folder of built libraries, which several processes may fill at once.

An entry is named `<key>-<digest of its content>`, so a truncated one is noticed before it is loaded.
"""

import contextlib
import ctypes
import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path


def load(key: str, build: Callable[[Path], None], folder: Path) -> ctypes.CDLL:
    """The library for `key`, which may be a pattern. If there is none, `build` is asked to write it to a path."""
    return open_any(entries(key, folder)) or ctypes.CDLL(str(store(key, build, folder)))


def entries(key: str, folder: Path) -> Iterator[Path]:
    """The libraries in `folder` for `key`, but for any whose content doesn't match its name."""
    for entry in folder.glob(f"{key}-*{_suffix()}"):
        with contextlib.suppress(OSError):
            if entry.stem.endswith(_digest(entry)):
                yield entry


def open_any(libraries: Iterable[Path]) -> ctypes.CDLL | None:
    for library in libraries:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(library))
    return None


def store(key: str, build: Callable[[Path], None], folder: Path) -> Path:
    # A TemporaryDirectory would also be removed when a forked child exits.
    workshop = tempfile.mkdtemp(dir=folder, prefix="building-")
    try:
        built = Path(workshop, f"kernels{_suffix()}")
        build(built)
        return built.replace(folder / f"{key}-{_digest(built)}{_suffix()}")
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


def _digest(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()[:16]


def _suffix() -> str:
    return ".dll" if sys.platform == "win32" else ".so"

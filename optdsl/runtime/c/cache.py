"""The folder of built libraries. It is private to the user, and several processes may fill it at once.

An entry is named `<key>-<digest of its content>.so`, so a truncated one is noticed before it is loaded.
"""

import contextlib
import ctypes
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from optdsl.scratch import process_folder


def load(key: str, build: Callable[[Path], None]) -> ctypes.CDLL:
    """The library for `key`. If there is none, `build` is asked to write it to a path."""
    with contextlib.suppress(OSError):
        return _load_in(_user_folder(), key, build)
    # The user's folder is read-only, full, someone else's, or on a mount that forbids running code.
    return _load_in(process_folder(), key, build)


def _load_in(folder: Path, key: str, build: Callable[[Path], None]) -> ctypes.CDLL:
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


def _user_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if base.startswith("~") and not os.environ.get("OPTDSL_CACHE_DIR"):
        raise FileNotFoundError("this user has no home")
    folder = Path(os.environ.get("OPTDSL_CACHE_DIR") or Path(base, "optdsl")).absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    # Whoever can write here can run code in this process.
    if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError(f"{folder} is not private")
    return folder

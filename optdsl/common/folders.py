"""The private folders in which optdsl keeps what it builds."""

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import platformdirs

Result = TypeVar("Result")


def in_cache(work: Callable[[Path], Result]) -> Result:
    """Does `work` in the user's cache, or failing that in a folder that lasts as long as the process."""
    # The cache may be read-only, full, someone else's, or on a mount that forbids running code.
    with contextlib.suppress(OSError):
        return work(cache_folder())
    return work(process_folder())


def cache_folder() -> Path:
    """Raises OSError if the user has none that is private."""
    chosen = os.environ.get("OPTDSL_CACHE_DIR")
    folder = Path(chosen).absolute() if chosen else platformdirs.user_cache_path("optdsl", appauthor=False)
    if not folder.is_absolute():
        raise FileNotFoundError("this user has no home")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    # Whoever can write here can run code in this process, which root can anyway.
    if hasattr(os, "geteuid") and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022):
        raise PermissionError(f"{folder} is not private")
    return folder


def process_folder() -> Path:
    return _folder_of(os.getpid())


@cache
def _folder_of(owner: int) -> Path:
    folder = tempfile.mkdtemp(prefix="optdsl-")

    @atexit.register
    def remove() -> None:
        # A forked child inherits exit handlers, and must leave its parent's folder alone.
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)

"""A private temporary folder that lasts as long as the process."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path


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

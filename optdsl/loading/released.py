"""The part of `optdsl.runtime.released` that needs the compiler: it compiles a stored spec again."""

import hashlib
import inspect
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from optdsl.common import output
from optdsl.common.folders import in_cache
from optdsl.diagnostics.source import Source
from optdsl.loading.classes import class_from, compiled_from, sources_in


def redirect(file: str) -> None:
    """Has the package that `file` is initialising import its modules from a new build in the user's cache.

    The modules keep their names, so pickles of the class open. The folder itself is only read.
    """
    files = compiled_from(sources_in(Path(file).parent)).files
    rebuilt = in_cache(partial(_write, files))
    for module in list(sys.modules.values()):
        # An ordinary look-up would wake lazy modules.
        if inspect.getattr_static(module, "__file__", None) == file:
            module.__path__ = [str(rebuilt), str(Path(file).parent)]


def class_from_files(files: list[tuple[str, str]]) -> Any:
    """The class of a pickle of interface 1, which holds the path and the text of each spec file."""
    return class_from([Source(path, text) for path, text in files])


def _write(files: Mapping[str, str], cache: Path) -> Path:
    """Writes a package into the cache, under a name made of its content. Several processes may be doing this."""
    folder = cache / f"package-{hashlib.sha256(repr(files).encode()).hexdigest()[:32]}"
    with FileLock(folder.with_suffix(".lock")):
        damaged = {folder / name: text.encode() for name, text in files.items() if not _holds(folder / name, text)}
        output.apply([output.Changes(write=damaged)])
    return folder


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()

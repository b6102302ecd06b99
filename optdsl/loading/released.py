"""Opens a folder that an earlier release generated, by compiling the spec inside it again."""

import hashlib
import inspect
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from filelock import FileLock

from optdsl.common import output
from optdsl.common.folders import in_cache
from optdsl.compiler import generate
from optdsl.diagnostics import SpecError
from optdsl.frontend import analyse, read_source
from optdsl.ir import Program


def redirect(file: str) -> None:
    """Has the package that `file` is initialising import its modules from a new build in the user's cache.

    The modules keep their names, so pickles of the class open. The folder itself is only read.
    """
    program = program_in(Path(file).parent)
    files = generate(program, Path(program.sources[0].path).name)
    rebuilt = in_cache(partial(_write, files))
    for module in list(sys.modules.values()):
        # An ordinary look-up would wake lazy modules.
        if inspect.getattr_static(module, "__file__", None) == file:
            module.__path__ = [str(rebuilt), str(Path(file).parent)]


def program_in(folder: Path) -> Program:
    """The folder may have been renamed, so its own spec is known as the one that imports all the others."""
    specs = sorted(spec for spec in folder.glob("spec/*.opt") if output.is_generated(spec.read_bytes()))
    try:
        programs = [program for spec in specs if (program := analyse(read_source(spec)).program)]
    except SpecError as error:
        raise ImportError(f"{folder} is from an earlier optdsl, and its spec no longer compiles:\n{error}") from None
    # A folder that lacks one of its files would otherwise pass for a bundled spec of that name, or for its own base.
    whole = (each for each in programs if sorted(Path(source.path) for source in each.sources) == specs)
    opening = (folder / "__init__.py").read_text(encoding="utf-8-sig")
    program = next((each for each in whole if each.name in opening.split()), None)
    if program is None:
        raise ImportError(
            f"{folder} is from an earlier optdsl, and can be opened only with the files that were built into "
            f"{folder / 'spec'}: restore them, or run 'optdsl build' on the original spec"
        )
    return program


def _write(files: Mapping[str, str], cache: Path) -> Path:
    """Named by its content, so every release and every spec has its own. Several processes may be doing this."""
    folder = cache / f"package-{hashlib.sha256(repr(files).encode()).hexdigest()[:32]}"
    with FileLock(folder.with_suffix(".lock")):
        damaged = {folder / name: text.encode() for name, text in files.items() if not _holds(folder / name, text)}
        output.apply([output.Changes(write=damaged)])
    return folder


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()

"""Keeps what the compiler made of a spec in the user's cache, so that a later process need not import the compiler.

An entry is named by the spec and by all of the compiler's own text. It lists the files that the spec imported, and
serves only if each import still finds the same file with the same text.
"""

import contextlib
import gzip
import hashlib
import os
import pickle
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from optdsl.common import IMPORTED_AT, resources
from optdsl.common.folders import in_cache
from optdsl.common.waiting import announce
from optdsl.diagnostics import SpecError
from optdsl.diagnostics.source import Finder, Source
from optdsl.frontend import analyse


class Compiled(NamedTuple):
    """A spec that has no errors. If it defines neither an optimizer nor a wrapper, it has no name and no sources."""

    name: str | None
    is_wrapper: bool
    sources: tuple[Source, ...]
    warnings: tuple[str, ...]
    files: Mapping[str, str]  # An optimizer's package, if that was asked for.


class _Entry(NamedTuple):
    imports: Mapping[tuple[str, Source], Source | None]
    compiled: Compiled


def compiled(main: Source, find: Finder, *, with_files: bool = True) -> Compiled:
    """Compiles a spec, unless the cache has it. A spec with errors raises `SpecError`."""
    key = hashlib.sha256(ascii((_COMPILER, main, main.text, with_files)).encode()).hexdigest()[:32]
    name = f"spec-{key}.pickle.gz"
    # gzip's checksum catches a damaged entry before it is unpickled.
    with contextlib.suppress(OSError, EOFError, zlib.error, SpecError):
        entry: _Entry = pickle.loads(gzip.decompress(in_cache(partial(_read, name))))
        if all(find(*asked) == found for asked, found in entry.imports.items()):
            return entry.compiled
    entry = _compile(main, find, with_files)
    # The compiler is imported late, so an upgrade under a running process could leave a mixture of two.
    if _compiler_digest() == _COMPILER and not _has_changed_since(IMPORTED_AT):
        with contextlib.suppress(OSError):
            in_cache(partial(_write, name, gzip.compress(pickle.dumps(entry), compresslevel=1)))
    return entry.compiled


def _compile(main: Source, find: Finder, with_files: bool) -> _Entry:
    imports: dict[tuple[str, Source], Source | None] = {}
    analysis = analyse(main, lambda module, importer: imports.setdefault((module, importer), find(module, importer)))
    warnings, files = tuple(map(str, analysis.warnings)), {}
    if (program := analysis.program or analysis.wrapper) is None:
        return _Entry(imports, Compiled(None, False, (), warnings, {}))
    if with_files and not program.is_wrapper:
        announce(f"the spec of {program.name}")
        from optdsl.compiler import generate

        files = generate(program, Path(main.path).name)
    return _Entry(imports, Compiled(program.name, program.is_wrapper, program.sources, warnings, files))


def _read(name: str, folder: Path) -> bytes:
    return (folder / name).read_bytes()


def _write(name: str, content: bytes, folder: Path) -> None:
    """Writes and then renames, since several processes may be doing this."""
    with tempfile.TemporaryDirectory(dir=folder, prefix="building-") as workshop:
        (draft := Path(workshop, name)).write_bytes(content)
        draft.replace(folder / name)


def _compiler_files() -> Iterator[Path]:
    """The grammar, the templates, and all of the package but the runtime, which the compiler never uses."""
    for root in (Path(__file__).parents[1], resources.folder("grammars"), resources.folder("templates")):
        for folder, inner, names in os.walk(root, followlinks=True):
            inner[:] = sorted(set(inner) - {"__pycache__", "runtime"})
            yield from (Path(folder, name) for name in sorted(names))


def _compiler_digest() -> str:
    digest = hashlib.sha256()
    for path in _compiler_files():
        with contextlib.suppress(OSError):  # An editor's lock file may be a link to nothing.
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _has_changed_since(moment: float) -> bool:
    """Whether a file of the compiler is newer. The digest can't show that a module was imported before an upgrade."""
    for path in _compiler_files():
        with contextlib.suppress(OSError):
            if moment < path.stat().st_ctime <= time.time():  # A file server's clock may be ahead.
                return True
    return False


_COMPILER = _compiler_digest()

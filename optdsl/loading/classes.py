"""Compiles a program and imports its class at once."""

from __future__ import annotations

import contextlib
import copyreg
import hashlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from optdsl.common import output, resources
from optdsl.common.folders import process_folder
from optdsl.diagnostics import SpecError
from optdsl.diagnostics.source import Finder, Source
from optdsl.frontend import analyse, find_on_disk, read_source
from optdsl.loading.cache import Compiled, compiled

if TYPE_CHECKING:
    from optdsl.ir import Program

_lock = threading.Lock()
_classes: dict[str, type] = {}


def class_of(program: Program) -> Any:
    """The class of a program that has been checked already."""
    from optdsl.compiler import generate

    return _class(program.name, program.sources, lambda: generate(program, PurePath(program.sources[0].path).name))


def class_in(spec: Compiled) -> Any:
    assert spec.name is not None
    return _class(spec.name, spec.sources, lambda: spec.files)


def _class(name: str, sources: tuple[Source, ...], files: Callable[[], Mapping[str, str]]) -> Any:
    # Named by its content, so an edited spec is a new package, and the same spec is the same class.
    digest = hashlib.sha256("\0".join(each.text for each in sources).encode()).hexdigest()[:16]
    package = f"optdsl_loaded_{digest}"
    with _lock:
        if package not in _classes:
            _import(package, {path: text for path, text in files().items() if not path.startswith("spec/")})
            base = getattr(sys.modules[package], name)
            members = {"__module__": base.__module__, "__doc__": base.__doc__, "_sources": sources}
            _classes[package] = _LoadedClass(name, (base,), members)
    return _classes[package]


def _import(name: str, files: Mapping[str, str]) -> None:
    """Imports a package from disk, where tracebacks, debuggers and Triton read its source."""
    folder = process_folder() / name
    output.apply([output.compare(folder, files)])
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


class _LoadedClass(type):
    """The metaclass that lets a loaded class be pickled by its spec, since another process lacks its module."""


def _reduce(cls: _LoadedClass) -> str | tuple[Any, ...]:
    if derive := vars(cls).get("_optdsl_derive"):
        return derive, (cls.__base__,)
    sources = vars(cls).get("_sources")
    if sources is None:  # The user's own subclass.
        return cls.__qualname__
    return class_from, (sources,)


def class_from(sources: Sequence[Source]) -> Any:
    return class_in(compiled_from(sources))


def compiled_from(sources: Sequence[Source]) -> Compiled:
    """Compiles the first source, given all that it imports."""
    return compiled(sources[0], finder_across(sources[0], [sources[1:]]))


def program_from(sources: Sequence[Source]) -> Program:
    """Checks the first source, given all that it imports."""
    program = analyse(sources[0], finder_across(sources[0], [sources[1:]])).program
    assert program is not None
    return program


def finder_across(main: Source, sets: Sequence[Sequence[Source]]) -> Finder:
    """Finds what a spec imports in sets of files. Each set is whole, so two may have files of one name."""

    def find(module: str, importer: Source) -> Source | None:
        files = (source for each in sets if importer == main or importer in each for source in each)
        return next((source for source in files if source.module == module), None)

    return find


def sources_in(folder: Path) -> tuple[Source, ...]:
    """The sources of a generated folder. That may have been renamed, so its spec is the one that imports the rest."""
    paths = sorted(path for path in folder.glob("spec/*.opt") if output.is_generated(path.read_bytes()))
    try:
        specs = [compiled(read_source(path), find_on_disk, with_files=False) for path in paths]
    except SpecError as error:
        raise ImportError(f"{folder} is from an earlier optdsl, and its spec no longer compiles:\n{error}") from None
    # A folder that lacks one of its files would otherwise pass for a bundled spec of that name, or for its own base.
    whole = (each for each in specs if sorted(Path(source.path) for source in each.sources) == paths)
    opening = (folder / "__init__.py").read_text(encoding="utf-8-sig")
    spec = next((each for each in whole if not each.is_wrapper and each.name in opening.split()), None)
    if spec is None:
        raise ImportError(
            f"{folder} is from an earlier optdsl, and can be opened only with the files that were built into "
            f"{folder / 'spec'}: restore them, or run 'optdsl build' on the original spec"
        )
    return tuple(map(_original_of, spec.sources))


def _original_of(copy: Source) -> Source:
    """The file that a built folder's spec was copied from. If that has gone or changed, the path is only its name."""
    header, _, text = copy.text.partition("\n\n")
    # The header has the path of the folder's main spec, from the root of a project that the folder is likely to be in.
    label = Path(header.partition("# Spec: ")[2].partition("\n")[0])
    name = Path(copy.path).name
    homes = (*(each / label.parent for each in Path(copy.path).parents), resources.folder("specs"))
    for path in (each / name for each in homes):
        with contextlib.suppress(SpecError):
            if os.path.isfile(path) and (found := read_source(path)).text == text:
                return found
    return Source(name, text)


copyreg.pickle(_LoadedClass, _reduce)

"""Compiles a spec and imports the result at once, for scripts and notebooks."""

from __future__ import annotations

import copyreg
import hashlib
import importlib.util
import os
import sys
import textwrap
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from optdsl.common import output
from optdsl.common.folders import process_folder
from optdsl.compiler import generate
from optdsl.diagnostics import error, whole_file
from optdsl.diagnostics.source import Source
from optdsl.frontend import analyse, read_source, source_from_text
from optdsl.ir import Program

_lock = threading.Lock()
_classes: dict[str, type] = {}


def load(path: str | os.PathLike[str]) -> Any:
    """The optimizer class of a spec file, as the file is now. A spec with errors raises `optdsl.SpecError`.

    The class and its instances can be pickled: the pickle carries the spec.
    """
    return _load(read_source(path))


def loads(text: str) -> Any:
    """As `load`, for a spec's text, which may be indented. It imports from the current folder and the bundled specs."""
    return _load(source_from_text(textwrap.dedent(text), "<spec>"))


def class_of(program: Program) -> Any:
    # Named by its content, so an edited spec is a new package, and the same spec is the same class.
    digest = hashlib.sha256("\0".join(each.text for each in program.sources).encode()).hexdigest()[:16]
    package = f"optdsl_loaded_{digest}"
    with _lock:
        if package not in _classes:
            files = generate(program, PurePath(program.sources[0].path).name)
            _import(package, {path: text for path, text in files.items() if not path.startswith("spec/")})
            base = getattr(sys.modules[package], program.name)
            members = {"__module__": base.__module__, "__doc__": base.__doc__, "_sources": program.sources}
            _classes[package] = _LoadedClass(program.name, (base,), members)
    return _classes[package]


def _load(source: Source) -> Any:
    analysis = analyse(source)
    for warning in analysis.warnings:
        warnings.warn(str(warning), stacklevel=3)
    if analysis.program is None:
        raise error(whole_file(source.path), "this file defines no optimizer")
    return class_of(analysis.program)


def _import(name: str, files: Mapping[str, str]) -> None:
    """The package goes on disk, because tracebacks, debuggers and Triton read source from there."""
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
    """Pickle names a class by its module, which another process lacks, unless its metaclass has a reducer."""


def _reduce(cls: _LoadedClass) -> str | tuple[Any, ...]:
    sources = vars(cls).get("_sources")
    if sources is None:  # The user's own subclass.
        return cls.__qualname__
    return _rebuild, ([(each.path, each.text) for each in sources],)


def _rebuild(files: list[tuple[str, str]]) -> Any:
    main, *imported = (Source(path, text) for path, text in files)
    modules = {Path(each.path).stem: each for each in imported}
    program = analyse(main, lambda module, importer: modules.get(module)).program
    assert program is not None
    return class_of(program)


copyreg.pickle(_LoadedClass, _reduce)

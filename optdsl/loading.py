"""Compiles a spec and imports the result at once, for scripts and notebooks."""

from __future__ import annotations

import copyreg
import hashlib
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from optdsl import output
from optdsl.compiler import generate
from optdsl.diagnostics import error, whole_file
from optdsl.frontend import Analysis, analyse, read_source, source_from_text
from optdsl.scratch import process_folder
from optdsl.source import Source

_lock = threading.Lock()


def load(path: str | os.PathLike[str]) -> Any:
    """The optimizer class of a spec file. A spec with errors raises `optdsl.SpecError`."""
    return _load(read_source(path))


def loads(text: str) -> Any:
    """The optimizer class of a spec. It imports from the current folder, and from the bundled specs."""
    return _load(source_from_text(text, "<spec>"))


def _load(source: Source) -> Any:
    analysis = analyse(source)
    for warning in analysis.warnings:
        warnings.warn(str(warning), stacklevel=3)
    return _class_of(source, analysis)


def _class_of(source: Source, analysis: Analysis) -> Any:
    program = analysis.program
    if program is None:
        raise error(whole_file(source.path), "this file defines no optimizer")
    # Named by its content, so an edited spec is a new package, and the same spec is the same class.
    digest = hashlib.sha256("\0".join(each.text for each in program.sources).encode()).hexdigest()[:16]
    name = f"optdsl_loaded_{digest}"
    with _lock:
        if name not in sys.modules:
            files = generate(program, PurePath(source.path).name)
            _import(name, {path: text for path, text in files.items() if not path.startswith("spec/")})
            copyreg.pickle(getattr(sys.modules[name], program.name), partial(_reduce, program.sources))
    return getattr(sys.modules[name], program.name)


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


def _reduce(sources: tuple[Source, ...], optimizer: Any) -> tuple[Any, ...]:
    """A pickle carries the spec, since another process has no such package to import."""
    return _blank_instance, ([(each.path, each.text) for each in sources],), optimizer.__getstate__()


def _blank_instance(files: list[tuple[str, str]]) -> Any:
    main, *imported = (Source(path, text) for path, text in files)
    modules = {Path(each.path).stem: each for each in imported}
    cls = _class_of(main, analyse(main, lambda module, importer: modules.get(module)))
    return cls.__new__(cls)

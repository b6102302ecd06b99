"""Compiles a spec and imports the result at once, for scripts and notebooks."""

from __future__ import annotations

import os
import textwrap
import warnings
from typing import Any

from optdsl.diagnostics import error, whole_file
from optdsl.diagnostics.source import Source
from optdsl.frontend import find_on_disk, read_source, source_from_text
from optdsl.loading.cache import compiled
from optdsl.loading.classes import class_in, class_of
from optdsl.loading.released import class_from_files as _rebuild  # noqa: F401  Stored pickles call it by this name.
from optdsl.loading.wrappers import Wrapper

__all__ = ["Wrapper", "class_of", "load", "loads"]


def load(path: str | os.PathLike[str]) -> Any:
    """The optimizer class of a spec file, as the file is now. A spec with errors raises `optdsl.SpecError`.

    A file that holds a wrapper gives one, which takes a class in square brackets.

    The class and its instances can be pickled: the pickle carries the spec.
    """
    return _load(read_source(path))


def loads(text: str) -> Any:
    """As `load`, for a spec's text, which may be indented. It imports from the current folder and the bundled specs."""
    return _load(source_from_text(textwrap.dedent(text), "<spec>"))


def _load(source: Source) -> Any:
    spec = compiled(source, find_on_disk)
    for warning in spec.warnings:
        warnings.warn(warning, stacklevel=3)
    if spec.name is None:
        raise error(whole_file(source.path), "this file defines no optimizer")
    return Wrapper(spec.name, spec.sources) if spec.is_wrapper else class_in(spec)

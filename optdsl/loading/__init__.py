"""Compiles a spec and imports the result at once, for scripts and notebooks."""

from __future__ import annotations

import os
import warnings
from typing import Any

from optdsl.diagnostics import error, whole_file
from optdsl.diagnostics.source import Finder, Source
from optdsl.frontend import find_on_disk, read_source
from optdsl.loading import texts
from optdsl.loading.cache import compiled
from optdsl.loading.classes import class_in, class_of
from optdsl.loading.released import class_from_files as _rebuild  # noqa: F401  Stored pickles call it by this name.
from optdsl.loading.wrappers import Wrapper, program_of

__all__ = ["Wrapper", "class_of", "load", "loads", "program_of"]


def load(path: str | os.PathLike[str]) -> Any:
    """The optimizer class of a spec file, as the file is now. A spec with errors raises `optdsl.SpecError`.

    A file that holds a wrapper gives one, which takes a class in square brackets.

    The class and its instances can be pickled: the pickle carries the spec.
    """
    source = read_source(path)
    if (loaded := _load(source, find_on_disk)) is None:
        raise error(whole_file(source.path), "this file defines no optimizer")
    return loaded


def loads(text: str, name: str | None = None) -> Any:
    """As `load`, for a spec's text, which may be indented.

    With a `name`, later texts in this process can import from this one, as if it were the file `name.opt`. It may then
    hold only functions, and gives None. An import looks among such texts, then in the current folder, and then among
    the bundled specs.
    """
    with texts.given(text, name) as (source, find):
        loaded = _load(source, find)
    if loaded is None and name is None:
        advice = "to share its functions, call loads(text, name='mine'), and write 'from mine import ...' in others"
        raise error(whole_file(source.path), "this text defines no optimizer", advice)
    return loaded


def _load(source: Source, find: Finder) -> Any:
    spec = compiled(source, find)
    for warning in spec.warnings:
        warnings.warn(warning, stacklevel=3)
    if spec.name is None:
        return None
    return Wrapper(spec.name, spec.sources) if spec.is_wrapper else class_in(spec)

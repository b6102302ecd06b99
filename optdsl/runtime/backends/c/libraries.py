"""Gives the library for a source and its macros: one that was built ahead, or else one from the system's compiler.

`optdsl build --kernels` leaves libraries in `prebuilt/<level>/` in a generated package. Each is named by all that went
into it, so one that a new spec or release has outdated is never found, and any package's may serve any rule.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from optdsl.runtime.backends.c import cache as library_cache
from optdsl.runtime.backends.c import toolchain
from optdsl.runtime.model.errors import BuildError

FOLDER = "prebuilt"
# The levels of x86-64 that torch tells apart, each with just the extensions that torch looks for.
LEVELS = {
    "default": ("-march=x86-64",),
    "avx2": ("-march=x86-64", "-mavx2", "-mfma"),
    "avx512": ("-march=x86-64", "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma"),
}
HAS_LEVELS = sys.platform == "linux" and platform.machine() == "x86_64"

_folders: dict[Path, None] = {}


class Recipe(NamedTuple):
    """What a library is built from: C source, and the -D flags that specialise it."""

    source: str
    defines: tuple[str, ...] = ()

    @staticmethod
    def of(source: str, macros: Mapping[str, object]) -> "Recipe":
        return Recipe(source, tuple(f"-D{name}={value}" for name, value in macros.items()))

    @property
    def key(self) -> str:
        return toolchain.digest(toolchain.code_digest(self.source), *self.defines)


def look_in(package: str) -> None:
    """Adds a package's folder of prebuilt libraries, if it has one, to those that are searched."""
    for place in getattr(sys.modules.get(package), "__path__", ()) if HAS_LEVELS else ():
        if os.access(folder := f"{place}/{FOLDER}/{torch.backends.cpu.get_cpu_capability().lower()}", os.R_OK):
            _folders[Path(folder)] = None


def check_tools() -> Hashable:
    """Where libraries come from: the folders of prebuilt ones, or else a compiler. Raises BuildError if neither."""
    return _in_use() or toolchain.find()


def start(recipe: Recipe, fallback: Recipe | None = None, rule: str | None = None) -> Callable[[], ctypes.CDLL]:
    """Starts to get a library, and returns a function that waits for it.

    Without a compiler, the library that was built ahead for `fallback` serves in its place. The user is told of
    a build if it is for a `rule`.
    """
    built = _prebuilt(recipe, folders := _in_use())
    if built is None and fallback and (general := _prebuilt(fallback, folders)) and not _has_compiler():
        built = general
    if built is not None:
        return lambda: built
    build = toolchain.start(*recipe, rule)
    return partial(_wait_or_advise, build) if folders else build.wait


def _wait_or_advise(build: toolchain.Build) -> ctypes.CDLL:
    try:
        return build.wait()
    except BuildError as error:
        advice = "`optdsl build --kernels --set NAME=VALUE` adds kernels for other options."
        raise BuildError(f"the kernels that were built ahead don't cover this step, and {error} {advice}") from None


def _has_compiler() -> bool:
    try:
        return bool(toolchain.find().command)
    except BuildError:
        return False


def _in_use() -> tuple[Path, ...]:
    """The folders of prebuilt libraries. None count if the user has asked for compiler flags of their own."""
    return () if os.environ.get("OPTDSL_CFLAGS") else tuple(_folders)


@cache
def _prebuilt(recipe: Recipe, folders: tuple[Path, ...]) -> ctypes.CDLL | None:
    return library_cache.open_any(entry for folder in folders for entry in library_cache.entries(recipe.key, folder))

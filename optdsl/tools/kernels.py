"""`optdsl build --kernels`: compiles the C kernels of a package ahead, for each level of x86-64."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch

from optdsl.diagnostics import listing
from optdsl.ir import Program
from optdsl.loading import class_of
from optdsl.runtime.backends.c import cache as library_cache
from optdsl.runtime.backends.c import libraries, toolchain
from optdsl.runtime.backends.c.libraries import Recipe
from optdsl.runtime.model.errors import BuildError
from optdsl.runtime.plan import fingerprint, routing
from optdsl.tools import console
from optdsl.tools.console import CommandError, UsageError
from optdsl.tools.oracle import set_sparse_grads
from optdsl.tools.trials import Options, calls_of, objection

_DTYPES = (torch.float32, torch.bfloat16)
# Options that torch's optimizers share, and that most runs set. Each takes another branch when it is on.
_SWITCHES = {"weight_decay": (0.0, 0.01), "momentum": (0.0, 0.9), "nesterov": (False, True)}
# One of each kind that has a library of its own: ranks up to 5, narrow and wide rows, and convolutions. Some are large
# enough for 8-bit state.
_SHAPES = (
    *((), (4,), (4096,), (40, 8), (8, 40), (8, 300), (256, 40), (40, 200), (16, 300)),
    *((2, 40, 8), (2, 8, 300), (2, 3, 5), (4, 4, 1, 1), (4, 4, 2, 2), (128, 64, 3, 3), (4, 4, 2, 2, 2)),
)
_NATIVE = "-march=native"


def find_compiler() -> toolchain.Toolchain:
    if not libraries.HAS_LEVELS:
        raise CommandError("--kernels builds for Linux on x86-64, and has to run there")
    try:
        found = toolchain.find()
    except BuildError as error:
        raise CommandError(f"--kernels needs a C compiler: {error}") from error
    if _NATIVE not in found.command:
        raise CommandError(f"--kernels needs gcc or clang: {found.identity}")
    return found


def recipes_of(program: Program, chosen: Options) -> set[Recipe]:
    """The libraries that steps ask for, with the usual options and with the `chosen` ones."""
    found = {fingerprint.recipe()}

    def note(recipe: Recipe, fallback: Recipe | None = None, rule: str | None = None) -> Callable[[], NoReturn]:
        found.add(recipe)
        return _fail

    with mock.patch.object(libraries, "start", note), mock.patch.object(routing, "warn_once"):
        for options, dtype in itertools.product([*_usual_options(program), chosen], _DTYPES):
            _rehearse(program, options, dtype)
    return found


def build(compiler: toolchain.Toolchain, packages: Mapping[Path, set[Recipe]]) -> None:
    """Leaves each package with just these libraries. Those that it has already are kept."""
    folders = {
        package / libraries.FOLDER / level: (_for_level(compiler, level), recipes)
        for package, recipes in packages.items()
        for level in libraries.LEVELS
    }
    jobs = [(folder, tools, recipe) for folder, (tools, recipes) in folders.items() for recipe in recipes]
    try:
        with (
            console.progress(f"compiling {len(jobs)} libraries"),
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
        ):
            kept = set(pool.map(lambda job: _library(*job), jobs))
    except BuildError as error:
        raise CommandError(str(error)) from error
    for outdated in {entry for folder in folders for entry in folder.glob(f"{'?' * 24}-*.so")} - kept:
        outdated.unlink()
    print(
        f"{console.paint('compiled', 'green')} {len(jobs)} libraries, for the levels {listing(list(libraries.LEVELS))}"
    )


def _fail() -> NoReturn:
    """Stands in for a build, so that the step goes on with torch's operations and compiles nothing."""
    raise BuildError("the kernels are only being listed")


def _usual_options(program: Program) -> Iterator[Options]:
    names = [option.name for option in program.arguments if option.name in _SWITCHES]
    yield {}
    for values in itertools.product(*map(_SWITCHES.__getitem__, names)):
        if not objection(program, options := dict(zip(names, values, strict=True))):
            yield options


def _rehearse(program: Program, options: Options, dtype: torch.dtype) -> None:
    own = {option.name: options[option.name] for option in program.options if option.name in options}
    if reason := objection(program, own):
        raise UsageError(reason)
    params = [torch.randn(shape, dtype=dtype) for shape in _SHAPES if not objection(program, own, shape)]
    for param in params:
        param.grad = torch.randn_like(param)
    if not params:
        return
    with warnings.catch_warnings(action="ignore"):
        try:
            optimizer: Any = class_of(program)(params, **options)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{program.name}: {error}") from error
        for _, method in calls_of(program, steps=2):
            getattr(optimizer, method or "step")()
        if program.accepts_sparse:
            set_sparse_grads(params, 0)
            optimizer.step()


def _for_level(compiler: toolchain.Toolchain, level: str) -> toolchain.Toolchain:
    words = (libraries.LEVELS[level] if word == _NATIVE else (word,) for word in compiler.command)
    return replace(compiler, command=(*itertools.chain(*words), "-s"))


def _library(folder: Path, compiler: toolchain.Toolchain, recipe: Recipe) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    compile_to = partial(toolchain.compile_to, compiler, recipe.defines, recipe.source)
    return next(library_cache.entries(recipe.key, folder), None) or library_cache.store(recipe.key, compile_to, folder)

"""Parses a name such as "ema[cautious[lion]]", and finds what it stands for."""

import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import optdsl
from optdsl import optim
from optdsl.common.nearest import folded, suggestion
from optdsl.creation.recipe import Recipe
from optdsl.creation.transformers_names import REFUSED, SERVED
from optdsl.runtime import GeneratedOptimizer


@cache
def catalogue() -> dict[str, type[GeneratedOptimizer]]:
    """The bundled optimizers, by the names of their specs: "adamw", "nor_muon" and so on."""
    specified = (each for each in _classes().values() if "rule" in vars(each))
    return dict(sorted((each.rule.package.rpartition(".")[2], each) for each in specified))


def resolve(name: str | os.PathLike[str], *, transformers_first: bool = False) -> Recipe:
    """What a name stands for. `transformers_first` settles a name, such as "adafactor", that has two meanings."""
    if isinstance(name, os.PathLike):
        return _of_spec(os.fspath(name))
    if not isinstance(name, str):
        raise TypeError(f"an optimizer's name must be text or a path, not {name!r}")
    name = name.strip()
    if name.endswith("]") and "[" in name and not os.path.isfile(name):
        outer, inner = _split(name)
        wrapper, recipe = _wrapper(outer), resolve(inner, transformers_first=transformers_first)
        return replace(recipe, name=f"{outer}[{recipe.name}]", cls=wrapper[recipe.cls])
    return _of_spec(name) if _is_path(name) else _of_word(name, transformers_first)


def _classes() -> dict[str, type[GeneratedOptimizer]]:
    """Our classes in `optdsl.optim`, including those that stand in for another library's."""
    named = ((name, getattr(optim, name)) for name in optim.__all__)
    return {name: each for name, each in named if isinstance(each, type) and issubclass(each, GeneratedOptimizer)}


def _is_path(name: str) -> bool:
    return name.lower().endswith(".opt") or "/" in name or os.sep in name


def _split(name: str) -> tuple[str, str]:
    """The outermost wrapper and what it wraps. A path may hold brackets, so one that names a file comes first."""
    splits = [(name[: each.start()].strip(), name[each.end() : -1]) for each in re.finditer(r"\[", name)]
    files = (each for each in splits if _is_path(each[0]) and os.path.isfile(os.path.expanduser(each[0])))
    return next(files, splits[0])


def _of_word(name: str, transformers_first: bool) -> Recipe:
    key = folded(name)
    if name in _classes() and _classes()[name] not in catalogue().values():  # "Lion8bit" is not quite "lion_8bit".
        return Recipe(name, _classes()[name])
    own = next((each for each, cls in catalogue().items() if key in (folded(each), folded(cls.__name__))), None)
    theirs = next((each for each in (*SERVED, *REFUSED) if folded(each) == key), None)
    if own and not (theirs and transformers_first):
        return Recipe(own, catalogue()[own])
    if theirs in REFUSED:
        reason, nearest = REFUSED[theirs]
        raise ValueError(f"optdsl can't serve transformers' {theirs!r}: {reason}. The nearest is {nearest}.")
    if theirs:
        return Recipe(theirs, _classes()[SERVED[theirs].optimizer], SERVED[theirs])
    for each, cls in _classes().items():
        if folded(each) == key:
            return Recipe(each, cls)
    if name.count("[") != name.count("]") or "[" in name:
        raise ValueError(f"{name!r} is not of the form 'wrapper[optimizer]': check its brackets")
    if key in map(folded, optdsl.wrappers.__all__):
        raise ValueError(f"{name!r} is a wrapper, and needs an optimizer to wrap, as in '{name}[adamw]'")
    raise ValueError(f"no optimizer is named {name!r}. {suggestion(name, [*SERVED, *catalogue()])}")


def _of_spec(path: str) -> Recipe:
    if not isinstance(loaded := _loaded(path), type):
        raise ValueError(f"{path!r} holds a wrapper, which needs an optimizer to wrap, as in '{path}[adamw]'")
    return Recipe(path, loaded)


def _wrapper(name: str) -> Any:
    if _is_path(name):
        if isinstance(loaded := _loaded(name), type):
            raise ValueError(f"{name!r} holds an optimizer, and only a wrapper takes brackets")
        return loaded
    for each in optdsl.wrappers.__all__:
        if folded(each) == folded(name):
            return getattr(optdsl.wrappers, each)
    raise ValueError(f"no wrapper is named {name!r}. {suggestion(name, optdsl.wrappers.__all__)}")


def _loaded(path: str) -> Any:
    if not (file := Path(path).expanduser()).is_file():
        raise FileNotFoundError(f"there is no spec at {path!r}, which is {file.absolute()}")
    return optdsl.load(file)

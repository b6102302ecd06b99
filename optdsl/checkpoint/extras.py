"""Saves and restores what a run has beside its model and its optimizer, such as a scheduler and a count of steps."""

import copy
import hashlib
import io
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from optdsl.checkpoint import schedulers
from optdsl.checkpoint.files import joined
from optdsl.checkpoint.layout import NOTE, OF_RANKS, Layout, listed
from optdsl.checkpoint.ranks import Ranks
from optdsl.checkpoint.weights import Weights
from optdsl.runtime.placements import any_on_a_mesh


def objects_in(extras: Mapping[str, Any]) -> list[str]:
    return [name for name, each in extras.items() if hasattr(each, "state_dict")]


def sections_of(extras: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    """What this rank saves. torch would keep only one rank's copy of a value, so one that differs gets its own key."""
    if wrong := [name for name in extras if name in (NOTE, OF_RANKS) or "." in name]:
        raise TypeError(f"{listed(wrong)} can't name a part of a checkpoint")
    modules = {name: Weights(each).named() for name, each in extras.items() if isinstance(each, Module)}
    values = {name: each for name, each in extras.items() if name not in modules}
    values |= {name: values[name].state_dict() for name in objects_in(values)}
    digests = {name: _digest(each) for name, each in values.items() if ranks.size > 1}
    first = ranks.meet(digests)[0]
    own = {name: values.pop(name) for name, digest in digests.items() if digest and digest != first.get(name)}
    return modules | values | ({OF_RANKS: {str(ranks.rank): own}} if own else {})


def _digest(value: Any) -> bytes | None:
    """A hash of a value, or None if it has shards, which the ranks save together."""
    if any_on_a_mesh(tree_leaves(value)):
        return None
    torch.save(tree_map_only(Tensor, Tensor.cpu, value), buffer := io.BytesIO())
    return hashlib.sha256(buffer.getbuffer()).digest()


def read_values(layout: Layout, objects: Mapping[str, Any]) -> dict[str, Any]:
    """The plain values. In a checkpoint of torch's, those are taken to be all extras that hold no arrays."""
    files, note = layout.files, layout.note

    def is_plain(name: str) -> bool:
        if note:
            return name not in note.objects
        key = layout.key_of(name)
        return not any(files.shape(each) for each in (key, *(joined(key, rest) for rest in files.under(key))))

    return {name: files.tree(layout.key_of(name)) for name in layout.extras() if name not in objects and is_plain(name)}


def read_modules(objects: Mapping[str, Any], layout: Layout) -> list[Callable[[], object]]:
    """Checks and reads the objects that are modules, and returns the functions that write their weights."""
    modules = {_key_of(name, layout): each for name, each in sorted(objects.items()) if isinstance(each, Module)}
    return [Weights(each).read(layout.files, key, layout.ranks) for key, each in modules.items()]


def restore_objects(objects: Mapping[str, Any], layout: Layout, undo: ExitStack) -> None:
    """Loads the objects that are no modules, and has `undo` put their old state back."""
    # An optimizer comes after its scheduler, and so has the last word on its rates.
    for name, target in sorted(objects.items(), key=lambda each: isinstance(each[1], Optimizer)):
        if not isinstance(target, Module):
            _restore(name, target, layout, undo)


def _restore(name: str, target: Any, layout: Layout, undo: ExitStack) -> None:
    if not hasattr(target, "load_state_dict"):
        raise TypeError(f"'{name}' has no load_state_dict(). Plain values need no argument: load() returns them")
    key, old = _key_of(name, layout), target.state_dict()
    if layout.loses_copies_of(name):
        message = f"each rank saved its own '{name}', but the number of ranks has changed, so all get rank 0's"
        warnings.warn(message, stacklevel=4)
    live = flatten_state_dict({key: old})[0]
    saved = layout.files.tree(key, lambda each: layout.files.read(each, live.get(each)))
    saved = saved if layout.note else _keyed_like(old, saved)
    undo.callback(target.load_state_dict, tree_map_only(Tensor, lambda each: each.detach().clone(), old))
    schedulers.fit(target, saved, layout.files, undo)
    target.load_state_dict(saved)


def _key_of(name: str, layout: Layout) -> str:
    if (key := layout.key_of(name)) not in layout.files:
        raise ValueError(f"the checkpoint has no '{name}'. Its extras are: {listed(layout.extras()) or 'none'}")
    return key


def _keyed_like(live: Any, saved: Any) -> Any:
    """Undoes what torch's flattening does to dicts, such as a `Counter` of milestones: their keys become strings."""
    if isinstance(live, list) and isinstance(saved, list) and len(live) == len(saved):
        return list(map(_keyed_like, live, saved))
    if not (isinstance(live, dict) and isinstance(saved, dict)):
        return saved
    (fitted := copy.copy(live)).clear()
    has_numbers = any(isinstance(key, int) for key in live)
    for name, value in saved.items():
        key = int(name) if has_numbers and str(name).lstrip("-").isdigit() else name
        fitted[key] = _keyed_like(live.get(key), value)
    return fitted

"""Has `dcp.load` read an optimizer's checkpoint as the files hold it, whatever keys and dtypes the live one has.

The keys of a flattened state dict are "state.<parameter>.<key>" and "param_groups.<parameter>.<key>".
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model.grouping import grouped
from optdsl.runtime.model.view import Shape
from optdsl.runtime.state.origin import RULE_KEY

# In a flattened state dict, each parameter of an optimizer of ours has such a key.
_FLAT_RULE_KEY = re.compile(rf"param_groups\.(.*)\.{re.escape(RULE_KEY)}")


class Vacant(dict[str, Any]):
    """Stands in a flattened state dict for a key that must stay there, though nothing is to be read for it.

    `dcp.load` hands back only the top-level keys that it was given, so `added` carries the entries for any others.
    """

    def __init__(self, added: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.added = added or {}


def by_prefix(keys: Iterable[str]) -> dict[str, list[str]]:
    """For each part of a key that ends before a dot, the rest of every key that starts with it."""
    split = (key.split(".") for key in keys)
    return grouped((".".join(parts[:at]), ".".join(parts[at:])) for parts in split for at in range(1, len(parts)))


def unflattened(section: dict[str, Any]) -> dict[str, Any]:
    """Undoes the flattening of a state that is a dict, as 8-bit state is."""
    return unflatten_state_dict(section, {key: tuple(key.split(".")) for key in section})


def set_up_planner(
    original: Callable[..., None], planner: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any
) -> None:
    if metadata is not None and isinstance(state_dict, dict):
        _Files(metadata, getattr(planner, "allow_partial_load", False)).fit_all(state_dict, "")
    original(planner, state_dict, metadata, *args, **kwargs)


def sharded_alike(shape: Shape, dtype: torch.dtype, current: Any, siblings: Iterable[Any]) -> Any:
    """The DTensor to shard a saved state like: `current`, another state of its parameter, or None to read it whole."""
    # A format may save integers with one more axis. Owned states come first, and are split in another way.
    sizes = (shape,) if dtype.to_real().is_floating_point else (shape, shape[:-1])
    models = (current, *reversed(list(siblings)))
    return next((each for each in models if dtensors.is_dtensor(each) and each.shape in sizes), None)


def _blank(shape: Shape, dtype: torch.dtype, current: Any, siblings: Iterable[Any]) -> Any:
    """A tensor to read a saved value into: `current` if that holds it without loss."""
    if isinstance(current, Tensor) and current.shape == shape:
        # FSDP1's sharded tensors can't be made again.
        is_opaque = type(current) is not Tensor and not dtensors.is_dtensor(current)
        if is_opaque or torch.promote_types(current.dtype, dtype) == current.dtype:
            return current
    return blank_like(sharded_alike(shape, dtype, current, siblings), shape, dtype)


def blank_like(model: Any, shape: Shape, dtype: torch.dtype, device: str | None = None) -> Any:
    """An unfilled tensor that is sharded as the DTensor `model` is. If that is None, it is whole and on the CPU."""
    if model is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    held = dtensors.local(model)
    part = torch.empty((*held.shape, *shape[model.ndim :]), dtype=dtype, device=device or held.device)
    return dtensors.placed_like(model, part, shape)


def path_of(path: Sequence[Any], rest: str) -> tuple[Any, ...]:
    """The keys and indices that the `rest` of a key was joined from, given those of the whole key."""
    tails = (tuple(path[at:]) for at in range(len(path)))
    return next((tail for tail in tails if ".".join(map(str, tail)) == rest), tuple(rest.split(".")))


class _Files:
    """What a checkpoint's files hold. A parameter or a group that they know nothing of is left for torch to refuse."""

    def __init__(self, metadata: Any, allows_partial_load: bool) -> None:
        self._stored, self._allows_partial_load = metadata.state_dict_metadata, allows_partial_load
        self._paths = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}

    @cached_property
    def _rests(self) -> dict[str, list[str]]:
        return by_prefix(self._stored)

    def fit_all(self, request: Any, prefix: str) -> None:
        """Rewrites in place each optimizer's state dict of ours that `request` holds, at any depth."""
        if isinstance(request, dict):
            groups = request.get("param_groups")
            if isinstance(groups, list) and isinstance(request.get("state"), dict):
                self._fit_nested(request["state"], groups, prefix)
            elif names := [found[1] for key in request if (found := _FLAT_RULE_KEY.fullmatch(str(key)))]:
                self._fit_flat(request, names, prefix)
            elif "step" in request and prefix:
                self._fit_forms(request, prefix)
        for key, value in request.items() if isinstance(request, dict) else enumerate(request):
            if isinstance(value, dict | list):
                self.fit_all(value, f"{prefix}{key}.")

    def _fit_forms(self, state: dict[str, Any], prefix: str) -> None:
        """Serves a parameter's state that comes without its group. Shards save 8-bit state as codes or as values."""
        for key, value in state.items():
            asks_for_codes = isinstance(value, dict) and value.keys() == {"codes", "scales"}
            if f"{prefix}{key}{'' if asks_for_codes else '.codes'}" in self._stored:
                state[key] = self._fitted(state, prefix[:-1])[key]

    def _fit_nested(self, state: dict[Any, Any], groups: list[Any], prefix: str) -> None:
        for number, group in enumerate(groups):
            at = f"{prefix}param_groups.{number}"
            if isinstance(group, dict) and RULE_KEY in group and at in self._rests:
                for name in group["params"]:
                    if (own := f"{prefix}state.{name}") in self._rests or not self._allows_partial_load:
                        state[name] = self._fitted(state.get(name, {}), own)
                fitted = self._fitted(group, at)
                group.clear()
                group.update(fitted)

    def _fit_flat(self, request: dict[str, Any], names: list[str], prefix: str) -> None:
        asked = by_prefix(key for key in request if isinstance(key, str))
        for name in (each for each in names if f"{prefix}param_groups.{each}" in self._rests):
            added: dict[str, Any] = {}
            for section in (f"state.{name}", f"param_groups.{name}"):
                old = {rest: request[f"{section}.{rest}"] for rest in asked.get(section, ())}
                new = self._leaves(old, prefix + section)
                request |= {f"{section}.{rest}": new.pop(rest, Vacant()) for rest in old}
                if new:
                    added[section] = unflattened(new)
            if added:
                carrier = f"param_groups.{name}.{RULE_KEY}"
                if not isinstance(request[carrier], Vacant):
                    added.setdefault(f"param_groups.{name}", {})[RULE_KEY] = None
                request |= added | {carrier: Vacant(added)}

    def _fitted(self, section: dict[str, Any], prefix: str) -> dict[str, Any]:
        old, paths = flatten_state_dict(section)
        new = self._leaves(old, prefix)
        stored = {rest: path_of(self._paths.get(f"{prefix}.{rest}", ()), rest) for rest in new}
        return unflatten_state_dict(new, stored | paths)

    def _leaves(self, old: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Something to read each value that is stored under `prefix` into, by the rest of its key."""
        new = {}
        for rest in self._rests.get(prefix, ()):
            stored, current = self._stored[f"{prefix}.{rest}"], old.get(rest)
            if isinstance(stored, TensorStorageMetadata):
                new[rest] = _blank(tuple(stored.size), stored.properties.dtype, current, old.values())
            else:
                new[rest] = None if isinstance(current, Tensor) else current
        return new

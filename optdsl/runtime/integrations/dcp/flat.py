"""Flattened state dicts, whose keys are "state.<parameter>.<key>" and "param_groups.<parameter>.<key>"."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch.distributed.checkpoint._nested_dict import unflatten_state_dict


class Vacant(dict[str, Any]):
    """Stands in a flattened state dict for a key that must stay there, though nothing is to be read for it.

    `dcp.load` hands back only the top-level keys that it was given, so `added` carries the entries for any others.
    """

    def __init__(self, added: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.added = added or {}


def by_prefix(keys: Iterable[str]) -> dict[str, list[str]]:
    """For each part of a key that ends before a dot, the rest of every key that starts with it."""
    found = defaultdict(list)
    for key in keys:
        parts = key.split(".")
        for at in range(1, len(parts)):
            found[".".join(parts[:at])].append(".".join(parts[at:]))
    return dict(found)


def nested(flat: Mapping[str, Any], groups: Iterable[Iterable[Collection[str]]]) -> dict[str, Any]:
    """The usual form of a flattened state dict. `groups` has the names of each parameter of each group."""
    entries = {key: value for key, value in flat.items() if not isinstance(value, Vacant)}
    for vacant in (each for each in flat.values() if isinstance(each, Vacant)):
        entries |= vacant.added
    rests, saved_groups = by_prefix(entries), []
    state: dict[str, Any] = {}

    def section(prefix: str) -> dict[str, Any]:
        return {rest: entries[f"{prefix}.{rest}"] for rest in rests.get(prefix, ())} | dict(entries.get(prefix, {}))

    for group in groups:
        names = [_saved_name(each, lambda name: bool(section(f"param_groups.{name}"))) for each in group]
        saved_groups.append((section(f"param_groups.{names[0]}") if names else {}) | {"params": names})
        state |= {name: unflattened(section(f"state.{name}")) for name in names}
    return {"state": state, "param_groups": saved_groups}


def _saved_name(names: Collection[str], is_saved: Callable[[str], bool]) -> str:
    """The name that a parameter was saved under. A tied one has several to choose from."""
    if (found := next(filter(is_saved, sorted(names)), None)) is None:
        raise KeyError(f"the checkpoint has no parameter {' or '.join(map(repr, sorted(names)))}")
    return found


def unflattened(section: dict[str, Any]) -> dict[str, Any]:
    """Undoes the flattening of a state that is a dict, as 8-bit state is."""
    return unflatten_state_dict(section, {key: tuple(key.split(".")) for key in section})

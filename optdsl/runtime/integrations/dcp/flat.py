"""Flattened state dicts, whose keys are "state.<parameter>.<key>" and "param_groups.<parameter>.<key>"."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any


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
    """The usual form, with every key that was saved. `groups` has the names of each parameter of each group."""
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
        state |= {name: _with_dicts(section(f"state.{name}")) for name in names}
    return {"state": state, "param_groups": saved_groups}


def _saved_name(names: Collection[str], is_saved: Callable[[str], bool]) -> str:
    """A shared parameter has several names, and is saved under one."""
    if (found := next(filter(is_saved, sorted(names)), None)) is None:
        raise KeyError(f"the checkpoint has no parameter {' or '.join(map(repr, sorted(names)))}")
    return found


def _with_dicts(section: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes the flattening of a state that is a dict, as 8-bit state is."""
    state: dict[str, Any] = {}
    for key, value in section.items():
        *outer, last = key.split(".")
        holder = state
        for name in outer:
            holder = holder.setdefault(name, {})
        holder[last] = value
    return state

"""A combined optimizer's `param_groups` and `state`. The parts keep their own, so the two can't drift apart."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import accumulate, chain, pairwise
from operator import is_
from typing import Any, TypeVar

from optdsl.runtime.combined.parts import Parts

Item = TypeVar("Item")


def cut(items: Sequence[Item], sizes: Sequence[int]) -> list[Sequence[Item]]:
    """Consecutive runs of `items`, with these sizes."""
    return [items[start:end] for start, end in pairwise([0, *accumulate(sizes)])]


def _are_same(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(some) == len(others) and all(map(is_, some, others))


class AllGroups:
    """Keeps one plain list of the parts' groups, and notices when the user has edited that list."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.shown: list[dict[str, Any]] = [group for part in parts for group in part.param_groups]
        self._last = self.shown.copy()

    def by_part(self, groups: Sequence[Item]) -> list[Sequence[Item]]:
        return cut(groups, [len(part.param_groups) for part in self._parts])

    def follow(self) -> None:
        """Passes an edit of the list on to the parts, and then shows the groups that they have now."""
        if not _are_same(self.shown, self._last):
            edited, self.shown[:] = self.shown.copy(), self._last
            self.replace(edited)
        if not _are_same(groups := [group for part in self._parts for group in part.param_groups], self._last):
            self.shown[:] = self._last = groups

    def replace(self, groups: Sequence[dict[str, Any]]) -> None:
        """Gives the parts new dicts for the same parameters. Any other change would leave a group without a rule."""
        live = [group["params"] for part in self._parts for group in part.param_groups]
        if len(groups) != len(live) or not all(map(_are_same, (group["params"] for group in groups), live)):
            raise RuntimeError(
                "a combined optimizer's groups belong to its parts, so none can be added, removed or moved through its "
                "param_groups: change those of one of optimizer.parts. DeepSpeed's ZeRO does this, and so can't take a "
                "combined optimizer: use DDP or FSDP2 (fully_shard)"
            )
        for part, own in zip(self._parts, self.by_part(groups), strict=True):
            part.param_groups[:] = own


class AllStates(MutableMapping[Any, Any]):
    """Maps each parameter to its state in the part that has it. Like torch's, it gives a new parameter an empty one."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def _table_of(self, key: Any) -> dict[Any, Any]:
        """The state that has this key, or is to get it. A key that is no parameter goes to the first part."""
        for part in self._parts:
            if key in part.state:
                return part.state
        owners = (x for x in self._parts for group in x.param_groups if id(key) in map(id, group["params"]))
        return next(owners, self._parts[0]).state

    def __getitem__(self, key: Any) -> Any:
        return self._table_of(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._table_of(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._table_of(key)[key]

    def __contains__(self, key: Any) -> bool:
        return any(key in part.state for part in self._parts)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(part.state for part in self._parts)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)

    # The inherited forms of these three would create the entry that they look for.

    def get(self, key: Any, default: Any = None) -> Any:
        return next((part.state[key] for part in self._parts if key in part.state), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return self._table_of(key).pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._table_of(key).setdefault(key, default)

    def replace(self, states: Mapping[Any, Any]) -> None:
        """Gives each part a new table, with its own entries of `states`."""
        entries = dict(states)
        for part in self._parts:
            params = (param for group in part.param_groups for param in group["params"])
            part.state = defaultdict(dict, {param: entries.pop(param) for param in params if param in entries})
        self._parts[0].state.update(entries)

    def copy(self) -> defaultdict[Any, Any]:
        return defaultdict(dict, self)

    def __reduce__(self) -> Any:
        """A copy or a pickle is torch's usual table, and not another view."""
        return self.copy().__reduce__()

    def __repr__(self) -> str:
        return repr(self.copy())

"""Gives an optimizer the groups that a checkpoint has, by the names of their parameters.

A program that starts again may leave out what is frozen by now, lack a group that it added midway, or list its groups
in another order. Its own groups keep their places, since its code may count on those, and any others follow them.
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_map_only

from optdsl.checkpoint import optimizers
from optdsl.checkpoint.files import joined
from optdsl.checkpoint.layout import Layout, listed
from optdsl.checkpoint.weights import Weights
from optdsl.runtime.integrations.unwrapping import parts_of
from optdsl.runtime.model.grouping import grouped
from optdsl.runtime.model.rounding import POSITIONS_KEY
from optdsl.runtime.state.groups import check_sizes
from optdsl.runtime.state.origin import PART_KEY
from optdsl.runtime.state.peers import SCHEDULER_KEYS

Group = dict[str, Any]
_KEPT = "keep_32bit"  # The setting that lists parameters by their labels, which are the groups' "param_names".


class Match(NamedTuple):
    """What the checkpoint has for one of the optimizer's groups."""

    saved: Group  # Its options, which are empty if the saved run had no such group.
    members: Group  # Its lists with an entry for each parameter. "params" has their keys in the saved state.
    source: int | None  # Its number in the checkpoint.
    former: int | None  # Its number in the optimizer, unless it has just been added.


def regroup(optimizer: Any, weights: Weights, layout: Layout, undo: ExitStack) -> list[Match]:
    """Moves and adds what the optimizer's groups need, and returns a match for each. `undo` takes that back."""
    live, key = list(optimizer.param_groups), joined(layout.optimizer, "param_groups")
    holders = {param: at for at, group in enumerate(live) for param in group["params"]}
    own_keys = {param: weights.names_of(param)[0] for param in holders}
    is_flat = joined(key, "0.params") not in layout.files and bool(layout.files.under(key))
    saved = _unflattened(key, holders, weights, layout) if is_flat else list(layout.files.tree(key))
    if any(isinstance(name, int) for group in saved for name in group["params"]):  # It is a plain `state_dict()`.
        check_sizes(live, saved)
        return [Match(each, {"params": list(map(str, each["params"]))}, at, at) for at, each in enumerate(saved)]

    members = [_members(group, weights, layout) for group in saved]
    homes = _homes(members, holders, live)
    keys = {param: name for each in members for param, name in each.items()}
    _refuse_strangers(live, {x: key for x, key in own_keys.items() if x not in keys}, homes, layout)
    labelled = {label: weights.params[key] for key, label in _labels(saved) if key in weights.params}
    labels = {param: label for label, param in labelled.items()} | dict(_labels(live))
    for group in (each for each in saved if _KEPT in each):  # The saved labels may have a wrapper's prefix.
        group[_KEPT] = tuple(labels[labelled[each]] if each in labelled else each for each in group[_KEPT])
    kept = {label for group in saved for label in group.get(_KEPT, ())}

    def fill(group: Group, params: list[Tensor]) -> None:
        if set(params) != set(group["params"]):
            if optimizer is not optimizers.inner(optimizer):
                raise ValueError("ZeroRedundancyOptimizer can't change its groups: give it those that were saved")
            change(group, "params", params, undo)
            if "param_names" in group:
                change(group, "param_names", [labels.get(x, weights.names_of(x)[0]) for x in params], undo)
            if group.get(_KEPT):  # The program could not name the parameters that it left out.
                joining = (labels[x] for x in params if x not in holders and labels.get(x) in kept)
                change(group, _KEPT, tuple(dict.fromkeys([*group[_KEPT], *joining])), undo)

    sources = {id(live[at]): number for at, number in homes.items()}
    siblings = {saved[number].get(PART_KEY): live[at] for at, number in homes.items()}
    for number in sorted(set(range(len(saved))) - set(homes.values())):
        if params := list(members[number]):
            holder = next((live[holders[x]] for x in params if x in holders), None)
            part = _part_with(optimizer, holder or siblings.get(saved[number].get(PART_KEY)), saved[number])
            fill(added := _add_group(part, holder, saved[number], undo), params)
            sources[id(added)] = number
    for at, group in enumerate(live):
        fill(group, [*(members[homes[at]] if at in homes else ()), *(x for x in group["params"] if x not in keys)])

    formers, matches = {id(group): at for at, group in enumerate(live)}, []
    for at, group in enumerate(optimizer.param_groups):
        names, source = [keys.get(x) or own_keys[x] for x in group["params"]], sources.get(id(group))
        lists = {"params": names}
        if labels:
            lists["param_names"] = [labels.get(*each) for each in zip(group["params"], names, strict=True)]
        options = {} if source is None else options_of(saved[source])
        matches.append(Match(options, lists, at if is_flat and options else source, formers.get(id(group))))
    if not is_flat:
        _keep_positions(optimizer, saved, matches)
    return matches


def change(group: Group, key: str, value: Any, undo: ExitStack) -> None:
    """Sets a key, and has `undo` put its old value back."""
    undo.callback(group.__setitem__, key, group.get(key))
    group[key] = value


def options_of(group: Group) -> Group:
    """A group without its lists that have an entry for each parameter."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names", POSITIONS_KEY)}


def _unflattened(key: str, holders: dict[Tensor, int], weights: Weights, layout: Layout) -> list[Group]:
    """The groups of a flattened checkpoint, which has options for each parameter. They follow the live ones."""
    names = (name for name in weights.params if joined(key, name) in layout.files)
    options = {name: options_of(layout.files.tree(joined(key, name))) for name in names}
    held = {name: holders[weights.params[name]] for name in options if weights.params[name] in holders}
    alike = {repr(options[name]): at for name, at in reversed(held.items())}
    texts = ((name, repr(each)) for name, each in options.items())
    found = grouped(((held.get(name, alike.get(text, len(holders))), text), name) for name, text in texts)
    return [options[found[each][0]] | {"params": found[each]} for each in sorted(found, key=lambda each: each[0])]


def _members(group: Group, weights: Weights, layout: Layout) -> dict[Tensor, str]:
    """A saved group's parameters, with their keys. A weight that this model lacks is another pipeline stage's."""
    absent = [name for name in group["params"] if name not in weights.params]
    if unknown := [name for name in absent if joined(layout.model, name) not in layout.files]:
        raise ValueError(f"the checkpoint's optimizer has {listed(unknown)}, which the model lacks")
    return {weights.params[name]: name for name in group["params"] if name in weights.params}


def _labels(groups: list[Group]) -> Iterator[tuple[Any, str]]:
    return (each for group in groups for each in zip(group["params"], group.get("param_names", ()), strict=False))


def _homes(members: list[dict[Tensor, str]], holders: dict[Tensor, int], live: list[Group]) -> dict[int, int]:
    """For each live group, the number of the first saved one that lies within it. Later ones were added midway."""
    homes: dict[int, int] = {}
    for number, params in enumerate(members):
        found = sorted({holders[x] for x in params if x in holders})
        if not params and number < len(live) and not live[number]["params"]:
            found = [number]
        if len(found) > 1 and not homes:
            raise ValueError(f"the checkpoint's group {number} is spread over the optimizer's groups {found}")
        if lost := [name for param, name in params.items() if param not in holders and param.requires_grad]:
            if found or not homes:
                raise ValueError(f"the checkpoint's group {number} has {listed(lost)}, which the optimizer lacks")
            message = f"the optimizer gets the checkpoint's group {number}, and so trains {listed(lost)} too"
            warnings.warn(message, stacklevel=4)
        if len(found) == 1:
            homes.setdefault(found[0], number)
    return homes


def _refuse_strangers(live: list[Group], unsaved: dict[Tensor, str], homes: dict[int, int], layout: Layout) -> None:
    """Refuses a parameter that the saved optimizer lacked, unless it was or is frozen, or its whole group is new."""
    were_frozen = set(layout.note.frozen if layout.note else ())
    for at, group in enumerate(live):
        new = {unsaved[x] for x in group["params"] if x.requires_grad and x in unsaved}
        if (at in homes or not homes) and (strangers := new - were_frozen):
            raise ValueError(f"the optimizer's group {at} has {listed(strangers)}, which the checkpoint's lacks")


def _part_with(optimizer: Any, group: Group | None, saved: Group) -> Any:
    """The part of a combined optimizer that has this group, or else the one with the saved group's number."""
    parts = parts_of(optimizer) or [optimizer]
    having = (part for part in parts if any(each is group for each in part.param_groups))
    return next(having, parts[min(saved.get(PART_KEY, 0), len(parts) - 1)])


def _add_group(part: Any, holder: Group | None, saved: Group, undo: ExitStack) -> Group:
    """Adds an empty group with the saved formats. Its other settings are those that its parameters have had so far."""
    like = holder or part.param_groups[0] | part.defaults
    options = {key: like[key] for key in like if key not in ("params", POSITIONS_KEY, *SCHEDULER_KEYS)}
    group: Group = tree_map_only(Tensor, lambda each: each.detach().clone(), options)
    group |= {key: saved[key] for key in optimizers.FORMATS if key in saved} | {"params": []}
    part.param_groups.append(group)
    undo.callback(part.param_groups.pop)
    return group


def _keep_positions(optimizer: Any, saved: list[Group], matches: list[Match]) -> None:
    """Has each parameter go on with the random bits of the position that it had in the saved optimizer."""
    ends, positions = Counter[int](), dict[str, list[int]]()
    for group in saved:
        start = ends[part := group.get(PART_KEY, 0)]
        ends[part] += len(group["params"])
        for name, position in zip(group["params"], group.get(POSITIONS_KEY) or count(start), strict=False):
            positions.setdefault(name, []).append(position)  # A group may list a tied weight twice.
    remaining = iter(matches)
    for part in parts_of(optimizer):
        own, start = [next(remaining) for _ in part.param_groups], 0
        taken = {at for each in own for name in each.members["params"] for at in positions.get(name, ())}
        free = (at for at in count() if at not in taken)
        for names, lists in ((each.members["params"], each.members) for each in own):
            found = tuple(positions[name].pop(0) if positions.get(name) else next(free) for name in names)
            if found != tuple(range(start, start := start + len(names))):
                lists[POSITIONS_KEY] = found

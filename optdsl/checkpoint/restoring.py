"""Matches a saved optimizer to the live one by the parameters' names, and loads it once every rank has accepted it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from optdsl.checkpoint import optimizers
from optdsl.checkpoint.files import Files, joined
from optdsl.checkpoint.layout import Layout, listed
from optdsl.checkpoint.ranks import Ranks
from optdsl.checkpoint.weights import Weights
from optdsl.runtime.base import BaseOptimizer
from optdsl.runtime.formats import format_of, weight_keys
from optdsl.runtime.integrations.dcp.reading import sharded_alike
from optdsl.runtime.integrations.unwrapping import ours_in, parts_of
from optdsl.runtime.state import peers
from optdsl.runtime.state.origin import RULE_KEY

Group = dict[str, Any]


def restore(optimizer: Any, weights: Weights, layout: Layout, ranks: Ranks, undo: ExitStack) -> None:
    """Loads the optimizer. `undo` takes back what its groups were told beforehand, if the load is refused."""
    files, prefix, live = layout.files, layout.optimizer, optimizer.param_groups
    groups = _groups(files, prefix, live, weights)
    if len(groups) != len(live):
        sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (live, groups))
        raise ValueError(
            f"the checkpoint's groups hold {saved_sizes} parameters, and this optimizer's {sizes}. "
            "Give it the groups that the saved one had, even those that were added later, or are frozen by now"
        )
    members: dict[str, Tensor] = {}
    for number, (group, saved, formats) in enumerate(zip(live, groups, optimizers.formats_of(optimizer), strict=True)):
        own = _matched(number, group, saved, weights, layout, undo)
        numbers = {id(param): at for at, param in enumerate(own.values(), len(members))}
        saved["params"] = [numbers[id(param)] for param in group["params"]]  # A group may list a tied weight twice.
        members |= own
        # A scheduler that the saved run did not have needs the keys that it has added.
        saved |= {key: group[key] for key in peers.SCHEDULER_KEYS if key in group and key not in saved}
        chosen = saved if layout.note else _formats_shown(own, weights, layout) if RULE_KEY in saved else {}
        for name, default in formats.items():
            if group.get(name, default) == default != chosen.get(name, default):
                _set(group, name, chosen[name], undo)
    section = joined(prefix, "state")
    states = (_state_of(optimizer, param, files, joined(section, key)) for key, param in members.items())
    state = {at: each for at, each in enumerate(states) if each}
    if not parts_of(optimizers.inner(optimizer)):
        _check_rule(optimizer, groups, state, layout)
    others = _others(files, prefix, ("state", "param_groups"))
    state |= _others(files, section, ranks.union([*members, *weights.params]))
    with _agreeing(optimizers.inner(optimizer), ranks):
        optimizer.load_state_dict(others | {"state": state, "param_groups": groups})


def _groups(files: Files, prefix: str, live: list[Group], weights: Weights) -> list[Group]:
    """The saved groups. A flattened checkpoint has options for each parameter instead, which are grouped again."""
    key = joined(prefix, "param_groups")
    if joined(key, "0.params") in files or not files.under(key):
        return list(files.tree(key))
    options = {name: files.tree(joined(key, name)) for name in weights.params if joined(key, name) in files}
    for each in options.values():
        each.pop("param_names", None)
    groups = []
    for group in live:
        names = [name for param in group["params"] for name in weights.names_of(param) if name in options]
        first = options[names[0]] if names else {key: group[key] for key in group if key != "param_names"}
        if others := [name for name in names if repr(options[name]) != repr(first)]:
            raise ValueError(f"'{names[0]}' and '{others[0]}' are in one group, but were saved with different options")
        groups.append(first | {"params": names})
    left = options.keys() - {name for group in groups for name in group["params"]}
    for name in (each for each in options if each in left):
        alike = (x for x in groups if repr(options[name] | {"params": x["params"]}) == repr(x))
        if (home := next(alike, None)) is None:
            groups.append(home := options[name] | {"params": []})
        home["params"] = [each for each in options if each == name or each in home["params"]]
    return groups


def _matched(
    number: int, group: Group, saved: Group, weights: Weights, layout: Layout, undo: ExitStack
) -> dict[str, Tensor]:
    """The group's parameters, each by its key in the saved state.

    The two groups may differ in frozen parameters, which many programs leave out. One that the live group lacks joins
    it, since the state may hold its average or its training weights.
    """
    keys, params = saved["params"], group["params"]
    if any(isinstance(key, int) for key in keys):  # The checkpoint holds a plain `state_dict()`.
        if len(keys) != len(params):
            raise ValueError(f"group {number} has {len(keys)} parameters in the checkpoint, and {len(params)} here")
        return dict(zip(map(str, keys), params, strict=True))
    listed_keys = set(keys)
    own = [next((x for x in names if x in listed_keys), names[0]) for names in map(weights.names_of, params)]
    members = dict(zip(own, params, strict=True))
    # A weight that the checkpoint has, and this rank's model lacks, belongs to another stage of a pipeline.
    elsewhere = {key for key in keys if key not in weights.params and joined(layout.model, key) in layout.files}
    absent = listed_keys - members.keys() - elsewhere
    were_frozen = set(layout.note.frozen if layout.note else ())
    if new := [x for x in members.keys() - listed_keys - were_frozen if members[x].requires_grad]:
        raise ValueError(f"the optimizer's group {number} has {listed(new)}, which the checkpoint's group lacks")
    if lost := absent.difference(weights.frozen):
        raise ValueError(f"the checkpoint's group {number} has {listed(lost)}, which the optimizer's group lacks")
    labels = dict(zip(keys, saved.pop("param_names", ()), strict=False))
    labels |= zip(own, group.get("param_names", ()), strict=False)
    if absent:  # The saved order is kept, because stochastic rounding draws its bits by position.
        own = [key for key in keys if key in members or key in absent] + [key for key in own if key not in listed_keys]
        members = {key: weights.params[key] for key in own}
        _set(group, "params", [members[key] for key in own], undo)
    if labels:
        saved["param_names"] = [labels.get(key, key) for key in own]
    if absent and "param_names" in group:
        _set(group, "param_names", saved["param_names"], undo)
    return members


def _set(group: Group, key: str, value: Any, undo: ExitStack) -> None:
    undo.callback(group.__setitem__, key, group.get(key))
    group[key] = value


def _state_of(optimizer: Any, param: Tensor, files: Files, prefix: str) -> Any:
    """One parameter's state. optdsl's optimizers take their own parts of whole states, and others need shards."""
    parts = parts_of(optimizer)
    # A subclass or a hook might keep the tensors, or write to them, so it gets real ones.
    is_plain = type(optimizer).load_state_dict is BaseOptimizer.load_state_dict
    is_lazy = is_plain and not any(each._optimizer_load_state_dict_pre_hooks for each in (optimizer, *parts))

    def read(key: str) -> Any:
        name, shape, like = key.removeprefix(f"{prefix}."), files.shape(key), None
        if shape and (not parts or name in weight_keys()):  # A format would copy all extra bits before it cut them.
            like = sharded_alike(shape, files.dtype(key), optimizer.state.get(param, {}).get(name), [param])
        return files.unread(key) if like is None and is_lazy else files.read(key, like)

    return files.tree(prefix, read)


def _others(files: Files, prefix: str, known: Iterable[str]) -> dict[Any, Any]:
    """What an optimizer or a hook has saved under `prefix`, beside the `known` keys."""
    taken = {joined(key, rest) for key in known for rest in ("", *files.under(joined(prefix, key)))}
    names = {str(files.path(prefix, rest)[0]) for rest in files.under(prefix) if prefix and rest not in taken}
    return {name: files.tree(joined(prefix, name)) for name in sorted(names)}


def _formats_shown(members: dict[str, Tensor], weights: Weights, layout: Layout) -> Group:
    """The `state_dtype` that optdsl's states show, in a checkpoint that has no record of that setting."""
    files = layout.files
    for name, param in members.items():
        weight, section = joined(layout.model, weights.names_of(param)[0]), joined(layout.optimizer, "state", name)
        keys = [joined(section, rest) for rest in files.under(section)]
        if any(key.endswith(".codes") for key in keys):
            return {"state_dtype": torch.int8}
        dtypes = {files.dtype(key) for key in keys if files.shape(key) == files.shape(weight) is not None}
        if dtypes and (narrow := (dtypes & {torch.bfloat16, torch.float16}) - {files.dtype(weight)}):
            return {"state_dtype": narrow.pop()}
    return {}


def _check_rule(optimizer: Any, groups: list[Group], state: dict[Any, Any], layout: Layout) -> None:
    """Refuses another rule's checkpoint for another library's optimizer, which would load anything."""
    own = optimizers.class_name(optimizer)
    for group in groups:
        if layout.note and layout.note.optimizer:
            saved, names = [layout.note.optimizer], {own}
        else:  # A derived spec goes by its base's name.
            saved = [group[RULE_KEY]] if RULE_KEY in group else peers.classes_that_saved(group)
            names = {each.__name__ for each in type(optimizers.inner(optimizer)).__mro__}
        if saved and names.isdisjoint(saved):
            raise ValueError(f"{own} can't continue this checkpoint, which is another optimizer's: {saved[0]} saved it")
    entries = (entry for each in state.values() for entry in each.items() if RULE_KEY in groups[0])
    if coded := {key for key, value in entries if not format_of(key, value).is_cast}:
        raise ValueError(f"{own} can't read {listed(coded)}, which optdsl has saved in a format of its own")


@contextmanager
def _agreeing(optimizer: Any, ranks: Ranks) -> Iterator[None]:
    """Has the ranks meet inside `load_state_dict`, after its last check and before its first write."""
    if (ours := ours_in(optimizer)) is None:  # Its checks have been made already.
        yield
        return

    def imports(saved: dict[str, Any]) -> Any:
        checked = type(ours)._optdsl_imports(ours, saved)
        ranks.meet()
        return checked

    vars(ours)["_optdsl_imports"] = imports
    try:
        yield
    finally:
        del vars(ours)["_optdsl_imports"]

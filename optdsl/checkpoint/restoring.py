"""Loads an optimizer whose groups have been matched, once every rank has accepted its checkpoint."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from optdsl.checkpoint import optimizers
from optdsl.checkpoint.files import Files, joined
from optdsl.checkpoint.groups import Group, Match, change, options_of
from optdsl.checkpoint.layout import Layout, listed
from optdsl.checkpoint.ranks import Ranks
from optdsl.checkpoint.weights import Weights
from optdsl.runtime.base import BaseOptimizer
from optdsl.runtime.formats import format_of, weight_keys
from optdsl.runtime.integrations.dcp.reading import sharded_alike
from optdsl.runtime.integrations.unwrapping import ours_in, parts_of
from optdsl.runtime.state import peers
from optdsl.runtime.state.origin import PART_KEY, RULE_KEY


def restore(optimizer: Any, matches: list[Match], weights: Weights, layout: Layout, undo: ExitStack) -> None:
    """Loads the optimizer. `undo` takes back what its groups were told beforehand, if the load is refused."""
    files, prefix, ranks, groups = layout.files, layout.optimizer, layout.ranks, list[Group]()
    members: dict[str, Tensor] = {}
    for group, match, formats in zip(optimizer.param_groups, matches, optimizers.formats_of(optimizer), strict=True):
        own = dict(zip(match.members["params"], group["params"], strict=True))
        numbers = {key: at for at, key in enumerate(own, len(members))}  # A group may list a tied weight twice.
        members |= own
        # A scheduler that the saved run did not have needs the keys that it has added.
        saved = {key: group[key] for key in peers.SCHEDULER_KEYS if key in group}
        saved |= match.saved or _as_if_added(optimizer, group, matches)
        groups.append(saved | match.members | {"params": [numbers[key] for key in match.members["params"]]})
        chosen = saved if layout.note else _formats_shown(own, weights, layout) if RULE_KEY in saved else {}
        for name in chosen.keys() & formats:
            is_idle = name == "min_8bit_size" and chosen.get("state_dtype") != torch.int8
            if group.get(name, formats[name]) == formats[name] != chosen[name] and not is_idle:
                change(group, name, chosen[name], undo)
    section = joined(prefix, "state")
    states = (_state_of(optimizer, param, files, joined(section, key)) for key, param in members.items())
    state = {at: each for at, each in enumerate(states) if each}
    if not parts_of(optimizers.inner(optimizer)):
        _check_rule(optimizer, groups, state, layout)
    others = _others(files, prefix, ("state", "param_groups"))
    state |= _others(files, section, ranks.union([*members, *weights.params]))
    with _agreeing(optimizers.inner(optimizer), ranks):
        optimizer.load_state_dict(others | {"state": state, "param_groups": groups})


def _as_if_added(optimizer: Any, group: Group, matches: list[Match]) -> Group:
    """The options of a group that the saved run lacked: its own, but for those that all groups have in common."""
    saved = {id(live): each.saved for live, each in zip(optimizer.param_groups, matches, strict=True) if each.saved}
    options = options_of(group)
    for part in parts_of(optimizer):
        rule, common = part._optdsl.rule, ["max_grad_norm"]
        if any(each is group for each in part.param_groups):
            common += [RULE_KEY, PART_KEY, *rule.first_modes, *(x.name for x in rule.shared if x.scope == "optimizer")]
        other = next((saved[id(each)] for each in part.param_groups if id(each) in saved), {})
        options |= {key: other[key] for key in common if key in other}
    return options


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

"""Fits a scheduler's saved state to the groups that its optimizer has now, and gives those their rates."""

import weakref
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from optdsl.checkpoint.files import Files
from optdsl.checkpoint.groups import Group, Match, change
from optdsl.checkpoint.optimizers import is_a, unwrapped
from optdsl.runtime.state.peers import SCHEDULER_KEYS

_SCHEDULED = {"lr", "momentum", "betas", *SCHEDULER_KEYS}
# The lists in which torch's schedulers, and timm's, have an entry for each group.
_BY_GROUP = (
    *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"),
    *("base_values", "warmup_steps"),
)
# For each optimizer, the checkpoint that it was last loaded from, and its matches. Its scheduler may come later.
_loaded: weakref.WeakKeyDictionary[Any, tuple[object, list[Match]]] = weakref.WeakKeyDictionary()


def expect(optimizer: Any, files: Files, matches: list[Match], undo: ExitStack) -> None:
    """Notes how the groups of an optimizer have been matched, for any scheduler of it."""
    undo.callback(_loaded.__setitem__, optimizer, _loaded.get(optimizer, (None, [])))
    _loaded[optimizer] = files.identity, matches


def fit(target: Any, state: dict[str, Any], files: Files, undo: ExitStack) -> None:
    """Prepares for `target.load_state_dict(state)`. It does nothing for an object that is no scheduler."""
    scheduler = target.scheduler if is_a(target, "AcceleratedScheduler") else target
    if not (isinstance(state, dict) and state.keys() & _BY_GROUP and hasattr(scheduler, "optimizer")):
        return
    groups = (optimizer := unwrapped(scheduler.optimizer)).param_groups
    identity, matches = _loaded.get(optimizer, (None, []))
    if identity == files.identity and len(matches) == len(groups):
        _arrange(scheduler, state, matches, undo)
        rates = [each.saved for each in matches]
    elif len(rates := [{"lr": each} for each in state.get("_last_lr", ())]) not in (0, len(groups)):
        raise ValueError("the scheduler's optimizer doesn't have the saved one's groups: pass the model and it too")
    # The scheduler's constructor has overwritten the rates, and some schedulers compute each from the last.
    shares = (each["lr"] / each["initial_lr"] for each in rates if each.get("initial_lr"))
    share = float(next(shares, 1))
    for group, saved in zip(groups, rates, strict=False):
        if not saved and "initial_lr" in group:  # A new group joins the schedule where the others are.
            saved = {"lr": share * float(group["initial_lr"])}
        for key in group.keys() & saved.keys() & _SCHEDULED:
            _set(group, key, saved[key], undo)


def _arrange(scheduler: Any, state: dict[str, Any], matches: list[Match], undo: ExitStack) -> None:
    for inner, inner_state in zip(getattr(scheduler, "_schedulers", ()), state.get("_schedulers", ()), strict=False):
        _arrange(inner, inner_state, matches, undo)
    for key in (each for each in _BY_GROUP if isinstance(state.get(each), list)):
        own = getattr(scheduler, key, [])
        if own and len(own) != len(matches):  # The scheduler was built before groups were added.
            if key == "lr_lambdas" and len(set(map(id, own))) > 1:
                raise ValueError("the scheduler has no function for a group that the checkpoint adds: build it later")
            own = [own[min(each.former or 0, len(own) - 1)] for each in matches]
        if key == "lr_lambdas":  # The functions themselves are never saved.
            change(vars(scheduler), key, own, undo)
            own = [None] * len(own)
        # A scheduler may have no entry for a group that the saved run added after building it.
        entries = (
            own[at : at + 1] if each.source is None else state[key][each.source : each.source + 1]
            for at, each in enumerate(matches)
        )
        state[key] = [each for entry in entries for each in entry]


def _set(group: Group, key: str, value: Any, undo: ExitStack) -> None:
    if isinstance(old := group[key], Tensor):
        undo.callback(old.detach().copy_, old.detach().clone())
        old.detach().fill_(value)
    else:
        change(group, key, value, undo)

"""Gives an optimizer's state the form that torch's distributed checkpoints have, in which names replace numbers."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from optdsl.checkpoint.ranks import Ranks
from optdsl.checkpoint.weights import Weights
from optdsl.runtime.integrations.unwrapping import ours_in, parts_of
from optdsl.runtime.model.settings import defaults_for
from optdsl.runtime.state import saving
from optdsl.runtime.state.store import StateStore
from optdsl.runtime.steps.consolidation import Consolidated

# The settings that `state_dict()` leaves out, though they change the results. The others describe the machine.
FORMATS = ("state_dtype", "exact_weights", "min_8bit_size", "keep_32bit")


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside accelerate's and Lightning's wrappers."""
    while is_a(optimizer, "AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"):
        optimizer = optimizer.optimizer
    if type(optimizer).__module__.startswith("deepspeed.") and hasattr(optimizer, "optimizer"):
        raise TypeError("DeepSpeed keeps the optimizer's state in a form of its own: use its save_checkpoint()")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"the optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}. "
            "optdsl.combine makes one of several"
        )
    return optimizer


def is_a(optimizer: Any, *classes: str) -> bool:
    """`isinstance` by name, for classes that are slow to import or may not be installed."""
    return any(each.__name__ in classes for each in type(optimizer).__mro__)


def inner(optimizer: Any) -> Any:
    """The optimizer that has the rule, which is another only under `ZeroRedundancyOptimizer`."""
    return optimizer.optim if is_a(optimizer, "ZeroRedundancyOptimizer") else optimizer


def class_name(optimizer: Any) -> str:
    """The class of another library's optimizer, where a subclass of one of torch's counts as that."""
    if parts_of(optimizer := inner(optimizer)):
        return ""
    torchs = (x for x in type(optimizer).__mro__ if x.__module__.startswith("torch.optim.") and x is not Optimizer)
    return next(torchs, type(optimizer)).__name__


def formats_of(optimizer: Any) -> list[dict[str, Any]]:
    """For each group, its settings of `FORMATS` with their defaults. A spec may hide one with an option of its own."""
    if not (parts := parts_of(inner(optimizer))):
        return [{} for _ in optimizer.param_groups]
    found = []
    for part in parts:
        defaults, size = defaults_for(part._optdsl.rule, "live"), "min_8bit_size"
        if size in defaults and (argument := inspect.signature(type(part)).parameters.get(size)):
            defaults = {**defaults, size: argument.default}  # bitsandbytes' classes have their own.
        found += [{name: defaults[name] for name in FORMATS if name in defaults}] * len(part.param_groups)
    return found


def sections_of(optimizer: Any, weights: Weights, ranks: Ranks) -> dict[str, Any]:
    """What this rank saves of an optimizer."""
    names = [[weights.names_of(param)[0] for param in group["params"]] for group in optimizer.param_groups]
    is_alike = len(set(ranks.meet(repr(names)))) == 1
    if (saved := _state_dict(optimizer, ranks)) is None:
        return {}
    keys = (key for group in saved["param_groups"] for key in group["params"])
    named = dict(zip(keys, (name for group in names for name in group), strict=True))
    state = {named.get(key, key): each for key, each in saved["state"].items() if key not in named or each}
    groups = [
        group | {name: live[name] for name in formats if name in live} | {"params": members}
        for group, live, formats, members in zip(
            saved["param_groups"], optimizer.param_groups, formats_of(optimizer), names, strict=True
        )
    ]
    if is_alike:
        return {"optimizer": saved | {"state": state, "param_groups": groups}}
    # The ranks of a pipeline have different groups, so each parameter gets a copy of its options, as in torch.
    options = {name: {key: x[key] for key in x if key != "params"} for x in groups for name in x["params"]}
    flat = {"state": state, "param_groups": options}
    return {f"optimizer.{kind}.{name}": each for kind, section in flat.items() for name, each in section.items()}


def _state_dict(optimizer: Any, ranks: Ranks) -> Any:
    """The optimizer's checkpoint, or None on a rank that has nothing to write."""
    if optimizer is not inner(optimizer):
        optimizer.consolidate_state_dict(to=0)
        return optimizer.state_dict() if optimizer.rank == 0 else None
    if ranks.size == 1 or (ours := ours_in(optimizer)) is None:
        return optimizer.state_dict()
    for part in parts_of(ours):
        part._optdsl_prepare_to_save()
    ranks.meet()
    with ExitStack() as stack:
        for part in parts_of(ours):
            stack.enter_context(_dealt_out(part))
        # The user's own hooks may fail, and after them the owners of DTensors' matrices send their state.
        stack.enter_context(ours.register_state_dict_pre_hook(lambda _: ranks.meet()))
        return optimizer.state_dict()


@contextmanager
def _dealt_out(part: Any) -> Iterator[None]:
    """Has `state_dict()` give each rank only a share of the states that replicas have split among them."""
    executor = part._optdsl
    rule, store, before = executor.rule, executor.store(part.state), executor.plans.consolidated
    shares = _Shares(rule, None, executor.owners.process_group)
    spread = saving.spread_states(rule, part.param_groups, store)
    saving.require_holders(spread, store, "optdsl.checkpoint.save() to gather", is_patient=True)
    shares.gather(spread, store)
    executor.plans.consolidated = shares if spread else before
    try:
        yield
    finally:
        executor.plans.consolidated = before


class _Shares(Consolidated):
    """Each spread state whole on one rank, which writes it. The others have its outline on the meta device."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._wholes: dict[Tensor, dict[str, Any]] = {}
        self._bytes: dict[Any, list[int]] = {}  # By process group, what each rank has been given.

    def gather(self, spread: Sequence[saving.Spread], store: StateStore) -> None:
        for each in spread:
            whole = each.gathered(store.visible[each.param][each.state.name])
            ranks = store.owners.replicas_of(each.param, each.group)
            given = self._bytes.setdefault(ranks, [0] * ranks.size())
            given[keeper := given.index(min(given))] += sum(x.nbytes for x in tree_leaves(whole))
            if keeper != ranks.rank():
                whole = tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), whole)
            self._wholes.setdefault(each.param, {})[each.state.name] = whole

    def wholes(self, *_: Any) -> saving.Wholes:
        return self._wholes

"""The adapter for torch's `ZeroRedundancyOptimizer`, which builds an optimizer for each rank's share of the model."""

import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from optdsl.runtime.distributed.attendance import require_every_rank
from optdsl.runtime.integrations.adapters.base import Adapter, Rehearse, Run, params_of, refuse_if_reads_gradients
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.call import Partition
from optdsl.runtime.state import origin
from optdsl.runtime.state.groups import check_sizes

# The optimizers that an outer one may yet take over, each under the function that gives it an adapter.
_watched: weakref.WeakValueDictionary[Callable[[Any, Adapter], None], Any] = weakref.WeakValueDictionary()


def watch(optimizer: Optimizer, adopt: Callable[[Any, Adapter], None]) -> None:
    """Has `adopt` called if `optimizer`, which is under construction, becomes the `optim` of an outer one."""
    if module := sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer"):
        _watched[adopt] = optimizer
        _follow_assignments(module.ZeroRedundancyOptimizer)


@cache
def _follow_assignments(cls: Any) -> None:
    def assign(outer: Any, name: str, value: Any) -> None:
        original(outer, name, value)
        if name == "optim":  # The value may be a wrapper, which shows the groups of the optimizers inside it.
            for adopt, optimizer in list(_watched.items()):
                if _group_ids(optimizer) & _group_ids(value):
                    adopt(optimizer, _ZeroRedundancy(outer, optimizer._optdsl.rule))

    original, cls.__setattr__ = cls.__setattr__, assign


def _group_ids(optimizer: Any) -> set[int]:
    return set(map(id, getattr(optimizer, "param_groups", ())))


class _ZeroRedundancy(Adapter):
    updates_model, needs_one_rule = True, "ZeroRedundancyOptimizer"

    def __init__(self, outer: Any, rule: Rule) -> None:
        self._outer, self._rule, held = weakref.proxy(outer), rule, weakref.ref(outer)
        self.partition = Partition(outer.process_group, is_flat=False, device=outer._default_device)
        # torch puts each saved state straight in the local optimizer, unchecked, before it runs any loading hook.
        outer.load_state_dict = lambda state_dict: _load(held(), state_dict)
        outer.register_state_dict_post_hook(partial(_name_the_rule, rule))

    def method(self, optimizer: Optimizer, name: str, moves_weights: bool, run: Run) -> None:
        """Does what the outer optimizer does around a step: copies the groups in and out, and sends the weights."""
        outer = self._outer
        if outer.world_size > 1:
            refuse_if_reads_gradients(self._rule, name, "ZeroRedundancyOptimizer")
        if moves_weights:
            require_every_rank([outer.process_group], f"{name}()", "each rank has the state of only some parameters")
        outer._sync_param_groups(outer.param_groups, optimizer.param_groups)
        run()
        outer._sync_param_groups(optimizer.param_groups, outer.param_groups)
        if moves_weights:
            outer._sync_params()

    def eval_weights(self, optimizer: Optimizer, rehearse: Rehearse) -> dict[Tensor, Tensor]:
        """Gives every rank the values of the whole model, each sent by the rank that has its state."""
        outer: Any = self._outer
        groups = list(map(dict, optimizer.param_groups))
        if outer.world_size > 1:
            refuse_if_reads_gradients(self._rule, "eval", "ZeroRedundancyOptimizer")
        require_every_rank([outer.process_group], "eval_weights()", "each rank has the state of only some parameters")
        outer._sync_param_groups(outer.param_groups, groups)
        own, values = rehearse(groups), {}
        for param in dict.fromkeys(params_of(outer)):
            dense = own[param].contiguous() if param in own else param.new_empty(param.shape)
            dist.broadcast(dense, group=outer.process_group, group_src=outer._param_to_rank[param])
            values[param] = dense
        return values


def _name_the_rule(rule: Rule, outer: Any, saved: dict[str, Any]) -> None:
    for group in saved["param_groups"]:
        group[origin.RULE_KEY] = origin.name_of(rule)


def _load(outer: Any, saved: dict[str, Any]) -> None:
    """Loads this rank's share into the local optimizer, with all its checks, and then its groups into the outer one."""
    local, groups = outer.optim, saved["param_groups"]
    check_sizes(outer.param_groups, groups)
    keys = [key for group in groups for key in group["params"]]
    shares = [[keys[outer._param_to_index[param]] for param in group["params"]] for group in local.param_groups]
    elsewhere = set(keys).difference(*shares)
    outer._sync_param_groups(outer.param_groups, local.param_groups)
    local.load_state_dict(
        {
            "state": {key: state for key, state in saved["state"].items() if key not in elsewhere},
            "param_groups": [group | {"params": share} for group, share in zip(groups, shares, strict=True)],
        }
    )
    loaded = [own | {"params": group["params"]} for own, group in zip(local.param_groups, groups, strict=True)]
    type(outer).load_state_dict(outer, {**saved, "state": {}, "param_groups": loaded})

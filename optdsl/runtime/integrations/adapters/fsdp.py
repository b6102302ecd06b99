"""The adapters for FSDP, which keeps the root module's gathered weights after a forward pass.

The next forward pass would use those although the shards have changed, so they are dropped before any write.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optdsl.runtime.integrations.adapters.base import Adapter, Rehearse, instances_of, params_of
from optdsl.runtime.placements import any_on_a_mesh
from optdsl.runtime.plan.call import Partition


def find(optimizer: Optimizer) -> Adapter | None:
    params = params_of(optimizer)
    if any(map(is_from_fsdp1, params)):
        return _FSDP1(set(map(id, params)))
    return _FSDP2() if any_on_a_mesh(params) else None


def is_from_fsdp1(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


class _FSDP2(Adapter):
    def holds_gradients(self, optimizer: Optimizer) -> bool:
        def has_some(unit: Any) -> bool:
            # A pass that doesn't reduce leaves gradients on the gathered parameters, or under HSDP in a buffer.
            gathered = (getattr(each, "_unsharded_param", None) for each in unit.fsdp_params)
            held = [unit._partial_reduce_output, *(each.unsharded_accumulated_grad for each in unit.fsdp_params)]
            return any(each is not None for each in (*held, *(getattr(each, "grad", None) for each in gathered)))

        return bool(_units_where(has_some, optimizer))

    def drop_gathered_weights(self, optimizer: Optimizer) -> None:
        for unit in _units_where(lambda unit: not unit.is_sharded, optimizer):
            unit.reshard()


def _units_where(holds: Callable[[Any], bool], optimizer: Optimizer) -> list[Any]:
    """FSDP2's units that hold parameters of this optimizer, and that pass a test."""
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    units = [unit for state in list(registry.values()) for unit in _units_of(state()) if holds(unit)]
    ours = set(map(id, params_of(optimizer))) if units else set()
    return [unit for unit in units if any(id(each.sharded_param) in ours for each in unit.fsdp_params)]


def _units_of(state: Any) -> list[Any]:
    """The sets of parameters that a module gathers together. In torch 2.11 a module has at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return list(filter(None, [getattr(state, "_fsdp_param_group", None)]))


class _FSDP1(Adapter):
    def __init__(self, param_ids: set[int]) -> None:
        # FSDP1 marks a parameter, but neither links it to its handle nor keeps a registry of handles.
        self._handles = weakref.WeakSet(
            each
            for each in instances_of("torch.distributed.fsdp._flat_param", "FlatParamHandle")
            if each.uses_sharded_strategy
            and param_ids & {*map(id, [each.flat_param, *(each.flat_param._params or ())])}
        )
        self.partition = Partition(next((each.process_group for each in self._handles), None), is_flat=True)

    def eval_weights(self, optimizer: Optimizer, rehearse: Rehearse) -> dict[Tensor, Tensor]:
        if any(each._skipped_use_sharded_views or not each.is_sharded(each.flat_param) for each in self._handles):
            raise RuntimeError(
                "eval_weights() needs this rank's shards, but FSDP1 has put whole weights in their place: call it "
                "after the step and outside summon_full_params(), or use FSDP2 (fully_shard)"
            )
        return rehearse(optimizer.param_groups)

    def drop_gathered_weights(self, optimizer: Optimizer) -> None:
        for handle in self._handles:
            # The first forward pass creates the buffer, and `summon_full_params` makes it the parameter for a while.
            is_apart = hasattr(handle.flat_param, "_full_param_padded") and handle.is_sharded(handle.flat_param)
            if is_apart and not handle.needs_unshard():
                handle._free_unsharded_flat_param()

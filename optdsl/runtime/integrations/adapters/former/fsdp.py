"""FSDP keeps the root module's gathered weights after a forward pass, for a backward pass that may never come.

The next forward pass would use them although the shards have changed, so they are dropped before any write.
"""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.execute import Partition
from optdsl.runtime.integrations.adapters.former.base import Adapter
from optdsl.runtime.integrations.adapters.former.search import instances_of
from optdsl.runtime.plan.shapes import is_from_fsdp1


class _Gathering(Adapter, ABC):
    def around_step(self, optimizer: Any) -> AbstractContextManager[object]:
        self._drop_gathered_weights(optimizer)
        return nullcontext()

    def around_method(self, optimizer: Any, name: str, moves_weights: bool) -> AbstractContextManager[object]:
        if moves_weights:
            self._drop_gathered_weights(optimizer)
        return super().around_method(optimizer, name, moves_weights)

    @abstractmethod
    def _drop_gathered_weights(self, optimizer: Any) -> None:
        """Those of this optimizer's parameters. It needs no other rank."""


class FSDP2(_Gathering):
    @classmethod
    def find(cls, optimizer: Any, params: Sequence[Tensor]) -> Adapter | None:
        return cls() if "torch.distributed.fsdp" in sys.modules and any(map(dtensors.is_dtensor, params)) else None

    def holds_gradients(self, optimizer: Any) -> bool:
        """Passes that don't reduce leave them on the gathered parameters, or under HSDP in a buffer of the unit's."""

        def has_some(unit: Any) -> bool:
            gathered = (getattr(each, "_unsharded_param", None) for each in unit.fsdp_params)
            held = [unit._partial_reduce_output, *(each.unsharded_accumulated_grad for each in unit.fsdp_params)]
            return any(each is not None for each in (*held, *(getattr(each, "grad", None) for each in gathered)))

        return bool(_units_where(has_some, optimizer))

    def _drop_gathered_weights(self, optimizer: Any) -> None:
        for unit in _units_where(lambda unit: not unit.is_sharded, optimizer):
            unit.reshard()


def _units_where(holds: Callable[[Any], bool], optimizer: Any) -> list[Any]:
    """FSDP2's units that hold parameters of this optimizer, and for which a test holds."""
    states = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping.values())
    units = [unit for state in states for unit in _units_of(state()) if holds(unit)]
    ours = {id(param) for group in optimizer.param_groups for param in group["params"]} if units else set()
    return [unit for unit in units if any(id(each.sharded_param) in ours for each in unit.fsdp_params)]


def _units_of(state: Any) -> list[Any]:
    """The sets of parameters that a module gathers together. Older releases of torch have at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return list(filter(None, [getattr(state, "_fsdp_param_group", None)]))


class FSDP1(_Gathering):
    def __init__(self, handles: Sequence[Any]) -> None:
        self._handles = weakref.WeakSet(each for each in handles if each.uses_sharded_strategy)
        self.partition = Partition(next((each.process_group for each in self._handles), None), is_flat=True)

    @classmethod
    def find(cls, optimizer: Any, params: Sequence[Tensor]) -> Adapter | None:
        if not any(map(is_from_fsdp1, params)):
            return None
        ours, handles = (
            set(map(id, params)),
            instances_of(sys.modules["torch.distributed.fsdp._flat_param"].FlatParamHandle),
        )
        return cls(
            [
                each
                for each in handles
                if not ours.isdisjoint(map(id, [each.flat_param, *(each.flat_param._params or ())]))
            ]
        )

    def _drop_gathered_weights(self, optimizer: Any) -> None:
        for handle in self._handles:
            # The first forward pass creates the buffer, and `summon_full_params` makes it the parameter for a while.
            is_apart = hasattr(handle.flat_param, "_full_param_padded") and handle.is_sharded(handle.flat_param)
            if is_apart and not handle.needs_unshard():
                handle._free_unsharded_flat_param()

"""torch's `ZeroRedundancyOptimizer` builds an optimizer on each rank, for that rank's share of the parameters."""

import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from optdsl.runtime.distributed.attendance import require_every_rank
from optdsl.runtime.execute import Partition
from optdsl.runtime.integrations.adapters.former import zero_checkpoints
from optdsl.runtime.integrations.adapters.former.base import Adapter, refuse_if_reads_gradients

_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"


class ZeroRedundancy(Adapter):
    def __init__(self, outer: Any) -> None:
        self._outer = weakref.proxy(outer)
        self.partition = Partition(outer.process_group, is_flat=False, device=outer._default_device)
        zero_checkpoints.install(outer)

    @classmethod
    def constructing(cls) -> Adapter | None:
        """For an optimizer that is under construction. Only the call stack shows who is building it."""
        for frame, _ in traceback.walk_stack(sys._getframe()) if _MODULE in sys.modules else ():
            if frame.f_globals.get("__name__") == _MODULE and frame.f_code.co_name == "_init_local_optimizer":
                return cls(frame.f_locals["self"])
        return None

    @contextmanager
    def around_method(self, optimizer: Any, name: str, moves_weights: bool) -> Iterator[None]:
        """Does what the outer optimizer does around a step: copies the groups in and out, and sends the weights."""
        outer = self._outer
        if outer.world_size > 1:
            refuse_if_reads_gradients(optimizer, name, "ZeroRedundancyOptimizer")
        if moves_weights:
            require_every_rank([outer.process_group], f"{name}()", "each rank has the state of only some parameters")
        outer._sync_param_groups(outer.param_groups, optimizer.param_groups)
        yield
        outer._sync_param_groups(optimizer.param_groups, outer.param_groups)
        if moves_weights:
            outer._sync_params()

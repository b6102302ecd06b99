"""Checks that the ranks can gather what a trace needs, before any of them enters a collective."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from optdsl.runtime.distributed.attendance import has_ranks, require_every_rank
from optdsl.runtime.model.options import unread_options
from optdsl.runtime.placements import any_on_a_mesh
from optdsl.tracing.members import Member, Part


def refuse_partitions(parts: Sequence[Part]) -> None:
    """Refuses to take totals or a norm over parameters of which this rank's optimizer has only some."""
    for part in parts if has_ranks() else ():
        asks = part.rule.partitions
        is_asked = asks and any(asks(unread_options(part.rule, each)) for each in part.groups)
        is_flat = is_asked and not any_on_a_mesh(each.param for each in part.members)
        if is_flat or part.optimizer._optdsl_adapters.has_partition(part.optimizer):
            raise RuntimeError(
                "trace() needs a total or a norm over the whole model, but FSDP1, DeepSpeed or ZeroRedundancyOptimizer "
                "has given this optimizer only a part of it: trace under DDP or FSDP2 (fully_shard), or in one process"
            )


def meet(traced: Member, read: Sequence[Member], measured: Sequence[Member]) -> None:
    """Returns once all ranks that share these parameters are about to gather the same tensors.

    All of those that are `read` is needed, and of the `measured` only the gradients.
    """
    wanted: dict[Any, list[object]] = {}
    for each in (*read, *(x for x in measured if any_on_a_mesh([x.param]))):
        for group in each.spread_over:
            facts = tuple(each.param.shape), each.param.grad is None, [state.name for state in each.states]
            wanted.setdefault(group, []).append((each is traced and each.label, facts))
    require_every_rank(wanted, "trace()", "the parameter or its state is gathered from all of them")
    for group, own in wanted.items():
        if dist.get_backend(group) != "fake":
            dist.all_gather_object(everyones := [own] * group.size(), own, group)
            if any(each != own for each in everyones):
                raise RuntimeError("every rank must trace the same parameter, and have gradients for the same ones")

"""A library is found from what it does to the optimizer, and an optimizer that none has touched searches for none."""

import gc

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from optdsl.optim import SGD
from optdsl.wrappers import EMA
from tests.distributed.test_adapters import loss_of
from tests.distributed.test_wrappers import model
from tests.distributed.world import MESHES, on_ranks


@pytest.mark.parametrize("way", ["plain", "DDP", "FSDP2", "ZeroRedundancyOptimizer"])
@on_ranks
def test_no_object_is_searched_for(way):
    module = DistributedDataParallel(model()) if way == "DDP" else model()
    module = fully_shard(module, mesh=MESHES["line"]) if way == "FSDP2" else module
    cls, searches = EMA[SGD], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "get_objects", lambda: searches.append(way) or [])
        is_zero = way == "ZeroRedundancyOptimizer"
        outer = ZeroRedundancyOptimizer(module.parameters(), cls, foreach=True) if is_zero else None
        optimizer = outer.optim if is_zero else cls(module.parameters(), foreach=True)
        loss_of(module, 0).backward()
        (outer or optimizer).step()
        optimizer.eval()
    assert not searches


class Subclass(ZeroRedundancyOptimizer):
    pass


class Around:
    """Another library's wrapper of an optimizer."""

    def __init__(self, groups, **options):
        inner = SGD(groups, **options)
        self.param_groups, self.step = inner.param_groups, inner.step


@pytest.mark.parametrize("is_wrapped", [False, True])
@on_ranks
def test_zero_redundancy_takes_over_its_own_optimizer_alone(is_wrapped):
    *params, apart = (torch.nn.Parameter(torch.zeros(1)) for _ in range(3))
    options = {"lr": 1, "max_grad_norm": 1, "foreach": True}
    earlier = SGD([{"params": [apart]}], **options)
    zero = Subclass(params, Around if is_wrapped else SGD, **options)
    for param, grad in zip((*params, apart), (3.0, 4.0, 5.0), strict=True):
        param.grad = torch.tensor([grad])
    zero.step()
    earlier.step()
    assert [each.item() for each in (*params, apart)] == pytest.approx([-0.6, -0.8, -1], rel=1e-5)

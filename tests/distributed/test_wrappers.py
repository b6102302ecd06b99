"""What FSDP1 and DDP do to parameters, and ranks that disagree."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import optdsl
from optdsl import optim
from tests.distributed.support import Twins, on
from tests.distributed.world import on_ranks
from tests.support.oracle import random


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 8, bias=False), torch.nn.Linear(8, 4, bias=False))


def step(module, cls):
    optimizer = cls(module.parameters(), lr=0.1)
    module(random((2, 6), 0, torch.float32)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks
def test_fsdp1_takes_elementwise_rules_only(use_orig_params):
    def sharded():
        return FullyShardedDataParallel(model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)

    for cls in (optim.Muon, optim.Adafactor, optim.LAMB):
        with pytest.raises(RuntimeError, match="FSDP1 has flattened its parameters"):
            step(sharded(), cls)
    step(ours := sharded(), optim.AdamW)
    step(whole := model(), torch.optim.AdamW)
    with FullyShardedDataParallel.summon_full_params(ours):
        torch.testing.assert_close(list(ours.parameters()), list(whole.parameters()))


@on_ranks
def test_a_step_during_backward_is_refused_under_ddp():
    module = model()
    with optdsl.step_in_backward(optim.AdamW(module.parameters())):
        wrapped = DistributedDataParallel(module)
        with pytest.raises(RuntimeError, match="before DDP or FSDP1 has averaged it"):
            wrapped(random((2, 6), 0, torch.float32)).sum().backward()
    torch.testing.assert_close(module.state_dict(), model().state_dict(), rtol=0, atol=0)


@pytest.mark.quick(cls=[optim.Adafactor])
@pytest.mark.quick(lacking=["another"])
@pytest.mark.parametrize("lacking", ["another", "one", "all"])
@pytest.mark.parametrize("cls", [optim.Adafactor, optim.LARS, optim.Muon])
@on_ranks
def test_ranks_that_lack_different_gradients(cls, lacking):
    layouts = [on("grid", (8, 6), Shard(0), Shard(1))] * 2
    twins = Twins(cls, layouts, foreach=True, **{"ns_bfloat16": False} if cls is optim.Muon else {}).train(1)
    twins.set_grads(1)
    first = dist.get_rank() == 0
    for at in {"another": [int(first)], "one": [0] * first, "all": [0, 1] * first}[lacking]:
        twins.params[at].grad = None
    with pytest.raises(RuntimeError, match="have gradients for different ones"):
        twins.sharded.step()
    twins.check()
    twins.train(1, start=1).check()

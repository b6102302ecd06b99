"""Replicas and shards draw the same random bits."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard

from optdsl.optim import SGD, AdamW
from optdsl.wrappers import SAM
from tests.distributed.support import BACKENDS, Twins, on
from tests.distributed.world import RANKS, on_ranks
from tests.support.oracle import assert_identical


@on_ranks
def test_replicas_agree_after_a_trial_step_on_one_rank():
    torch.manual_seed(0)
    model = nn.Linear(32, 32).bfloat16()
    torch.manual_seed(dist.get_rank())

    def train(module, steps):
        optimizer = AdamW(module.parameters())
        for _ in range(steps):
            module(torch.randn(4, 32).bfloat16()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    start = {name: value.clone() for name, value in model.state_dict().items()}
    if dist.get_rank() == 0:
        train(model, 1)
        model.load_state_dict(start)
    train(nn.parallel.DistributedDataParallel(model), 3)

    dist.all_gather_object(replicas := [None] * RANKS, model.state_dict())
    assert not model.weight.equal(start["weight"])
    assert_identical(replicas, [replicas[0]] * RANKS)


@pytest.mark.quick(backend=["foreach", "c"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
@on_ranks
def test_shards_round_a_method_and_a_step_as_one_process_does(dtype, backend):
    layouts = [on("line", (9, 40), Shard(0)), on("line", (9, 40), Shard(1))]
    twins = Twins(SAM[SGD], layouts, dtype, lr=2**-9, backend=backend)
    for number, call in enumerate(["first_step", "step"]):
        twins.set_grads(number)
        getattr(twins.sharded, call)(), getattr(twins.whole, call)()
        twins.check(0)

"""Models train under FSDP2, HSDP, tensor parallelism and DDP as they do in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from optdsl.optim import Adafactor, AdamW
from tests.distributed.support import BACKENDS, Twins, held, on, shard_like
from tests.distributed.world import MESHES, RANKS, on_ranks
from tests.support.oracle import assert_identical, backends_of, random


def make_model(dtype):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3)).to(dtype)


def train(model, optimizer, batches):
    for inputs in batches:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("scheme", ["fsdp", "hsdp", "fsdp over tensor parallel"])
@on_ranks
def test_fully_shard(scheme):
    model = make_model(torch.float64)
    alone = copy.deepcopy(model)
    mesh, part, parts = MESHES["line" if scheme == "fsdp" else "grid"], dist.get_rank(), RANKS
    if scheme == "fsdp over tensor parallel":
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh, part, parts = mesh["outer"], mesh["outer"].get_local_rank(), 2
    fully_shard(model, mesh=mesh)

    batches = [random((8, 5), seed) for seed in range(3)]
    optimizer = Adafactor(model.parameters())
    train(model, optimizer, [batch.chunk(parts)[part] for batch in batches])
    train(alone, Adafactor(alone.parameters()), batches)
    assert backends_of(optimizer) == {"c"}
    for param, twin in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(held(param), shard_like(twin.detach(), param), rtol=1e-11, atol=1e-13)


@pytest.mark.quick(cls=[AdamW])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cls", [Adafactor, AdamW])
@on_ranks
def test_ddp_replicas_stay_bit_identical_under_stochastic_rounding(cls, backend):
    model = nn.parallel.DistributedDataParallel(make_model(torch.bfloat16))
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.manual_seed(dist.get_rank())
    optimizer = cls(model.parameters(), rounding="stochastic", backend=backend)
    train(model, optimizer, [torch.randn(4, 5, dtype=torch.bfloat16) for _ in range(3)])

    after = nn.utils.parameters_to_vector(model.parameters()).detach()
    assert not after.equal(before)
    replicas = [None] * RANKS
    dist.all_gather_object(replicas, (after, optimizer.state_dict()["state"]))
    assert_identical(replicas, [replicas[0]] * RANKS)


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks
def test_replicated_state_is_bit_identical_on_all_ranks_even_one_with_an_empty_shard(backend):
    twins = Twins(Adafactor, [on("line", (5, 40), Shard(0))], torch.float32, backend=backend).train(3)
    replicas = [None] * RANKS
    dist.all_gather_object(replicas, held(twins.sharded.state[twins.params[0]]["col_var"]))
    assert_identical(replicas, [replicas[0]] * RANKS)


@on_ranks
def test_a_compiled_step():
    twins = Twins(Adafactor, [on("line", (5, 4), Shard(0))], foreach=True)
    step = torch.compile(twins.sharded.step, backend="eager")
    for number in range(2):
        twins.set_grads(number)
        twins.whole.step()
        step()
    twins.check()

"""A matrix routine sees whole matrices, however they are split."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from optdsl.optim import Muon
from tests.distributed.support import BACKENDS, Collectives, Twins, on
from tests.distributed.world import on_ranks
from tests.support.catalogue import spec_from_text

LAYOUTS = [
    on("line", (5, 7), Shard(0)),
    on("line", (7, 5), Shard(1)),
    on("line", (5, 7), Shard(0)),
    on("line", (4, 3), Replicate()),
    on("grid", (5, 4), Replicate(), Shard(0)),
    on("grid", (5, 3), Shard(0), Shard(1)),
    on("grid", (8, 3), _StridedShard(0, split_factor=2), Shard(0)),
    on("grid", (8, 3), Shard(0), Shard(0)),
]
REDUCING = """
def cubed(x):
    return x @ x.T @ x

optimizer Reducing:
    require param.ndim == 2
    state row = zeros(mean(param, axis=-1))
    update:
        direction = cubed(grad / rms(grad))
        row = lerp(row, mean(direction ** 2, axis=-1), 0.5)
        param -= direction * rsqrt(row) / amax(abs(direction))
"""


@pytest.mark.parametrize("nesterov", [False, True])
@on_ranks
def test_shards_follow_the_whole_on_any_back_ends(nesterov):
    backend = (*BACKENDS, "auto")[dist.get_rank()]
    Twins(Muon, LAYOUTS, lr=0.1, nesterov=nesterov, ns_bfloat16=False, backend=backend).train(2).check()


@on_ranks
def test_random_bits_follow_the_whole():
    twins = Twins(Muon, [on("line", (41, 50), Shard(1))], torch.bfloat16, lr=0.1, foreach=True).train(1)
    assert (twins.params[0].full_tensor() != twins.whole_params[0]).float().mean() < 0.005


@pytest.mark.parametrize(("algorithm", "count"), [("muon", 2), ("adamw", 0)])
@on_ranks
def test_each_stack_is_gathered_once(algorithm, count):
    twins = Twins(Muon, LAYOUTS[:4], algorithm=algorithm, foreach=True).train(1)
    with Collectives() as collectives:
        twins.sharded.step()
    assert len(collectives.sizes) == 1 + count  # In the first, the ranks check that they have the same gradients.


@on_ranks
def test_a_rule_may_reduce_before_and_after_its_routine():
    Twins(spec_from_text(REDUCING).cls, LAYOUTS, foreach=True).train(2).check()

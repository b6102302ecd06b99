"""Work on neurons is right on shards that split any axis, with the ranks on different back ends."""

import pytest
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

from tests.distributed.support import Twins, on
from tests.distributed.world import on_ranks
from tests.support.neurons import KINDS, neuron_spec

LAYOUTS = [
    *(on("line", (5, 2, 3, 3), Shard(axis)) for axis in range(4)),
    on("line", (2, 1, 2, 3), Shard(1)),
    on("grid", (3, 4, 5), Shard(2), Shard(0)),
    on("grid", (3, 4, 5), Replicate(), Shard(1)),
]


@on_ranks
def follow(kind, backends):
    twins = Twins(neuron_spec(kind).cls, LAYOUTS, backend=backends[dist.get_rank()])
    twins.whole.param_groups[0]["backend"] = "single"
    twins.train(2).check(1e-9)


@pytest.mark.quick(kind=["alone"], first=["c"])
@pytest.mark.quick(first=["single"])
@pytest.mark.parametrize("first", ["single", "c"])
@pytest.mark.parametrize("kind", KINDS)
def test_neurons_on_shards(kind, first):
    follow(kind=kind, backends=(first, "foreach", "single", "foreach"))

"""Work on neurons and under views is right on shards that split any axis, with the ranks on different back ends."""

import pytest
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

from optdsl.optim import Adafactor, AdamW, Muon
from optdsl.wrappers import AdaptiveClip, Centralized
from tests.distributed.support import Collectives, Twins, on
from tests.distributed.world import on_ranks
from tests.support.neurons import KINDS, neuron_spec, viewing_spec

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
@pytest.mark.parametrize("first", ["single", "c"])
@pytest.mark.parametrize("kind", KINDS)
def test_neurons_on_shards(kind, first):
    follow(kind=kind, backends=(first, "foreach", "single", "foreach"))


@pytest.mark.quick(rule=[Adafactor], first=["single"])
@pytest.mark.parametrize("first", ["single", "c"])
@pytest.mark.parametrize("rule", [AdamW, Adafactor, Muon])
@on_ranks
def test_the_wrappers_on_shards(rule, first):
    layouts = [*LAYOUTS, on("line", (6, 7), Shard(1)), *[on("line", (9,), Shard(0))] * (rule is not Muon)]
    options = {"flatten": True, "ns_bfloat16": False} if rule is Muon else {}
    backend = (first, "foreach", "single", "foreach")[dist.get_rank()]
    twins = Twins(AdaptiveClip[Centralized[rule]], layouts, lr=0.1, clip_factor=1.0, backend=backend, **options)
    twins.whole.param_groups[0]["backend"] = "single"
    twins.train(2).check(1e-9)


@pytest.mark.quick(first=["single"], has_state=[False])
@pytest.mark.parametrize("first", ["single", "c"])
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("options", [{}, {"transposed": True, "parts": 2}], ids=str)
@on_ranks
def test_views_on_shards(options, has_state, first):
    layouts = [*(on("line", (6, 2, 3, 3), Shard(axis)) for axis in range(4)), on("grid", (5, 6), Shard(1), Shard(0))]
    backend = (first, "foreach", "single", "foreach")[dist.get_rank()]
    twins = Twins(viewing_spec(has_state).cls, layouts, backend=backend, **options)
    twins.whole.param_groups[0]["backend"] = "single"
    twins.train(2).check(1e-9)


@on_ranks
def test_a_view_that_the_split_allows_sends_only_totals():
    twins = Twins(viewing_spec(False).cls, [on("line", (400, 2, 3, 3), Shard(0))], foreach=True).train(1)
    with Collectives() as collectives:
        twins.sharded.step()
    assert 0 < sum(collectives.sizes) < 8 * 400

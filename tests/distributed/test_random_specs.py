"""Specs that nobody wrote are right on shards too, with the ranks on different back ends."""

import warnings
from random import Random

import pytest
import torch.distributed as dist
from hypothesis import settings
from torch.distributed.tensor import Shard

from tests.distributed.support import Twins, on
from tests.distributed.world import on_ranks
from tests.search import random_specs
from tests.support.catalogue import spec_from_text

LAYOUTS = [
    on("line", (5, 3), Shard(0)),
    on("line", (3, 5), Shard(1)),
    on("line", (7, 2, 3), Shard(0)),
    on("grid", (3, 2, 3), Shard(2), Shard(1)),
]


@on_ranks
def follow(text, options):
    with warnings.catch_warnings(action="ignore"):
        spec = spec_from_text(text)
    twins = Twins(spec.cls, LAYOUTS, **options, backend=("foreach", "c", "single", "foreach")[dist.get_rank()])
    twins.whole.param_groups[0]["backend"] = "single"
    twins.train(2).check(1e-9)


@pytest.mark.quick(seed=[0, 1])
@pytest.mark.parametrize("seed", range(settings().max_examples // 5))
def test_random_specs(seed):
    rng = Random(seed)
    follow(text=random_specs.spec(rng).text, options=random_specs.options(rng))

"""On shards, each call of a method draws the noise that it draws on whole tensors."""

import pytest
from torch.distributed.tensor import Replicate, Shard

from tests.authoring.test_noise_in_methods import NOISY
from tests.distributed.support import Twins, on
from tests.distributed.world import on_ranks
from tests.matrix.test_noise_and_triangles import SKETCHING
from tests.support.catalogue import spec_from_text


@pytest.mark.slow
@on_ranks
def test_shards_and_replicas_draw_the_same_noise():
    layouts = [on("line", (7, 5), Shard(0)), on("line", (6, 5), Shard(1)), on("line", (4, 3), Replicate())]
    twins = Twins(spec_from_text(NOISY).cls, layouts, foreach=True).train(1)
    for method in ("shake", "shake", "stir", "stir"):
        getattr(twins.sharded, method)()
        getattr(twins.whole, method)()
        twins.check()


@pytest.mark.slow
@on_ranks
def test_each_owner_draws_the_matrices_of_noise_that_one_process_would():
    layouts = [on("line", (7, 5), Shard(0)), on("line", (8, 6, 5), Shard(0)), on("line", (4, 3), Replicate())]
    Twins(spec_from_text(SKETCHING).cls, layouts, width=3, foreach=True).train(3).check()

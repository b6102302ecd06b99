"""torchtitan's optimizer step and checkpointer on FSDP2's shards."""

import pytest
import torch

from tests.distributed.world import MESHES, on_ranks
from tests.frameworks.titan import CASES, Run, named
from tests.support.oracle import assert_identical


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@on_ranks
def test_resuming_is_exact_and_may_be_on_another_mesh(name, tmp_path):
    def started(mesh):
        return Run(named(name, **CASES[name]), tmp_path, MESHES[mesh])

    expected = started("line").train()
    assert_identical(started("line").resume(), expected)
    torch.testing.assert_close(started("grid").resume(), expected, rtol=0, atol=2e-3 if name == "soap" else 1e-4)

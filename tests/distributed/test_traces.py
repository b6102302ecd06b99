"""`trace` on shards gives every rank what one process would see, or refuses."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard

from optdsl.optim import SOAP, AdamW, Prodigy
from optdsl.runtime.distributed import attendance
from tests.distributed.replicas import SHAPES, Replicas, tensors_of
from tests.distributed.support import Twins, on
from tests.distributed.test_adapters import loss_of
from tests.distributed.test_wrappers import model
from tests.distributed.world import on_ranks

pytestmark = pytest.mark.slow
FORMATS = {"exact_weights": True, "state_dtype": torch.int8, "min_8bit_size": 1}
CASES = {
    "clipping": (AdamW, torch.float64, {"max_grad_norm": 1.0}),
    "totals": (Prodigy, torch.float64, {}),
    "owners": (SOAP, torch.float64, {}),
    "formats": (AdamW, torch.bfloat16, FORMATS),
}


def assert_traced_alike(both):
    for sharded, whole in zip(both.params, both.whole_params, strict=True):
        traces = both.sharded.trace(sharded), both.whole.trace(whole)
        arrays = ({name: x for name, x in each.items() if isinstance(x, torch.Tensor | float)} for each in traces)
        torch.testing.assert_close(*arrays, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("case", CASES)
@on_ranks
def test_dtensors(case):
    cls, dtype, options = CASES[case]
    layouts = [on("line", (32, 32), Shard(0)), on("grid", (6, 6), Replicate(), Shard(1))]
    twins = Twins(cls, layouts[: 1 if options is FORMATS else 2], dtype, backend="foreach", **options).train(2)
    twins.set_grads(2)
    assert_traced_alike(twins)
    twins.step()
    if dtype is torch.float64:
        twins.check(1e-8)


@pytest.mark.parametrize("case", CASES)
@on_ranks
def test_sharded_state(case):
    cls, dtype, options = CASES[case]
    replicas = Replicas(cls, tensors_of([(64, 64), *SHAPES[:1] * (cls is not SOAP)], dtype), foreach=True, **options)
    replicas.train()
    assert_traced_alike(replicas)


@on_ranks
def test_ranks_that_would_gather_different_tensors_are_refused():
    twins = Twins(AdamW, [on("line", (9, 6), Shard(0))] * 2, backend="foreach").train(1)
    with pytest.raises(RuntimeError, match="every rank must trace the same parameter"):
        twins.sharded.trace(twins.params[dist.get_rank() == 0])
    if dist.get_rank() == 0:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=r"must call trace\(\)"):
            patch.setattr(attendance, "PATIENCE", 0.1)
            twins.sharded.trace(twins.params[0])
    dist.barrier()


@on_ranks
def test_a_norm_over_partitions_is_refused():
    zero = ZeroRedundancyOptimizer((module := model()).parameters(), AdamW, foreach=True, max_grad_norm=1.0)
    loss_of(module, 0).backward()
    for param in zero.optim.param_groups[0]["params"][:1]:
        with pytest.raises(RuntimeError, match="only a part"):
            zero.optim.trace(param)

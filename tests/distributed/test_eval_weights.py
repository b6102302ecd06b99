"""`eval_weights()` on shards, and where another library holds the parameters."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard

import optdsl
from optdsl.optim import SGD, SOAP, AdamWScheduleFree
from optdsl.runtime.distributed import attendance
from optdsl.wrappers import EMA
from tests.distributed.replicas import SHAPES, Replicas, tensors_of
from tests.distributed.support import Collectives, Twins, on
from tests.distributed.test_adapters import AVERAGING, loss_of
from tests.distributed.test_wrappers import model
from tests.distributed.world import MESHES, on_ranks
from tests.support.averages import ODD_EVAL, assert_foretells_eval
from tests.support.oracle import assert_identical

# Its `eval()` works on whole matrices, and writes a state that lies with their owner.
OWNED_EVAL = """
optimizer OwnedEval:
    require param.ndim == 2
    state gram = zeros(param.shape[0], param.shape[0])
    update:
        gram = 0.5 * gram + 0.001 * grad @ grad.T
        param -= 0.1 * gram @ grad
    method eval:
        gram = 0.5 * gram
        param = gram @ param
    method train:
        param = 2 * param
"""
RULES = {
    "EMA": lambda: EMA[SGD],
    "Schedule-Free": lambda: AdamWScheduleFree,
    "around owners": lambda: EMA[SOAP],
    "with totals": lambda: optdsl.loads(ODD_EVAL),
    "with owners": lambda: optdsl.loads(OWNED_EVAL),
}


def trained(module, optimizer, steps=2, between=lambda: None):
    getattr(optimizer, "optim", optimizer).train()
    for at in range(steps):
        loss = loss_of(module, at)
        between()
        loss.backward()
        optimizer.step(), module.zero_grad()
    return optimizer


@pytest.mark.quick(name=["EMA"])
@pytest.mark.parametrize("name", AVERAGING)
@on_ranks
def test_under_fsdp2_it_may_come_between_the_passes_and_sends_nothing(name):
    def run(asks):
        module, (cls, options) = model(), AVERAGING[name]()
        fully_shard(module[0], mesh=MESHES["line"]), fully_shard(module, mesh=MESHES["line"])
        optimizer = cls(module.parameters(), **options)
        trained(module, optimizer, 3, optimizer.eval_weights if asks else lambda: None)
        with Collectives() as collectives:
            optimizer.eval_weights()
        assert not collectives.sizes
        return [each.full_tensor() for each in assert_foretells_eval(optimizer).values()]

    assert_identical(run(True), run(False))


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
@on_ranks
def test_dtensors(name):
    layouts = [
        on("line", (9, 6), Shard(0)),
        on("line", (2, 7), Shard(0)),
        on("grid", (6, 5), Replicate(), Shard(1)),
        on("grid", (8, 5), Shard(0), Shard(1)),
    ]
    twins = Twins(RULES[name](), layouts, backend="foreach")
    twins.whole.train(), twins.sharded.train()
    twins.train(2).sharded.eval_weights()
    twins.train(1, start=2)
    expected = list(twins.whole.eval_weights().values())
    torch.testing.assert_close([x.full_tensor() for x in assert_foretells_eval(twins.sharded).values()], expected)


@pytest.mark.quick(name=["Schedule-Free"], backend=["foreach"])
@pytest.mark.parametrize("backend", ["foreach", "auto"])
@pytest.mark.parametrize("name", RULES)
@on_ranks
def test_sharded_state_gives_every_rank_whole_values(name, backend):
    formats = {"exact_weights": True, "state_dtype": torch.int8} if name == "Schedule-Free" else {}
    shapes = SHAPES[:2] + SHAPES[-3:-2] if "owners" in name else SHAPES
    tensors = tensors_of(shapes, torch.bfloat16 if formats else torch.float64)
    replicas = Replicas(RULES[name](), tensors, backend=backend, **formats)
    replicas.both("train")
    replicas.train()
    replicas.sharded.eval_weights()
    replicas.train()
    expected = list(replicas.whole.eval_weights().values())
    torch.testing.assert_close(list(assert_foretells_eval(replicas.sharded).values()), expected)


@pytest.mark.quick(name=["EMA"])
@pytest.mark.parametrize("name", AVERAGING)
@on_ranks
def test_zero_redundancy_gives_every_rank_the_whole_model(name):
    module, (cls, options) = model(), AVERAGING[name]()
    zero = trained(module, ZeroRedundancyOptimizer(module.parameters(), cls, **options))
    weights, values = [each.detach().clone() for each in module.parameters()], zero.optim.eval_weights()
    assert_identical(list(module.parameters()), weights)
    zero.optim.eval()
    assert_identical([values[each] for each in module.parameters()], list(module.parameters()))
    assert not any(map(torch.equal, module.parameters(), weights))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["shard_state", "ZeroRedundancyOptimizer"])
@on_ranks
def test_one_rank_alone_is_refused(way):
    if way == "shard_state":
        (replicas := Replicas(EMA[SGD], tensors_of(SHAPES), backend="foreach")).train()
        optimizer = replicas.sharded
    else:
        zero = ZeroRedundancyOptimizer(model().parameters(), EMA[SGD], foreach=True)
        optimizer = zero.optim
    if dist.get_rank() == 0:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=r"must call eval_weights\(\)"):
            patch.setattr(attendance, "PATIENCE", 0.1)
            optimizer.eval_weights()
    dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("name", AVERAGING)
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP"])
@pytest.mark.parametrize("has_originals", [False, True])
@on_ranks
def test_fsdp1_gives_its_flat_shards_unless_they_are_gathered(has_originals, strategy, name):
    settings = {"use_orig_params": has_originals, "sharding_strategy": ShardingStrategy[strategy]}
    module = FullyShardedDataParallel(model(), device_id=torch.device("cpu"), **settings)
    cls, options = AVERAGING[name]()
    optimizer = cls(module.parameters(), **options)

    def is_refused():
        with pytest.raises(RuntimeError, match="FSDP1 has put whole weights in their place"):
            optimizer.eval_weights()

    stays_gathered = has_originals and strategy == "SHARD_GRAD_OP"
    trained(module, optimizer, between=is_refused if stays_gathered else optimizer.eval_weights)
    with FullyShardedDataParallel.summon_full_params(module):
        is_refused()
    with torch.no_grad():
        loss_of(module, 0)
    assert_foretells_eval(optimizer)

"""Totals over the optimizer, on shards."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Replicate, Shard

import optdsl
from optdsl.optim import AdamW, AdamWScheduleFree, Prodigy
from optdsl.wrappers import EMA, SAM
from tests.distributed.support import BACKENDS, Placed, Twins, first_on_rank_zero, on
from tests.distributed.test_collectives import collectives_of
from tests.distributed.test_wrappers import model
from tests.distributed.world import on_ranks
from tests.support.lives import RECIPES, WHOLE_RECIPE, rule_named
from tests.support.oracle import random

# Replicated over one axis, over both, and over none. One has empty shards.
LAYOUTS = [
    on("grid", (7, 5), Replicate(), Shard(0)),
    on("grid", (3,), Replicate(), Replicate()),
    on("grid", (1, 6), Shard(0), Shard(1)),
    Placed((2, 2)),
]


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks
def test_the_norm_counts_replicas_once_and_all_ranks_skip_together(backend):
    twins = Twins(AdamW, LAYOUTS, groups=2, max_grad_norm=0.5, backend=backend)
    first_on_rank_zero(lambda: (twins.set_grads(0), twins.whole.step()))
    twins.sharded.step()
    torch.testing.assert_close(twins.sharded.grad_norm, twins.whole.grad_norm, rtol=1e-14, atol=0)
    twins.set_grads(
        1, lambda grad: grad.index_put((torch.tensor(0),), grad.new_tensor(math.inf)) if len(grad) == 7 else grad
    )
    twins.step()
    twins.train(1, start=2).check()
    assert twins.sharded.skipped_steps == 1


@on_ranks
def test_clipping_takes_one_all_reduce():
    layouts = [on("line", (8, 6), Shard(0)), on("line", (5,), Shard(0))] * 3
    assert len(collectives_of(Twins(AdamW, layouts, groups=2, max_grad_norm=1, foreach=True))) == 1
    assert len(collectives_of(Twins(Prodigy, layouts, groups=2, foreach=True))) == 1


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", ["single", "foreach"])
@on_ranks
def test_wrappers_and_methods(backend):
    twins = Twins(EMA[SAM[AdamWScheduleFree]], LAYOUTS, groups=2, backend=backend, max_grad_norm=1)
    for step, method in enumerate(["train", "first_step", "step", "first_step", "step", "eval", "train"]):
        twins.set_grads(step)
        if step == 4:
            twins.params[0].grad = twins.whole_params[0].grad = None
        getattr(twins.whole, method)(), getattr(twins.sharded, method)()
        twins.check()


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks
def test_wrappers_that_take_the_step(backend):
    cls = rule_named("Monitor[ScheduleFree[Accumulate[Hyperball[Cautious[CorrectedDecay[CautiousDecay[AdamW]]]]]]]").cls
    twins = Twins(cls, LAYOUTS, groups=2, lr=0.1, accumulate_steps=2, backend=backend)
    twins.whole.train(), twins.sharded.train()
    twins.train(4).check()
    for ours, theirs in zip(twins.params, twins.whole_params, strict=True):
        assert twins.sharded.report(ours) == pytest.approx(twins.whole.report(theirs))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [*RECIPES, WHOLE_RECIPE])
@on_ranks
def test_each_wrapper_that_changes_the_step(name, backend):
    twins = Twins(rule_named(name).cls, LAYOUTS, groups=2, lr=0.1, weight_decay=0.3, backend=backend)
    twins.train(3)
    for group in (*twins.whole.param_groups, *twins.sharded.param_groups):
        group["lr"] = 0.05  # CorrectedDecay differs only below the first rate.
    twins.train(1, start=3).check()


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks
def test_shards_draw_the_noise_of_one_process(backend):
    noisy = optdsl.loads("optimizer Noisy:\n    update:\n        param += randn(param) * every(3) + grad\n")
    Twins(noisy, LAYOUTS, backend=backend).train(2).check()


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks
def test_prodigy_sums_over_the_flat_partitions_of_fsdp1(use_orig_params):
    sharded = FullyShardedDataParallel(model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    found = []
    for module in (sharded, model()):
        optimizer = Prodigy(module.parameters(), foreach=True, d0=1e-3)
        for _ in range(6):
            optimizer.zero_grad()
            module(random((2, 6), 0, torch.float32)).square().sum().backward()
            optimizer.step()
        found.append(float(optimizer.param_groups[0]["d"]))
    assert found[0] == pytest.approx(found[1], rel=1e-3) and found[0] > 2e-3
    dist.barrier()

"""A combined optimizer on shards follows separate optimizers in one process, or is refused by name."""

import copy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard

import optdsl
from optdsl.optim import SGD, SOAP, Adafactor, AdamW, Lion, Muon, Prodigy
from optdsl.wrappers import EMA, SAM, Monitor
from tests.distributed.support import Collectives, Twins, held, on, shard_like
from tests.distributed.test_deepspeed import losses, start
from tests.distributed.test_training import make_model, train
from tests.distributed.world import MESHES, RANKS, on_ranks
from tests.support.oracle import assert_identical, random
from tests.support.recipes import follow

# The rules of the weights, and of the biases.
PAIRS = {
    "Muon": lambda: (Muon, EMA[AdamW]),
    "totals": lambda: (Adafactor, Prodigy),
    "SOAP": lambda: (SOAP, Lion),
}


def parts_for(model, first, second):
    named = list(model.named_parameters())
    weights, biases = ([param for name, param in named if name.endswith(kind)] for kind in ("weight", "bias"))
    return first(weights, lr=0.05, foreach=True), second(biases, lr=0.05, foreach=True)


def train_apart(model, parts, batches, limit):
    for inputs in batches:
        model.zero_grad()
        model(inputs).square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        [part.step() for part in parts]
    return norm


def sharded(mesh="line"):
    model = make_model(torch.float64)
    fully_shard(model[0], mesh=MESHES[mesh])
    return fully_shard(model, mesh=MESHES[mesh])


@pytest.mark.quick(pair=["Muon"], mesh=["line"])
@pytest.mark.parametrize("mesh", ["line", "grid"])
@pytest.mark.parametrize("pair", PAIRS)
@on_ranks
def test_fsdp2_trains_resumes_and_evaluates(pair, mesh, tmp_path):
    def made():
        return (model := sharded(mesh)), optdsl.combine(*parts_for(model, *PAIRS[pair]()), max_grad_norm=0.1)

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    batches = [random((8, 5), seed) for seed in range(4)]
    own = [batch.chunk(RANKS)[dist.get_rank()] for batch in batches]
    train(*(first := made()), own[:2])
    dcp.save(state_of(*first), checkpoint_id=tmp_path)
    model, optimizer = made()
    dcp.load(state := state_of(model, optimizer), checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(model, optimizer, own[2:]), train(*first, own[2:])
    assert_identical(*(list(map(held, each.parameters())) for each in (model, first[0])))

    if pair == "SOAP":  # Its first bases are arbitrary where a gradient lacks rank, so only the resuming is compared.
        return
    parts = parts_for(alone := make_model(torch.float64), *PAIRS[pair]())
    norm = train_apart(alone, parts, batches, 0.1)
    assert norm > 0.1
    torch.testing.assert_close(optimizer.grad_norm, norm)
    for param, twin in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(held(param), shard_like(twin.detach(), param))
    if pair == "Muon":
        with torch.no_grad():
            model(batches[0])  # This leaves the root's weights gathered.
            optimizer.eval(), parts[1].eval()
            torch.testing.assert_close(model(batches[0]), alone(batches[0]))


@pytest.mark.slow
@on_ranks
def test_sam_with_a_closure_under_fsdp2():
    def trained(model, batch):
        optimizer = optdsl.combine(*parts_for(model, SAM[SGD], AdamW), max_grad_norm=0.1)
        for _ in range(2):
            optimizer.step(lambda: model(batch).square().mean().backward())
        return model.parameters()

    ours = trained(sharded(), random((8, 5), 0).chunk(RANKS)[dist.get_rank()])
    for param, twin in zip(ours, trained(make_model(torch.float64), random((8, 5), 0)), strict=True):
        torch.testing.assert_close(held(param), shard_like(twin.detach(), param))


def twins_of(*classes, **options):
    layouts = [on("line", (5, 4), Shard(0)), on("line", (2, 3), Shard(0))]
    twins = [Twins(cls, layouts, foreach=True) for cls in classes]
    return twins, *(optdsl.combine(*(getattr(x, side) for x in twins), **options) for side in ("sharded", "whole"))


@on_ranks
def test_every_rank_reports_the_numbers_of_whole_tensors():
    twins, ours, whole = twins_of(Monitor[AdamW], Monitor[SGD])
    for each in twins:
        each.set_grads(0)
    ours.step(), whole.step()
    found, expected = (list(each.report().values()) for each in (ours, whole))
    assert [set(each) for each in found] == [{"grad_rms", "update_rms", "weight_rms"}] * 4
    torch.testing.assert_close(found, expected)


@on_ranks
def test_the_parts_share_one_all_reduce_for_the_norm():
    twins, ours, _ = twins_of(AdamW, SGD, Lion, max_grad_norm=1.0)
    for each in twins:
        each.set_grads(0)
    with Collectives() as collectives:
        ours.step()
    assert len(collectives.sizes) == 1


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("odd", [0, 2])
@on_ranks
def test_no_part_writes_if_the_ranks_hold_different_gradients(odd, limit):
    twins, ours, whole = twins_of(Adafactor, AdamW, Adafactor, max_grad_norm=limit)
    for each in twins:
        each.set_grads(0)
    ours.step(), whole.step()
    if dist.get_rank() == 1:
        twins[odd].params[0].grad = None
    with pytest.raises(RuntimeError, match="have gradients for different ones"):
        ours.step()
    for each in twins:
        each.check(1e-9)


@pytest.mark.slow
@on_ranks
def test_fsdp1_takes_elementwise_parts_and_no_limit():
    def wrapped():
        return FullyShardedDataParallel(copy.deepcopy(alone), device_id=torch.device("cpu"), use_orig_params=True)

    alone, batches = make_model(torch.float64), [random((8, 5), seed) for seed in range(3)]
    for classes, limit in (((Adafactor, AdamW), None), ((SGD, AdamW), 1.0)):
        with pytest.raises(RuntimeError, match="FSDP1 has flattened its parameters"):
            train(model := wrapped(), optdsl.combine(*parts_for(model, *classes), max_grad_norm=limit), batches)
    train(model := wrapped(), optdsl.combine(*parts_for(model, Prodigy, AdamW)), batches)
    train_apart(alone, parts_for(alone, Prodigy, AdamW), batches, torch.inf)
    torch.testing.assert_close(model(batches[0]), alone(batches[0]))


@on_ranks
def test_zero_redundancy_is_refused():
    def make(groups):
        return optdsl.combine(*(SGD([group]) for group in groups))

    model = make_model(torch.float64)
    groups = [{"params": list(layer.parameters())} for layer in (model[0], model[2])]
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer can't take a combined optimizer"):
        train(model, ZeroRedundancyOptimizer(groups, make), [random((8, 5), 0)])
    assert_identical(list(model.parameters()), list(make_model(torch.float64).parameters()))


@on_ranks
def test_a_stand_in_for_deepspeeds_stage_3_is_refused():
    """That stage empties the groups, and gives one of them a flat master copy for each call of `step()`."""

    class Outer:
        optimizer, sub_group_to_group_id = optdsl.combine(*parts_for(make_model(torch.float64), SGD, Lion)), (0, 1)

    outer, flat = Outer(), torch.ones(4)
    flat.grad = torch.ones(4)
    outer.optimizer.param_groups[0]["params"], outer.optimizer.param_groups[1]["params"] = [flat], []
    with (
        mock.patch.dict(sys.modules, {"deepspeed.runtime.base_optimizer": SimpleNamespace(ZeROOptimizer=Outer)}),
        pytest.raises(RuntimeError, match="DeepSpeed's ZeRO can't take a combined optimizer"),
    ):
        outer.optimizer.step()
    assert flat.eq(1).all()


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks
def test_deepspeeds_zero_is_refused(stage):
    deepspeed, model = start()
    config, model = follow("DeepSpeed", deepspeed=deepspeed, model=model, stage=stage)["config"], start()[1]
    optimizer = optdsl.combine(SGD(model[0].parameters()), AdamW(model[1].parameters()))
    with pytest.raises(RuntimeError, match=r"DeepSpeed's ZeRO .*can't take a combined optimizer"):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        losses(engine, engine.backward, engine.step)

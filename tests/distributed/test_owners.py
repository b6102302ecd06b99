"""Each matrix has one owner, which does its work and keeps its state."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.flop_counter import FlopCounterMode

import optdsl
from optdsl.optim import SOAP, GaLore, Muon, NorMuon, Shampoo
from optdsl.runtime.plan import waves
from tests.distributed.support import BACKENDS, Collectives, LiveBytes, Placed, Twins, held, is_in, on, shard_like
from tests.distributed.world import MESHES, RANKS, on_ranks
from tests.matrix.test_language import CROSSING
from tests.matrix.test_views import FACTORED
from tests.support.catalogue import spec_from_text
from tests.support.oracle import random

R, STRIDED = Replicate(), _StridedShard(0, split_factor=2)
LAYOUTS = [
    on("line", (6, 8), Shard(0)),
    on("line", (8, 6), Shard(1)),
    on("line", (6, 8), Shard(0)),
    on("line", (4, 4), R),
    on("grid", (6, 4), R, Shard(0)),
    on("grid", (6, 4), Shard(1), R),
    on("grid", (6, 2), Shard(0), Shard(1)),
    on("grid", (8, 4), STRIDED, Shard(0)),
    on("grid", (6, 4), Shard(0), Shard(0)),
    on("grid", (4, 4), R, R),
    Placed((4, 6)),
]
STACKED = [
    on("line", (3, 4, 6), Shard(0)),
    on("grid", (3, 4, 6), Shard(0), Shard(2)),
    on("grid", (2, 4, 6), R, Shard(1)),
]
# On square matrices, or with one short side, no basis is left to rounding.
STATEFUL = {
    "SOAP": (SOAP, {"precondition_frequency": 2, "max_precondition_dim": 4}),
    "Shampoo": (Shampoo, {"epsilon": 1e-3, "max_preconditioner_dim": 4}),
    "GaLore": (GaLore, {"rank": 2, "update_proj_gap": 3}),
    "NorMuon": (NorMuon, {"ns_bfloat16": False, "batched": True}),
}


@pytest.mark.parametrize(
    "options",
    [{"batched": True}, {"flatten": True, "transposed": True}, {"batched": True, "parts": 2, "nesterov": False}],
    ids=str,
)
@on_ranks
def test_shards_follow_the_whole_on_any_back_ends(options):
    backend = (*BACKENDS, "auto")[dist.get_rank()]
    Twins(Muon, LAYOUTS + STACKED, groups=2, lr=0.1, ns_bfloat16=False, backend=backend, **options).train(2).check()


@pytest.mark.quick(method=["gram"])
@pytest.mark.parametrize("method", ["standard", "gram"])
@on_ranks
def test_shards_follow_a_table_of_coefficients(method):
    options = {"ns_coefficients": [[3.5, -4.75, 2.0], [2.5, -2.0, 0.5], [1.875, -1.25, 0.375]], "ns_method": method}
    Twins(NorMuon, LAYOUTS, **options, ns_bfloat16=False, foreach=True).train(2).check()


@pytest.mark.quick(name=["SOAP"])
@pytest.mark.parametrize("name", STATEFUL)
@on_ranks
def test_rules_with_matrix_state_follow_the_whole_in_many_waves(name):
    cls, options = STATEFUL[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(waves, "CPU_STACK_ELEMENTS", 1)
        twins = Twins(cls, LAYOUTS * 2 + STACKED, **options, foreach=True)
        for step in range(5):
            twins.set_grads(step)
            twins.params[step].grad = twins.whole_params[step].grad = None
            twins.step()
    twins.check(1e-8)


@pytest.mark.parametrize("text", [CROSSING, FACTORED], ids=["crossing", "factored"])
@on_ranks
def test_a_rule_may_reduce_before_in_and_after_its_stage(text):
    Twins(spec_from_text(text).cls, LAYOUTS + STACKED, foreach=dist.get_rank() % 2 == 0).train(2).check(1e-10)


@on_ranks
def test_random_bits_follow_the_whole():
    twins = Twins(Muon, [on("line", (41, 50), Shard(1))], torch.bfloat16, lr=0.1, foreach=True).train(1)
    assert (twins.params[0].full_tensor() != twins.whole_params[0]).float().mean() < 0.005


@pytest.mark.parametrize(
    ("layouts", "options", "count"),
    [
        (LAYOUTS[:3] * 4, {}, 2),
        (LAYOUTS[:3], {"algorithm": "adamw"}, 0),
        (STACKED[:1], {"batched": True, "parts": 2}, 0),
    ],
    ids=["there and back", "no matrix work", "a sharded batch axis"],
)
@on_ranks
def test_the_collectives_of_a_wave(layouts, options, count):
    twins = Twins(Muon, layouts, **options, foreach=True).train(1)
    with Collectives() as collectives:
        twins.sharded.step()
    assert len(collectives.sizes) == 1 + count  # In the first, the ranks check that they have the same gradients.


def products_of(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


@pytest.mark.quick(placements=[(R, Shard(0))])
@pytest.mark.parametrize("cls", [Muon, SOAP])
@pytest.mark.parametrize(
    ("mesh", "placements"),
    [
        ("three", (Shard(0),)),
        ("line", (Shard(0),)),
        ("grid", (R, Shard(0))),
        ("grid", (Shard(0), Shard(1))),
        ("three", None),
        ("line", None),
    ],
    ids=["fsdp on 3", "fsdp on 4", "hsdp", "tensor parallel", "ddp on 3", "ddp on 4"],
)
@on_ranks
def test_each_matrix_is_worked_on_once_and_the_work_is_even(cls, mesh, placements):
    if not is_in(mesh):
        return
    group = MESHES["three" if mesh == "three" else "line"].get_group()
    shapes = [(8, 24), (8, 8), (8, 32), (32, 8)] * 6
    layouts = [Placed(shape) if placements is None else on(mesh, shape, *placements) for shape in shapes]
    options = {"ns_bfloat16": False} if cls is Muon else {"max_precondition_dim": 8}
    twins = Twins(cls, layouts, groups=3, **options, foreach=True, replicas=None if placements else group).train(2)
    own, whole = products_of(twins.sharded.step), products_of(twins.whole.step)
    dist.all_reduce(total := torch.tensor(own), group=group)
    assert total == whole
    assert own <= 1.3 * whole / group.size()
    twins.check(1e-9)


@pytest.mark.quick(placement=[Shard(0)])
@pytest.mark.parametrize("placement", [Shard(0), None], ids=["fsdp", "ddp"])
@on_ranks
def test_extra_memory_does_not_grow_with_the_number_of_matrices(placement):
    peaks, layout = [], on("line", (64, 64), placement) if placement else Placed((64, 64))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(waves, "CPU_STACK_ELEMENTS", 64 * 64)
        for count in (16, 64):
            twins = Twins(Muon, [layout] * count, torch.float32, replicas=dist.group.WORLD, foreach=True).train(1)
            with LiveBytes() as live:
                twins.sharded.step()
            peaks.append(live.peak)
    assert peaks[1] <= 1.25 * peaks[0]


@on_ranks
def test_matrix_state_lies_on_one_rank_and_stays_there():
    twins = Twins(SOAP, [on("grid", (6, 6), R, Shard(0))] * 4, foreach=True).train(1)
    owned = torch.tensor([twins.sharded.state[param]["left"].numel() // 36 for param in twins.params])
    assert owned.sum() == 1
    dist.all_reduce(owned)
    assert owned.tolist() == [1] * 4
    for optimizer, layout in ((twins.sharded, on("grid", (12, 12), R, Shard(0))), (twins.whole, Placed((12, 12)))):
        optimizer.add_param_group({"params": [nn.Parameter(layout.place(random((12, 12), 0)))]})
    twins.train(2, start=1).check(1e-9)


@pytest.mark.quick(name=["SOAP"])
@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("scheme", ["sharded", "replicas"])
@on_ranks
def test_saved_on_four_ranks_and_resumed_on_three_and_on_one(name, scheme, tmp_path):
    cls, options = STATEFUL[name]
    layouts = [*LAYOUTS[4:9], *STACKED[1:]]

    def made(mesh):
        group = MESHES["line" if mesh == "grid" else mesh].get_group() if mesh else None
        if mesh is None or scheme == "replicas":
            return Twins(cls, [Placed(each.shape) for each in layouts], **options, foreach=True, replicas=group), group
        placed = layouts if mesh == "grid" else [on(mesh, each.shape, Shard(0)) for each in layouts]
        return Twins(cls, placed, **options, foreach=True), group

    twins, _ = made("grid")
    model, optimizer = get_state_dict(nn.ParameterList(twins.train(3).params), twins.sharded)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)

    twins, group = made("three" if is_in("three") else None)
    model, optimizer = get_state_dict(nn.ParameterList(twins.params), twins.sharded)
    loaded = {"model": model, "optimizer": optimizer}
    dcp.load(loaded, checkpoint_id=tmp_path, process_group=group, no_dist=group is None)
    set_state_dict(
        nn.ParameterList(twins.params), twins.sharded, model_state_dict=model, optim_state_dict=loaded["optimizer"]
    )
    for step in range(3):
        twins.set_grads(step)
        twins.whole.step()
    twins.train(2, start=3).check(1e-8)


@on_ranks
def test_a_full_state_dict_has_whole_matrices():
    layouts, full = [on("line", (6, 6), Shard(0))] * 3, StateDictOptions(full_state_dict=True)
    twins, again = (Twins(SOAP, layouts, foreach=True) for _ in range(2))
    model, optimizer = get_state_dict(nn.ParameterList(twins.train(2).params), twins.sharded, options=full)
    torch.testing.assert_close(optimizer["state"]["2"]["left"], twins.whole.state[twins.whole_params[2]]["left"])
    set_state_dict(
        nn.ParameterList(again.params), again.sharded, model_state_dict=model, optim_state_dict=optimizer, options=full
    )
    twins.sharded, twins.params = again.sharded, again.params
    twins.train(2, start=2).check(1e-9)


@on_ranks
def test_replicas_that_have_different_gradients_are_refused():
    twins = Twins(Muon, [Placed((4, 4))] * 2, replicas=dist.group.WORLD, foreach=True).train(1)
    twins.params[dist.get_rank() % 2].grad = None
    with pytest.raises(RuntimeError, match="gradients for different ones"):
        twins.sharded.step()
    twins.train(1, start=1).check()


@pytest.mark.parametrize("scheme", ["fsdp", "hsdp", "fsdp over tensor parallel", "ddp"])
@on_ranks
def test_a_model_trains_as_in_one_process(scheme):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    alone, mesh, part, parts = (
        copy.deepcopy(model),
        MESHES["line" if scheme == "fsdp" else "grid"],
        dist.get_rank(),
        RANKS,
    )
    if scheme == "fsdp over tensor parallel":
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh, part, parts = mesh["outer"], mesh["outer"].get_local_rank(), 2
    model = nn.parallel.DistributedDataParallel(model) if scheme == "ddp" else fully_shard(model, mesh=mesh)
    for each, group, chunks in ((model, dist.group.WORLD, (parts, part)), (alone, None, (1, 0))):
        optimizer = Muon(optdsl.muon_groups(each), lr=0.02, ns_bfloat16=False, process_group=group)
        for seed in range(3):
            optimizer.zero_grad()
            each(random((8, 5), seed).chunk(chunks[0])[chunks[1]]).square().mean().backward()
            optimizer.step()
    for param, twin in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(held(param), shard_like(twin.detach(), param), rtol=1e-8, atol=1e-10)

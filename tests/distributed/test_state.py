"""State is placed to match its parameter, and survives checkpoints on any number of ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from optdsl.optim import Adafactor, AdamW
from tests.distributed.support import Placed, Twins, held, is_in, on, spec_named
from tests.distributed.world import MESHES, on_ranks

R, STRIDED = Replicate(), _StridedShard(0, split_factor=2)


@pytest.mark.parametrize(
    ("shape", "placements", "rows", "columns", "squeezed_columns"),
    [
        ((8, 6), (R, Shard(0)), (R, Shard(0)), (R, R), (R, R)),
        ((8, 6), (Shard(0), Shard(1)), (Shard(0), R), (R, Shard(1)), (R, Shard(0))),
        ((8, 6), (STRIDED, Shard(0)), (STRIDED, Shard(0)), (R, R), (R, R)),
        ((3, 8, 6), (Shard(0), Shard(2)), (Shard(0), R), (Shard(0), Shard(2)), (Shard(0), Shard(1))),
    ],
    ids=str,
)
@on_ranks
def test_placements(shape, placements, rows, columns, squeezed_columns):
    expected = {
        "adafactor": {"row_var": rows, "col_var": columns},
        "hf_adafactor": {"exp_avg": placements, "exp_avg_sq_row": rows, "exp_avg_sq_col": squeezed_columns},
    }
    for stem, wanted in expected.items():
        twins = Twins(spec_named(stem).cls, [on("grid", shape, *placements)], **spec_named(stem).busy_options)
        twins.sharded.preinitialize()
        state = twins.sharded.state[twins.params[0]]
        assert {key: value.placements for key, value in state.items() if isinstance(value, DTensor)} == wanted


def model_of(twins):
    return torch.nn.ParameterList(twins.params)


def layouts_on(mesh):
    # On three ranks, some of these have an empty shard.
    cuts = [((7, 5), 0), ((4, 6), 0), ((5, 2), 1), ((2,), 0), ((3, 4, 5), 0)]
    return [Placed(shape, mesh, (Shard(axis),)) for shape, axis in cuts] + [Placed((3, 3))]


@pytest.mark.quick(stem=["adafactor", "sgd"])
@pytest.mark.parametrize("stem", ["adafactor", "hf_adafactor", "nadam", "sgd"])
@on_ranks
def test_saved_on_two_ranks_and_resumed_on_one_and_on_three(stem, tmp_path):
    spec = spec_named(stem)
    options = {**spec.busy_options, "maximize": True}
    if is_in("pair"):
        twins = Twins(spec.cls, layouts_on("pair"), **options).train(2)
        model, optimizer = get_state_dict(model_of(twins), twins.sharded)
        saved = {"model": model, "optimizer": optimizer}
        dcp.save(saved, checkpoint_id=tmp_path, process_group=MESHES["pair"].get_group())
    dist.barrier()

    mesh = "three" if is_in("three") else None
    twins = Twins(spec.cls, layouts_on(mesh), **options)
    model, optimizer = get_state_dict(model_of(twins), twins.sharded)
    loaded = {"model": model, "optimizer": optimizer}
    where = {"process_group": MESHES[mesh].get_group()} if mesh else {"no_dist": True}
    dcp.load(loaded, checkpoint_id=tmp_path, **where)
    set_state_dict(model_of(twins), twins.sharded, model_state_dict=model, optim_state_dict=loaded["optimizer"])
    for step in range(2):
        twins.set_grads(step)
        twins.whole.step()
    if stem == "sgd":  # Like torch's, its distributed checkpoint has no count. No result depends on one.
        for state in twins.sharded.state.values():
            state["step"].fill_(2)
    twins.train(2, start=2).check()


@pytest.mark.parametrize("stem", ["adafactor", "adamw", "sgd", "rprop"])
@on_ranks
def test_asking_for_state_before_the_first_step_spoils_nothing(stem):
    twins = Twins(spec_named(stem).cls, layouts_on("line"), **spec_named(stem).busy_options, foreach=True)
    state = get_optimizer_state_dict(model_of(twins), twins.sharded)["state"]
    assert [each.get("step", 0) for each in state.values()] == [0] * len(twins.params)
    twins.train(2).check()


@pytest.mark.parametrize("cls", [Adafactor, AdamW])
@on_ranks
def test_a_first_step_at_rate_zero_counts_even_where_the_gradient_is_zero(cls):
    twins = Twins(cls, [on("grid", (8, 6), Shard(0), Shard(1))], lr=0.0, foreach=True)
    twins.set_grads(0, lambda grad: torch.nn.functional.pad(grad[:1, :1], (0, 5, 0, 7)))
    twins.step()
    assert twins.sharded.state[twins.params[0]]["step"] == 1
    twins.check()


@pytest.mark.parametrize("source", ["whole", "sharded"])
@on_ranks
def test_loading_copies_a_full_or_a_sharded_state_dict(source):
    cls = spec_named("hf_adafactor").cls
    layouts = [*layouts_on("line"), on("grid", (8, 6), STRIDED, Shard(0)), on("grid", (5, 3), Shard(0), Shard(1))]
    twins = Twins(cls, layouts, beta1=0.9, foreach=True).train(2)
    saved = copy.deepcopy(getattr(twins, source).state_dict())
    twins.sharded = cls(twins.params, foreach=True)
    twins.sharded.load_state_dict(saved)
    held(saved["state"][0]["exp_avg"]).zero_()
    twins.train(1, start=2).check()


@on_ranks
def test_state_that_is_a_bare_shard_or_is_placed_otherwise_is_refused():
    twins = Twins(Adafactor, [on("line", (8, 6), Shard(0))], foreach=True).train(1)
    rows = twins.sharded.state[twins.params[0]]["row_var"]
    for wrong, message in ((held(rows), r"has shape \(2, 1\)"), (rows.redistribute(placements=[R]), "is placed as")):
        saved = twins.sharded.state_dict()
        saved["state"][0]["row_var"] = wrong
        with pytest.raises(ValueError, match=f"state 'row_var' of parameter 0 {message}"):
            twins.sharded.load_state_dict(saved)
    twins.train(1, start=1).check()

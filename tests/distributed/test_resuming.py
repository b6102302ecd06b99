"""`optdsl.checkpoint` passes a run between numbers of ranks and ways of sharding, and fails on all ranks or none."""

import os
from contextlib import nullcontext
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import optdsl
from optdsl import checkpoint, optim
from optdsl.checkpoint.files import Files
from optdsl.wrappers import EMA
from tests.distributed.support import is_in
from tests.distributed.world import MESHES, on_ranks
from tests.support.catalogue import BY_STEM
from tests.support.oracle import assert_identical
from tests.support.runs import Net, assert_go_on_alike, freeze, set_grads, train, weights_of

# Each rule, the model's dtype, and the options that only the saving run is told.
RULES = {
    "adafactor": (optim.Adafactor, torch.float64, {}),
    "compact": (optim.AdamW, torch.bfloat16, {"state_dtype": torch.int8, "exact_weights": True, "amsgrad": True}),
    "soap": (optim.SOAP, torch.float64, {}),
    "average": (EMA[optim.AdamW], torch.float64, {}),
    "torch": (torch.optim.AdamW, torch.float64, {"amsgrad": True}),
}


@cache
def alone():
    """A process group of only this rank."""
    return dist.new_subgroups(1)[0]


def group_of(ranks):
    return alone() if ranks is None else MESHES[ranks].get_group()


def new(way, ranks, cls=optim.AdamW, dtype=torch.float64, seed=0, **options):
    model = Net(seed, dtype)
    options |= {"backend": "single"} if hasattr(cls, "rule") else {}
    if ranks and way == "fsdp":
        fully_shard(model, mesh=MESHES[ranks])
    elif ranks and way == "tensor":
        parallelize_module(model, MESHES[ranks], {"first": ColwiseParallel(), "last": RowwiseParallel()})
    elif ranks:
        model = DistributedDataParallel(model, process_group=group_of(ranks))
        options |= (
            {"process_group": group_of(ranks), "shard_state": way == "shard_state"} if "backend" in options else {}
        )
    if ranks and way == "zero":
        options = {key: options[key] for key in options.keys() - {"process_group", "shard_state"}}
        return model, ZeroRedundancyOptimizer(model.parameters(), cls, process_group=group_of(ranks), **options)
    return model, cls(model.parameters(), **options)


def stored(folder):
    """The tensors of a checkpoint, whole."""
    files = Files(folder)
    return {key: files.read(key) for key in files.under("") if files.shape(key) is not None}


def check_resuming(folder, way, cls, dtype, options):
    """Saves on two ranks, goes on exactly on those, and then passes the run by way of three ranks and of one."""
    alone()

    def stopped(ranks):
        model, optimizer = train(*new(way, ranks, cls, dtype, **options), 2)
        getattr(optimizer, "eval", lambda: None)()
        with torch.no_grad():
            model()  # This leaves FSDP2's gathered weights in the model.
        return model, optimizer

    if is_in("pair"):
        checkpoint.save(folder / "pair", *(source := stopped("pair")), process_group=group_of("pair"))
        checkpoint.load(folder / "pair", *(target := new(way, "pair", cls, dtype, 1)), process_group=group_of("pair"))
        assert_go_on_alike(target, source)
    dist.barrier()
    if is_in("three"):
        checkpoint.load(folder / "pair", *(target := new(way, "three", cls, dtype, 1)), process_group=group_of("three"))
        checkpoint.save(folder / "three", *target, process_group=group_of("three"))
    dist.barrier()
    if dist.get_rank() == 0:
        runs = [new(way, None, cls, dtype, seed) for seed in (1, 2)]
        for name, run in zip(("pair", "three"), runs, strict=True):
            checkpoint.load(folder / name, *run, process_group=alone())
        # Shards that cut blocks of 8-bit state are rounded again on other ranks.
        is_recoded = "state_dtype" in options and way in ("fsdp", "tensor")
        if not is_recoded:
            assert_identical(stored(folder / "three"), stored(folder / "pair"))
        assert_go_on_alike(runs[1], runs[0], 0.02 * is_recoded)
        if cls in (optim.AdamW, torch.optim.AdamW) and not is_recoded:
            checkpoint.load(folder / "pair", *runs[0], process_group=alone())
            assert_go_on_alike(runs[0], stopped(None))


@pytest.mark.quick(way=["fsdp"], rule=["adafactor"])
@pytest.mark.quick(way=["shard_state"], rule=["compact"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("way", ["fsdp", "tensor", "ddp", "shard_state"])
@on_ranks
def test_a_run_resumes_on_any_number_of_ranks(way, rule, tmp_path):
    check_resuming(tmp_path, way, *RULES[rule])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ema[adamw]", "adamw_schedule_free", "muon"])
@pytest.mark.parametrize("way", ["fsdp", "ddp", "shard_state"])
@on_ranks
def test_a_program_that_starts_again_with_other_groups_resumes_on_other_ranks(way, name, tmp_path):
    """A group was added, and a layer was frozen. The new optimizer is told no option, and there are gradients."""

    def run(ranks, seed, frozen, **options):
        model = freeze(Net(seed, torch.float64 if name == "muon" else torch.bfloat16), *frozen)
        if ranks and way == "fsdp":
            fully_shard(model, mesh=MESHES[ranks])
        elif ranks:
            options |= {"process_group": group_of(ranks), "shard_state": way == "shard_state"}
        return model, optdsl.create(model, name, backend="single", **options)

    def stopped(ranks):
        model, optimizer = train(*run(ranks, 0, ["first"], lr=0.01, exact_weights=True), 1)
        optimizer.add_param_group({"params": [("first.weight", model.first.weight.requires_grad_())], "lr": 0.02})
        train(model, optimizer, 1, start=1)
        train(freeze(model, "bias", "norm", "long"), optimizer, 1, start=2)
        getattr(optimizer, "eval", lambda: None)()
        return model, optimizer

    alone()
    if is_in("pair"):
        checkpoint.save(tmp_path, *stopped("pair"), process_group=group_of("pair"))
    dist.barrier()
    for ranks in ("pair", "three", None):
        if is_in(ranks or "pair"):
            target, source = run(ranks, 1, ["bias", "norm", "long"]), stopped(None)
            set_grads(target[0], 9)
            checkpoint.load(tmp_path, *target, process_group=group_of(ranks))
            if name == "muon":  # Its sums are added in another order on shards.
                torch.testing.assert_close(weights_of(target[0]), weights_of(source[0]), rtol=1e-9, atol=1e-9)
                source[0].load_state_dict(dict(zip(source[0].state_dict(), weights_of(target[0]), strict=True)))
            target[0].requires_grad_(), source[0].requires_grad_()
            assert_go_on_alike(target, source, 1e-9 * (name == "muon"))


@pytest.mark.quick(use_orig_params=[True])
@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks
def test_fsdp1_is_refused(use_orig_params, tmp_path):
    model = FullyShardedDataParallel(nn.Linear(8, 8), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    for call in (checkpoint.save, checkpoint.load):
        checkpoint.save(tmp_path, nn.Linear(8, 8), step=1)
        for module in (model, model.module):
            with pytest.raises(TypeError, match="FSDP1 flattens"):
                call(tmp_path, module, optim.AdamW(model.parameters()))
        assert checkpoint.load(tmp_path) == {"step": 1}


@pytest.mark.slow
@on_ranks
def test_zero_redundancy_needs_the_saved_groups(tmp_path):
    checkpoint.save(tmp_path, *train(*new("zero", "line"), 1))
    model = freeze(Net(1, torch.float64), "first")
    trained = [each for each in model.parameters() if each.requires_grad]
    with pytest.raises(ValueError, match="can't change its groups"):
        checkpoint.load(tmp_path, model, ZeroRedundancyOptimizer(trained, optim.AdamW))


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["adafactor", "torch"])
@on_ranks
def test_zero_redundancy_resumes(rule, tmp_path):
    check_resuming(tmp_path, "zero", *RULES[rule])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fsdp", "shard_state"])
@on_ranks
def test_every_rule_resumes_in_8_bits(way, tmp_path):
    def run(spec, seed, **options):
        torch.manual_seed(seed)
        model = nn.Linear(70, 70, bias=False)
        model = fully_shard(model, mesh=MESHES["pair"]) if way == "fsdp" else model
        options |= {"backend": "single", "shard_state": True, "process_group": group_of("pair")}
        return model, spec.cls(model.parameters(), **options)

    for spec in BY_STEM.values() if is_in("pair") else ():
        if spec.stem != "sparse_adam":
            source, target = train(*run(spec, 0, state_dtype="int8"), 2), run(spec, 1)
            checkpoint.save(tmp_path, *source, process_group=group_of("pair"))
            checkpoint.load(tmp_path, *target, process_group=group_of("pair"))
            assert_go_on_alike(target, source)


@pytest.mark.slow
@on_ranks
def test_torchs_checkpoint_of_shards_resumes_on_a_grid(tmp_path):
    source, target = train(*new("fsdp", "line", torch.optim.AdamW), 2), new("fsdp", "grid", seed=1)
    dcp.save({"app": dict(zip(("model", "optim"), get_state_dict(*source), strict=True))}, checkpoint_id=tmp_path)
    checkpoint.load(tmp_path, *target)
    assert_go_on_alike(target, source, 1e-12)


@on_ranks
def test_no_rank_holds_the_whole_of_sharded_state(tmp_path):
    def run():
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
        return model, optim.AdamW(model.parameters(), shard_state=True, backend="single")

    (model, optimizer), held = train(*run(), 1), []
    optimizer.consolidate_state_dict(to=0)
    with optimizer.register_state_dict_post_hook(lambda _, saved: held.extend(saved["state"].values())):
        checkpoint.save(tmp_path, model, optimizer)
    assert sum(not each[name].is_meta for each in held for name in ("exp_avg", "exp_avg_sq")) == 2
    assert dist.get_rank() != 0 or optimizer.state_dict()["state"][0]["exp_avg"].shape == (64, 64)
    with patch.object(Files, "read_box", autospec=True, side_effect=Files.read_box) as read:
        checkpoint.load(tmp_path, *run())
    assert [call.args[-1] for call in read.call_args_list] == [(16, 64)] * 8
    with pytest.raises(ValueError, match="process_group leaves out"):
        checkpoint.save(
            tmp_path / str(dist.get_rank() // 2), model, optimizer, process_group=MESHES["grid"].get_group(1)
        )


@pytest.mark.slow
@on_ranks
def test_the_stages_of_a_pipeline_keep_their_own_layers_and_values(tmp_path):
    def run(stages, seed):
        torch.manual_seed(seed)
        model = nn.ModuleDict({f"stage{at}": nn.Linear(3, 2 + at) for at in stages})
        model.register_buffer("replicated", torch.full((), float(rank)))
        return model, optim.AdamW(model.parameters(), lr=0.1 + seed, backend="single")

    rank, group = dist.get_rank(), alone()
    source, target, whole = train(*run([rank], 0), 2), run([rank], 1), run(range(4), 1)
    scaler, loaded = torch.amp.GradScaler("cpu", init_scale=2.0**rank), torch.amp.GradScaler("cpu")
    checkpoint.save(tmp_path, *source, step=2, seed=rank, scaler=scaler)
    assert checkpoint.load(tmp_path, *target, scaler=loaded) == {"step": 2, "seed": rank}
    assert loaded.get_scale() == 2**rank
    with pytest.warns(UserWarning, match="all get rank 0's"):
        assert checkpoint.load(tmp_path, *whole, scaler=loaded, process_group=group) == {"step": 2, "seed": 0}
    states = (run[1].state[run[0][f"stage{rank}"].weight] for run in (whole, source))
    assert_identical(*states)
    source[0].replicated.zero_()
    assert_go_on_alike(target, source)


@pytest.mark.quick(way=["shard_state"], failing=[2])
@pytest.mark.parametrize("way", ["shard_state", "fsdp"])
@pytest.mark.parametrize("failing", [0, 2])
@on_ranks
def test_an_error_on_one_rank_is_raised_on_all_and_changes_nothing(failing, way, tmp_path):
    def fail(*_, **__):
        raise OSError("only here")

    def broken(target):
        return patch(target, fail) if dist.get_rank() == failing else nullcontext()

    cls = optim.SOAP if way == "fsdp" else optim.AdamW  # Each sends state between the ranks while it saves.
    source, target, twin = (train(*new(way, "line", cls, seed=seed), 1) for seed in (0, 1, 1))
    checkpoint.save(tmp_path, *source, step=1)
    names, hook = os.listdir(tmp_path), target[1].register_state_dict_pre_hook
    with hook(fail if dist.get_rank() == failing else lambda _: None), pytest.raises(OSError, match="only here"):
        checkpoint.save(tmp_path, *target)
    with broken("os.fsync"), pytest.raises(OSError, match="only here"):
        checkpoint.save(tmp_path, *target, seed=dist.get_rank())
    with pytest.raises(FileNotFoundError, match="one folder"):
        checkpoint.save(tmp_path / "other" if dist.get_rank() == 1 else tmp_path, *target, seed=dist.get_rank())
    assert set(os.listdir(tmp_path)) == {*names, "other"}
    for function in ("read", "read_box"):
        with broken(f"optdsl.checkpoint.files.Files.{function}"), pytest.raises(OSError, match="only here"):
            checkpoint.load(tmp_path, *target)
    assert_go_on_alike(target, twin)
    assert checkpoint.load(tmp_path, *target) == {"step": 1}
    assert_identical(weights_of(target[0]), weights_of(source[0]))

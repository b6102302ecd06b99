"""Checkpoints and pickles of runs on several ranks resume whole, and a rank that saves alone is told so."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_leaves

from optdsl import optim
from optdsl.runtime.distributed import attendance
from optdsl.wrappers import EMA
from tests.distributed.support import Placed, Twins, held, on
from tests.distributed.world import on_ranks
from tests.support.oracle import assert_identical, params_of, snapshot

SHARDED = [on("line", (64, 64), Shard(0)), on("line", (6, 6), Shard(0)), on("grid", (5, 8), Shard(0), Shard(1))]
COMPACT = {"dtype": torch.bfloat16, "state_dtype": torch.int8}
# The class and arguments that save, and those that load.
RUNS = {
    "muon": ("Muon", {"ns_bfloat16": False}, "Muon", {}),
    "soap": ("SOAP", {}, "SOAP", {}),
    "exact": ("AdamW", COMPACT | {"exact_weights": True, "rounding_seed": 5}, "AdamW", COMPACT),
    "wrapped": ("AdamW", {}, "EMA", {}),
}
QUICK = {("muon", "full"), ("muon", "broadcast"), ("exact", "files"), ("wrapped", "broadcast")}


def build(name, options):
    return Twins(EMA[optim.AdamW] if name == "EMA" else getattr(optim, name), SHARDED, backend="single", **options)


def local_weights(twins):
    return list(map(held, twins.sharded.float32_weights().values()))


@pytest.mark.parametrize(
    ("run", "way"),
    [
        pytest.param(run, way, marks=[pytest.mark.slow] * ((run, way) not in QUICK))
        for run in RUNS
        for way in ("files", "flat files", "full", "broadcast", "flat broadcast")
    ],
)
@on_ranks
def test_a_sharded_run_resumes_in_an_optimizer_that_has_gradients(run, way, tmp_path):
    source, target = build(*RUNS[run][:2]).train(2), build(*RUNS[run][2:])
    models = [torch.nn.ParameterList(each.params) for each in (source, target)]
    form = {"flatten_optimizer_state_dict": "flat" in way, "full_state_dict": "files" not in way}
    target.set_grads(0)
    saved = get_optimizer_state_dict(
        models[0], source.sharded, options=StateDictOptions(**form, cpu_offload="broadcast" in way)
    )
    options = StateDictOptions(**form, broadcast_from_rank0="broadcast" in way)
    if "files" in way:
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(saved := get_optimizer_state_dict(models[1], target.sharded, options=options), checkpoint_id=tmp_path)
        assert all(isinstance(x, DTensor) for x in tree_leaves(saved) if torch.is_tensor(x) and x.numel() >= 4096)
    set_optimizer_state_dict(models[1], target.sharded, saved, options=options)
    models[1].load_state_dict(models[0].state_dict())
    assert_identical(*(local_weights(each.train(2, start=2)) for each in (target, source)))


def replicated(cls=optim.SOAP):
    return Twins(cls, [Placed((6, 6)), Placed((4, 5))], replicas=dist.group.WORLD, backend="single").train(2)


@on_ranks
def test_a_pickle_has_the_other_ranks_matrices():
    twins = replicated()
    copies = [pickle.loads(pickle.dumps(twins.sharded)), copy.deepcopy(twins.sharded)]
    twins.train(1, start=2).check(1e-9)
    for each in copies:
        for param, twin in zip(params_of(each), twins.whole_params, strict=True):
            param.grad = twin.grad
        each.step()
        torch.testing.assert_close(snapshot(each), snapshot(twins.whole))


@pytest.mark.parametrize("name", ["SOAP", "NorMuon"])
@on_ranks
def test_rank_zero_alone_is_refused_and_the_ranks_stay_in_step(name):
    assert attendance.PATIENCE < 10
    twins = replicated() if name == "SOAP" else build(name, {}).train(2)
    pickling, loading = (
        partial(pickle.dumps, twins.sharded),
        partial(twins.sharded.load_state_dict, twins.sharded.state_dict()),
    )
    with mock.patch.object(attendance, "PATIENCE", 0.05):
        for call in (twins.sharded.state_dict, pickling if name == "SOAP" else loading):
            if dist.get_rank() == 0:
                with pytest.raises(RuntimeError, match="every rank must call"):
                    call()
    dist.barrier()
    twins.train(1, start=2).check(0.05 if name == "NorMuon" else 1e-9)


@on_ranks
def test_ranks_that_wait_for_a_slow_rank_zero_say_so_and_go_on():
    twins = replicated()
    # Rank 0 is held at a barrier, which each of the others reaches only by giving its warning.
    warn = mock.Mock(side_effect=lambda *_, **__: dist.barrier())
    with mock.patch.object(attendance, "PATIENCE", 0.05), mock.patch.object(attendance, "warnings", warn=warn):
        if dist.get_rank() == 0:
            dist.barrier()
        saved = twins.sharded.state_dict()
    assert dist.get_rank() == 0 or "every rank must call state_dict()" in warn.call_args.args[0]
    torch.testing.assert_close(saved["state"], twins.whole.state_dict()["state"])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["full", "files"])
@on_ranks
def test_fsdp1_resumes(way, tmp_path):
    def run(steps):
        torch.manual_seed(0)
        model = FullyShardedDataParallel(torch.nn.Linear(8, 8), device_id=torch.device("cpu"), use_orig_params=True)
        return go_on(model, optim.AdamW(model.parameters(), backend="single"), steps)

    def go_on(model, optimizer, steps):
        for _ in range(steps):
            model(torch.ones(2, 8)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    source, target, options = run(2), run(0), StateDictOptions(full_state_dict=way == "full")
    saved = get_optimizer_state_dict(*source, options=options)
    if way == "files":
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(saved := get_optimizer_state_dict(*target), checkpoint_id=tmp_path)
    set_optimizer_state_dict(*target, saved, options=options)
    for param, weights in zip(target[0].parameters(), source[0].parameters(), strict=True):
        param.data.copy_(weights)
    assert_identical(*(list(go_on(*each, 2)[0].parameters()) for each in (target, source)))

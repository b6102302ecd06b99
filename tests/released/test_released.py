"""Folders, checkpoints and pickles that a release made open whole, and their runs continue as they did."""

import importlib
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.released import runs
from tests.released.judging import assert_ends_alike, assert_whole
from tests.support.catalogue import ROOT
from tests.support.device import BACKENDS
from tests.support.oracle import backends_of

RELEASES = sorted({run.folder for run in runs.RUNS})
ADAMW = runs.BY_NAME["c2d624d-adamw"]
# The others take the C kernels only under --slow, since each rule and dtype is a compilation.
QUICK_IN_C = ("adamw", "sgd", "mine", "ema_in_eval", "exact", "folder_prodigy")

RESUME = """
import pickle
from tests.released import judging, runs
run = runs.BY_NAME["c2d624d-adamw"]
optimizer = runs.train(run, pickle.loads(run.file("pickle").read_bytes()), runs.AFTER)
judging.assert_ends_alike(run, optimizer)
print(type(optimizer).__module__)
"""


def each_run(chosen=runs.RUNS):
    cases = [
        pytest.param(run, backend, marks=[pytest.mark.slow] * (backend == "c" and run.name not in QUICK_IN_C))
        for run in chosen
        for backend in ("foreach", "c")
    ]
    return pytest.mark.parametrize(("run", "backend"), cases, ids=str)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    for release in RELEASES:
        monkeypatch.syspath_prepend(release)


def assert_continues(run, optimizer, backend, steps=runs.AFTER):
    """The runs were frozen with the C kernels, whose elementwise results are the same on every processor."""
    for group in optimizer.param_groups:
        group["backend"] = backend
    assert_ends_alike(run, runs.train(run, optimizer, steps), same_last_bits=backend == "c")


def resumed(run):
    optimizer, saved = runs.start(run), torch.load(run.file("checkpoint"))
    for param, weights in zip(runs.params_of(optimizer), saved["weights"], strict=True):
        param.data.copy_(weights)
    optimizer.load_state_dict(saved["optimizer"])
    return optimizer


def copy_of(stem, folder):
    source = ADAMW.folder / "released_folders" / stem
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("__pycache__"))


@pytest.mark.quick(run=[runs.BY_NAME[f"c2d624d-{name}"] for name in ("adamw", "adafactor", "muon", "mine")])
@each_run([run for run in runs.RUNS if "folder" in run.classes and "SOAP" not in run.classes])
def test_a_run_from_the_start(run, backend):
    optimizer = runs.start(run)
    for group in optimizer.param_groups:
        group["backend"] = backend
    assert_continues(run, runs.train(run, optimizer, runs.BEFORE), backend)


@each_run()
def test_a_checkpoint(run, backend):
    assert_whole(run, optimizer := resumed(run))
    assert_continues(run, optimizer, backend)


@each_run()
def test_a_pickle(run, backend):
    optimizer = pickle.loads(run.file("pickle").read_bytes())
    # The pickle of a wrapped or loaded class carries its specs, and the bundled ones may have changed since.
    if " " not in run.classes and ".opt" not in run.classes:
        assert type(optimizer) is runs.class_of(run)
    assert_whole(run, optimizer := pickle.loads(pickle.dumps(optimizer)))
    assert_continues(run, optimizer, backend)


@pytest.mark.slow
@pytest.mark.parametrize("run", runs.RUNS[::3], ids=str)
def test_a_pickle_can_be_traced(run):
    optimizer = pickle.loads(run.file("pickle").read_bytes())
    for group in optimizer.param_groups:
        group["backend"] = "single"
    param, traces = runs.params_of(optimizer)[0], []
    optimizer.register_step_pre_hook(lambda *_: traces.append(optimizer.trace(param)))
    runs.train(run, optimizer, runs.AFTER[:1])
    torch.testing.assert_close(traces[0]["param"].to(param.dtype), param.detach(), rtol=0.02, atol=1e-3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@each_run([run for run in runs.RUNS if run.is_distributed])
def test_a_distributed_checkpoint(run, backend):
    model = torch.nn.ParameterList(runs.params_of(optimizer := runs.start(run)))
    loaded = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(loaded, checkpoint_id=run.file("distributed"), no_dist=True)
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    assert_whole(run, optimizer)
    assert_continues(run, optimizer, backend)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("c2d624d-adafactor", "row_var"),
        ("c2d624d-muon", "momentum_buffer"),
        ("3c33f21-ema", "exp_avg"),
        ("3c33f21-float16", "exp_avg_sq"),
        ("3c33f21-int8", "exp_avg"),
        ("3c33f21-exact", "param:remainder"),
        ("3c33f21-prodigy_bfloat16", "s"),
        ("3c33f21-soap_int8", "left"),
        ("7b43230-int8", "exp_avg"),
        ("7b43230-galore_int8", "projected_avg"),
    ],
)
def test_the_allowance_for_noise_hides_no_lost_state(name, key):
    optimizer = resumed(run := runs.BY_NAME[name])
    optimizer.state[runs.params_of(optimizer)[len(run.dtypes) - 1]][key].zero_()
    with pytest.raises(AssertionError, match="of parameter"):
        assert_whole(run, optimizer)
    with pytest.raises(AssertionError, match="of parameter"):
        assert_continues(run, optimizer, "foreach")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["c2d624d-mine", "3c33f21-folder_free"])
def test_a_folder_has_every_back_end(name, backend):
    optimizer = resumed(run := runs.BY_NAME[name])
    assert_continues(run, optimizer, backend)
    assert backends_of(optimizer) == {backend}


def test_a_read_only_folder_in_several_processes_and_with_a_damaged_cache(tmp_path):
    folder = copy_of("adamw", tmp_path / "site/released_folders/adamw")
    before = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    for path in (folder, *before):
        path.chmod(path.stat().st_mode & ~0o222)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "OPTDSL_CACHE_DIR": str(tmp_path / "cache")}

    def resume(count):
        # Permissions don't stop root, so the folder is compared too, and Python is told to leave no bytecode.
        command = [sys.executable, "-B", "-c", RESUME]
        processes = [subprocess.Popen(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(count)]
        assert {each.communicate()[0].strip() for each in processes} == {b"released_folders.adamw.optimizer"}

    resume(2)
    (rule,) = tmp_path.glob("cache/*/rule.py")
    rule.write_bytes(b"")
    resume(1)
    assert {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")} == before


def test_a_renamed_folder_with_windows_line_ends_and_a_file_of_the_users(tmp_path, monkeypatch):
    folder = copy_of("adamw", tmp_path / "adam")
    for path in folder.rglob("*.*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    (folder / "notes.py").write_text("RATE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("adam").AdamW([torch.ones(1)]).defaults["weight_decay"] == 0.01
    assert importlib.import_module("adam.notes").RATE == 3


@pytest.mark.parametrize("missing", ["adam.opt", "adamw.opt", "common.opt"])
def test_a_folder_that_lacks_a_spec_is_refused(tmp_path, monkeypatch, missing):
    (copy_of("adamw", tmp_path / "lacking") / "spec" / missing).unlink()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="restore them, or run 'optdsl build'"):
        importlib.import_module("lacking")

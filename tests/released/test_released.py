"""Folders, checkpoints and pickles that a release made still open, and resume bit for bit."""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.released import runs
from tests.support.catalogue import ROOT
from tests.support.device import BACKENDS
from tests.support.oracle import assert_identical, backends_of

RELEASE = Path(__file__).parent / "c2d624d"
each_run = pytest.mark.parametrize("name", runs.RUNS)

RESUME = """
import pickle, sys, torch
from tests.released import runs
optimizer = runs.train(pickle.load(open(sys.argv[1] + ".pickle", "rb")), range(3, 6))
torch.testing.assert_close(runs.tensors_of(optimizer), torch.load(sys.argv[1] + ".end"), rtol=0, atol=0)
print(type(optimizer).__module__)
"""


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(RELEASE)


def assert_ends_alike(optimizer, name):
    assert_identical(runs.tensors_of(optimizer), torch.load(RELEASE / f"{name}.end"))


def copy_of(stem, folder):
    return shutil.copytree(RELEASE / "released_folders" / stem, folder, ignore=shutil.ignore_patterns("__pycache__"))


@each_run
def test_a_run_from_the_start(name):
    assert_ends_alike(runs.train(runs.start(name, RELEASE), range(6)), name)


@each_run
def test_a_checkpoint(name):
    optimizer, saved = runs.start(name, RELEASE), torch.load(RELEASE / f"{name}.checkpoint")
    for param, weights in zip(runs.params_of(optimizer), saved["weights"], strict=True):
        param.data.copy_(weights)
    optimizer.load_state_dict(saved["optimizer"])
    assert_ends_alike(runs.train(optimizer, range(3, 6)), name)


@each_run
def test_a_pickle(name):
    optimizer = pickle.loads((RELEASE / f"{name}.pickle").read_bytes())
    assert type(optimizer) is type(runs.start(name, RELEASE))
    assert_ends_alike(runs.train(pickle.loads(pickle.dumps(optimizer)), range(3, 6)), name)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_folder_has_every_back_end(backend):
    optimizer = runs.start("mine", RELEASE)
    for group in optimizer.param_groups:
        group["backend"] = backend
    runs.train(optimizer, range(6))
    assert backends_of(optimizer) == {backend}
    torch.testing.assert_close(runs.tensors_of(optimizer), torch.load(RELEASE / "mine.end"))


def test_a_read_only_folder_in_several_processes_and_with_a_damaged_cache(tmp_path):
    folder = copy_of("adamw", tmp_path / "site/released_folders/adamw")
    before = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    for path in (folder, *before):
        path.chmod(path.stat().st_mode & ~0o222)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "OPTDSL_CACHE_DIR": str(tmp_path / "cache")}

    def resume(count):
        # Permissions don't stop root, so the folder is compared too, and Python is told to leave no bytecode.
        command = [sys.executable, "-B", "-c", RESUME, RELEASE / "adamw"]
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

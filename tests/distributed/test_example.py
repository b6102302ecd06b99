"""Whole programs under torchrun: the example learns, and trainers save and resume sharded state."""

import os
import re
import socket
import subprocess
import sys

import pytest

from tests.distributed.world import LOOPBACK
from tests.support.catalogue import ROOT


def torchrun(*arguments):
    """What a program prints on two ranks."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    result = subprocess.run(
        [sys.executable, *launcher, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_fsdp2_under_torchrun(tmp_path):
    printed = torchrun(ROOT / "examples/fsdp2.py", "--steps=30", "--checkpoint", tmp_path / "run")
    first, _, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < 0.6 * first
    printed = torchrun(ROOT / "examples/fsdp2.py", "--steps=10", "--checkpoint", tmp_path / "run")
    assert float(re.search(r"step 40: loss (\S+)", printed)[1]) < 0.6 * first


@pytest.mark.slow
def test_trainers_save_and_resume_sharded_state(tmp_path):
    torchrun("--module", "tests.distributed.trainers", tmp_path)
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.slow
def test_a_configured_trainer_on_two_ranks(tmp_path):
    torchrun("--module", "tests.distributed.configured", tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.slow
@pytest.mark.parametrize("library", ["fsdp1", "fsdp2", "zero2", "zero3"])
def test_a_configured_trainer_that_shards_the_model(library, tmp_path):
    torchrun("--module", "tests.distributed.configured_shards", tmp_path, library)
    assert (tmp_path / "resumed/checkpoint-4").exists()

"""The example runs under torchrun, and learns."""

import os
import re
import socket
import subprocess
import sys

import pytest

from tests.distributed.world import LOOPBACK
from tests.support.catalogue import ROOT


@pytest.mark.slow
def test_fsdp2_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    result = subprocess.run(
        [sys.executable, *launcher, ROOT / "examples/fsdp2.py", "--steps=30", "--checkpoint", tmp_path / "run"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    first, _, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last < 0.6 * first
    assert (tmp_path / "run/.metadata").exists()

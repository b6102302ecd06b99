"""Installed outside the checkout, the command and the classes both work."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.catalogue import ROOT

USE = """
import os, torch, optdsl.optim
from generated.mine import AdamW
assert optdsl.__file__.startswith(os.environ["PYTHONPATH"]), optdsl.__file__
for cls in (AdamW, optdsl.optim.Adafactor):
    param = torch.ones(2, 2)
    param.grad = torch.ones(2, 2)
    cls([param], lr=0.5, weight_decay=0, backend="c").step()
    print(f"{param.mean():.5f}", cls.__module__.split(".")[0])
"""


def run(*command, **keywords):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git repository")
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        site,
        requirement,
    )
    # A derived optimizer, so the bundled spec that it builds on must have been installed too.
    shutil.copy(ROOT / "specs/adamw.opt", tmp_path / "mine.opt")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    run(site / "bin/optdsl", "build", "mine.opt", **outside)
    assert run(sys.executable, "-c", USE, **outside) == "0.50000 generated\n0.50000 optdsl_generated\n"


def test_triton_is_left_to_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert not any("triton" in each for each in project["dependencies"])
    assert project["optional-dependencies"]["triton"]

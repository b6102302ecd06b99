"""Installed outside the checkout, the command and the classes both work, with no C compiler."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch

from optdsl.runtime.backends.c import libraries
from tests.support.catalogue import ROOT

USE = """
import os, warnings, torch, optdsl.optim
from generated.mine import AdamW
assert optdsl.__file__.startswith(os.environ["PYTHONPATH"]), optdsl.__file__
warnings.simplefilter("always")
for cls in (optdsl.optim.Rprop, AdamW):
    param = torch.ones(2, 2)
    param.grad = torch.ones(2, 2)
    with warnings.catch_warnings(record=True) as caught:
        cls([param], lr=0.5).step()
    print(f"{param.mean():.3f}", cls.__module__.split(".")[0], sum("C compiler" in str(each) for each in caught))
print(*{line.split("/")[-2] for line in open("/proc/self/maps") if "/prebuilt/" in line})
"""


def run(*command, **keywords):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def use_without_a_compiler(requirement, folder):
    """Installs a copy, and gives what a bundled optimizer and a spec of the user's print."""
    site, programs = folder / "site", folder / "bin"
    programs.mkdir()
    (programs / "git").symlink_to(shutil.which("git"))
    bare = {name: value for name, value in os.environ.items() if name not in ("CC", "OPTDSL_CFLAGS")}
    bare |= {"PATH": str(programs), "OPTDSL_CACHE_DIR": str(folder / "cache")}
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site]
    run(sys.executable, "-m", *install, requirement, env=bare)
    # A derived optimizer, so the bundled spec that it builds on must have been installed too.
    shutil.copy(ROOT / "specs/adamw.opt", folder / "mine.opt")
    outside = {"cwd": folder, "env": bare | {"PYTHONPATH": str(site)}}
    run(site / "bin/optdsl", "build", "mine.opt", **outside)
    return run(sys.executable, "-c", USE, **outside).splitlines()


@pytest.mark.skipif(not libraries.HAS_LEVELS, reason="kernels are built ahead for Linux on x86-64")
def test_a_wheel_runs_its_kernels_without_a_compiler(tmp_path):
    settings = f"VENV={sys.prefix}", f"DIST={tmp_path}", "WHEEL_SPECS=specs/rprop.opt"
    run("make", "--assume-old=setup", "wheel", *settings, cwd=ROOT)
    (wheel,) = tmp_path.glob("*-py3-none-linux_x86_64.whl")
    level = torch.backends.cpu.get_cpu_capability().lower()
    assert use_without_a_compiler(wheel, tmp_path) == ["0.500 optdsl_generated 0", "0.495 generated 1", level]


@pytest.mark.skipif(not (ROOT / ".git").exists() or sys.platform != "linux", reason="it needs a repository, on Linux")
def test_a_git_url_installs_without_a_compiler(tmp_path):
    printed = use_without_a_compiler(f"git+{ROOT.as_uri()}", tmp_path)
    assert printed == ["0.500 optdsl_generated 1", "0.495 generated 0", ""]


def test_triton_is_left_to_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert not any("triton" in each for each in project["dependencies"])
    assert project["optional-dependencies"]["triton"]

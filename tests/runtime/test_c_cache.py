"""The cache of built kernels, and compilers that are missing or broken."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from optdsl.optim import SGD, Adafactor
from optdsl.runtime.backends.c import toolchain
from optdsl.runtime.plan import apply, fingerprint, routing
from tests.support.oracle import backends_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses shell scripts and fork")

ONE_STEP = """
import glob, os, sys, threading, torch
from optdsl.optim import SGD
from optdsl.runtime.plan.inputs import Inputs
param = torch.ones(1)
param.grad = torch.ones(1)
optimizer = SGD([param], lr=0.25, backend="c")
def step():
    optimizer.step()
    print(param.item())
"""
AFTER_THE_MAIN_THREAD = "threading.Thread(target=lambda: (threading.main_thread().join(), step())).start()"
FORKS_DURING_A_BUILD = """
optimizer._optdsl.start_builds(Inputs(optimizer.param_groups, optimizer._optdsl.store({})))
while threading.active_count() > 1 and not glob.glob(os.environ["OPTDSL_CACHE_DIR"] + "/building-*/*.c"):
    pass
if not os.fork():
    sys.exit()
os.wait()
step()
"""


def forget():
    """As a new process would start."""
    toolchain._search.cache_clear()
    toolchain._start.cache_clear()
    fingerprint._compiled.cache_clear()
    routing.warn_once.cache_clear()
    apply.SPARES.clear()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTDSL_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache"
    forget()


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets CC to the real compiler behind some lines of shell, and returns the log of its builds."""

    def install(lines=""):
        script, log = tmp_path / "fake cc", tmp_path / "log"
        log.touch()
        script.write_text(f'#!/bin/sh\n{lines}\necho "$*" | grep shared >> "{log}"\nexec {shutil.which("cc")} "$@"\n')
        script.chmod(0o755)
        monkeypatch.setenv("CC", f'"{script}"')
        return log

    return install


def step(backend="c"):
    """Takes a step, checks it, and tells which back end served."""
    param = torch.ones(40)
    param.grad = torch.ones(40)
    optimizer = SGD([param], lr=0.25, backend=backend)
    optimizer.step()
    assert (param == 0.75).all()
    return backends_of(optimizer)


def in_new_processes(count):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=step) for _ in range(count)]
    with warnings.catch_warnings(action="ignore"):
        for process in processes:
            process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * count


def test_a_second_start_builds_nothing(compiler, cache):
    log = compiler()
    step()
    builds = log.read_text()
    forget()
    step()
    assert log.read_text() == builds != ""
    assert cache.stat().st_mode & 0o777 == 0o700


def test_several_processes_start_at_once(cache):
    in_new_processes(4)
    assert [entry.suffix for entry in cache.iterdir()] == [".so"] * 3  # The probe, the fingerprints and the kernel.


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_truncated_entry_is_rebuilt(cache, kept):
    in_new_processes(1)
    for entry in cache.iterdir():
        os.truncate(entry, kept)
    in_new_processes(1)
    assert all(entry.stat().st_size > kept for entry in cache.iterdir())


@pytest.mark.quick(start=[FORKS_DURING_A_BUILD])
@pytest.mark.parametrize("start", [AFTER_THE_MAIN_THREAD, FORKS_DURING_A_BUILD], ids=["late", "fork"])
def test_a_first_step_at_an_awkward_time(start):
    result = subprocess.run([sys.executable, "-c", ONE_STEP + start], capture_output=True, text=True)
    assert result.stdout == "0.75\n", result.stderr


def test_a_home_that_cannot_be_written(monkeypatch, tmp_path):
    # A file in the way stops root too, which permissions would not.
    (tmp_path / "home").touch()
    monkeypatch.delenv("OPTDSL_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert step() == {"c"}


def test_a_folder_that_others_can_write_is_not_used(cache):
    cache.mkdir()
    cache.chmod(0o777)
    assert step() == {"c"}
    assert not list(cache.iterdir())


def test_another_processor_gets_its_own_entries(monkeypatch, cache):
    step()
    first = set(cache.iterdir())
    forget()
    monkeypatch.setattr(toolchain, "_processor", lambda: "another")
    step()
    assert len(set(cache.iterdir()) - first) == len(first)


def test_a_compiler_without_openmp_still_builds(compiler):
    log = compiler('case "$*" in *openmp*) exit 1;; esac')
    assert step() == {"c"}
    assert "openmp" not in log.read_text()


@pytest.mark.parametrize("fault", ["missing", "always fails", "fails on kernels"])
def test_without_a_working_compiler(monkeypatch, compiler, fault):
    if fault == "missing":
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", "")
    else:
        compiler(f'case "$*" in *{"VARIANT" if fault == "fails on kernels" else ""}*) echo broken >&2; exit 3;; esac')
    with pytest.warns(UserWarning, match="using torch operations") as caught:
        assert step("auto") == step("auto") == {"foreach"}
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="Install gcc or clang"):
        step("c")


def test_a_failed_build_costs_only_the_tensors_that_need_it(compiler):
    """The transposed matrix gets its first gradient late, when the plan is cached."""
    compiler('case "$*" in *TRANSPOSED=1*) echo broken >&2; exit 3;; esac')
    vector, plain, transposed = torch.ones(3), torch.ones(3, 4, dtype=torch.float64), torch.ones(4, 3).t()
    optimizer = Adafactor([vector, plain, transposed], lr=0.25)
    vector.grad, plain.grad = torch.ones_like(vector), torch.ones_like(plain)
    optimizer.step()
    vector.grad, plain.grad, transposed.grad = None, None, torch.ones_like(transposed)
    with pytest.warns(UserWarning, match="using torch operations.*broken"):
        optimizer.step()
    assert all((param == 0.75).all() for param in (vector, plain, transposed))
    assert [(each.backend, each.names) for each in optimizer.plan()] == [("c", (0, 1)), ("foreach", (2,))]
    assert step("auto") == {"c"}


def test_a_warm_cache_needs_no_compiler(monkeypatch):
    step()
    forget()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    with warnings.catch_warnings(action="error"):
        assert step("auto") == step("c") == {"c"}


def test_a_full_disk_is_named(compiler):
    compiler('case "$*" in *shared*) echo "ld: No space left on device" >&2; exit 1;; esac')
    with pytest.warns(UserWarning, match="No space left on device.*OPTDSL_CACHE_DIR") as caught:
        assert step("auto") == {"foreach"}
    assert "gcc" not in str(caught[0].message)


def test_names_on_windows(monkeypatch):
    monkeypatch.setattr(toolchain, "sys", windows := SimpleNamespace(platform="win32"))
    monkeypatch.setattr(toolchain.library_cache, "sys", windows)
    assert toolchain._words(r'"C:\Program Files\bin\gcc.exe" -m64') == [r"C:\Program Files\bin\gcc.exe", "-m64"]
    assert toolchain._words(r"C:\mingw\bin\gcc.exe") == [r"C:\mingw\bin\gcc.exe"]
    assert toolchain.library_cache._suffix() == ".dll"


@pytest.mark.skipif(sys.platform != "linux", reason="uses LD_PRELOAD")
def test_a_preloaded_openmp_is_the_one_used(tmp_path):
    (tmp_path / "omp.c").write_text("void GOMP_parallel(void (*work)(void *), void *data) { work(data); }")
    subprocess.run(["cc", "-shared", "-fPIC", "omp.c", "-o", "libomp.so"], cwd=tmp_path, check=True)
    script = (
        "import ctypes, os; from optdsl.runtime.backends.c.toolchain import parallel_entry\n"
        "preloaded = ctypes.CDLL(os.environ['LD_PRELOAD']).GOMP_parallel\n"
        "print(parallel_entry() == ctypes.cast(preloaded, ctypes.c_void_p).value)"
    )
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "libomp.so")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "True\n"

"""Flags and fixtures for the whole suite."""

import gc
import os
import sys
from pathlib import Path

# Tests run in several processes, so a thread that spins while it waits takes a core from another. torch reads this
# when it is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from optdsl.runtime.plan import apply
from optdsl.tools import console

pytest.register_assert_rewrite("tests.support")

# With --gpu these run on the GPU, beside the tests that are marked for it.
PORTABLE = ("tests/contract/", "tests/peers/test_torch.py", "tests/search/")

_SEARCH = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=25, **_SEARCH)
settings.register_profile("long", max_examples=400, print_blob=True, **_SEARCH)
settings.load_profile(os.environ.get("OPTDSL_SEARCH", "quick"))
# Hypothesis draws numbers from the modules that are loaded, so a seeded search would vary with the tests before it.
pytest.MonkeyPatch().setattr(providers, "is_local_module_file", lambda _: False)


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite the golden files")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--gpu", action="store_true", help="run the tests that can use a GPU, on it")


def pytest_configure(config):
    # At the usual threshold, the collector goes over the objects of torch and the peers again and again.
    gc.set_threshold(50_000)
    on_gpu = config.getoption("--gpu")
    if on_gpu and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a GPU, and a build of torch that can use it")
    os.environ["OPTDSL_TEST_DEVICE"] = "cuda" if on_gpu else "cpu"
    if not on_gpu:
        # A GPU runs every case: it has other back ends than the marks name, and no C kernels to wait for.
        config.pluginmanager.import_plugin("tests.support.marks")
        # Triton reads the first when it is imported, and then can't reach a GPU.
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        items[:] = [item for item in items if item.get_closest_marker("gpu") or item.nodeid.startswith(PORTABLE)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("run with --slow")
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("run with --gpu")


@pytest.fixture(autouse=True)
def without_spares():
    """Keeps a test from taking over the kernels of an optimizer that an earlier one has patched or measured."""
    apply.SPARES.clear()


@pytest.fixture(autouse=True)
def without_reminders(monkeypatch):
    """Keeps what a command prints from depending on how busy the machine is."""
    monkeypatch.setattr(console, "REMINDER_SECONDS", 1e6)


@pytest.fixture(autouse=True)
def without_overrides():
    """Has bitsandbytes forget an earlier `Trainer`'s embeddings, whose positions would get 32 bits everywhere."""
    if library := sys.modules.get("bitsandbytes"):
        library.optim.GlobalOptimManager.get_instance().initialize()


@pytest.fixture
def golden(request):
    """Compares text with a committed file, or rewrites the file under --update-goldens."""

    def compare(path: Path, text: str):
        if request.config.getoption("--update-goldens"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        assert path.exists(), f"{path} is missing: run pytest --update-goldens"
        assert text == path.read_text(encoding="utf-8"), "if this is meant, run pytest --update-goldens"

    return compare

"""Flags and fixtures for the whole suite."""

import os
from pathlib import Path

# Tests run in several processes, so a thread that spins while it waits takes a core from another. torch reads this
# when it is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
pytest.register_assert_rewrite("tests.support")

_SEARCH = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=25, **_SEARCH)
settings.register_profile("long", max_examples=400, print_blob=True, **_SEARCH)
settings.load_profile(os.environ.get("OPTDSL_SEARCH", "quick"))


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite the golden files")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("run with --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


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

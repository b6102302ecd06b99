from unittest import mock

import pytest


@pytest.fixture
def no_collection():
    """Skips the garbage collection with which each `train()` starts, and which takes longer than a tiny run."""
    with mock.patch("gc.collect"):
        yield

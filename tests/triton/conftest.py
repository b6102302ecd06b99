import pytest

from tests.support.ptx import process


@pytest.fixture(scope="session")
def apart(tmp_path_factory):
    """Calls a function in the process where Triton compiles. The tests share that, and its kernels."""
    with process.compiling_process(tmp_path_factory.mktemp("ptx")) as call:
        yield call

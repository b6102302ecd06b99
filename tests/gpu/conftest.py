"""The fixture `gpu`."""

import pytest


@pytest.fixture
def gpu(request):
    """What the test runs on. A mark from `tests.gpu.support` chooses it."""
    # pytest reads this file before the suite has chosen its device, which these modules need.
    from tests.gpu.support import Cpu, Gpu, Pretended
    from tests.support.pretend import PretendDevice

    if request.param == "pretend":
        with PretendDevice("cuda") as pretend:
            yield Pretended(pretend)
    else:
        yield Gpu() if request.param == "cuda" else Cpu()

"""The step of every bundled spec that allows it is captured in a graph, and replayed."""

import torch

from tests.gpu.support import capturable, cases, load_step
from tests.support.catalogue import CAPTURABLE
from tests.support.oracle import snapshot


@cases(CAPTURABLE, quick=("adafactor", "radam", "sgd"))
def test_replays_follow_a_tensor_rate(spec, backend, gpu):
    """The very first step is captured. The eager one before it has loaded every kernel."""
    captured, eager = (capturable(spec, backend, gpu.device) for _ in range(2))
    replay = None
    for step in range(7 if gpu.is_real else 3):
        load_step(eager, step)
        load_step(captured, step)
        eager.step()
        if replay:
            replay()
        else:
            replay = gpu.capture(captured.step)
        torch.testing.assert_close(snapshot(captured), snapshot(eager), rtol=1e-12, atol=1e-14)

"""What a test of this folder runs on: a GPU, or a stand-in on which the test itself is rehearsed."""

import contextlib
from unittest import mock

import pytest
import torch

from optdsl.tools.oracle import set_grads_of_a_loss
from optdsl.tools.trials import calls_of
from tests.support.oracle import Oracle, params_of, random, set_grads
from tests.triton.support import interpreted, params_on, recording

BACKENDS = ("single", "foreach", "triton")
SMALL = [(), (5,), (3, 4), (2, 3, 2)]
LARGE = [(300_001,), (1030, 768), (333, 301), (8, 4096), (4096, 8), (3, 200, 96), (64, 32, 3, 3), (256, 64, 1, 1)]
# Many programs in few kinds of tile, so that a test has little to compile, and the interpreter keeps up.
FEW_TILES = [(520, 256), (133, 301), (4099,)]


class Gpu:
    device, is_real = "cuda", True

    def shapes(self, real, rehearsed):
        """Triton's interpreter is too slow for tensors that fill a GPU."""
        return real if self.is_real else rehearsed

    def capture(self, step):
        """A function that replays `step`, which has been taken once when this returns."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        graph.replay()
        return graph.replay

    @contextlib.contextmanager
    def never_waits(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Cpu(Gpu):
    """Triton's interpreter runs the kernels, and a recorder takes the place of a graph."""

    device, is_real = "cpu", False

    def capture(self, step):
        with recording() as recorder:
            step()
        return recorder.replay

    def never_waits(self):
        return recording()


class Pretended(Cpu):
    """The same on a pretend GPU, which also shows where a test mixes devices."""

    def __init__(self, pretend):
        self.device, self._pretend = pretend.device, pretend

    def capture(self, step):
        with mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True):
            replay = super().capture(step)

        def replay_unseen():
            with torch._C.DisableTorchFunction():
                replay()

        return replay_unseen

    @contextlib.contextmanager
    def never_waits(self):
        with self._pretend.watching() as waits:
            yield
        assert waits == []


def on_gpu_or(stand_in, is_quick=False):
    """The values of the fixture `gpu`: the real one, and a rehearsal that needs --slow unless it `is_quick`."""
    rehearsal = pytest.param(stand_in, marks=[interpreted, *([] if is_quick else [pytest.mark.slow])])
    return [pytest.param("cuda", marks=pytest.mark.gpu), rehearsal]


def rehearsed(stand_in="pretend", is_quick=False):
    return pytest.mark.parametrize("gpu", on_gpu_or(stand_in, is_quick), indirect=True)


def cases(specs, backends=BACKENDS, quick=()):
    """Each spec on each back end, rehearsed on the CPU. `quick` names those whose Triton rehearsal needs no --slow."""
    rows = [
        pytest.param(spec, backend, *gpu.values, marks=gpu.marks, id=f"{spec}-{backend}-{gpu.values[0]}")
        for spec in specs
        for backend in backends
        for gpu in on_gpu_or("cpu", is_quick=backend == "triton" and spec.stem in quick)
    ]
    return pytest.mark.parametrize(("spec", "backend", "gpu"), rows, indirect=["gpu"])


def follow(spec, optimizer, steps):
    """Holds each step and method to the interpreter. The gradients agree, so sums over the model don't cancel."""
    oracle = Oracle(spec, optimizer)
    for seed, (_, method) in enumerate(calls_of(spec.program, steps)):
        set_grads_of_a_loss(params_of(optimizer), seed)
        oracle.resync()
        oracle.call(method) if method else oracle.step()
        oracle.check()


def capturable(spec, backend, device, dtype=torch.float64, shapes=SMALL, **more):
    """An optimizer with a tensor `lr`, and with state and gradients that stay where they are."""
    options = spec.busy_options | spec.with_lr | {"lr": torch.tensor(0.05, device=device)} | more
    params = params_on(device, spec.shapes(shapes), dtype)
    optimizer = spec.cls(params, **options, backend=backend, capturable=True)
    optimizer.preinitialize()
    set_grads(params, 0)
    return optimizer


def load_step(optimizer, step):
    """Writes a step's rate and gradients into the tensors that a graph reads."""
    optimizer.param_groups[0]["lr"].fill_(0.05 / (1 + step))
    for index, param in enumerate(params_of(optimizer)):
        param.grad.copy_(random(param.shape, 10 * step + index))

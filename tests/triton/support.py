"""Devices to run kernels on, and ways to look at a step's launches."""

import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from optdsl.runtime.backends.triton.device import INTERPRETED
from optdsl.runtime.backends.triton.launch import Launch
from tests.support.catalogue import SPECS, spec_from_text
from tests.support.oracle import random
from tests.support.replay import Recorder

SPEC_FOLDER = Path(__file__).parent / "specs"
# Matrix routines run as torch operations between kernels, on temporaries, and once for each shape.
KERNELS_ONLY = [spec for spec in SPECS if not spec.has_matrix_stage]

interpreted = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def quiet_spec(text):
    """These specs keep state only for the tests to look at."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*state '.*' is never used")
        return spec_from_text(text)


def local_spec(stem):
    return quiet_spec((SPEC_FOLDER / f"{stem}.opt").read_text(encoding="utf-8"))


def quick_for(specs, *stems):
    """All of `specs` as parameters, of which only those named run without --slow."""
    return [pytest.param(spec, id=spec.stem, marks=() if spec.stem in stems else pytest.mark.slow) for spec in specs]


def params_on(device, shapes, dtype=torch.float64):
    return [torch.nn.Parameter(random(shape, seed, dtype).to(device)) for seed, shape in enumerate(shapes)]


def untouched(shapes, dtype=torch.float32):
    """Parameters and gradients whose pages are never touched, so that they cost no memory."""
    params = [torch.empty(shape, dtype=dtype) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    return params


def launches_of(optimizer):
    """The launches of one step, which are not run."""
    launches = []
    with mock.patch.object(Launch, "run", lambda launch: launches.append(launch)):
        optimizer.step()
    return launches


def name_of(launch):
    return launch.kernel.fn.__name__


@contextmanager
def recording():
    """A `Recorder` that sees launches too, and not what Triton's interpreter does to run them."""
    recorder, run = Recorder(), Launch.run

    def record(launch):
        recorder.add(run, (launch,))
        with _disable_current_modes():
            run(launch)

    with mock.patch.object(Launch, "run", record), recorder:
        yield recorder

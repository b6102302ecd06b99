"""Assertions on top of the oracle that `optdsl verify` uses."""

import io

import numpy as np
import torch

from optdsl.tools import oracle
from optdsl.tools.oracle import TOLERANCE, as_array, params_of, scale_of, set_grads
from tests.support.device import DEVICE

__all__ = [
    "SHAPES",
    "TOLERANCE",
    "Oracle",
    "as_array",
    "assert_identical",
    "assert_near",
    "backends_of",
    "make_params",
    "params_of",
    "random",
    "resume",
    "set_grads",
    "snapshot",
    "train",
]

# 0-d to 4-d, with ragged and size-1 axes.
SHAPES = [
    (),
    (1,),
    (7,),
    (37,),
    (1, 1),
    (1, 9),
    (9, 1),
    (5, 19),
    (3, 4, 5),
    (2, 17, 18),
    (4, 3, 1, 1),
    (2, 3, 3, 3),
]


def random(shape, seed, dtype=torch.float64):
    return oracle.random(shape, seed, dtype).to(DEVICE)


def make_params(shapes, dtype=torch.float64, device=DEVICE):
    return oracle.make_params(shapes, dtype, device)


def train(optimizer, steps, start=0):
    for step in range(start, start + steps):
        set_grads(params_of(optimizer), step)
        optimizer.step()
    return optimizer


def resume(target, source):
    """Gives `target` the weights of `source`, and its checkpoint by way of a file."""
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    for param, saved in zip(params_of(target), params_of(source), strict=True):
        param.data.copy_(saved.data)
    target.load_state_dict(torch.load(file, weights_only=True))
    return target


def snapshot(optimizer):
    """Copies of every parameter and state, on the CPU, since back ends keep their scalars in different places."""
    return [
        {key: torch.as_tensor(value).to("cpu", copy=True) for key, value in tensors.items()}
        for param in params_of(optimizer)
        for tensors in [{"param": param.detach(), **optimizer.state.get(param, {})}]
    ]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def backends_of(optimizer):
    return {assignment.backend for assignment in optimizer.plan()}


def assert_near(actual, expected, tolerance, what="", absolute=0.0):
    scale = scale_of(expected)
    assert np.shape(as_array(actual)) == np.shape(expected), what
    np.testing.assert_allclose(
        as_array(actual), expected, rtol=tolerance, atol=tolerance * scale + absolute, err_msg=what
    )


def _finest_step(stored):
    """Below its normal range a dtype's values are this far apart, so none can be nearer to the right one."""
    limits = torch.finfo(stored.dtype)
    return limits.smallest_normal * limits.eps


class Oracle(oracle.Oracle):
    def __init__(self, spec, optimizer):
        super().__init__(spec.program, optimizer)

    def check(self, tolerance=None, absolute=0.0):
        loosest = max(TOLERANCE[param.dtype.to_real()] for param in params_of(self.optimizer))
        for number, expected in self.shared.items():
            for key, value in expected.items():
                assert_near(float(self.optimizer.param_groups[number][key]), value, tolerance or loosest, key, absolute)
        for index, param in enumerate(params_of(self.optimizer)):
            state, expected = self.optimizer.state.get(param, {}), self.states.get(param, {})
            coarsest = max(TOLERANCE[each.dtype.to_real()] for each in (param, *state.values()))
            what = f"parameter {index} of shape {tuple(param.shape)}"
            if expected:
                assert state.keys() >= expected.keys(), what
                assert state["step"] == float(expected["step"]), what
            for key, value in expected.items():
                slack = absolute + self.slack[param, key] + _finest_step(state[key])
                assert_near(state[key], value, tolerance or coarsest, f"'{key}' of {what}", slack)
            slack = absolute + self.slack[param, "param"]
            assert_near(param, self.values[param], tolerance or TOLERANCE[param.dtype.to_real()], what, slack)

    def follow(self, steps, resync=False):
        for step in range(steps):
            set_grads(params_of(self.optimizer), step)
            if resync:
                self.resync()
            self.step()
            self.check()

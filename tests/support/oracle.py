"""Assertions on top of the oracle that `optdsl verify` uses."""

import io
from functools import partial

import numpy as np
import torch

from optdsl.runtime.formats.blocks.tensor import Quantized
from optdsl.runtime.model.rounding import Draws, stream_of
from optdsl.runtime.model.settings import Settings
from optdsl.tools import oracle
from optdsl.tools.oracle import TOLERANCE, as_array, error_allowed, params_of, scale_of, set_grads, set_sparse_grads
from tests.support import storage
from tests.support.device import DEVICE

__all__ = [
    "SHAPES",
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
    "set_sparse_grads",
    "snapshot",
    "train",
    "train_beside_torch",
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


def train_beside_torch(optimizer, steps, start=0):
    """Trains a class of torch's, or ours of that name, on gradients that torch's takes."""
    for step in range(start, start + steps):
        (set_sparse_grads if isinstance(optimizer, torch.optim.SparseAdam) else set_grads)(params_of(optimizer), step)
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


def _assert_between(actual, expected, error, storing, what):
    """`storing` turns bounds on the exact value into bounds on the stored one."""
    assert np.shape(actual) == np.shape(expected), what
    with np.errstate(invalid="ignore"):
        low, high = storing(expected - error, expected + error)
    wrong = ~(((low <= actual) & (actual <= high)) | (np.isnan(actual) & np.isnan(expected)))
    found, least, most = (np.asarray(each)[wrong][:3] for each in (actual, low, high))
    assert not wrong.any(), f"{what}: {wrong.sum()} of {wrong.size} are wrong. {found} should be from {least} to {most}"


def _is_narrow(tensor):
    return isinstance(tensor, Quantized) or tensor.dtype.to_real().itemsize == 2


def _tolerance_of(param):
    """The step computes in float32 or float64, however its results are stored."""
    return TOLERANCE[torch.promote_types(param.dtype.to_real(), torch.float32)]


class Oracle(oracle.Oracle):
    """Holds each result to the precision of the arithmetic, and then allows for the format that stores it."""

    def __init__(self, spec, optimizer):
        super().__init__(spec.program, optimizer)
        self._storing = {}

    def _follow(self, method):
        params, states = params_of(self.optimizer), self.optimizer.state.values()
        # The interpreter doesn't round what it stores, so only one call's rounding can be allowed for.
        if any(_is_narrow(each) for each in (*params, *(x for state in states for x in state.values()))):
            self.resync()
        members = [(param, group) for group in self.optimizer.param_groups for param in group["params"]]
        self._storing = {param: self._rounding(param, at, group, method) for at, (param, group) in enumerate(members)}
        super()._follow(method)

    def _rounding(self, param, position, group, method):
        """How the coming call will store a weight. Where its random bits are known, so is each stored value."""
        root, dtype = self.optimizer.rule, param.dtype.to_real()
        rule, settings = root.methods[method] if method else root, Settings.of(root, group)
        if not _is_narrow(param):
            return partial(storage.either_way, param)
        if settings.exact_weights and not param.is_complex():
            # Below float16's normal range, a remainder counts units of this size.
            finest = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps * 2**-15
            return lambda low, high: (low - finest, high + finest)
        if not settings.stochastic or (method and not rule.reads_grad):
            return partial(storage.rounded, dtype, None)
        if param.grad is None or rule.calls_key:
            return partial(storage.either_way, param)
        step = float(self.optimizer.state.get(param, {}).get("step", 0)) + 1
        grad = torch.from_numpy(as_array(param.grad)).flatten()
        with torch.device("cpu"):
            noise = Draws(stream_of(settings.rounding_seed, position), step).for_rounding(grad, method is None)
        return partial(storage.rounded, dtype, noise)

    def check(self, tolerance=None, absolute=0.0):
        params, weights = params_of(self.optimizer), self.weights()
        loosest = tolerance or max(map(_tolerance_of, params))
        for number, expected in self.shared.items():
            for key, value in expected.items():
                assert_near(float(self.optimizer.param_groups[number][key]), value, loosest, key, absolute)
        for index, param in enumerate(params):
            state, expected = self.optimizer.state.get(param, {}), self.states.get(param, {})
            what, share = f"parameter {index} of shape {tuple(param.shape)}", tolerance or _tolerance_of(param)
            if expected:
                assert state.keys() >= expected.keys(), what
                assert state["step"] == float(expected["step"]), what
            for key, value in expected.items():
                error = error_allowed(value, share) + absolute + self.slack[param, key]
                storing = partial(storage.either_way, state[key])
                _assert_between(as_array(state[key]), value, error, storing, f"'{key}' of {what}")
            error = self.weight_error_allowed(param, share) + absolute + self.slack[param, "param"]
            _assert_between(weights[param], self.values[param], error, self._storing[param], what)

    def follow(self, steps, resync=False):
        for step in range(steps):
            set_grads(params_of(self.optimizer), step)
            if resync:
                self.resync()
            self.step()
            self.check()

"""Seeded tensors, and the float64 interpreter following an optimizer step by step."""

import numpy as np
import torch

from optdsl import interpret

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
TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def random(shape, seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, generator=generator, dtype=wide, device="cpu").to(dtype)


def make_params(shapes, dtype=torch.float64):
    return [torch.nn.Parameter(random(shape, seed, dtype)) for seed, shape in enumerate(shapes)]


def set_grads(params, step):
    for index, param in enumerate(params):
        param.grad = random(param.shape, 1000 * (step + 1) + index, param.dtype).to(param.device)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, start=0):
    for step in range(start, start + steps):
        set_grads(params_of(optimizer), step)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    """Copies of every parameter and state."""
    return [
        {"param": param.detach().clone(), **{k: torch.as_tensor(v).clone() for k, v in state.items()}}
        for param in params_of(optimizer)
        for state in [optimizer.state.get(param, {})]
    ]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def backends_of(optimizer):
    return {assignment.backend for assignment in optimizer.plan()}


def as_array(value):
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().cpu().resolve_conj().resolve_neg()
    value = value if value.layout == torch.strided else value.to_dense()
    return (torch.view_as_real(value) if value.is_complex() else value).double().numpy().copy()


def assert_near(actual, expected, tolerance, what="", absolute=0.0):
    """Errors count against the largest expected value, since sums of mixed sign cancel."""
    finite = np.abs(np.asarray(expected))[np.isfinite(expected)]
    scale = finite.max() if finite.size else 0.0
    assert np.shape(as_array(actual)) == np.shape(expected), what
    np.testing.assert_allclose(
        as_array(actual), expected, rtol=tolerance, atol=tolerance * scale + absolute, err_msg=what
    )


class Oracle:
    """Keeps the interpreter's own trajectory beside an optimizer's."""

    def __init__(self, spec, optimizer):
        self.program, self.optimizer = spec.program, optimizer
        self.values, self.states = {}, {}

    def resync(self):
        """Starts again from what the optimizer has stored, so that rounding doesn't build up."""
        for param in params_of(self.optimizer):
            self.values[param] = as_array(param)
            if self.states.get(param):
                self.states[param] = {key: as_array(self.optimizer.state[param][key]) for key in self.states[param]}

    def step(self):
        for group in self.optimizer.param_groups:
            options = {key: _on_host(value) for key, value in group.items() if key != "params"}
            for param in group["params"]:
                self.values.setdefault(param, as_array(param))
                if param.grad is not None:
                    self.values[param], self.states[param] = interpret.step(
                        self.program,
                        self.values[param],
                        as_array(param.grad),
                        self.states.get(param, {}),
                        options,
                        machine_eps=2.0**-52 if param.dtype.to_real() == torch.float64 else 2.0**-23,
                    )
        self.optimizer.step()

    def check(self, tolerance=None, absolute=0.0):
        for index, param in enumerate(params_of(self.optimizer)):
            state, expected = self.optimizer.state.get(param, {}), self.states.get(param, {})
            coarsest = max(TOLERANCE[each.dtype.to_real()] for each in (param, *state.values()))
            what = f"parameter {index} of shape {tuple(param.shape)}"
            if expected:
                assert state.keys() >= expected.keys(), what
                assert state["step"] == float(expected["step"]), what
            for key, value in expected.items():
                assert_near(state[key], value, tolerance or coarsest, f"'{key}' of {what}", absolute)
            assert_near(param, self.values[param], tolerance or TOLERANCE[param.dtype.to_real()], what, absolute)

    def follow(self, steps, resync=False):
        for step in range(steps):
            set_grads(params_of(self.optimizer), step)
            if resync:
                self.resync()
            self.step()
            self.check()


def _on_host(value):
    if isinstance(value, tuple | list):
        return tuple(map(_on_host, value))
    return value.item() if isinstance(value, torch.Tensor) else value

"""Matrix routines in any spec: what they mean, and how they are batched."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optdsl import interpret
from optdsl.frontend import analyse, source_from_text
from optdsl.optim import Muon
from optdsl.runtime.plan import waves
from tests.support.catalogue import BY_STEM, spec_from_text
from tests.support.device import BACKENDS, QUICK_BACKENDS
from tests.support.oracle import Oracle, backends_of, make_params, set_grads, train
from tests.support.replay import Recorder

# Two calls, the second of which is guarded and needs the first; every kind of state around them; awkward names.
BUSY = """
def whitened(torch, rate, rounds):
    range = 1 / (1 + abs(rate))
    for _ in range(rounds):
        torch = torch / max(norm(torch, axis=(-2, -1)), 1e-3)
        torch = torch - range * (torch @ torch.T @ torch)
    return torch


def matrices(x, centred, weight):
    wide = x.shape[-2] <= x.shape[-1]
    if centred and not wide:
        x = x - mean(x, axis=-2)
    elif centred or wide:
        x = x - amin(x, axis=-1) * weight
    for _ in range(2):
        x = tanh(x @ (x.T @ x) / x.shape[-1] - weight * x)
    x = amax(x, axis=(-2, -1)) + (x @ x.T) @ x
    return clamp(lerp(x, -x, weight) ** 2, max=3) / (1 + rms(x, axis=-1)) + sum(x, axis=(-2, -1)) / 100


optimizer Busy:
    option lr: float = 0.1
    option rounds: int = 2
    option mix: float = 0.3
    option centred: bool = True

    require param.ndim >= 2

    state average = param
    state rows = zeros(mean(param, axis=-1))
    state size = 1

    update:
        rows = lerp(rows, mean(grad ** 2, axis=-1), 0.5)
        size = lerp(size, rms(grad), 1 / (step + 1))
        average = lerp(average, grad * rsqrt(rows + 1) * size, 1 / (step + 1))
        direction = whitened(average + 0.1 * param, lr, rounds)
        if mix > 0:
            direction = direction + matrices(direction / rms(direction) + grad, centred, weight=mix)
        average = average - 0.1 * direction
        param -= lr * direction / max(1, rms(direction))
"""
SHAPES = [(3, 5), (5, 3), (3, 5), (1, 4), (2, 3, 4), (2, 3, 4), (2, 2, 3, 3), (0, 3)]
PRODUCTS = (torch.ops.aten.bmm.default, torch.ops.aten.baddbmm.default)


@pytest.fixture(scope="module")
def busy():
    return spec_from_text(BUSY)


class Products(TorchDispatchMode):
    """Notes the shape of each matrix product."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in PRODUCTS:
            self.shapes.append(tuple(result.shape))
        return result


@pytest.mark.parametrize(
    "form",
    [
        *({"backend": backend} for backend in BACKENDS),
        {"backend": "single", "capturable": True},
        {"backend": "foreach", "capturable": True},
        {"capturable": True, "foreach": True, "mix": torch.tensor(0.25), "lr": torch.tensor(0.125)},
        {"differentiable": True},
        {"mix": 0.0, "rounds": 0, "foreach": True},
        {"centred": False, "foreach": True},
    ],
    ids=str,
)
def test_every_form_follows_the_interpreter(busy, form):
    shapes = SHAPES[2:5] if form.get("backend") == "triton" else SHAPES
    Oracle(busy, busy.cls([param.detach() for param in make_params(shapes)], **form)).follow(2)


def test_the_interpreter_takes_each_matrix_apart():
    text = """
def cubed(x):
    return x @ x.T @ x / norm(x)

optimizer Cube:
    require param.ndim >= 2
    update:
        param = cubed(grad)
"""
    grad = np.arange(12.0).reshape(2, 2, 3)
    param, _ = interpret.step(spec_from_text(text).program, grad * 0, grad, {}, {})
    np.testing.assert_allclose(param, [each @ each.T @ each / np.linalg.norm(each) for each in grad])


@pytest.mark.parametrize("backend", BACKENDS)
def test_equal_shapes_share_their_products(backend, monkeypatch):
    monkeypatch.setattr(waves, "CPU_STACK_ELEMENTS", 3 * 24)
    params = make_params([(4, 6), (5, 2), (4, 6), (4, 6), (4, 6), (5, 2), (9, 9)])
    optimizer = Muon(params, ns_steps=1, ns_bfloat16=False, backend=backend)
    with Products() as products:
        Oracle(BY_STEM["muon"], optimizer).follow(1)
    assert products.shapes[::3] == [(3, 4, 4), (1, 4, 4), (2, 2, 2), (1, 9, 9)]
    assert len(products.shapes) == 12


def test_a_stack_is_limited_by_its_states_too(monkeypatch):
    monkeypatch.setattr(waves, "CPU_STACK_ELEMENTS", 2 * 9 * 9)
    optimizer = BY_STEM["soap"].cls(make_params([(2, 9)] * 5))
    with Products() as products:
        train(optimizer, 2)
    assert {shape[0] for shape in products.shapes} == {1, 2}


def test_a_group_that_makes_no_call_runs_no_torch_operation():
    optimizer = train(Muon(make_params([(4, 6), (5, 2)]), algorithm="adamw", backend="c"), 1)
    with Recorder() as recorder:
        optimizer.step()
    assert recorder.calls == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_transposed_parameters_keep_their_back_end(backend):
    params = [param.detach() for param in make_params([(4, 6), (4, 6), (4, 6)])]
    params[1:] = [param.T.contiguous().T for param in params[1:]]
    set_grads(params, 0)
    for param in params:
        param.grad = torch.empty_like(param).copy_(param.grad)
    optimizer = Muon(params, lr=0.1, ns_bfloat16=False, backend=backend)
    assert backends_of(optimizer) == {backend}
    oracle = Oracle(BY_STEM["muon"], optimizer)
    oracle.step()
    oracle.check()


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_parameters_that_share_memory_are_updated_in_turn(busy, backend):
    results = []
    for apart in (False, True):
        first = make_params([(3, 4)])[0].detach()
        params = [first, first.view(3, 4)]
        train(busy.cls([{"params": [each]} for each in params] if apart else params, backend=backend), 2)
        results.append(first)
    torch.testing.assert_close(*results, rtol=1e-12, atol=0)


def test_a_condition_that_cannot_be_read_is_a_select():
    spec = spec_from_text(BUSY.replace("centred, weight=mix", "centred and lr > 0, weight=mix"))
    for lr in (0.1, -0.1):
        Oracle(spec, spec.cls(make_params([(3, 2)]), lr=torch.tensor(lr), capturable=True, foreach=True)).follow(2)


SCALED = """
def scaled(x, rounds):
    y = x.T / {reduction}(x{how})
    for _ in range(rounds):
        y = y + 0.5 * {reduction}(y{how})
    return y.T

optimizer Scaled:
    require param.ndim >= 2

    update:
        param -= scaled(grad, 2)
"""


@pytest.mark.filterwarnings("ignore:.*in a matrix routine")
@pytest.mark.quick(reduction=["norm", "mean"])
@pytest.mark.parametrize("reduction", ["sum", "mean", "rms", "norm", "amax", "amin"])
@pytest.mark.parametrize(("how", "axes"), [("", (-2, -1)), (", axis=(-2, -1)", (-2, -1)), (", per=tensor", (0, 1, 2))])
def test_a_routine_reduces_each_matrix_with_a_warning_unless_it_says_which(reduction, how, axes):
    def reduced(x):
        if reduction in ("rms", "norm"):
            return getattr(x.square(), "mean" if reduction == "rms" else "sum")(axes, keepdim=True).sqrt()
        return getattr(x, reduction)(axes, keepdim=True)

    text = SCALED.format(reduction=reduction, how=how)
    assert len(analyse(source_from_text(text, "scaled.opt")).warnings) == (0 if how else 2)
    spec, params = spec_from_text(text), make_params([(2, 3, 4)] * 2)
    before = [each.detach().clone() for each in params]
    Oracle(spec, spec.cls(params, foreach=True)).follow(1)
    for param, old in zip(params, before, strict=True):
        y = param.grad / reduced(param.grad)
        for _ in range(2):
            y = y + 0.5 * reduced(y)
        torch.testing.assert_close(param.detach(), old - y)

"""Inputs on which torch's optimizers give a wrong result. Each has its right value here, on every back end."""

import copy

import pytest
import torch

import optdsl
from optdsl import optim
from tests.support.device import BACKENDS

F16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


def ones(*shape, dtype=torch.float32, grad=1.0):
    param = torch.nn.Parameter(torch.ones(shape, dtype=dtype))
    param.grad = torch.as_tensor(grad, dtype=dtype).expand(shape).clone()
    return param


def stepped(cls, params, backend, steps=1, **options):
    optimizer = cls(params, backend=backend, **options)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def assert_is(actual, expected, rel=1e-6):
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(actual.shape)
    torch.testing.assert_close(actual.detach().double(), expected, rtol=rel, atol=0)


def test_one_dtype_does_not_affect_another(backend):
    params = [ones(2, dtype=BF16, grad=1e-4), ones(2, grad=1e-4)]
    stepped(optim.Adafactor, params, backend)
    assert_is(params[1], 0.99)


def test_epsilon_is_not_that_of_the_storage_type(backend):
    param = ones(2, dtype=BF16, grad=1e-4)
    param.data.zero_()
    stepped(optim.Adafactor, [param], backend)
    assert_is(param, -1e-5, rel=2**-7)


@pytest.mark.parametrize(("shape", "grad"), [((2, 2), 17), ((2, 2), 200), ((2, 1024), 8)])
def test_squares_do_not_overflow_in_16_bits(backend, shape, grad):
    param = ones(*shape, dtype=F16, grad=grad)
    stepped(optim.Adafactor, [param], backend)
    assert_is(param, 0.99, rel=2**-11)


def test_a_product_does_not_overflow_when_the_result_fits(backend):
    param = ones(2, 2, grad=1e10)
    stepped(optim.Adafactor, [param], backend)
    assert_is(param, 0.99)


def test_no_zero_times_infinity_after_underflow(backend):
    param = ones(2, 2, grad=[[1, 1], [0, 0]])
    stepped(optim.Adafactor, [param], backend, eps=(1e-30, 1e-3))
    assert_is(param, [[0.99], [1]])


def test_empty_tensors(backend):
    params = [ones(0), ones(3), ones(0, 4), ones(4, 0)]
    stepped(optim.Adafactor, params, backend)
    assert_is(params[1], 0.99)


def test_a_gradient_of_another_dtype_through_a_checkpoint(backend):
    param = torch.nn.Parameter(torch.ones(4, 4, dtype=BF16))
    param.grad_dtype = torch.float32
    param.grad = torch.ones(4, 4)
    saved = stepped(optim.Adafactor, [param], backend).state_dict()
    resumed = optim.Adafactor([param], backend=backend)
    resumed.load_state_dict(saved)
    resumed.step()
    assert_is(param, 0.98, rel=2**-7)


def test_strides_that_differ(backend):
    param = ones(2, 3)
    param.grad = torch.tensor([[1.0, 4], [2, 5], [3, 6]]).t()
    stepped(optim.SGD, [param], backend, lr=0.1)
    assert_is(param, [[0.9, 0.8, 0.7], [0.6, 0.5, 0.4]])


def test_a_parameter_with_gaps(backend):
    whole = torch.ones(2, 4)
    param = torch.nn.Parameter(whole[:, :2])
    param.grad = torch.ones(2, 2)
    stepped(optim.AdamW, [param], backend, lr=0.1, weight_decay=0)
    assert_is(whole, [0.9, 0.9, 1, 1])


def test_the_vector_body_and_the_tail_agree(backend):
    param = ones(17, dtype=BF16)
    stepped(optim.SGD, [param], backend, lr=0.5)
    assert_is(param, 0.5, rel=0)


def test_a_skipped_step_leaves_no_state_behind(backend):
    param, scaler = ones(2), torch.amp.GradScaler("cpu", init_scale=4.0)
    fused = True if backend in ("c", "triton") else None
    optimizer = optim.SGD([param], lr=0.1, momentum=0.9, dampening=0.5, backend=backend, fused=fused)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(factor * param.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_is(param, 0.9)


def test_a_first_gradient_that_comes_late(backend):
    params = [ones(2), ones(2)]
    grad, params[1].grad = params[1].grad, None
    optimizer = stepped(optim.SGD, params, backend, lr=0.1, momentum=0.9)
    params[1].grad = grad
    optimizer.step()
    assert_is(torch.stack(params), [[0.71], [0.9]])


def test_scalars_are_float64(backend):
    param = ones(2)
    stepped(optim.RAdam, [param], backend, steps=5, lr=0.1, betas=(0.9, 0.99999), capturable=True)
    assert_is(param, 0.5)


def test_state_does_not_underflow_in_float16(backend):
    param = ones(2, dtype=F16, grad=[0, 1e-3])
    stepped(optim.Adam, [param], backend)
    assert_is(param, [1, 0.999], rel=2**-11)


long_runs = pytest.mark.parametrize(
    "backend", [pytest.param(each, marks=[pytest.mark.slow] * (each == "triton")) for each in BACKENDS]
)


@long_runs
def test_small_changes_to_state_are_not_rounded_away(backend):
    param = ones(1024, dtype=BF16)
    optimizer = stepped(optim.Adam, [param], backend, steps=1000)
    assert_is(optimizer.state[param]["exp_avg_sq"].double().mean(), 0.632, rel=0.005)


@long_runs
def test_small_changes_to_weights_are_not_rounded_away(backend):
    param = ones(1024, dtype=BF16, grad=0)
    stepped(optim.AdamW, [param], backend, steps=500, weight_decay=0.1)
    assert_is(param.double().mean(), 0.951, rel=0.002)


def test_the_counter_does_not_saturate(backend):
    param = ones(2)
    saved = copy.deepcopy(stepped(optim.Adam, [param], backend).state_dict())
    saved["state"][0]["step"] = torch.tensor(2.0**24)
    optimizer = optim.Adam([param], backend=backend)
    optimizer.load_state_dict(saved)
    for _ in range(3):
        optimizer.step()
    assert optimizer.state[param]["step"].item() == 2**24 + 3


def test_loading_shares_no_memory(backend):
    param = ones(2)
    first, second = stepped(optim.Adam, [param], backend), optim.Adam([ones(2)], backend=backend)
    second.load_state_dict(first.state_dict())
    second.step()
    assert_is(first.state[param]["exp_avg"], 0.1)


def test_the_gradient_is_not_scratch(backend):
    param = ones(2)
    stepped(optim.SGD, [param], backend, momentum=0.9, nesterov=True)
    assert_is(param.grad, 1, rel=0)


SUMS = """
optimizer Sums:
    state whole = 0
    state across = zeros(mean(param, axis=-1))
    state down = zeros(mean(param, axis=-2))
    require param.ndim == 2
    update:
        whole += rms(grad)
        across += rms(grad, axis=-1)
        down += mean(grad, axis=-2)
        param -= whole
"""


@pytest.mark.quick(backend=["c"])
@long_runs
@pytest.mark.parametrize("shape", [(1, 2**24), (2**23, 2), (4096, 4096)])
def test_a_long_sum_does_not_drift(backend, shape):
    param = ones(*shape, grad=0.1)
    state = stepped(optdsl.loads(SUMS), [param], backend).state[param]
    for key in ("whole", "across", "down"):
        assert_is(state[key], 0.1, rel=3e-6)

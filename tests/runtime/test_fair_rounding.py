"""Small updates to 16-bit weights add up: when the step count restarts, in float16, and in methods."""

import pytest
import torch

import optdsl
from optdsl.optim import SGD, AdamW, DAdaptAdam, Prodigy
from optdsl.wrappers import SAM
from tests.support.device import BACKENDS, DEVICE, NATIVE
from tests.support.oracle import assert_identical, make_params, params_of, random, set_grads, snapshot

# Every value is exact in float32, so back ends can differ only in their rounding.
NUDGE = """
optimizer Nudge:
    accept sparse
    state total = zeros(param)
    update:
        total = total + grad / 512
        param = param - grad / 512
    method push:
        total = total + grad / 512
        param = param + grad / 512
    method shrink:
        total = total + abs(total) / 512
        param = param * 0.998046875
"""
FORMATS = {
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, torch.float16),
    "8-bit": (torch.bfloat16, torch.int8),
}
SHAPE = (33, 128)

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
# One test holds all the back ends to the same bits, so the others need only one of them in a quick run.
each_backend = pytest.mark.parametrize(
    "backend", ["foreach", *(pytest.param(each, marks=pytest.mark.slow) for each in ("single", NATIVE))]
)
each_format = pytest.mark.parametrize("format_name", FORMATS)


def nudger(format_name, **options):
    dtype, state_dtype = FORMATS[format_name]
    return optdsl.loads(NUDGE)(make_params([SHAPE], dtype), state_dtype=state_dtype, **options)


def nudged(format_name, change=lambda grad: grad, calls=("step", "push"), grad_scale=None, **options):
    optimizer = nudger(format_name, **options)
    [param] = params_of(optimizer)
    param.grad_dtype, optimizer.grad_scale = None, grad_scale
    for seed, call in enumerate(calls):
        param.grad = change(random(SHAPE, seed + 1, param.dtype) * (random((SHAPE[0], 1), seed + 9) > 0))
        getattr(optimizer, call)()
    return snapshot(optimizer)


@pytest.mark.parametrize(("spread", "furthest"), [(0.1, 0.15), (0.01, 0.3)])
def test_a_new_tensor_and_optimizer_in_each_round(spread, furthest):
    """A gradient within 1% of 1 takes only about ten values in bfloat16."""
    weights = torch.ones(1000, dtype=torch.bfloat16, device=DEVICE)
    for seed in range(300):
        weights = weights.clone()
        weights.grad = (1 + spread * random(weights.shape, seed)).bfloat16()
        SGD([weights], lr=1e-3).step()
    assert weights.float().mean().item() == pytest.approx(0.7, abs=0.01)
    assert (weights.float() - 0.7).abs().max() < furthest


@each_backend
@each_format
def test_state_is_rounded_fairly_when_the_count_restarts(backend, format_name):
    optimizer = nudger(format_name, backend=backend)
    [param] = params_of(optimizer)
    errors = []
    for seed in range(64):
        param.grad = (1 + 0.1 * random(SHAPE, seed)).to(param.dtype)
        optimizer.state.clear()
        optimizer.preinitialize()
        optimizer.state[param]["total"].fill_(1)
        optimizer.state[param]["total"][:, ::64] = 3
        exact = optimizer.state[param]["total"].float() + param.grad.float() / 512
        optimizer.step()
        errors.append(optimizer.state[param]["total"].float() - exact)
    errors = torch.stack(errors)
    # Independent errors average to an eighth of their size. With the same bits each time, they would not shrink.
    assert errors.mean(0).square().mean().sqrt() < errors.std() / 5


@pytest.mark.parametrize(
    "options", [*({"backend": each} for each in BACKENDS[1:]), {"foreach": True, "capturable": True}], ids=str
)
@each_format
def test_every_back_end_draws_the_same_bits_in_steps_and_methods(format_name, options):
    calls = "step", "push", "shrink"
    assert_identical(nudged(format_name, calls=calls, **options), nudged(format_name, calls=calls, backend="single"))


@each_backend
@each_format
def test_the_form_of_a_gradient_changes_no_bit(format_name, backend):
    expected = nudged(format_name, backend=backend)
    for change, options in [
        (torch.neg, {"maximize": True}),
        (torch.Tensor.float, {}),
        (torch.Tensor.double, {}),
        (torch.Tensor.to_sparse, {}),
        (lambda grad: grad.to_sparse(1), {}),
        (lambda grad: grad.t().contiguous().t(), {}),
        (lambda grad: torch._neg_view(-grad), {}),
    ]:
        assert_identical(nudged(format_name, change, backend=backend, **options), expected)
    steps = {"calls": ["step"] * 2, "backend": backend}
    scaled = nudged(format_name, lambda grad: 1024 * grad, grad_scale=torch.tensor(1024.0, device=DEVICE), **steps)
    assert_identical(scaled, nudged(format_name, **steps))


@each_backend
def test_randn_does_not_depend_on_the_gradient(backend):
    cls = optdsl.loads("optimizer Noisy:\n  update:\n    param = randn(param) + 0 * grad\n")
    optimizers = [cls(make_params([(50,)], torch.float32), backend=backend) for _ in range(2)]
    for seed, optimizer in enumerate(optimizers):
        set_grads(params_of(optimizer), seed)
        optimizer.step()
    assert_identical(*map(params_of, optimizers))


@each_backend
@each_dtype
@pytest.mark.parametrize("cls", [SGD, pytest.param(AdamW, marks=pytest.mark.slow)])
def test_small_updates_add_up(cls, dtype, backend):
    param = torch.ones(4000, dtype=dtype, device=DEVICE)
    param.grad = torch.ones_like(param)
    optimizer = cls([param], lr=1e-4, weight_decay=0, backend=backend)
    for _ in range(100):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(0.99, abs=5e-4)


@each_dtype
@pytest.mark.parametrize("cls", [Prodigy, DAdaptAdam])
@pytest.mark.parametrize("size", [100, 5000])
def test_a_rule_that_starts_with_tiny_steps_learns(cls, dtype, size):
    param, target = (1 + 0.05 * random((size,), 0)).to(dtype), random((size,), 1)
    optimizer = cls([param], foreach=True)
    for _ in range(120):
        param.grad = (param - target).to(dtype)
        optimizer.step()
    assert optimizer.param_groups[0]["d"] > 0.1
    assert (param - target).square().mean() < 0.05


@each_backend
@pytest.mark.parametrize("count", [2**18, pytest.param(2**24, marks=pytest.mark.slow)])
def test_sam_goes_uphill_by_its_radius(backend, count):
    """Each weight moves as far as one of 16 million does under a radius of 0.05."""
    radius, param = 0.05 * (count / 2**24) ** 0.5, (0.02 * random((count,), 0)).bfloat16()
    param.grad, before = random((count,), 1, torch.bfloat16), param.double()
    optimizer = SAM[SGD]([param], sam_rho=radius, backend=backend)
    optimizer.first_step()
    uphill = param.grad.double() / param.grad.double().norm()
    assert ((param - before) @ uphill).item() == pytest.approx(radius, rel=0.02)
    optimizer.restore()
    assert torch.equal(param.double(), before)


def test_a_step_has_other_bits_than_the_method_before_it():
    """The step's gradient may depend on how the method rounded, so the same bits would bias it."""
    pushed = nudged("bfloat16", calls=["push"], foreach=True)
    stepped = nudged("bfloat16", torch.neg, calls=["step"], foreach=True)
    assert (pushed[0]["param"] != stepped[0]["param"]).float().mean() > 0.05


@each_backend
@each_format
def test_a_method_without_the_gradient_rounds_to_nearest(format_name, backend):
    optimizer = nudger(format_name, backend=backend)
    set_grads(params := params_of(optimizer), 0)
    optimizer.step()
    expected = [each.detach().clone() for each in (params[0], optimizer.state[params[0]]["total"])]
    optimizer.shrink()
    expected[1].copy_(expected[1].float() + expected[1].float().abs() / 512)
    expected[0].copy_(expected[0].float() * 0.998046875)
    assert_identical([params[0].detach(), optimizer.state[params[0]]["total"]], expected)


@pytest.mark.parametrize("backend", ["foreach", *(pytest.param(each, marks=pytest.mark.slow) for each in BACKENDS[2:])])
def test_a_small_decay_adds_up_in_a_parameter_without_a_gradient(backend):
    cls = optdsl.loads("optimizer Decay:\n  update:\n    param -= grad\n  idle:\n    param -= param / 4096\n")

    def decayed(backend):
        busy, idle = (torch.ones(size, dtype=torch.bfloat16, device=DEVICE) for size in (1, 1000))
        optimizer = cls([busy, idle], backend=backend)
        for step in range(41):
            busy.grad, idle.grad = torch.zeros_like(busy), None if step else torch.zeros_like(idle)
            optimizer.step()
        return idle

    found = decayed(backend)
    assert found.float().mean().item() == pytest.approx((1 - 2**-12) ** 40, abs=1e-3)
    assert_identical(found, decayed("single"))

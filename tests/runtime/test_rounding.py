"""Rounding to 16 bits: the same bits on every back end, unbiased, and independent."""

import pytest
import torch

import optdsl
from tests.support.device import BACKENDS
from tests.support.oracle import assert_identical, random
from tests.support.replay import Recorder

# Each slot is given the gradient, so all that happens to it is the rounding.
COPY = """
optimizer Copy:
    state first = zeros(param)
    state second = zeros(param)
    update:
        param = grad
        first = grad if step > 0 else first
        second = grad if step > 0 else second
"""
HALFWAY = 1 + 2**-8
COUNT = 20000

each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def copier(values, dtype=torch.bfloat16, tensors=1, **options):
    params = [torch.zeros(values.shape, dtype=dtype) for _ in range(tensors)]
    for param in params:
        param.grad_dtype = torch.float32
        param.grad = values
    return optdsl.loads(COPY)(params, **{"state_dtype": dtype, **options})


def stored(optimizer):
    """Every slot of every tensor."""
    params = optimizer.param_groups[0]["params"]
    return torch.stack(
        [each for p in params for each in (p, optimizer.state[p]["first"], optimizer.state[p]["second"])]
    )


def rounded(values, steps=1, **options):
    optimizer, results = copier(values, **options), []
    for _ in range(steps):
        optimizer.step()
        results.append(stored(optimizer))
    return torch.cat(results)


@pytest.mark.parametrize(
    "options", [*({"backend": each} for each in BACKENDS[1:]), {"foreach": True, "capturable": True}]
)
@each_dtype
def test_every_back_end_draws_the_same_bits(options, dtype):
    values = random((3, 1100), 0, torch.float32) * torch.tensor([[1e-6], [1], [4e4]])
    given = {"dtype": dtype, "steps": 2, "tensors": 2, "rounding_seed": 2**40 + 5}
    assert_identical(rounded(values, **given, **options), rounded(values, **given, backend="single"))


def test_bits_follow_the_row_major_index_whatever_the_layout():
    values = random((30, 40), 0, torch.float32)
    optimizer = copier(values)
    param = optimizer.param_groups[0]["params"][0]
    param.data, param.grad = param.t().contiguous().t(), values.t().contiguous().t()
    optimizer.step()
    assert_identical(stored(optimizer), rounded(values))


@pytest.mark.parametrize("fraction", [0.01, 0.25, 0.5, 0.9])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("dtype", "low", "gap"),
    [(torch.bfloat16, 1, 2**-7), *((torch.float16, *each) for each in [(1, 2**-10), (0, 2**-24), (2**-15, 2**-24)])],
)
def test_it_is_unbiased(fraction, sign, dtype, low, gap):
    results = rounded(torch.full((10 * COUNT,), sign * (low + fraction * gap)), dtype=dtype).double()
    assert set(results.unique().tolist()) == {sign * low, sign * (low + gap)}
    share = (results.abs() > low).double().mean(1)
    assert ((share - fraction).abs() < 4.5 * (fraction * (1 - fraction) / (10 * COUNT)) ** 0.5).all()


def test_it_is_independent_between_steps_slots_tensors_seeds_and_neighbours():
    values = torch.full((COUNT + 1,), HALFWAY)
    draws = torch.cat([rounded(values, steps=3, tensors=2, rounding_seed=seed) for seed in (0, 1)]).double()
    correlation = torch.corrcoef(torch.cat([draws[:, 1:], draws[:, :-1]])).fill_diagonal_(0)
    assert correlation.abs().max() < 4.7 / COUNT**0.5


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()


@each_backend
@each_dtype
def test_it_keeps_exact_values_infinities_and_nan(backend, dtype):
    odd_nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    values = torch.cat([every_value(dtype)[:: 8 if backend == "triton" else 1], odd_nans])
    results = rounded(values, dtype=dtype, backend=backend).float()
    assert_identical(results, values.expand(3, -1))
    assert (results.signbit() == values.signbit())[:, ~values.isnan()].all()


@each_backend
def test_float16_overflows_only_where_a_cast_does(backend):
    values = torch.tensor([65504.01, 65519.9, 65520, 65535, 65536, 3e38]).repeat(100)
    values = torch.cat([values, -values])
    assert_identical(rounded(values, dtype=torch.float16, backend=backend), values.half().expand(3, -1))


@each_backend
@each_dtype
def test_nearest_rounds_as_torch_does(backend, dtype):
    exact = every_value(dtype)[:: 7 if backend == "triton" else 1]
    ties = (exact.double() + torch.nextafter(exact.to(dtype), torch.tensor(torch.inf, dtype=dtype)).double()) / 2
    values = torch.cat([exact, ties.float(), exact * 1.0001, exact * 0.999, torch.tensor([65519.0, 65520, 3e38, 1e-9])])
    results = rounded(values, dtype=dtype, backend=backend, rounding="nearest")
    assert_identical(results, values.to(dtype).expand(3, -1))


@each_backend
@each_dtype
def test_every_16_bit_gradient_is_read_exactly(backend, dtype):
    values = every_value(dtype)
    optimizer = copier(values, dtype=torch.float32, backend=backend)
    param = optimizer.param_groups[0]["params"][0]
    param.grad, param.grad_dtype = None, dtype
    param.grad = values.to(dtype)
    optimizer.step()
    assert_identical(param, values)


@pytest.mark.parametrize("backend", ["single", "foreach"])
def test_replays_draw_the_bits_of_eager_steps(backend):
    values = torch.full((500,), HALFWAY)
    optimizer = copier(values, backend=backend, capturable=True)
    optimizer.preinitialize()
    with Recorder() as recorder:
        optimizer.step()
    results = [stored(optimizer)]
    for _ in range(2):
        recorder.replay()
        results.append(stored(optimizer))
    assert_identical(torch.cat(results), rounded(values, steps=3))


def test_autograd_rounds_to_nearest_unless_asked():
    values = torch.full((500,), HALFWAY)
    assert (rounded(values, differentiable=True) == 1).all()
    assert_identical(rounded(values, differentiable=True, rounding="stochastic"), rounded(values))

"""Every dense layout runs in the kernels, and gives what row-major order gives."""

from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.catalogue import BY_STEM
from tests.support.device import KERNELS, NATIVE
from tests.support.oracle import Oracle, assert_identical, backends_of, random, snapshot

# A shape, and the order in memory of the parameter's axes and of the gradient's.
CASES = [
    ((6, 5, 3, 3), (0, 2, 3, 1), (0, 2, 3, 1)),
    ((6, 5, 3, 3), (0, 2, 3, 1), (0, 1, 2, 3)),
    ((37, 19), (1, 0), (1, 0)),
    ((37, 19), (1, 0), (0, 1)),
    ((37, 19), (0, 1), (1, 0)),
    ((2, 33, 35), (0, 2, 1), (2, 1, 0)),
]
# Of many tiles, which Triton's interpreter would take minutes over.
LARGE = [
    ((96, 130, 3, 3), (0, 2, 3, 1), (0, 2, 3, 1)),
    ((300, 1100), (1, 0), (1, 0)),
    ((1100, 300), (1, 0), (0, 1)),
    ((5, 70, 300), (2, 0, 1), (1, 2, 0)),
]


def laid_out(values, order):
    return torch.empty_permuted(values.shape, order, dtype=values.dtype, device=values.device).copy_(values)


def params_for(cases, dtype):
    return [laid_out(random(shape, seed, dtype), order) for seed, (shape, order, _) in enumerate(cases)]


def set_grads(params, cases, step, change=lambda grad: grad):
    for index, (param, (shape, _, order)) in enumerate(zip(params, cases, strict=True)):
        param.grad = laid_out(change(random(shape, 100 * step + index + 50, param.dtype)), order)


def follow(spec, cases, backend):
    params = params_for(cases, torch.float64)
    oracle = Oracle(spec, spec.cls(params, **spec.busy_options, backend=backend))
    for step in range(2):
        set_grads(params, cases, step)
        assert backends_of(oracle.optimizer) == {backend}
        oracle.step()
        oracle.check()


@pytest.mark.quick(stem=["adamw", "adafactor"])
@pytest.mark.quick(backend=["c"])
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("stem", ["adamw", "adafactor", "lamb", "muon"])
def test_the_kernels_follow_the_interpreter(stem, backend):
    spec = BY_STEM[stem]
    follow(spec, [each for each in CASES + LARGE * (backend == NATIVE) if spec.shapes([each[0]])], backend)


@st.composite
def any_case(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 7, 40]), min_size=2, max_size=4).filter(lambda s: s.count(40) < 3))
    orders = st.sampled_from(list(permutations(range(len(shape)))))
    return tuple(shape), draw(orders), draw(orders)


@given(st.lists(any_case(), min_size=1, max_size=4))
def test_random_layouts(cases):
    follow(BY_STEM["adafactor"], cases, NATIVE)


@pytest.mark.quick(stem=["adamw"])
@pytest.mark.quick(backend=["triton"])
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("stem", ["adamw", "adafactor"])
def test_stochastic_rounding_draws_the_same_bits(stem, backend):
    """With gradients of 1 and -1, Adafactor's sums are exact in any order."""

    def run(cases):
        params = [param.sign() for param in params_for(cases, torch.bfloat16)]
        optimizer = BY_STEM[stem].cls(params, backend=backend)
        set_grads(params, cases, 0, torch.sign)
        optimizer.step()
        assert backends_of(optimizer) == {backend}
        assert all(len(param.abs().unique()) > 1 for param in params)
        return params, snapshot(optimizer) if stem == "adamw" else None

    cases = CASES + LARGE * (backend == NATIVE)
    assert_identical(run(cases), run([(shape, sorted(order), sorted(order)) for shape, order, _ in cases]))

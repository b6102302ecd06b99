"""Matrices of noise, triangles and triangular systems, in any spec."""

import pickle
from itertools import combinations

import numpy as np
import pytest
import torch

from optdsl import interpret
from optdsl.runtime import matrices
from tests.matrix.test_language import result_of
from tests.support.catalogue import spec_from_text
from tests.support.device import BACKENDS
from tests.support.oracle import Oracle, assert_identical, make_params, params_of, random, resume, snapshot, train

SKETCHING = """
optimizer Sketching:
    option width: int = 40

    require param.ndim >= 2

    state first = randn(param.shape[-2], width)
    state fresh = zeros(first)
    state shaken = zeros(first)

    update:
        fresh = randn(first)
        system = 0.1 * tanh(fresh.T @ first) + 4 * eye(width)
        param -= 0.01 * first @ solve_triangular(system, triu(fresh.T @ grad), upper=False)

    method shake:
        shaken = randn(param.shape[-2], width) + 0 * shaken
"""
SHAPES = [(30, 4), (30, 4), (2, 30, 3)]


def sketching(dtype=torch.float64, backend="foreach", **options):
    return spec_from_text(SKETCHING).cls(make_params(SHAPES, dtype), backend=backend, **options)


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_every_back_end_draws_the_interpreters_noise(backend, capturable, dtype):
    oracle = Oracle(spec_from_text(SKETCHING), sketching(dtype, backend, capturable=capturable))
    oracle.follow(2, resync=True)
    oracle.call("shake")
    oracle.check()


def test_no_two_matrices_of_noise_are_alike():
    optimizer, draws = sketching(), []
    for name, call in [("first", 0), ("fresh", None), ("fresh", 1), ("shaken", "shake"), ("shaken", "shake")]:
        if call is not None:
            optimizer.shake() if call == "shake" else train(optimizer, 1, call)
        draws += [row.clone() for state in optimizer.state.values() for row in state[name].reshape(-1, 30 * 40)]
    assert len(draws) == 20 and all(abs(each.std() - 1) < 0.1 and abs(each.mean()) < 0.1 for each in draws)
    assert all(abs(torch.dot(a, b)) / len(a) < 0.12 for a, b in combinations(draws, 2))


def test_a_parameter_draws_the_same_noise_in_a_stack_and_after_missing_a_step():
    together, apart = train(sketching(), 1), sketching()
    for param in params_of(apart):
        apart.zero_grad()
        param.grad = torch.ones_like(param)
        apart.step()
    assert_identical(*([each.state[param]["fresh"] for param in params_of(each)] for each in (together, apart)))


@pytest.mark.parametrize("carry", [lambda source: resume(sketching(), source), lambda x: pickle.loads(pickle.dumps(x))])
def test_a_resumed_run_draws_what_the_run_would_have(carry):
    resumed = carry(train(sketching(), 2))
    assert_identical(snapshot(train(resumed, 2, start=2)), snapshot(train(sketching(), 4)))


def test_the_seed_chooses_the_noise():
    one, other = (train(sketching(rounding_seed=seed), 1) for seed in (1, 2))
    assert not torch.allclose(*(each.state[params_of(each)[0]]["first"] for each in (one, other)))


@pytest.mark.parametrize("shape", [(2, 3, 5), (5, 3), (1, 1)])
@pytest.mark.parametrize("upper", [True, False])
def test_a_solution_solves_the_system(shape, upper):
    grad = random(shape, 0).cpu()
    system = grad @ grad.mT + torch.eye(shape[-2])
    found = result_of([f"param = solve_triangular(grad @ grad.T + eye(param.shape[-2]), grad, upper={upper})"], grad)
    torch.testing.assert_close((system.triu() if upper else system.tril()) @ found, grad)
    assert torch.equal(result_of(["param = triu(grad)"], grad), grad.triu())


def test_only_a_system_without_a_solution_gives_nan():
    """In turn: a zero on the diagonal, an infinity there, a NaN in `b`, a NaN in the unread triangle, and no fault."""
    system, known = 3 * torch.eye(3).double() + 0.1 * random((5, 3, 3), 0).cpu(), random((5, 3, 3), 1).cpu()
    system[0, 1, 1], system[1, 2, 2], known[2, 0, 0], system[3, 2, 0] = 0, torch.inf, torch.nan, torch.nan
    update = "if param.ndim == 3 and param.shape[-2] == param.shape[-1]: param = solve_triangular(param, grad)"
    spec = spec_from_text(f"optimizer One:\n  update:\n    {update}\n")
    expected, system.grad = interpret.step(spec.program, system.numpy(), known.numpy(), {}, {})[0], known
    spec.cls([system], foreach=True).step()
    assert system[:3].isnan().all() and system[3:].isfinite().all()
    np.testing.assert_allclose(system, expected)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_16_bit_system_is_solved_in_float32_and_rounded(precision):
    text = f"""
def solved(x):
    system = {precision}(x @ x.T + 3 * eye(x.shape[-2]))
    return solve_triangular(system, {precision}(x))

optimizer Low:
    require param.ndim >= 2
    update:
        param = solved(grad)
"""
    param, spec = torch.zeros(4, 6), spec_from_text(text)
    param.grad = random((4, 6), 0, torch.float32).cpu()
    spec.cls([param], foreach=True).step()
    assert torch.equal(param, param.to(getattr(torch, precision)).float())
    np.testing.assert_allclose(param, interpret.step(spec.program, 0 * param.numpy(), param.grad.numpy(), {}, {})[0])


def test_autograd_passes_through_a_solution():
    system, known = (random((1, 1, 3, 3), seed).requires_grad_() for seed in range(2))
    assert torch.autograd.gradcheck(lambda x, b: matrices.solve_lower(x + 4 * torch.eye(3).to(x), b), (system, known))

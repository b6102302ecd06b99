"""Each call of a method draws fresh noise, which every back end and a resumed run agree on."""

import pickle
from itertools import combinations

import pytest
import torch

from tests.frontend.support import spec
from tests.support.catalogue import spec_from_text
from tests.support.oracle import Oracle, assert_identical, make_params, params_of, resume, set_grads, snapshot, train

BACKENDS = ["foreach", *(pytest.param(each, marks=pytest.mark.slow) for each in ("single", "c", "triton"))]
NOISY = spec(
    "param = randn(param) + 0 * grad",
    """
    method shake:
        param = randn(param)
    method stir:
        noise = randn(param)
        param = noise / rms(noise, per=optimizer)
    method settle:
        param = 0.5 * param
    idle:
        param = randn(param)
    """,
)


def made(backend="foreach"):
    first, second = make_params([(40, 50), (2000,)])
    return spec_from_text(NOISY).cls([{"params": [first]}, {"params": [second]}], backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_two_draws_are_alike(backend):
    oracle, draws = Oracle(spec_from_text(NOISY), optimizer := made(backend)), []
    for call in ("shake", "shake", "stir", "stir", "step", "shake", "idle", "idle", "idle", "shake"):
        set_grads(params := params_of(optimizer), 0)
        params[1].grad = None if call == "idle" else params[1].grad
        oracle.call(None if call in ("step", "idle") else call)
        oracle.check()
        draws += [param.detach().flatten().clone() for param in params]
    assert all(abs(each.std() - 1) < 0.1 for each in draws)
    assert all(abs(torch.dot(a, b)) / len(a) < 0.1 for a, b in combinations(draws, 2))


@pytest.mark.parametrize("carry", [lambda source: resume(made(), source), lambda x: pickle.loads(pickle.dumps(x))])
def test_a_resumed_run_draws_what_the_run_would_have(carry):
    (optimizer := train(made(), 1)).shake()
    resumed = carry(optimizer)
    for each in (optimizer, resumed):
        each.shake()
    assert_identical(snapshot(resumed), snapshot(optimizer))


def test_a_checkpoint_from_before_the_counts_loads():
    saved, optimizer = train(made(), 1).state_dict(), made()
    saved["param_groups"] = [{k: v for k, v in group.items() if ":" not in k} for group in saved["param_groups"]]
    optimizer.load_state_dict(saved)
    for each in (optimizer, expected := train(made(), 1)):
        each.shake()
    assert_identical(snapshot(optimizer), snapshot(expected))


def test_a_replica_that_calls_other_methods_alone_still_agrees():
    alone, other = made(), made()
    alone.stir()
    alone.settle()
    for each in (alone, other):
        each.shake()
    assert_identical(params_of(alone), params_of(other))

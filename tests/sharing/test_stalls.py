"""Training that has stopped says so, and shared state can be logged."""

import math
import warnings

import pytest
import torch

import optdsl
from optdsl.optim import SGD, AdamWScheduleFree, Prodigy
from tests.support.oracle import make_params, params_of, set_grads, train


def warnings_of(optimizer, gradients):
    with warnings.catch_warnings(record=True, action="always") as found:
        for value in gradients:
            for param in params_of(optimizer):
                param.grad = torch.full_like(param, value)
            optimizer.step()
    return [str(each.message) for each in found]


@pytest.mark.parametrize("options", [{}, {"capturable": True, "foreach": True}])
def test_each_long_run_of_skipped_steps_gets_one_warning(options):
    optimizer = SGD(make_params([(3,)]), max_grad_norm=1, **options)
    assert warnings_of(optimizer, ([math.inf] * 20 + [1.0]) * 3) == []
    for _ in range(2):
        [message] = warnings_of(optimizer, [math.nan] * 100 + [1.0])
        assert "has skipped 25 steps in a row" in message
    assert optimizer.skipped_steps == 260


def test_shared_state_that_becomes_nan_gets_a_warning():
    cls = optdsl.loads("""
        optimizer Guarded:
            state seen = 0 per optimizer

            update:
                seen += norm(grad, per=optimizer)
                if seen > 0:
                    param -= grad / seen
    """)
    optimizer = cls(make_params([(3,)]), foreach=True)
    assert warnings_of(optimizer, [1.0, 1.0]) == []
    [message] = warnings_of(optimizer, [math.nan, 1.0, 1.0])
    assert "(seen) has become NaN" in message


@pytest.mark.parametrize(("cls", "key"), [(Prodigy, "d_denom"), (Prodigy, "d"), (AdamWScheduleFree, "k")])
def test_a_list_of_a_shared_state_is_its_history(cls, key):
    optimizer = cls([{"params": [param]} for param in make_params([(3,), (4,)])], foreach=True)
    getattr(optimizer, "train", list)()
    logged, numbers = [], []
    for _ in range(8):
        set_grads(params_of(optimizer), 0)
        optimizer.step()
        logged.append(optimizer.param_groups[1][key])
        numbers.append(optimizer.param_groups[0][key].item())
    train(optimizer, 1)
    assert logged == numbers and len(set(numbers)) > 3

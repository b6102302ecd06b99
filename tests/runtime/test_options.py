"""Options, groups and what they refuse."""

import weakref

import numpy as np
import pytest
import torch

import optdsl
from optdsl.optim import SGD, Adafactor, Adagrad, Adam, AdamW, HFAdafactor
from optdsl.runtime.backends.torch.single import SingleBackend
from tests.support.device import QUICK_BACKENDS
from tests.support.oracle import assert_identical, make_params, params_of, random, set_grads, snapshot, train


def test_a_broken_requirement_names_the_option_the_rule_and_the_value():
    with pytest.raises(ValueError, match=r"Adam requires 0 <= beta2 < 1, but beta2 \(in betas\) is 1.5"):
        Adam(make_params([(2,)]), betas=(0.9, 1.5))


@pytest.mark.parametrize("group", [{"eps": -1}, {"betas": 0.9}, {"backend": "gpu"}, {"decoupled_weight_decay": False}])
def test_a_bad_group_is_not_added(group):
    optimizer = AdamW(make_params([(2,)]))
    with pytest.raises(ValueError, match=next(iter(group))):
        optimizer.add_param_group({"params": make_params([(2,)]), **group})
    assert len(optimizer.param_groups) == 1


def test_a_step_does_not_check_requirements():
    optimizer = Adam(make_params([(2,)]))
    optimizer.param_groups[0]["lr"] = -0.5
    before = snapshot(optimizer)[0]["param"]
    after = snapshot(train(optimizer, 1))[0]["param"]
    torch.testing.assert_close(after, before + 0.5 * params_of(optimizer)[0].grad.sign())


def test_numpy_numbers_and_lists_are_options():
    given = Adam(make_params([(2,)]), lr=np.float32(0.5), betas=[0.5, np.float64(0.75)], amsgrad=np.True_)
    plain = Adam(make_params([(2,)]), lr=0.5, betas=(0.5, 0.75), amsgrad=True)
    assert_identical(snapshot(train(given, 2)), snapshot(train(plain, 2)))


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_arithmetic_on_none_is_refused(backend):
    optimizer = HFAdafactor(make_params([(2,)]), relative_step=False, backend=backend)
    with pytest.raises(TypeError, match="lr is None"):
        train(optimizer, 1)
    assert not optimizer.state


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("eps1", [0.0, 1e-45])
def test_host_arithmetic_is_ieee(backend, eps1):
    param = torch.ones(2)
    param.grad = torch.ones(2)
    Adafactor([param], eps=(eps1, 1e-3), backend=backend).step()
    torch.testing.assert_close(param, torch.full((2,), 0.99))


def test_no_plan_keeps_dropped_state_alive():
    optimizer = train(Adam(make_params([(2,)])), 2)
    state = weakref.ref(optimizer.state[params_of(optimizer)[0]]["exp_avg"])
    optimizer.state.clear()
    assert state() is None
    assert train(optimizer, 1).state[params_of(optimizer)[0]]["step"] == 1


def test_hooks_see_checkpoints_in_their_final_form():
    optimizer, seen = train(Adam(make_params([(2,)]), foreach=True), 1), []
    optimizer.register_state_dict_post_hook(lambda _, saved: seen.append(saved["param_groups"][0]["foreach"]))
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["param_groups"][0].update(lr=0.25))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [None, 1]
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize(
    ("cls", "options", "rows"),
    [
        (SGD, {}, 2),
        (Adagrad, {"initial_accumulator_value": 0.1}, 2),
        (SGD, {"momentum": 0.9}, 1000),
        (Adagrad, {"weight_decay": 0.1}, 1000),
    ],
)
def test_sparse_gradients_touch_only_their_rows_where_the_rule_allows(monkeypatch, cls, options, rows):
    touched, original = [], SingleBackend.update_one

    def update_one(self, batch, place, tensors, *rest):
        touched.append(len(tensors[1]))
        original(self, batch, place, tensors, *rest)

    monkeypatch.setattr(SingleBackend, "update_one", update_one)
    table = torch.nn.Embedding(1000, 4, sparse=True)
    table(torch.tensor([3, 700, 3])).sum().backward()
    cls(table.parameters(), backend="single", **options).step()
    assert touched == [rows]


def test_sparse_and_dense_gradients_round_alike():
    grad = random((50, 8), 1, torch.bfloat16) * (torch.arange(50) % 7 == 0)[:, None]
    results = []
    for given in (grad, grad.to_sparse(1)):
        param = make_params([(50, 8)], torch.bfloat16)[0]
        param.grad = given
        SGD([param], lr=2**-6).step()
        results.append(param)
    assert_identical(*results)


BRANCHING = """
optimizer Branching:
    option lr: float = 0.1
    update:
        if grad > 0:
            param = param - lr * sqrt(grad) / grad * log(param ** 2)
        if step > 5:
            param = param * sqrt(lr * (step - 5))
        param = param + where(grad > 9, sqrt(rms(param) - 9), 0)
"""


COPYING = """
optimizer Copying:
    option lr: float = 0.1
    update:
        if sum(grad) > 0:
            copy = grad
            chosen = where(param > 0, grad, -param)
            param -= lr * (sqrt(copy) + sqrt(chosen))
        else:
            param -= lr * grad
"""


@pytest.mark.parametrize("text", [BRANCHING, COPYING], ids=["branching", "copying"])
def test_the_side_not_taken_leaks_no_nan_into_gradients(text):
    def step(start, grad, lr):
        param = start.clone()
        param.grad = grad
        optdsl.loads(text)([param], lr=lr, differentiable=True).step()
        return param

    inputs = (random((6,), 0), torch.tensor([1, -1, 2, -2, 0.5, -3]).double(), torch.tensor(0.1).double())
    assert torch.autograd.gradcheck(step, [each.requires_grad_() for each in inputs])


def test_a_leaf_is_refused_before_a_differentiable_step_writes():
    plain, leaf = torch.ones(2), torch.ones(2, requires_grad=True)
    set_grads([plain, leaf], 0)
    with pytest.raises(RuntimeError, match="parameter 1 is a leaf"):
        Adam([plain, leaf], differentiable=True).step()
    assert (plain == 1).all()

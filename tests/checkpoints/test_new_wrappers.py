"""A checkpoint loads into its rule under more wrappers, which start from the weights of the next step."""

import copy

import pytest
import torch

import optdsl
from optdsl import optim
from optdsl.wrappers import EMA, SAM, Lookahead
from tests.checkpoints.support import WAYS, assert_go_on_alike, assert_refused, move, new, without_ranks
from tests.support.oracle import assert_identical, params_of, resume, set_grads, train

pytestmark = without_ranks

ANCHORED = """
optimizer Anchored[Inner]:
    option pull: float = 0.25
    state anchor = param
    state visits = 0
    update:
        Inner()
        visits += 1
        param = lerp(param, anchor, pull)
"""


def weights(optimizer):
    return [param.detach().clone() for param in params_of(optimizer)]


def states(optimizer, key):
    return [optimizer.state[param][key] for param in params_of(optimizer)]


def assert_between(found, before, after, share):
    torch.testing.assert_close(found, [old.lerp(new, share) for old, new in zip(before, after, strict=True)])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("home", [optim, torch.optim], ids=["ours", "torch's"])
def test_the_average_starts_at_the_loaded_weights(home, way, tmp_path):
    source = train(new(home.AdamW, lr=0.1), 3)
    target, before = move(new(EMA[optim.AdamW], ema_decay=0.75), source, way, tmp_path), weights(source)
    torch.testing.assert_close(*(weights(train(each, 1, 3)) for each in (target, source)))
    assert_between(states(target, "ema"), before, weights(source), 0.25)


@pytest.mark.parametrize(("name", "home"), [("AdamW", optim), pytest.param("SGD", torch.optim, marks=pytest.mark.slow)])
def test_the_slow_weights_start_at_the_loaded_ones(name, home):
    source = train(new(getattr(home, name), lr=0.1, **{"momentum": 0.9} if name == "SGD" else {}), 3)
    target, before = resume(new(Lookahead[getattr(optim, name)], lookahead_steps=1), source), weights(source)
    assert_between(weights(train(target, 1, 3)), before, weights(train(source, 1, 3)), 0.5)


@pytest.mark.parametrize("is_nested", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sam_goes_on_with_the_inner_state(is_nested):
    inner = EMA[optim.AdamW] if is_nested else optim.AdamW
    source = train(new(inner), 3)
    target = resume(new(SAM[inner]), source)
    set_grads(params_of(target), 3)
    target.first_step()
    target.step()
    train(source, 1, 3)
    for key in ("exp_avg", "ema") if is_nested else ("exp_avg",):
        assert_identical(states(target, key), states(source, key))
    assert_identical(weights(target), weights(source))


def test_a_users_wrapper():
    source = train(new(optim.Lion, lr=0.1), 3)
    target, before = resume(new(optdsl.loads(ANCHORED)[optim.Lion]), source), weights(source)
    assert_between(weights(train(target, 1, 3)), before, weights(train(source, 1, 3)), 0.75)
    assert states(target, "visits") == [1, 1]


@pytest.mark.parametrize("way", ["plain", "flat files", "copy"])
@pytest.mark.parametrize("is_evaluating", [False, True])
def test_it_can_be_saved_again_before_the_wrapper_has_started(is_evaluating, way, tmp_path):
    source = resume(new(cls := EMA[optim.AdamW]), train(new(optim.AdamW), 3))
    before = weights(source)
    if is_evaluating:
        source.eval()
    target = copy.deepcopy(source) if way == "copy" else move(new(cls), source, way, tmp_path)
    assert_identical(weights(target), before)
    target.train(), source.train()
    assert_go_on_alike(target, source)


def test_what_the_wrapper_had_before_loading_is_gone():
    source, used, fresh = train(new(optim.AdamW), 3), train(new(EMA[optim.AdamW]), 2), new(EMA[optim.AdamW])
    used.eval()
    assert_go_on_alike(resume(used, source), resume(fresh, source))
    assert used.param_groups[0]["ema_updates"] == 3


@pytest.mark.slow
def test_wrappers_in_another_order_are_refused():
    saved = train(new(EMA[Lookahead[optim.SGD]]), 2).state_dict()
    assert_refused(new(Lookahead[EMA[optim.SGD]]), saved, r"EMA\[Lookahead\[SGD\]\] saved it")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("AdamW", "c"),
        ("Prodigy", "foreach"),
        ("SOAP", "foreach"),
        ("Muon", "foreach"),
        ("AdamWScheduleFree", "foreach"),
    ],
)
def test_nested_wrappers_around_each_kind_of_rule(name, backend):
    source, target = new(cls := getattr(optim, name)), new(EMA[Lookahead[cls]], lookahead_steps=4, ema_decay=0.75)
    for each in (source, target):
        each.param_groups[0]["backend"] = backend
    before = weights(resume(target, train(source, 3)))
    assert_between(weights(train(target, 1, 3)), before, weights(train(source, 1, 3)), 0.5)
    assert_between(states(target, "ema"), before, weights(target), 0.25)

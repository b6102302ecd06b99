"""A write to either name of an option takes effect, as in an AdamW group of Muon's."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optdsl
from optdsl.optim import AdaMuon, Muon, NorMuon
from tests.support.oracle import make_params, params_of, resume, train

NAMES = {"betas": "betas", "adamw_betas": "betas", "eps": "eps", "adamw_eps": "eps"}
OPTIONS = {"lr": 0.1, "weight_decay": 0.1}


def made(cls=Muon, **keys):
    matrix, vector = make_params([(3, 4), (5,)])
    return cls([{"params": [matrix]}, {"params": [vector], "algorithm": "adamw", **OPTIONS, **keys}], foreach=True)


def peer(**options):
    return torch.optim.AdamW([{"params": [each]} for each in make_params([(3, 4), (5,)])], **OPTIONS, **options)


def assert_alike(ours, theirs):
    torch.testing.assert_close(params_of(ours)[1], params_of(theirs)[1], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("cls", [Muon, NorMuon, AdaMuon])
def test_writing_betas_in_mid_run_takes_effect(cls):
    def run(key):
        optimizer = train(made(cls, betas=(0.8, 0.9)), 2)
        optimizer.param_groups[1][key] = (0.5, 0.6)
        return params_of(train(optimizer, 2, start=2))[1]

    assert torch.equal(run("betas"), run("adamw_betas")) and not torch.equal(run("betas"), run("mine"))


CARRIES = {
    "load": lambda optimizer: resume(made(), optimizer),
    "pickle": lambda optimizer: pickle.loads(pickle.dumps(optimizer)),
    "copy": copy.deepcopy,
    "stay": lambda optimizer: optimizer,
}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.booleans(), st.lists(st.tuples(st.sampled_from([*NAMES]), st.sampled_from([*CARRIES])), max_size=5))
def test_any_writes_saves_and_loads_follow_adamw(is_given, history):
    keys = {"betas": (0.8, 0.9), "eps": 1e-3} if is_given else {}
    ours, theirs = made(**keys), peer(**keys)
    for step, (key, carry) in enumerate(history):
        value = (0.1 * step, 0.5) if "betas" in key else 0.1 + step
        ours.param_groups[1][key] = theirs.param_groups[1][NAMES[key]] = value
        ours = CARRIES[carry](ours)
        assert_alike(train(ours, 1, step), train(theirs, 1, step))
    assert ours.param_groups[0]["eps"] == 1e-7


def test_a_list_may_be_written_in_place():
    ours, theirs = train(made(betas=[0.8, 0.9]), 1), train(peer(betas=(0.8, 0.9)), 1)
    ours.param_groups[1]["betas"][0], theirs.param_groups[1]["betas"] = 0.3, (0.3, 0.9)
    assert_alike(train(ours, 1, 1), train(theirs, 1, 1))


@pytest.mark.parametrize("fixed", ["betas", "adamw_betas"])
def test_a_bad_value_is_refused_and_can_be_put_right(fixed):
    ours, theirs = train(made(), 1), train(peer(), 1)
    ours.param_groups[1]["betas"] = 0.5
    with pytest.raises(TypeError, match="betas must be a tuple"):
        train(ours, 1, 1)
    ours.param_groups[1][fixed] = theirs.param_groups[1]["betas"] = (0.5, 0.6)
    assert_alike(train(ours, 1, 1), train(theirs, 1, 1))


def test_one_cycle_leaves_the_betas_to_the_user():
    ours, theirs = made(betas=(0.8, 0.9)), peer(betas=(0.8, 0.9))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(x, 0.1, 10, cycle_momentum=x is ours) for x in (ours, theirs)]
    for step in range(4):
        for scheduler in schedulers:
            train(scheduler.optimizer, 1, step).param_groups[1]["betas"] = (0.1 * step, 0.9)
            scheduler.step()
    assert_alike(ours, theirs)
    assert ours.param_groups[0]["momentum"] != 0.95


def test_a_step_in_the_backward_pass_sees_the_write():
    ours, theirs = train(made(), 1), train(peer(), 1)
    for optimizer in (ours, theirs):
        optimizer.zero_grad()
        optimizer.param_groups[1]["betas"] = (0.5, 0.6)
    with optdsl.step_in_backward(ours):
        params_of(ours)[1].square().sum().backward()
    params_of(theirs)[1].square().sum().backward()
    theirs.step()
    assert_alike(ours, theirs)

"""A checkpoint that has lost a state is refused. One whose run had yet to create a state loads."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optdsl import optim
from optdsl.wrappers import EMA, Lookahead
from tests.checkpoints.support import WAYS, assert_go_on_alike, assert_refused, move, new, without_ranks
from tests.support.catalogue import SPECS
from tests.support.oracle import resume, set_grads, train


def without(optimizer, key, is_named=True):
    saved = copy.deepcopy(optimizer.state_dict())
    del saved["state"][1][key]
    if not is_named:
        del saved["param_groups"][0]["optdsl_rule"]
    return saved


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(
    ("name", "key"), [("Muon", "momentum_buffer"), ("Prodigy", "exp_avg"), ("MADGRAD", "x0"), ("SOAP", "left_basis")]
)
def test_a_state_that_an_option_brings(name, key, is_named):
    cls = getattr(optim, name)
    assert_refused(train(new(cls), 1), without(train(new(cls), 2), key, is_named), f"parameter 1 .* lacks '{key}'")


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_every_state_of_every_rule(spec):
    source = train(new(spec.cls, **spec.busy_options), 2)
    for key in source.state_dict()["state"][1].keys() - {"step"}:
        assert_refused(new(spec.cls), without(source, key), f"lacks '{key}'")
        (saved := without(source, key))["state"][1][key] = None
        assert_refused(new(spec.cls), saved, f"lacks '{key}'")


def test_the_only_state_of_a_wrapper():
    for wrapper, key in ((EMA, "ema"), (Lookahead, "slow_param")):
        assert_refused(new(cls := wrapper[optim.AdamW]), without(train(new(cls), 2), key), f"lacks '{key}'")


def test_a_count_that_only_one_branch_reads():
    source = train(new(optim.Muon, algorithm="adamw"), 2)
    assert_refused(new(optim.Muon), without(source, "step"), "no 'step' for parameter 1")


def test_a_state_of_torchs_class():
    saved = train(new(torch.optim.AdamW, amsgrad=True), 2).state_dict()
    del saved["state"][0]["max_exp_avg_sq"]
    assert_refused(new(optim.AdamW), saved, "lacks 'max_exp_avg_sq'.*amsgrad")


@without_ranks
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_allocated", [False, True])
def test_an_option_that_was_switched_on_just_before_saving(is_allocated, way, tmp_path):
    source = train(new(optim.SGD, lr=0.1, dampening=0.5), 2)
    source.param_groups[0]["momentum"] = 0.9
    if is_allocated:
        source.preinitialize()
    assert_go_on_alike(move(new(optim.SGD), source, way, tmp_path), source)


@pytest.mark.parametrize("is_named", [True, False])
def test_an_empty_parameter_that_was_saved_in_evaluation(is_named):
    source, target = (new(EMA[optim.AdamW], shapes=[(4, 6), (0, 3)]) for _ in range(2))
    train(source, 2).eval()
    if not is_named:
        source.register_state_dict_post_hook(lambda _, saved: saved["param_groups"][0].pop("optdsl_rule") and None)
    resume(target, source).train(), source.train()
    assert_go_on_alike(target, source)


@without_ranks
@given(
    history=st.lists(st.sampled_from(["step", "step one", "momentum", "centered", "preinitialize"]), max_size=6),
    way=st.sampled_from(WAYS),
)
def test_any_history_resumes(history, way, tmp_path_factory):
    source = new(optim.RMSprop)
    group = source.param_groups[0]
    for number, action in enumerate(history):
        if action in ("momentum", "centered"):
            group[action] = not group[action] if action == "centered" else 0.5 - group[action]
        elif action == "preinitialize":
            source.preinitialize()
        else:
            set_grads(group["params"][: 1 if action == "step one" else None], number)
            source.step()
            source.zero_grad()
    target = move(new(optim.RMSprop), source, way, tmp_path_factory.mktemp("history"))
    for each in (target, source):
        each.param_groups[0] |= {"momentum": 0.5, "centered": True}
    assert_go_on_alike(target, source)

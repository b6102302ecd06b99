"""A combined optimizer has one checkpoint, which loads whole or not at all."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import optdsl
from optdsl.optim import SGD, AdamW, Lion, Muon, Prodigy
from optdsl.wrappers import EMA
from tests.combined.support import combined, parts_of
from tests.support.oracle import assert_identical, make_params, params_of, resume, snapshot, train


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("classes", [(Muon, AdamW), (Prodigy, EMA[AdamW])])
def test_a_run_resumes_exactly_and_the_parts_with_it(classes, steps):
    source, target = train(combined(*classes, max_grad_norm=0.5), steps), train(combined(*classes, lr=1.0), 1)
    resume(target, source)
    assert list(map(id, target.param_groups)) == [id(group) for part in target.parts for group in part.param_groups]
    assert_identical(snapshot(train(target, 2, start=3)), snapshot(train(source, 2, start=3)))
    assert_identical(snapshot(target.parts[1]), snapshot(source.parts[1]))


def test_a_checkpoint_has_torchs_form_and_names_each_rule():
    saved = train(combined(Muon, EMA[AdamW]), 1).state_dict()
    found = [(group["optdsl_rule"], group["params"]) for group in saved["param_groups"]]
    assert found == [("Muon", [0, 1]), ("EMA[Adam]", [2]), ("EMA[Adam]", [3])]
    assert (list(saved), list(saved["state"])) == (["state", "param_groups"], [0, 1, 2, 3])


def test_each_part_may_load_a_checkpoint_of_its_own():
    source, target = train(combined(), 2), train(combined(), 1)
    for pair in zip(target.parts, source.parts, strict=True):
        resume(*pair)
    for each in (source, target):
        each.param_groups[2]["lr"] = 0.5
    assert_identical(snapshot(train(target, 1)), snapshot(train(source, 1)))


def test_keys_that_json_has_made_strings_are_found():
    source, target = train(combined(), 2), combined()
    saved = source.state_dict()
    target.load_state_dict(saved | {"state": {str(key): value for key, value in saved["state"].items()}})
    assert_identical(list(target.state.values()), list(source.state.values()))


def damaged(change):
    saved = copy.deepcopy(train(combined(max_grad_norm=1.0), 3).state_dict())
    change(saved)
    return saved


WRONG = {
    "another rule": (lambda: train(combined(Muon, Lion), 1).state_dict(), "Lion saved it(.|\n)*part 1 of a combined"),
    "another order": (
        lambda: optdsl.combine(*parts_of()[::-1]).state_dict(),
        r"has Adam with groups of \[1, 1\] parameters then Muon .* has Muon with groups of \[2\] parameters then",
    ),
    "one part's": (lambda: parts_of()[0].state_dict(), r"has Muon with groups of \[2\] parameters, and this"),
    "no checkpoint": (dict, "not an optimizer's checkpoint"),
    "a lost state": (lambda: damaged(lambda x: x["state"][3].pop("exp_avg")), "lacks 'exp_avg'"),
    "a stray state": (lambda: damaged(lambda x: x["state"].update({9: x["state"][3]})), "in none of its groups"),
    "two limits": (lambda: damaged(lambda x: x["param_groups"][0].update(max_grad_norm=2)), "one max_grad_norm"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_checkpoint_changes_no_part(case):
    (make, message), ours, untouched = WRONG[case], train(combined(lr=0.2), 1), train(combined(lr=0.2), 1)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(make())
    assert_identical(snapshot(train(ours, 1)), snapshot(train(untouched, 1)))


def test_one_rule_refuses_the_checkpoint_of_two():
    params = make_params([(4, 6), (6, 4), (5,), (3, 4)])
    optimizer = AdamW([{"params": each} for each in (params[:2], params[2:3], params[3:])])
    with pytest.raises(ValueError, match="Muon saved it"):
        optimizer.load_state_dict(train(combined(), 1).state_dict())


def test_parts_of_one_rule_load_into_one_optimizer_only_if_they_share_no_state():
    def load(cls):
        params, source = make_params([(4, 6), (6, 4), (5,), (3, 4)]), train(combined(cls, cls), 2)
        return resume(cls([{"params": each} for each in (params[:2], params[2:3], params[3:])]), source), source

    target, source = load(AdamW)
    assert_identical(snapshot(target), snapshot(source))
    assert "optdsl_part" not in target.param_groups[0] | resume(combined(AdamW), source).param_groups[0]
    with pytest.raises(ValueError, match="several parts of a combined one, each with its own 'd'"):
        load(Prodigy)


def test_what_a_parts_hook_saves_comes_back_to_it():
    optimizer, found = combined(), []
    optimizer.parts[1].register_state_dict_post_hook(lambda _, saved: saved | {"epoch": 4})
    optimizer.parts[1].register_load_state_dict_pre_hook(lambda _, saved: found.append(saved["epoch"]))
    optimizer.load_state_dict(optimizer.state_dict())
    assert found == [4]


def test_loading_puts_back_weights_that_a_part_has_set_aside():
    optimizer = train(combined(SGD, EMA[AdamW]), 2)
    saved, before = copy.deepcopy(optimizer.state_dict()), snapshot(optimizer)
    optimizer.eval()
    optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_goes_on_by_itself(duplicate):
    original = train(combined(Muon, EMA[AdamW], max_grad_norm=0.5), 2)
    other, before = duplicate(original), snapshot(original)
    assert_identical(other.grad_norm, original.grad_norm)
    train(other, 2).eval()
    assert_identical(snapshot(original), before)
    train(original, 2).eval()
    assert_identical((snapshot(other), other.parts[1].grad_norm), (snapshot(original), original.grad_norm))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_distributed_checkpoint_is_read_into_a_new_optimizer(is_flat, tmp_path):
    def made(second):
        model = torch.nn.ParameterList(make_params([(4, 6), (6, 4), (5,)]))
        parts = Muon(list(model)[:2], backend="foreach"), second([model[2]], backend="foreach")
        return model, optdsl.combine(*parts, max_grad_norm=0.5)

    def load(model, optimizer):
        state = get_optimizer_state_dict(model, optimizer, options=options)
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, optimizer, state, options=options)

    options, (model, source) = StateDictOptions(flatten_optimizer_state_dict=is_flat), made(EMA[AdamW])
    dcp.save(get_optimizer_state_dict(model, train(source, 2), options=options), checkpoint_id=tmp_path)
    other, target = made(EMA[AdamW])
    other.load_state_dict(model.state_dict())
    load(other, target)
    assert_identical(snapshot(train(target, 2)), snapshot(train(source, 2)))

    other, wrong = made(Lion)
    with pytest.raises(ValueError, match=r"EMA\[Adam\] saved it"):
        load(other, wrong)
    assert not any(wrong.state.get(param, {}).get("step") for param in params_of(wrong))

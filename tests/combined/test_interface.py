"""A combined optimizer looks like any other to schedulers and to users, and its parts stay in step with it."""

import copy
import subprocess
import sys
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import optdsl
from optdsl.optim import SGD, Adagrad, AdamW, Lion, Muon
from optdsl.wrappers import EMA
from tests.combined.support import Apart, combined, parts_of
from tests.support.oracle import assert_identical, make_params, params_of, snapshot, train


def test_importing_optdsl_does_not_import_torch():
    code = "import sys, optdsl; assert 'combine' in optdsl.__all__ and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_groups_are_the_parts_own_in_order():
    first, second = parts_of()
    third = SGD(make_params([(2,)]))
    optimizer = optdsl.combine(optdsl.combine(first, second), third)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.parts == (first, second, third)
    assert list(map(id, optimizer.param_groups)) == [id(group) for x in optimizer.parts for group in x.param_groups]
    assert optimizer.defaults["lr"] == 0.05
    assert "nesterov" not in optimizer.defaults
    assert "Parameter Group 2 (EMAAdamW)\n" in repr(combined(SGD, EMA[AdamW]))


class Clamping(SGD):
    def step(self, closure=None):
        return super().step(closure)


class Logging(SGD):
    def log(self):
        return self.defaults


def test_what_cannot_be_combined_is_refused():
    first, second = parts_of()
    shared = SGD([("head", params_of(first)[1])])
    cases = [
        ((), ValueError, "at least one optimizer"),
        ((first, torch.optim.SGD(params_of(second))), TypeError, r"argument 1 is a torch\.optim\.sgd\.SGD"),
        (([first, second],), TypeError, "each as an argument of its own.*argument 0 is a list"),
        ((first, AdamW), TypeError, "argument 1 is the class AdamW"),
        ((first, second, shared), ValueError, r"parameter 'head' of part 2 \(SGD\) is in part 0 \(Muon\) too"),
        ((first, SGD([params_of(first)[1].detach().T])), ValueError, r"parameter 0 of part 1 \(SGD\) is in part 0"),
        ((first, first), ValueError, r"parameter 0 of part 1 \(Muon\) is in part 0"),
        ((first, Clamping(params_of(second))), TypeError, r"Clamping has a step\(\) of its own"),
        ((first, SGD(params_of(second), max_grad_norm=2)), ValueError, r"part 1 \(SGD\) has max_grad_norm=2.0"),
    ]
    for optimizers, error, message in cases:
        for limit in (None, 1.0):
            with pytest.raises(error, match=message):
                optdsl.combine(*optimizers, max_grad_norm=limit)
    with pytest.raises(ValueError, match="max_grad_norm must be a number that is 0 or more"):
        optdsl.combine(first, second, max_grad_norm=-1)
    assert first.defaults["max_grad_norm"] is first.param_groups[0]["max_grad_norm"] is None
    train(optdsl.combine(first, Logging(params_of(second), backend="foreach")), 1)


def test_a_limit_that_all_parts_have_becomes_the_one_limit():
    ours = optdsl.combine(*parts_of(max_grad_norm=0.5))
    assert_identical(snapshot(train(ours, 2)), snapshot(train(combined(max_grad_norm=0.5), 2)))


SCHEDULERS = {
    "LambdaLR": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    "OneCycleLR": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=8),
    "CyclicLR": partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2),
    "ReduceLROnPlateau": partial(lr_scheduler.ReduceLROnPlateau, patience=0),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [(Muon, AdamW), (Lion, SGD), (Lion, AdamW), (Muon, SGD), (Adagrad, AdamW)])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_does_what_it_does_to_each_part(name, classes):
    """Those that cycle the momentum reach `momentum` in one part, and the first of the `betas` in another."""
    ours, by_part, theirs = combined(*classes), combined(*classes), Apart(*classes)
    schedulers = [SCHEDULERS[name](ours)]
    for part in (*by_part.parts, *theirs.parts):
        options = {"cycle_momentum": False} if "Cycl" in name and isinstance(part, Adagrad) else {}
        schedulers.append(SCHEDULERS[name](part, **options))
    for step in range(5):
        found = [snapshot(train(each, 1, start=step)) for each in (ours, by_part, theirs)]
        assert_identical(found[:2], found[2:] * 2)
        for scheduler in schedulers:
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        assert ours.param_groups[1].get("betas") == theirs.param_groups[1].get("betas")


def test_a_momentum_that_the_user_writes_leaves_the_betas_alone():
    optimizer = combined()
    for group in optimizer.param_groups:
        group["momentum"] = 0.5
    assert train(optimizer, 1).param_groups[1]["betas"] == (0.9, 0.999)


def test_the_state_is_the_parts_own():
    optimizer = combined()
    (first, second), params = optimizer.parts, params_of(optimizer)
    assert optimizer.state == {}
    assert optimizer.state.get(params[3]) is optimizer.state.pop(params[3], None) is None
    assert not optimizer.state
    optimizer.state[params[3]]["note"] = 1
    assert second.state == {params[3]: {"note": 1}}
    train(optimizer, 1)
    assert optimizer.state[params[0]] is first.state[params[0]]
    assert {*map(id, optimizer.state)} == {*map(id, params)}
    assert type(copy.deepcopy(optimizer.state)) is defaultdict

    del optimizer.state[params[0]]
    assert [int(train(optimizer, 1).state[params[2]]["step"]), int(first.state[params[0]]["step"])] == [2, 1]
    optimizer.state = defaultdict(dict, {params[2]: optimizer.state[params[2]]})
    assert (len(first.state), len(second.state)) == (0, 1)
    optimizer.state.clear()
    assert not second.state


def test_a_group_is_added_to_a_named_part():
    optimizer, extra = combined(max_grad_norm=1.0), make_params([(2, 2), (3, 3), (4,)])
    groups = optimizer.param_groups
    with pytest.raises(ValueError, match=r"say which rule.*part 0 \(Muon\), part 1 \(AdamW\)"):
        optimizer.add_param_group({"params": extra})
    with pytest.raises(ValueError, match="would be stepped twice"):
        optimizer.add_param_group({"params": params_of(optimizer)[0]}, part=1)
    optimizer.add_param_group({"params": extra[0]}, part=0)
    optimizer.add_param_group({"params": extra[1]}, part=optimizer.parts[1])
    optimizer.parts[1].add_param_group({"params": extra[2]})
    assert train(optimizer, 1).param_groups is groups
    assert [group["params"][0] for group in (groups[1], *groups[4:])] == extra
    assert ["exp_avg" in optimizer.state[each] for each in extra] == [False, True, True]

    optimizer.parts[1].add_param_group({"params": extra[0]})
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="would be stepped twice"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_the_list_of_groups_takes_new_dicts_but_no_other_change():
    optimizer = combined()
    optimizer.param_groups = [group | {"lr": 0.5} for group in optimizer.param_groups]
    optimizer.param_groups[2] = optimizer.param_groups[2] | {"lr": 0.25}
    assert [group["lr"] for part in train(optimizer, 1).parts for group in part.param_groups] == [0.5, 0.5, 0.25]
    optimizer.param_groups.append({"params": make_params([(2,)])})
    with pytest.raises(RuntimeError, match="groups belong to its parts"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="groups belong to its parts"):
        optimizer.param_groups = optimizer.param_groups[::-1]
    assert len(train(optimizer, 1).param_groups) == 3


def test_each_hook_runs_once_with_the_optimizer_that_it_was_given_to():
    optimizer, seen = combined(), []
    kinds = [f"{call}_{time}" for call in ("step", "state_dict", "load_state_dict") for time in ("pre", "post")]
    for owner in (optimizer, optimizer.parts[1]):
        for kind in kinds:
            getattr(owner, f"register_{kind}_hook")(lambda given, *_, kind=kind: seen.append((kind, given)))
    with register_optimizer_step_post_hook(lambda given, *_: seen.append(("global", given))):
        optimizer.load_state_dict(train(optimizer, 1).state_dict())
    assert [kind for kind, given in seen if given is optimizer.parts[1]] == kinds
    assert [kind for kind, given in seen if given is optimizer] == [*kinds[:2], "global", *kinds[2:]]


def test_a_parts_hook_may_replace_the_closure():
    optimizer = combined()
    optimizer.parts[0].register_step_pre_hook(lambda part, args, kwargs: ((part,), {"closure": lambda: 7}))
    assert optimizer.step() == 7


def test_the_plan_numbers_groups_and_parameters_through_all_parts():
    found = [(each.group, each.backend, each.names) for each in combined().plan()]
    assert found == [(0, "foreach", (0, 1)), (1, "foreach", (2,)), (2, "foreach", (3,))]


def test_preinitialize_allocates_every_parts_state():
    ours = combined()
    ours.share_memory()
    assert [each["step"].is_shared() for each in ours.state.values()] == [True] * 4
    assert_identical(snapshot(train(ours, 2)), snapshot(train(combined(), 2)))

"""No interrupt, order of methods, shared storage or load loses the weights, and no closure drops a gradient."""

import copy
import faulthandler
import itertools
import re
import signal
import warnings

import pytest
import torch

import optdsl
from optdsl.optim import SGD, SOAP, AdamWScheduleFree, Prodigy
from optdsl.wrappers import EMA, SAM
from tests.sharing.test_wrappers import SHAPES, closure_for, copies
from tests.support.device import QUICK_BACKENDS
from tests.support.interrupts import interrupted
from tests.support.oracle import assert_identical, make_params, params_of, random, set_grads, snapshot, train

# A user's wrapper with names of its own, whose average is computed and not copied.
SMOOTHED = """
optimizer Smoothed[Inner]:
    mode is_smooth = False

    state total = zeros(param) wide
    state own = zeros(param) wide

    update:
        require not is_smooth
        Inner()
        total += param

    method smooth:
        if not is_smooth:
            own = param
            param = total / step
        is_smooth = True

    method roughen:
        if is_smooth:
            param = own
        is_smooth = False
"""


def stepped(cls, params=None, steps=3, **options):
    optimizer = cls(params or make_params(SHAPES), **{"lr": 0.1, "foreach": True} | options)
    getattr(optimizer, "train", list)()
    for _ in range(steps):
        optimizer.step(closure_for(optimizer))
    return optimizer


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize(("name", "number"), [("EMA", signal.SIGINT), ("Schedule-Free", signal.SIGTERM)])
def test_an_interrupt_at_any_moment_of_eval_or_train(name, number, backend):
    optimizer = stepped(EMA[SGD] if name == "EMA" else AdamWScheduleFree, foreach=None, backend=backend)
    weights = copies(optimizer)
    optimizer.eval(), optimizer.train()
    moments, _ = interrupted(lambda: (optimizer.eval(), optimizer.train()))
    for moment in range(1, moments, moments // 100):
        assert interrupted(lambda: (optimizer.eval(), optimizer.train()), moment, number)[1]
        optimizer.train()
        torch.testing.assert_close(copies(optimizer), weights, rtol=1e-12 * (name != "EMA"), atol=0)


def test_an_interrupted_step_is_whole_or_has_not_begun():
    ours, whole = (stepped(EMA[Prodigy], make_params(SHAPES) + make_params([(2,)], torch.float32)) for _ in range(2))
    moments, _ = interrupted(ours.step)
    whole.step()
    outcomes = set()
    for moment in range(1, moments, 13):
        interrupted(ours.step, moment)
        outcomes.add(has_stepped := bool(ours.param_groups[0]["k"] > whole.param_groups[0]["k"]))
        if has_stepped:
            whole.step()
        assert_identical(snapshot(ours), snapshot(whole))
    assert outcomes == {False, True}


def test_a_refused_step_with_a_closure_changes_nothing():
    optimizer = stepped(EMA[SAM[SGD]])
    weights = copies(optimizer)
    optimizer.eval()
    before = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
        optimizer.step(lambda: pytest.fail("the closure was evaluated"))
    assert_identical(snapshot(optimizer), before[0])
    assert optimizer.state_dict()["param_groups"] == before[1]
    optimizer.train(), optimizer.restore()
    assert_identical(copies(optimizer), weights)


def test_a_step_that_is_refused_after_its_closure_puts_the_weights_back():
    optimizer = stepped(SAM[SGD])
    weights, optimizer.param_groups[0]["max_grad_norm"] = copies(optimizer), -1
    with pytest.raises(ValueError, match="max_grad_norm"):
        optimizer.step(closure_for(optimizer))
    assert_identical(copies(optimizer), weights)


@pytest.mark.parametrize("name", ["EMA[SAM]", "SAM[Schedule-Free]", "Smoothed[EMA]"])
def test_no_order_of_methods_loses_the_weights(name):
    cls, pairs = {
        "EMA[SAM]": (lambda: EMA[SAM[SGD]], {"eval": "train", "first_step": "restore"}),
        "SAM[Schedule-Free]": (lambda: SAM[AdamWScheduleFree], {"eval": "train", "first_step": "restore"}),
        "Smoothed[EMA]": (lambda: optdsl.loads(SMOOTHED)[EMA[SGD]], {"eval": "train", "smooth": "roughen"}),
    }[name]
    optimizer, refusals = stepped(cls()), set()
    weights = copies(optimizer)
    for calls in itertools.product([*pairs, *pairs.values()], repeat=3):
        for call in calls:
            before = copies(optimizer)
            try:
                getattr(optimizer, call)()
            except RuntimeError as error:
                refusals.add(str(error).rpartition("call ")[2])
                assert_identical(copies(optimizer), before)
        for back in pairs.values():
            getattr(optimizer, back)()
        torch.testing.assert_close(copies(optimizer), weights, rtol=1e-12 * ("Free" in name), atol=0)
    assert refusals >= {f"{back}() first" for back in pairs.values()}


def test_a_method_that_has_nothing_to_do_is_not_refused_where_the_rule_reads_shapes():
    """Trainers call train() before each pass, and so between SAM's two."""
    optimizer = stepped(SAM[EMA[SOAP]], steps=2)
    optimizer.first_step()
    uphill = copies(optimizer)
    optimizer.train()
    assert_identical(copies(optimizer), uphill)


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
@pytest.mark.parametrize("how", ["tied", "listed twice", "partly"])
@pytest.mark.parametrize("name", ["EMA", "SAM", "Schedule-Free"])
def test_parameters_on_one_storage(name, how):
    storage = random((6, 4), 0)
    first = torch.nn.Parameter(storage[:4])
    second = first if how == "listed twice" else torch.nn.Parameter(storage[:4] if how == "tied" else storage[2:])
    cls = {"EMA": EMA[SGD], "SAM": SAM[SGD], "Schedule-Free": AdamWScheduleFree}[name]
    optimizer = stepped(cls, [first, *make_params([(3,)]), second], lr=0.01)
    weights = storage.clone()
    away, back = (optimizer.first_step, optimizer.restore) if name == "SAM" else (optimizer.eval, optimizer.train)
    for _ in range(2):
        with warnings.catch_warnings(action="error"):
            away()
            assert not torch.equal(storage, weights)
            back()
        torch.testing.assert_close(storage, weights, rtol=1e-12 * (name == "Schedule-Free"), atol=0)


def evaluating(cls, dtype=torch.float32, away="eval", **options):
    """A model that holds its average, its optimizer, and its training weights."""
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 3).to(dtype)
    optimizer = stepped(cls, list(model.parameters()), **options)
    weights = copy.deepcopy(model.state_dict())
    getattr(optimizer, away)()
    return model, optimizer, weights


@pytest.mark.parametrize("name", ["EMA", "exact", "EMA[Schedule-Free]", "Smoothed"])
def test_weights_that_are_loaded_during_evaluation_are_kept(name):
    model, optimizer, _ = {
        "EMA": lambda: evaluating(EMA[SGD]),
        "exact": lambda: evaluating(EMA[SGD], torch.bfloat16, exact_weights=True),
        "EMA[Schedule-Free]": lambda: evaluating(EMA[AdamWScheduleFree]),
        "Smoothed": lambda: evaluating(optdsl.loads(SMOOTHED)[EMA[SGD]], away="smooth"),
    }[name]()
    best = {key: torch.full_like(value, 0.25) for key, value in model.state_dict().items()}
    model.load_state_dict(best)
    with pytest.warns(UserWarning, match="2 parameters were written after .* keeps the new values"):
        optimizer.roughen() if name == "Smoothed" else optimizer.train()
    assert_identical(model.state_dict(), best)
    assert all((each == 0.25).all() for each in optimizer.float32_weights().values())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loaded", ["the optimizer first", "the model first"])
def test_loading_a_checkpoint_is_no_edit(loaded):
    model, optimizer, weights = evaluating(EMA[SGD])
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    optimizer.train(), train(optimizer, 2).eval()
    if loaded == "the optimizer first":
        optimizer.load_state_dict(saved[1])
    model.load_state_dict(saved[0])
    if loaded == "the model first":
        optimizer.load_state_dict(saved[1])
    optimizer.train()
    assert_identical(model.state_dict(), weights)


@pytest.mark.parametrize("edit", ["cast", "data", "one tensor", "the average", "after resuming", "SAM"])
def test_the_user_is_told_of_an_edit_that_is_not_kept(edit):
    model, optimizer, weights = evaluating(SAM[SGD], away="first_step") if edit == "SAM" else evaluating(EMA[SGD])
    if edit == "after resuming":
        optimizer.load_state_dict(optimizer.state_dict())
    if edit == "cast":
        model.half().float()
    elif edit in ("data", "one tensor"):
        (model.bias.data if edit == "data" else model.bias.detach()).zero_()
    else:
        model.load_state_dict({key: value + (edit != "the average") for key, value in model.state_dict().items()})
    with pytest.warns(UserWarning, match="puts the training weights over them"):
        optimizer.restore() if edit == "SAM" else optimizer.train()
    assert_identical(model.state_dict(), weights)


@pytest.mark.filterwarnings("ignore:.*written after eval")
def test_a_model_that_constrains_its_own_weights_gets_its_training_weights_back():
    model = torch.nn.Embedding(6, 4, max_norm=0.1)
    optimizer = stepped(EMA[SGD], list(model.parameters()))
    weights = copies(optimizer)
    optimizer.eval()
    for rows in torch.arange(6).chunk(2):
        model(rows)
    optimizer.train()
    assert_identical(copies(optimizer), weights)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_model_loaded", [False, True])
def test_loading_a_checkpoint_from_training_during_evaluation(is_model_loaded):
    model, optimizer, weights = evaluating(EMA[SGD])
    earlier = stepped(EMA[SGD], list((other := torch.nn.Linear(5, 3)).parameters()))
    if is_model_loaded:
        model.load_state_dict(weights := other.state_dict())
    optimizer.load_state_dict(earlier.state_dict())
    optimizer.train()
    assert_identical(model.state_dict(), weights)


def test_wrappers_that_may_train_in_either_mode_are_left_in_order():
    free = SMOOTHED.replace("require not is_smooth", "")
    other = re.sub("(?i)smooth|roughen|total|own", r"\g<0>2", free)
    optimizer = stepped(optdsl.loads(other)[optdsl.loads(free)[SGD]])
    weights = copies(optimizer)
    optimizer.smooth(), optimizer.smooth2()
    with pytest.raises(RuntimeError, match=r"call roughen2\(\) first"):
        optimizer.roughen()
    optimizer.roughen2(), optimizer.roughen()
    assert_identical(copies(optimizer), weights)


def test_a_handler_in_c_outlasts_a_step(tmp_path):
    usual = signal.signal(signal.SIGUSR1, lambda *_: None)
    with (tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        try:
            stepped(SGD)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, usual)
    assert "test_a_handler_in_c" in (tmp_path / "dump").read_text()


def test_an_open_autocast_block_sees_the_average():
    model, optimizer, _ = evaluating(EMA[SGD])
    batch = torch.ones(1, 5)
    with torch.autocast("cpu"):
        expected = model(batch)
    optimizer.train()
    with torch.autocast("cpu"):
        assert not torch.equal(model(batch), expected)
        optimizer.eval()
        assert_identical(model(batch), expected)


def test_a_method_that_would_move_only_another_librarys_master_copies_is_refused():
    optimizer = EMA[SGD]([torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))], foreach=True)
    optimizer.param_groups[0]["params"] = [master := torch.ones(3)]
    optimizer.eval(), optimizer.train()
    weights = copies(train(optimizer, 2))
    with pytest.raises(RuntimeError, match="would not reach the model"):
        optimizer.eval()
    assert_identical([master], weights)


def adding_closure(optimizer):
    return lambda: sum((param - 0.5).pow(4).sum() for param in params_of(optimizer)).backward()


@pytest.mark.parametrize("then", [None, "nan_to_num_", "zero_"])
def test_a_closure_that_would_drop_accumulated_gradients_is_refused(then):
    def closure():
        adding_closure(optimizer)()
        for param in params_of(optimizer) if then else ():
            getattr(param.grad, then)()

    optimizer = stepped(SAM[SGD])
    set_grads(params_of(optimizer), 0)
    before = snapshot(optimizer), [param.grad.clone() for param in params_of(optimizer)]
    with pytest.raises(RuntimeError, match="gradient accumulation"):
        optimizer.step(closure)
    assert_identical((snapshot(optimizer), [param.grad for param in params_of(optimizer)]), before)


@pytest.mark.parametrize("left", ["by the last step", "as zeros", "for the closure to clear", "by first_step"])
def test_gradients_that_nobody_is_accumulating_are_cleared(left):
    ours, expected = stepped(SAM[SGD]), stepped(SAM[SGD], steps=4)
    if left == "as zeros":
        ours.zero_grad(set_to_none=False)
    elif left != "by the last step":
        closure_for(ours)()
    if left == "by first_step":
        ours.first_step()
    ours.step(closure_for(ours) if left == "for the closure to clear" else adding_closure(ours))
    assert_identical(copies(ours), copies(expected))

"""EMA, Lookahead and SAM, against plain loops around torch's AdamW."""

import math
import pickle
import subprocess
import sys

import pytest
import pytorch_optimizer
import torch

import optdsl
from optdsl.optim import SGD, Adafactor, AdamW, AdamWScheduleFree, Muon, Prodigy
from optdsl.wrappers import EMA, SAM, Lookahead
from tests.peers.test_checkpoints import through_dcp
from tests.support.catalogue import spec_from_text
from tests.support.device import BACKENDS, QUICK_BACKENDS, TORCH_BACKENDS
from tests.support.oracle import (
    Oracle,
    assert_identical,
    make_params,
    params_of,
    random,
    resume,
    set_grads,
    snapshot,
    train,
)
from tests.support.replay import Recorder

SHAPES = [(3, 4), (5,), (2, 2)]
close = pytest.approx


def copies(optimizer):
    return [param.detach().clone() for param in params_of(optimizer)]


def closure_for(optimizer):
    def closure():
        optimizer.zero_grad()
        loss = sum((param - 0.5).pow(4).sum() for param in params_of(optimizer))
        loss.backward()
        return loss

    return closure


@pytest.mark.quick(backend=TORCH_BACKENDS)
@pytest.mark.quick(warmup=[True])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("warmup", [False, True])
def test_the_average_follows_every_step_of_the_optimizer(warmup, backend):
    ours = EMA[AdamW](make_params(SHAPES), lr=0.1, ema_decay=0.7, ema_warmup=warmup, backend=backend)
    theirs = torch.optim.AdamW(make_params(SHAPES), lr=0.1)
    averages = copies(theirs)
    for step in range(7):
        for optimizer in (ours, theirs):
            set_grads(params_of(optimizer), step)
            params_of(optimizer)[1].grad = params_of(optimizer)[1].grad if step in (1, 2) else None
            params_of(optimizer)[2].grad = None
            optimizer.step()
        decay = min(0.7, 1 - (1 + step) ** (-2 / 3)) if warmup else 0.7
        torch._foreach_lerp_(averages, copies(theirs), 1 - decay)
    weights = copies(ours)
    ours.eval(), ours.eval()
    torch.testing.assert_close(copies(ours), averages, rtol=1e-12, atol=1e-14)
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
        ours.step()
    ours.train(), ours.train()
    assert_identical(copies(ours), weights)
    assert [sorted(each) for each in ours.state.values()] == [["ema", "exp_avg", "exp_avg_sq", "step"]] * 2


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("capturable", [False, True])
def test_the_average_is_the_weights_until_it_starts(capturable, backend):
    options = {"lr": 0.1, "ema_decay": 0.7, "capturable": capturable, "backend": backend}
    ours = EMA[AdamW](make_params(SHAPES), ema_start=3, **options)
    for step in range(3):
        assert_identical(list(train(ours, 1, step).eval_weights().values()), averages := copies(ours))
    for step in range(3, 6):
        torch._foreach_lerp_(averages, copies(train(ours, 1, step)), 0.3)
        torch.testing.assert_close(list(ours.eval_weights().values()), averages, rtol=1e-12, atol=1e-14)


def test_only_a_checkpoint_that_had_an_average_gets_its_former_options():
    options = {"ema_start": 2, "ema_ramp": True, "ema_min_decay": 0.5}
    ours = EMA[AdamW](make_params(SHAPES), **options, backend="foreach")
    resume(ours, train(AdamW(make_params(SHAPES), backend="foreach"), 1))
    assert [ours.param_groups[0][name] for name in options] == [2, True, 0.5]
    older = train(ours, 1).state_dict()
    older["param_groups"] = [{key: x for key, x in older["param_groups"][0].items() if key not in options}]
    ours.load_state_dict(older)
    assert [ours.param_groups[0][name] for name in options] == [0, False, 0]


@pytest.mark.quick(backend=TORCH_BACKENDS)
@pytest.mark.quick(state_dtype=["bfloat16"])
@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.bfloat16, None), (torch.float16, None), (torch.float32, "bfloat16")]
)
def test_the_average_does_not_stall_and_evaluating_changes_nothing(dtype, state_dtype, backend):
    def run(evaluates):
        param = torch.ones(50, dtype=dtype)
        optimizer = EMA[SGD]([param], lr=2**-4, rounding="nearest", state_dtype=state_dtype, backend=backend)
        for step in range(300):
            param.grad = torch.full_like(param, -1.0 if step == 0 else 0.0)
            optimizer.step()
            if evaluates and step % 30 == 0:
                optimizer.eval(), optimizer.train()
        return optimizer

    assert_identical(snapshot(optimizer := run(True)), snapshot(run(False)))
    assert snapshot(optimizer)[0]["ema"].tolist() == close([1 + (1 - 0.999**300) / 16] * 50, abs=2e-5)


def test_methods_before_the_first_step_create_nothing():
    optimizer = EMA[AdamWScheduleFree](make_params(SHAPES))
    optimizer.train(), optimizer.eval(), optimizer.train()
    assert not optimizer.state
    assert_identical(copies(optimizer), [each.detach() for each in make_params(SHAPES)])


def test_train_does_no_work_while_training():
    optimizer = EMA[AdamWScheduleFree](make_params(SHAPES), foreach=True)
    optimizer.train()
    train(optimizer, 1)
    with Recorder() as recorder:
        optimizer.train()
    assert recorder.calls == []


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_lookahead(backend):
    ours = Lookahead[AdamW](make_params(SHAPES), lr=0.1, lookahead_steps=3, lookahead_alpha=0.4, backend=backend)
    inner = torch.optim.AdamW(make_params(SHAPES), lr=0.1)
    slow = copies(inner)
    for step in range(8):
        train(ours, 1, step), train(inner, 1, step)
        if step % 3 == 2:
            torch._foreach_lerp_(slow, copies(inner), 0.4)
            torch._foreach_copy_([param.data for param in params_of(inner)], slow)
    torch.testing.assert_close(copies(ours), copies(inner), rtol=1e-11, atol=1e-13)


@pytest.mark.quick(backend=TORCH_BACKENDS)
@pytest.mark.quick(way=["closure"], adaptive=[True])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("way", ["closure", "two calls"])
def test_sam_follows_its_peer(way, adaptive, backend):
    ours = SAM[AdamW](make_params(SHAPES), lr=0.1, sam_rho=0.3, sam_adaptive=adaptive, backend=backend)
    theirs = pytorch_optimizer.SAM(make_params(SHAPES), torch.optim.AdamW, lr=0.1, rho=0.3, adaptive=adaptive)
    for _ in range(3):
        loss = closure_for(theirs)()
        theirs.first_step(zero_grad=True), closure_for(theirs)(), theirs.second_step()
        if way == "closure":
            assert ours.step(closure_for(ours)).item() == close(loss.item())
        else:
            closure_for(ours)(), ours.first_step(zero_grad=True), closure_for(ours)(), ours.step()
    torch.testing.assert_close(copies(ours), copies(theirs), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("fault", ["no gradient", "skipped", "scaler", "first pass", "exception"])
def test_sam_puts_the_weights_back(fault, backend):
    optimizer = SAM[SGD](
        make_params(SHAPES, torch.bfloat16), lr=0.001, sam_rho=1, backend=backend, max_grad_norm=5 * (fault != "scaler")
    )
    optimizer.step(closure_for(optimizer))
    before, params = copies(optimizer), params_of(optimizer)
    if fault == "exception":
        passes = iter([closure_for(optimizer), lambda: 1 / 0])
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: next(passes)())
    else:
        closure_for(optimizer)()
        params[0].grad[0, 0] = math.inf if fault == "first pass" else 1
        optimizer.first_step(zero_grad=True)
        assert torch.equal(params[1], before[1]) == (fault == "first pass")
        scaler = torch.amp.GradScaler("cpu", enabled=fault == "scaler")
        if fault != "no gradient":
            scaler.scale(params[0].sum() * math.inf).backward()
        scaler.step(optimizer)
    assert_identical(copies(optimizer), before)


def test_sam_refuses_a_step_without_its_first():
    with pytest.raises(RuntimeError, match=r"call first_step\(\)"):
        train(SAM[SGD](make_params(SHAPES)), 1)


NESTED = """
from ema import EMA
from lookahead import Lookahead
from sam import SAM
from {0} import {1}
optimizer Nested(EMA[SAM[Lookahead[{1}]]]):
    option lookahead_steps = 2
    option ema_decay = 0.6
"""


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.quick(inner=[("adafactor", "Adafactor")])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "inner",
    [
        ("adamw_schedule_free", "AdamWScheduleFree"),
        ("prodigy", "Prodigy"),
        ("adafactor", "Adafactor"),
        ("muon", "Muon"),
    ],
    ids=lambda each: each[0],
)
def test_wrappers_nest(inner, backend):
    if backend in ("c", "triton") and inner[0] in ("prodigy", "muon"):
        pytest.skip("each kernel takes a while")
    spec = spec_from_text(NESTED.format(*inner))
    options = {"ns_bfloat16": False} if inner[0] == "muon" else {}
    oracle = Oracle(spec, spec.cls(make_params([(3, 4), (2, 2)]), backend=backend, max_grad_norm=1, **options))
    calls = ["eval", "train", *["first_step", None] * 2, "eval", "train", "first_step", None]
    for at, method in enumerate(calls):
        set_grads(params_of(oracle.optimizer), at)
        params_of(oracle.optimizer)[1].grad = None if at == 5 else params_of(oracle.optimizer)[1].grad
        oracle.call(method) if method else oracle.step()
        oracle.check()


@pytest.mark.parametrize("way", ["file", "pickle", "distributed"])
@pytest.mark.parametrize("evaluating", [False, True])
@pytest.mark.parametrize("inner", [Prodigy, AdamWScheduleFree])
def test_a_nested_wrapper_resumes_bit_for_bit(inner, evaluating, way, tmp_path):
    def new():
        return EMA[Lookahead[inner]](make_params(SHAPES, torch.bfloat16), lookahead_steps=2, foreach=True)

    source, target = new(), new()
    source.train()
    train(source, 3)
    if evaluating:
        source.eval()
    if way == "distributed":
        through_dcp(target, source, tmp_path)
    else:
        target = resume(target, source) if way == "file" else pickle.loads(pickle.dumps(source))
    for optimizer in (source, target):
        optimizer.train()
        train(optimizer, 3, start=3).eval()
    assert_identical(copies(target), copies(source))


def test_another_process_opens_the_pickle(tmp_path):
    mine = optdsl.loads("optimizer Mine:\n    update:\n        param -= grad\n")
    (tmp_path / "saved").write_bytes(pickle.dumps(train(EMA[Lookahead[mine]]([torch.zeros(2)], foreach=True), 2)))
    script = (
        "import pickle; o = pickle.load(open('saved', 'rb')); o.eval(); print(o.param_groups[0]['ema_updates'].item())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "2.0\n"


def test_a_users_wrapper_and_misuses():
    halved = optdsl.loads("""
        optimizer Halved[Inner]:
            update:
                start = param
                Inner()
                param = (start + param) / 2
    """)
    assert halved[SGD] is halved[SGD] and not issubclass(halved[SGD], torch.optim.SGD)
    torch.testing.assert_close(
        copies(train(halved[SGD](make_params(SHAPES), lr=1, foreach=True), 2)),
        copies(train(SGD(make_params(SHAPES), lr=0.5), 2)),
    )
    for wrong, message in (
        (torch.optim.AdamW, "such as optdsl"),
        (type("Mine", (AdamW,), {}), "subclass the result"),
        (SGD([random((2,), 0)]), "wraps a class"),
    ):
        with pytest.raises(TypeError, match=message):
            EMA[wrong]
    with pytest.raises(TypeError, match=r"write EMA\[AdamW\]"):
        EMA(make_params(SHAPES))
    with pytest.raises(optdsl.SpecError, match="'EMA' already wraps"):
        EMA[EMA[SGD]]
    assert {EMA[each].rule.name for each in (Adafactor, Muon)} == {"EMAAdafactor", "EMAMuon"}

"""A combined optimizer takes its parts' steps, under one norm, and all of them or none."""

import copy
import math
import random
import threading

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import optdsl
from optdsl.optim import (
    SGD,
    Adafactor,
    Adagrad,
    AdamW,
    AdamWScheduleFree,
    Lion,
    Muon,
    Prodigy,
    SGDScheduleFree,
    SparseAdam,
)
from optdsl.wrappers import EMA, SAM
from tests.combined.support import Apart, assert_close, combined, parts_of, with_grads
from tests.runtime.test_plans import lines_run_by, with_groups
from tests.support.interrupts import interrupted
from tests.support.oracle import assert_identical, make_params, params_of, set_grads, snapshot, train
from tests.support.pretend import PretendDevice
from tests.support.replay import Recorder


@pytest.mark.parametrize("seed", range(12))
def test_random_parts_follow_separate_optimizers(seed):
    """Prodigy's totals, and EMA's count, are those of their own part. Some gradients are missing."""
    chance = random.Random(seed)
    classes = chance.choices([AdamW, Adafactor, Lion, Prodigy, SGD, EMA[AdamW]], k=2)
    options = {"max_grad_norm": chance.choice([None, 0.5, 1e3]), "backend": chance.choice(["single", "foreach"])}
    ours, theirs = combined(*classes, **options), Apart(*classes, **options)
    for step in range(5):
        missing = chance.sample(range(4), chance.randint(0, 2))
        for each in (ours, theirs):
            params = params_of(with_grads(each, step))
            for at in missing:
                params[at].grad = None
            each.step()
        assert_close(snapshot(ours), snapshot(theirs))
        if options["max_grad_norm"]:
            assert_close([ours.grad_norm, *(x.grad_norm for x in ours.parts)], [theirs.grad_norm] * 3)


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", ["foreach", "c"])
@pytest.mark.parametrize("options", [{}, {"exact_weights": True}, {"state_dtype": torch.int8}])
def test_formats_and_their_random_bits_are_as_in_separate_optimizers(options, backend):
    options = options | {"dtype": torch.bfloat16, "shapes": [(64, 64), (4, 6), (64, 64)], "backend": backend}
    ours, theirs = (train(each(Lion, AdamW, **options), 3) for each in (combined, Apart))
    full = [weight for part in theirs.parts for weight in part.float32_weights().values()]
    assert_identical([ours.float32_weights()[param] for param in params_of(ours)], full)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["c", "triton"])
def test_the_kernels_of_two_rules_run_in_one_plan(backend):
    ours = train(combined(Adafactor, AdamW, max_grad_norm=0.5, backend=backend), 2)
    assert {each.backend for each in ours.plan()} == {backend}
    assert_close(snapshot(ours), snapshot(train(Apart(Adafactor, AdamW, max_grad_norm=0.5), 2)))


def test_a_sparse_gradient_counts_in_the_norm():
    ours, theirs = (with_grads(each(AdamW, Adagrad, max_grad_norm=0.1)) for each in (combined, Apart))
    params_of(ours)[3].grad = params_of(ours)[3].grad.to_sparse(1)
    ours.step(), theirs.step()
    assert_close(snapshot(ours), snapshot(theirs))


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", ["foreach", "c"])
@pytest.mark.parametrize("limit", [None, 0.1])
def test_a_lazy_part_touches_its_rows_and_its_bad_index_stops_the_others(limit, backend):
    def on_rows(optimizer, rows):
        table = params_of(optimizer)[3]
        table.grad = torch.sparse_coo_tensor([rows], table.grad[:2], table.shape, check_invariants=False)
        return optimizer

    shapes = [(4, 6), (6, 4), (3, 4), (3, 4)]
    ours = combined(AdamW, SparseAdam, shapes=shapes, backend=backend, max_grad_norm=limit)
    theirs = on_rows(with_grads(Apart(AdamW, SparseAdam, shapes=shapes)), [0, 2])
    on_rows(with_grads(ours), [0, 2]).step()
    norm = torch.cat([param.grad.to_dense().flatten() for param in params_of(theirs)]).norm()
    for param in params_of(theirs) if limit else ():
        param.grad = param.grad * (limit / (norm + 1e-6))
    theirs.step()
    assert_close(before := snapshot(ours), snapshot(theirs))
    with pytest.raises(RuntimeError, match="sparse gradient of parameter"):
        on_rows(with_grads(ours), [0, 3]).step()
    assert_identical(snapshot(ours), before)


@pytest.mark.parametrize("refused", [0, 1])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_step_that_one_part_refuses_changes_nothing(refused, steps):
    optimizer = with_grads(train(combined(Prodigy, AdamW, max_grad_norm=1.0), steps), 7)
    optimizer.parts[refused].param_groups[0]["lr"] = "fast"
    before = snapshot(optimizer), float(optimizer.param_groups[0]["k"]), optimizer.grad_norm
    with pytest.raises(TypeError, match=f"lr must be(.|\n)*part {refused} of a combined optimizer"):
        optimizer.step()
    assert_identical((snapshot(optimizer), float(optimizer.param_groups[0]["k"]), optimizer.grad_norm), before)


@pytest.mark.parametrize("spoilt", [0, 3])
def test_a_gradient_that_is_not_finite_skips_every_part(spoilt):
    optimizer = with_grads(train(combined(Muon, EMA[AdamW], max_grad_norm=math.inf), 2), 7)
    params_of(optimizer)[spoilt].grad[0, 0] = math.nan
    before = snapshot(optimizer)
    optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert optimizer.skipped_steps == 1 == optimizer.parts[1].skipped_steps
    assert optimizer.param_groups[1]["ema_updates"] == 2


def test_the_limit_is_a_key_of_every_group():
    optimizer, reference = combined(max_grad_norm=5.0), Apart(max_grad_norm=0.1)
    optimizer.param_groups[0]["max_grad_norm"] = 0.1
    with pytest.raises(ValueError, match=r"they need one max_grad_norm, and have \[0.1, 5.0\]"):
        train(optimizer, 1)
    for group in optimizer.param_groups:
        group["max_grad_norm"] = 0.1
    assert_close(snapshot(train(optimizer, 1))[2:], snapshot(train(reference, 1))[2:])


HIDING = """
optimizer Hiding:
    option lr: float = 0.1
    option max_grad_norm: float = 3

    update:
        param -= lr * max_grad_norm * grad
"""


def test_an_option_of_that_name_stays_the_specs_own():
    cls = optdsl.loads(HIDING)
    ours, theirs = (train(each(cls, SGD, max_grad_norm=0.1), 2) for each in (combined, Apart))
    assert_close(snapshot(ours), snapshot(theirs))
    with pytest.raises(ValueError, match="each part's spec has its own option of that name"):
        combined(cls, cls, max_grad_norm=0.1)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_unscales_and_skips_all_parts(fused):
    options = {"dtype": torch.float32, "max_grad_norm": 0.5}
    params = make_params([(4, 6), (6, 4), (5,), (3, 4)], torch.float32)
    second = AdamW([{"params": [each]} for each in params[2:]], lr=0.05, fused=fused)
    ours = optdsl.combine(SGD(params[:2], lr=0.05, backend="foreach"), second, max_grad_norm=0.5)
    theirs, scaler = Apart(SGD, AdamW, **options), torch.amp.GradScaler("cpu", init_scale=1024.0)
    assert ours._step_supports_amp_scaling == fused
    for step in range(3):
        for param in params_of(with_grads(ours, step)):
            param.grad = scaler.scale(param.grad)
        if step == 1:
            params[3].grad[0] = math.inf
        else:
            train(theirs, 1, start=step)
        scaler.step(ours)
        scaler.update()
        torch.testing.assert_close(snapshot(ours), snapshot(theirs))


def test_methods_exist_only_where_a_part_has_them():
    plain, averaged = combined(), combined(AdamW, EMA[AdamW])
    assert not any(hasattr(plain, name) for name in ("train", "eval"))
    assert not any(hasattr(averaged, name) for name in ("first_step", "idle"))
    assert {"train", "eval"} <= set(dir(averaged))
    assert averaged.eval.__doc__ == averaged.parts[1].eval.__doc__


@pytest.mark.parametrize("classes", [(AdamW, EMA[AdamW]), (SGDScheduleFree, AdamWScheduleFree)])
def test_a_method_goes_to_the_parts_that_have_it(classes):
    ours, theirs = combined(*classes), Apart(*classes)
    for name in ("train", "eval", "train"):
        getattr(ours, name)()
        for part in (each for each in theirs.parts if hasattr(each, name)):
            getattr(part, name)()
        if name == "train":
            train(ours, 3), train(theirs, 3)
        assert_identical(snapshot(ours), snapshot(theirs))


def test_a_method_that_one_part_refuses_changes_nothing():
    optimizer = train(combined(EMA[AdamW], EMA[AdamW]), 2)
    optimizer.state[params_of(optimizer)[3]]["ema"] = torch.zeros(7, dtype=torch.float64)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="'ema' of parameter 1 has shape"):
        optimizer.eval()
    assert_identical(snapshot(optimizer), before)
    assert not any(group["ema_in_model"] for group in optimizer.param_groups)


def backward(optimizer):
    loss = sum((param.requires_grad_() ** 4).sum() for param in params_of(optimizer))
    loss.backward()
    return loss.detach()


@pytest.mark.parametrize("classes", [(SAM[SGD], SAM[SGD]), (AdamW, SAM[SGD]), (AdamW, SGD)])
@pytest.mark.parametrize("by_closure", [True, False])
def test_a_closure_is_evaluated_for_all_parts_together(classes, by_closure):
    ours, theirs = (each(*classes, max_grad_norm=1.0) for each in (combined, Apart))
    probing, calls = [each for each in theirs.parts if hasattr(each, "first_step")], []
    for _ in range(3):
        torch.optim.SGD(params_of(theirs)).zero_grad()
        loss = backward(theirs)
        if probing:
            [each.first_step() for each in probing]
            torch.optim.SGD(params_of(theirs)).zero_grad()
            backward(theirs)
        theirs.step()
        if not (by_closure and probing):  # With SAM, a closure's step clears the gradients that the last one used.
            ours.zero_grad()
        if by_closure:
            assert_close(ours.step(lambda: calls.append(1) or backward(ours)), loss)
        else:
            backward(ours)
            if probing:
                ours.first_step(zero_grad=True)
                backward(ours)
            ours.step()
        assert_close(snapshot(ours), snapshot(theirs))
    assert len(calls) == 3 * by_closure * (1 + bool(probing))


def test_a_closure_that_fails_leaves_no_part_uphill():
    optimizer, outcomes = combined(SAM[SGD], SAM[SGD]), iter([backward, lambda _: 1 / 0])
    before = [param.clone() for param in params_of(optimizer)]
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: next(outcomes)(optimizer))
    assert_identical(params_of(optimizer), before)


def test_one_parts_requirement_comes_before_anothers_opening():
    optimizer = with_grads(combined(SAM[SGD], AdamWScheduleFree))
    optimizer.first_step()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("call", ["step", "eval", "load_state_dict"])
def test_an_interrupt_does_not_come_between_the_parts(call):
    optimizer = combined(EMA[AdamW], EMA[AdamW], backend="c", max_grad_norm=1.0)
    saved = copy.deepcopy(train(optimizer, 1).state_dict())
    act = (lambda: optimizer.load_state_dict(saved)) if call == "load_state_dict" else getattr(optimizer, call)

    def attempt(moment):
        optimizer.train(), optimizer.step()
        steps = float(optimizer.param_groups[0]["ema_updates"])
        moments, _ = interrupted(act, moment)
        states = zip(optimizer.param_groups, optimizer.state.values(), strict=False)
        marks = {(group["ema_in_model"], float(group["ema_updates"])) for group, _ in states}
        assert len(marks) == 1 == len({float(each["step"]) for each in optimizer.state.values()})
        return moments, marks != {(False, steps)}

    moments = min(attempt(None)[0] for _ in range(3))
    assert {attempt(moment)[1] for moment in range(1, moments, moments // 40)} == {False, True}


def test_zero_grad_waits_for_a_part_that_is_stepping():
    optimizer = with_grads(combined())
    thread = threading.Thread(target=optimizer.zero_grad)
    with optimizer.parts[1]._optdsl.lock:
        thread.start()
        thread.join(0.05)
        assert all(param.grad is not None for param in params_of(optimizer))
    thread.join()
    assert all(param.grad is None for param in params_of(optimizer))


def test_a_step_runs_no_python_for_each_tensor():
    def lines(count):
        optimizer = optdsl.combine(*(with_groups(cls, count, groups=2) for cls in (AdamW, SGD)), max_grad_norm=1.0)
        optimizer.step(), optimizer.step()
        return lines_run_by(optimizer.step)

    assert lines(200) < lines(8) + 100


def test_a_step_can_be_captured():
    captured, eager = (combined(SGD, EMA[AdamW], max_grad_norm=0.5, capturable=each) for each in (True, False))
    with_grads(captured).preinitialize()
    with Recorder() as recorder:
        captured.step()
    for step in (1, 2):
        for param, other in zip(params_of(captured), params_of(with_grads(eager, step)), strict=True):
            param.grad.copy_(other.grad)
        recorder.replay()
    assert_close(snapshot(captured), snapshot(train(eager, 3)))
    assert_close(captured.grad_norm, eager.grad_norm)


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")])
def test_on_a_gpu_the_host_waits_only_for_a_part_on_the_cpu(devices):
    reference = train(Apart(SGD, AdamW, max_grad_norm=0.5), 2)
    with PretendDevice("cuda") as pretend:
        places = [pretend.device if each == "cuda" else "cpu" for each in devices]
        parts = [parts_of(SGD, AdamW, device=place)[at] for at, place in enumerate(places)]
        optimizer = with_grads(train(optdsl.combine(*parts, max_grad_norm=0.5), 1), 1)
        with pretend.watching() as waits:
            optimizer.step()
        assert "cpu" in devices or not waits
        assert_close(snapshot(optimizer), snapshot(reference))


def test_autograd_passes_through_the_whole_norm():
    def gradient(make):
        leaves = [torch.tensor([1.0, 2.0], requires_grad=True).double() for _ in range(2)]
        params = [each.clone() for each in leaves]
        for param, leaf in zip(params, leaves, strict=True):
            param.grad = leaf**2
        make(params, lr=0.1, differentiable=True, max_grad_norm=1.0).step()
        return torch.autograd.grad(params[0].sum(), leaves)

    found = gradient(lambda params, **options: optdsl.combine(*(SGD([each], **options) for each in params)))
    assert found[1].all()
    assert_close(found, gradient(SGD))


@pytest.mark.filterwarnings("ignore:Seems like")
@pytest.mark.parametrize("is_alone", [True, False])
def test_a_compiled_step_is_one_graph_that_follows_a_scheduler(is_alone):
    def run(compiler):
        optimizer = combined(SGD, AdamW, max_grad_norm=0.5)
        scheduler, params = torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2), params_of(optimizer)
        del optimizer.step  # Dynamo refuses to trace the wrapper that a scheduler puts there.

        def among_work():
            optimizer.param_groups[2]["weight_decay"] = 0.5
            before = params[2] * 1
            optimizer.step()
            return params[2] - before

        step, results = compiler(optimizer.step if is_alone else among_work), []
        for number in range(3):
            set_grads(params, number)
            results.append(step())
            scheduler.step()
            if number == 1 and not is_alone:  # The part then has new groups, which the traced code must write to.
                optimizer.param_groups[2]["weight_decay"] = 0.0
                optimizer.parts[1].load_state_dict(optimizer.parts[1].state_dict())
        return results, snapshot(optimizer)

    torch.compiler.reset()
    counter = CompileCounter()
    assert_close(run(lambda each: torch.compile(each, fullgraph=True, backend=counter)), run(lambda each: each))
    assert counter.frame_count == 1 or not is_alone


def test_compiled_code_may_call_a_method_and_read_the_state():
    def run(compiler):
        optimizer = with_grads(train(combined(SGD, EMA[AdamW]), 1))
        param = params_of(optimizer)[2]

        def step_and_read():
            optimizer.step()
            found = optimizer.state[param]["exp_avg"] * 2
            optimizer.eval()
            return found, param * 1

        return compiler(step_and_read)()

    torch.compiler.reset()
    assert_identical(run(lambda each: torch.compile(each, backend="aot_eager")), run(lambda each: each))


def test_each_parameter_is_stepped_by_its_own_rule_in_the_backward_pass():
    ours, theirs = combined(), combined()
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=10) for each in (ours, theirs)]
    [param.requires_grad_() for param in params_of(ours)]
    with optdsl.step_in_backward(ours):
        for _ in range(3):
            theirs.zero_grad()
            backward(ours), backward(theirs), theirs.step()
            [each.step() for each in schedulers]
    assert all(param.grad is None for param in params_of(ours))
    assert_identical(snapshot(ours), snapshot(theirs))
    for optimizer, cause in ((combined(max_grad_norm=1.0), "max_grad_norm"), (combined(SGD, Prodigy), "Prodigy's")):
        with pytest.raises(RuntimeError, match=cause):
            optdsl.step_in_backward(optimizer)

"""When a plan is made again, and what it costs. Work is counted in lines of Python, and never timed."""

import gc
import random
import sys
import threading
import tracemalloc
import weakref

import pytest
import torch

from optdsl.optim import SGD, Adafactor, AdamW
from optdsl.runtime.plan.apply import Apply
from optdsl.runtime.plan.buckets import Bucket
from tests.support.device import BACKENDS
from tests.support.oracle import assert_identical, make_params, params_of, set_grads, snapshot, train


def lines_run_by(action):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return count


def arrangement_of(optimizer):
    [stages] = optimizer._optdsl.plans[None]
    return next(stage.arrangement for stage in stages if isinstance(stage, Apply))


def with_groups(cls, count, groups, **options):
    params = [torch.ones(2, 2) for _ in range(count)]
    for param in params:
        param.grad = torch.ones(2, 2)
    return cls([{"params": params[at::groups], "lr": 1e-3 * (at + 1)} for at in range(groups)], **options)


@pytest.mark.parametrize("cls", [AdamW, Adafactor, SGD])
@pytest.mark.parametrize("change", ["nothing", "new gradients", "half the gradients"])
def test_an_unchanged_plan_runs_no_python_for_each_tensor(cls, change):
    def lines(count):
        optimizer = train(with_groups(cls, count, groups=2), 2)
        if change != "nothing":
            set_grads(params_of(optimizer), 2)
        for param in params_of(optimizer)[::2] if change == "half the gradients" else ():
            param.grad = None
        return lines_run_by(optimizer.step)

    assert lines(400) == lines(8)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cls", [AdamW, Adafactor])
def test_missing_gradients_and_new_rates_keep_the_plan(cls, backend):
    """Each parameter ends as it does with an optimizer to itself."""
    shapes, chance = [(3, 4), (5,), (2, 3, 3), (3, 4)], random.Random(0)
    params, twins = make_params(shapes), make_params(shapes)
    together = cls([{"params": [param]} for param in params], backend=backend)
    alone = [cls([twin], backend=backend) for twin in twins]
    plans = []
    for step in range(4):
        set_grads(params, step)
        for param, twin, group, optimizer in zip(params, twins, together.param_groups, alone, strict=True):
            twin.grad = param.grad = None if step and chance.random() < 0.5 else param.grad
            group["lr"] = optimizer.param_groups[0]["lr"] = chance.random() / 10
            optimizer.step()
        together.step()
        plans.append(arrangement_of(together))
    assert_identical(snapshot(together), [snapshot(optimizer)[0] for optimizer in alone])
    assert all(plan is plans[0] for plan in plans)


def costs_of(count):
    optimizer = with_groups(AdamW, count, groups=count // 10)
    tracemalloc.start()
    first = lines_run_by(optimizer.step)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for group in optimizer.param_groups:
        group["lr"] /= 2
    later = lines_run_by(optimizer.step)
    assert all(state["step"] == 2 for state in optimizer.state.values())
    return torch.tensor([first, peak, later]) / count


@pytest.mark.parametrize("count", [2000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_work_and_memory_grow_in_proportion(count):
    train(with_groups(AdamW, 2, groups=1), 1)
    assert (costs_of(count) < 1.25 * costs_of(count // 10)).all()


def test_plans_that_are_out_of_date_are_freed_without_the_collector():
    optimizer, old = train(AdamW(make_params([(3,)])), 1), []
    gc.disable()
    try:
        for _ in range(5):
            plan = arrangement_of(optimizer)
            old += map(weakref.ref, (plan, plan.tasks[0].bucket))
            optimizer.param_groups[0]["params"] += make_params([(3,)])
            train(optimizer, 1)
        del plan
        assert any(type(each) is Bucket for each in gc.get_objects())
        assert [each() for each in old] == [None] * 10
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", ["foreach", "c"])
def test_two_threads_step_one_optimizer(backend):
    """Each frees the gradients that the other has just assigned, and fills freed memory with something else."""
    params = [torch.zeros(40_000) for _ in range(4)]
    optimizer = SGD(params, lr=1, backend=backend)

    def work():
        for _ in range(100):
            for param in params:
                param.grad = torch.ones(40_000)
                torch.full((40_000,), 1e27)
            optimizer.step()

    threads, interval = [threading.Thread(target=work) for _ in range(2)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    finally:
        sys.setswitchinterval(interval)
    assert torch.cat(params).unique().tolist() == [-200]


def test_a_refused_option_leaves_no_trace():
    optimizer, plain = (train(AdamW(make_params([(3,)])), 1) for _ in range(2))
    group = optimizer.param_groups[0]
    betas, group["betas"] = group["betas"], (0.1, None)
    with pytest.raises(TypeError):
        optimizer.step()
    group["betas"] = betas
    assert_identical(*(snapshot(train(each, 1, start=1)) for each in (optimizer, plain)))


def test_a_group_without_gradients_is_not_read():
    optimizer = train(with_groups(AdamW, 2, groups=2), 1)
    params_of(optimizer)[1].grad = None
    del optimizer.param_groups[1]["lr"]
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [2, 1]


def test_a_group_may_change_while_its_step_is_planned():
    class Restless(dict):
        """As if another thread changed it between any two reads."""

        def __getitem__(self, key):
            self["weight_decay"] = random.choice([0.0, 0.1])
            return super().__getitem__(key)

    random.seed(0)
    optimizer = train(AdamW([Restless(params=make_params([(3,)]))]), 20)
    assert [state["step"] for state in optimizer.state.values()] == [20]


def test_a_learned_rate_gets_its_gradient_under_no_grad():
    param, lr = torch.ones(2, requires_grad=True).clone(), torch.tensor(0.1, requires_grad=True)
    param.grad = torch.ones(2)
    with torch.no_grad():
        SGD([param], lr=lr, weight_decay=0.5, differentiable=True).step()
    assert torch.autograd.grad(param.sum(), lr)[0] == pytest.approx(-3.0)

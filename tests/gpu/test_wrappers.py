"""Wrappers, methods and state that all parameters share, on a GPU."""

import pytest
import torch

from optdsl import wrappers
from tests.gpu.support import FEW_TILES, capturable, follow, load_step, rehearsed
from tests.support.lives import Life, rule_named
from tests.support.oracle import assert_identical, params_of, set_grads, snapshot, train
from tests.triton.support import params_on

NAMES = [*(f"{name}[AdamW]" for name in wrappers.__all__), "EMA[Lookahead[Adafactor]]"]
NAMES += ["adamw_schedule_free", "prodigy"]
each_rule = pytest.mark.parametrize("name", NAMES)


def shapes_for(gpu):
    return gpu.shapes(FEW_TILES, [(3, 4)])


def build(name, gpu, dtype=torch.float32):
    spec = rule_named(name)
    often = {"lookahead_steps": 2} if "Lookahead" in name else {}
    return spec.cls(params_on(gpu.device, shapes_for(gpu), dtype), **spec.busy_options | often, backend="triton")


@rehearsed()
@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_steps_and_methods_follow_the_interpreter(name, dtype, gpu):
    follow(rule_named(name), build(name, gpu, dtype), 2)


@rehearsed()
@each_rule
def test_a_run_with_a_checkpoint_is_that_of_the_cpu(name, gpu):
    spec, shapes = rule_named(name), {torch.float32: shapes_for(gpu)}
    life = Life(spec, shapes, {"backend": "triton"}, gpu.device).live()
    life.check_against(Life(spec, shapes, {"backend": "foreach"}).live())


@rehearsed()
@each_rule
def test_a_step_never_waits(name, gpu):
    optimizer = build(name, gpu)
    calls = [getattr(optimizer, method) for method in (*rule_named(name).program.probe, "step")]
    set_grads(params_of(optimizer), 0)
    for call in calls:
        call()
    with gpu.never_waits():
        for call in calls:
            call()
    assert [state["step"].item() for state in optimizer.state.values()] == [2] * len(params_of(optimizer))


@rehearsed(is_quick=True)
def test_train_puts_back_the_bits_that_eval_took_out(gpu):
    optimizer = train(build("EMA[AdamW]", gpu), 2)
    before = snapshot(optimizer)
    optimizer.eval()
    assert_identical([each["param"] for each in snapshot(optimizer)], [each["ema"] for each in before])
    optimizer.train()
    assert_identical(snapshot(optimizer), before)


@rehearsed()
@pytest.mark.parametrize("name", ["EMA[AdamW]", "adamw_schedule_free"])
def test_a_graph_outlives_an_evaluation(name, gpu):
    captured, eager = (capturable(rule_named(name), "triton", gpu.device, shapes=shapes_for(gpu)) for _ in range(2))
    eager.step()
    replay = gpu.capture(captured.step)
    for step in range(1, 3):
        for optimizer in (eager, captured):
            optimizer.eval()
            optimizer.train()
            load_step(optimizer, step)
        eager.step()
        replay()
    assert_identical(snapshot(captured), snapshot(eager))

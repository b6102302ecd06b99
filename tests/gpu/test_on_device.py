"""What only a GPU can show of a plain step: real graphs, a host that never waits, and the same bits each time."""

import contextlib
import gc

import pytest
import torch

from tests.gpu.support import LARGE, SMALL, capturable, cases, load_step
from tests.support.catalogue import BY_STEM, spec_from_text
from tests.support.oracle import Oracle, assert_identical, params_of, random, set_grads, snapshot, train
from tests.triton.support import params_on


def named(*stems):
    return [BY_STEM[stem] for stem in stems]


@cases(named("adafactor", "adamw"), ["triton"], quick=("adamw",))
def test_a_graph_outlives_eager_steps_and_its_launcher(spec, backend, gpu):
    """In bfloat16, so that each replay must also draw new random bits."""
    captured, eager = (capturable(spec, backend, gpu.device, torch.bfloat16) for _ in range(2))
    eager.step()
    replay = gpu.capture(captured.step)
    for optimizer in (captured, eager):
        # Other numbers and other addresses, which the graph must not see, and then a new launcher.
        group, grads = optimizer.param_groups[0], [param.grad for param in params_of(optimizer)]
        decay = group["weight_decay"]
        group["weight_decay"] = 2 * decay
        train(optimizer, 1, start=1)
        params_of(optimizer)[0].grad = None
        optimizer.step()
        group["weight_decay"] = decay
        for param, grad in zip(params_of(optimizer), grads, strict=True):
            param.grad = grad
    gc.collect()
    litter = [torch.full((2**size,), torch.nan, device=gpu.device) for size in range(16) for _ in range(4)]
    for step in (3, 4):
        load_step(eager, step)
        load_step(captured, step)
        eager.step()
        replay()
    assert_identical(snapshot(captured), snapshot(eager))
    assert all(each.isnan().all() for each in litter)


@cases(named("adafactor", "adamw", "radam", "sgd"), quick=("adamw",))
def test_a_step_never_waits_for_the_device(spec, backend, gpu):
    optimizer = capturable(spec, backend, gpu.device, torch.float32)
    optimizer.step()
    with gpu.never_waits():
        optimizer.step()
    assert all(state["step"] == 2 for state in optimizer.state.values())


@cases(named("adafactor", "adamw"), ["triton"])
def test_steps_queued_far_ahead_keep_their_own_numbers(spec, backend, gpu):
    """The host rewrites `lr` many times while the device is still busy with earlier work."""
    hurried, patient = (spec.cls(params_on(gpu.device, SMALL), backend=backend) for _ in range(2))
    for optimizer in (hurried, patient):
        train(optimizer, 1)
        if gpu.is_real and optimizer is hurried:
            torch.cuda._sleep(10**9)
        for step in range(20 if gpu.is_real else 2):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            optimizer.step()
            if gpu.is_real and optimizer is patient:
                torch.cuda.synchronize()
    assert_identical(snapshot(hurried), snapshot(patient))


@cases(named("adafactor", "adamw", "sgd"), ["triton"], quick=("adafactor",))
def test_the_scaler_unscales_and_skips_on_the_device(spec, backend, gpu):
    scaled, plain = (
        spec.cls(params_on(gpu.device, SMALL, torch.float32), **spec.busy_options, fused=True, backend=backend)
        for _ in range(2)
    )
    scaled.preinitialize()
    scaler = torch.amp.GradScaler(gpu.device, init_scale=1024.0)
    scaler.scale(torch.ones((), device=gpu.device))
    for step in (None, 0, None, 1):
        set_grads(params_of(scaled), step or 0)
        for param in params_of(scaled):
            param.grad *= torch.inf if step is None else scaler.get_scale()
        before = snapshot(scaled)
        # The scaler's own check is no part of the step, and on a CPU it reads tensors.
        with gpu.never_waits() if gpu.is_real else contextlib.nullcontext():
            scaler.step(scaled)
        scaler.update()
        if step is None:
            assert_identical(snapshot(scaled), before)
    # The scale is a power of two, so undoing it is exact.
    assert_identical(snapshot(scaled), snapshot(train(plain, 2)))


@cases(named("sgd"), quick=("sgd",))
def test_stochastic_bits_are_those_of_the_cpu(spec, backend, gpu):
    """Halving is exact, so every back end has the same float32 value before it rounds."""
    ours, reference = (
        train(spec.cls(params_on(where, [(4099,), (40, 64)], torch.bfloat16), lr=0.5, momentum=0.5, backend=how), 3)
        for where, how in ((gpu.device, backend), ("cpu", "single"))
    )
    assert_identical(snapshot(ours), snapshot(reference))


@cases(named("adafactor"), ["triton"])
def test_two_runs_give_the_same_bits(spec, backend, gpu):
    shapes = gpu.shapes(LARGE, SMALL)
    first, second = (
        train(spec.cls(params_on(gpu.device, shapes, torch.float32), backend=backend), 3) for _ in range(2)
    )
    assert_identical(snapshot(first), snapshot(second))


@pytest.mark.gpu
def test_a_differentiable_step_mixes_scalars_with_arrays():
    spec = spec_from_text(
        """
optimizer Blend:
    state weight = 0.25
    update:
        weight = 0.5 * weight + 0.1
        param = param - lerp(grad, step / 3, weight)
"""
    )
    Oracle(spec, spec.cls([random((5,), 0)], differentiable=True)).follow(2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    spec = BY_STEM["adafactor"]
    params = [*params_on("cuda:1", SMALL), *params_on("cuda:0", SMALL)]
    Oracle(spec, spec.cls(params, backend="triton")).follow(2)

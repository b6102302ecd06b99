"""What only a GPU can show: parity on the device, real graph capture, and a step that never waits.

With --slow each test also runs on the CPU, with Triton's interpreter and a recorder standing in, which checks
the tests themselves. A few cases do so always.
"""

import contextlib
import gc

import pytest
import torch

from tests.support.catalogue import BY_STEM, CAPTURABLE, SPECS, spec_from_text
from tests.support.oracle import (
    SHAPES,
    Oracle,
    assert_identical,
    backends_of,
    params_of,
    random,
    set_grads,
    snapshot,
    train,
)
from tests.triton.support import interpreted, params_on, recording

BACKENDS = ("single", "foreach", "triton")
SMALL = [(), (5,), (3, 4), (2, 3, 2)]
LARGE = [(300_001,), (1030, 768), (333, 301), (8, 4096), (4096, 8), (3, 200, 96), (64, 32, 3, 3), (256, 64, 1, 1)]


def cases(specs=SPECS, backends=BACKENDS, quick=()):
    """`quick` names the specs whose Triton case runs on the CPU without --slow."""
    rows = []
    for spec in specs:
        for backend in backends:
            slow = [] if backend == "triton" and spec.stem in quick else [pytest.mark.slow]
            for device, marks in (("cuda", [pytest.mark.gpu]), ("cpu", [interpreted, *slow])):
                rows.append(pytest.param(spec, backend, device, marks=marks, id=f"{spec}-{backend}-{device}"))
    return pytest.mark.parametrize(("spec", "backend", "device"), rows)


def named(*stems):
    return [BY_STEM[stem] for stem in stems]


def capture(step, device):
    """A function that replays `step`, which has been taken once when this returns."""
    if device == "cpu":
        with recording() as recorder:
            step()
        return recorder.replay
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    return graph.replay


@contextlib.contextmanager
def no_host_sync(device):
    if device == "cpu":
        with recording():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capturable(spec, backend, device, dtype=torch.float64):
    """With a tensor `lr`, and with state and gradients that stay where they are."""
    options = spec.busy_options | spec.with_lr | {"lr": torch.tensor(0.05, device=device)}
    params = params_on(device, spec.shapes(SMALL), dtype)
    optimizer = spec.cls(params, **options, backend=backend, capturable=True)
    optimizer.preinitialize()
    set_grads(params, 0)
    return optimizer


def load_step(optimizer, step):
    optimizer.param_groups[0]["lr"].fill_(0.05 / (1 + step))
    for index, param in enumerate(params_of(optimizer)):
        param.grad.copy_(random(param.shape, 10 * step + index))


@cases()
def test_float64_follows_the_interpreter(spec, backend, device):
    optimizer = spec.cls(params_on(device, spec.shapes(SHAPES)), **spec.busy_options, maximize=True, backend=backend)
    assert backends_of(optimizer) == {backend}
    Oracle(spec, optimizer).follow(8 if device == "cuda" else 1)


@cases()
def test_float32_and_bfloat16_follow_the_interpreter(spec, backend, device):
    shapes = spec.shapes(LARGE if device == "cuda" else SMALL)
    params = [*params_on(device, shapes, torch.float32), *params_on(device, shapes[:2], torch.bfloat16)]
    optimizer = spec.cls(params, **spec.with_lr, backend=backend)
    assert backends_of(optimizer) == {backend}
    Oracle(spec, optimizer).follow(2, resync=True)


@cases(CAPTURABLE, quick=("adafactor", "radam", "sgd"))
def test_replays_follow_a_tensor_rate(spec, backend, device):
    """The very first step is captured. The eager one before it has loaded every kernel."""
    captured, eager = (capturable(spec, backend, device) for _ in range(2))
    replay = None
    for step in range(7 if device == "cuda" else 3):
        load_step(eager, step)
        load_step(captured, step)
        eager.step()
        if replay:
            replay()
        else:
            replay = capture(captured.step, device)
        torch.testing.assert_close(snapshot(captured), snapshot(eager), rtol=1e-12, atol=1e-14)


@cases(named("adafactor", "adamw"), ["triton"], quick=("adamw",))
def test_a_graph_outlives_eager_steps_and_its_launcher(spec, backend, device):
    """In bfloat16, so that each replay must also draw new random bits."""
    captured, eager = (capturable(spec, backend, device, torch.bfloat16) for _ in range(2))
    eager.step()
    replay = capture(captured.step, device)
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
    litter = [torch.full((2**size,), torch.nan, device=device) for size in range(16) for _ in range(4)]
    for step in (3, 4):
        load_step(eager, step)
        load_step(captured, step)
        eager.step()
        replay()
    assert_identical(snapshot(captured), snapshot(eager))
    assert all(each.isnan().all() for each in litter)


@cases(named("adafactor", "adamw", "radam", "sgd"), quick=("adamw",))
def test_a_step_never_waits_for_the_device(spec, backend, device):
    optimizer = capturable(spec, backend, device, torch.float32)
    optimizer.step()
    with no_host_sync(device):
        optimizer.step()
    assert all(state["step"] == 2 for state in optimizer.state.values())


@cases(named("adafactor", "adamw"), ["triton"])
def test_steps_queued_far_ahead_keep_their_own_numbers(spec, backend, device):
    """The host rewrites `lr` many times while the device is still busy with earlier work."""
    hurried, patient = (spec.cls(params_on(device, SMALL), backend=backend) for _ in range(2))
    for optimizer in (hurried, patient):
        train(optimizer, 1)
        if device == "cuda" and optimizer is hurried:
            torch.cuda._sleep(10**9)
        for step in range(20 if device == "cuda" else 2):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            optimizer.step()
            if device == "cuda" and optimizer is patient:
                torch.cuda.synchronize()
    assert_identical(snapshot(hurried), snapshot(patient))


@cases(named("adafactor", "adamw", "sgd"), ["triton"], quick=("adafactor",))
def test_the_scaler_unscales_and_skips_on_the_device(spec, backend, device):
    scaled, plain = (
        spec.cls(params_on(device, SMALL, torch.float32), **spec.busy_options, fused=True, backend=backend)
        for _ in range(2)
    )
    scaled.preinitialize()
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    scaler.scale(torch.ones((), device=device))
    for step in (None, 0, None, 1):
        set_grads(params_of(scaled), step or 0)
        for param in params_of(scaled):
            param.grad *= torch.inf if step is None else scaler.get_scale()
        before = snapshot(scaled)
        # The scaler's own check is no part of the step, and on a CPU it reads tensors.
        with no_host_sync(device) if device == "cuda" else contextlib.nullcontext():
            scaler.step(scaled)
        scaler.update()
        if step is None:
            assert_identical(snapshot(scaled), before)
    # The scale is a power of two, so undoing it is exact.
    assert_identical(snapshot(scaled), snapshot(train(plain, 2)))


@cases(named("sgd"), quick=("sgd",))
def test_stochastic_bits_are_those_of_the_cpu(spec, backend, device):
    """Halving is exact, so every back end has the same float32 value before it rounds."""
    ours, reference = (
        train(spec.cls(params_on(where, [(4099,), (40, 64)], torch.bfloat16), lr=0.5, momentum=0.5, backend=how), 3)
        for where, how in ((device, backend), ("cpu", "single"))
    )
    assert_identical(snapshot(ours), snapshot(reference))


@cases(named("adafactor"), ["triton"])
def test_two_runs_give_the_same_bits(spec, backend, device):
    shapes = LARGE if device == "cuda" else SMALL
    first, second = (train(spec.cls(params_on(device, shapes, torch.float32), backend=backend), 3) for _ in range(2))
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

"""`max_grad_norm` on a GPU, where the norm and the decision to skip a step stay on the device."""

import math

import pytest
import torch

from optdsl.optim import SGD, AdamW
from tests.gpu.support import FEW_TILES, capturable, follow, load_step, rehearsed
from tests.support.catalogue import BY_STEM
from tests.support.oracle import assert_identical, params_of, set_grads, snapshot, train
from tests.triton.support import params_on

each_backend = pytest.mark.parametrize("backend", ["triton", "foreach"])


def params_for(gpu, dtype=torch.float32):
    return params_on(gpu.device, gpu.shapes(FEW_TILES, [(3, 4), (5,)]), dtype)


def norm_of(params):
    return math.hypot(*(param.grad.cpu().double().norm() for param in params))


@rehearsed()
@each_backend
@pytest.mark.parametrize("stem", ["adamw", "adafactor", "prodigy"])
def test_a_clipped_step_follows_the_interpreter(stem, backend, gpu):
    spec, params = BY_STEM[stem], params_for(gpu)
    optimizer = spec.cls([{"params": params[:1]}, {"params": params[1:]}], max_grad_norm=0.5, backend=backend)
    follow(spec, optimizer, 3)
    assert optimizer.grad_norm.item() == pytest.approx(norm_of(params), rel=1e-5)


@rehearsed()
@each_backend
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e30])
def test_the_norm_spans_dtypes_and_does_not_overflow(size, backend, gpu):
    params = [*params_for(gpu), *params_for(gpu, torch.bfloat16)]
    set_grads(params, 0)
    torch._foreach_mul_([param.grad for param in params], size)
    optimizer = SGD(params, lr=0.1, max_grad_norm=math.inf, backend=backend)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(norm_of(params), rel=1e-5, abs=0)


@rehearsed(is_quick=True)
@each_backend
def test_a_step_is_clipped_or_skipped_with_no_wait(backend, gpu):
    tried, spared = (train(AdamW(params_for(gpu), max_grad_norm=0.5, backend=backend), 1) for _ in range(2))
    for spoilt in (math.nan, math.inf, None):
        set_grads(params_of(tried), 1)
        if spoilt:
            params_of(tried)[-1].grad[-1] = spoilt
        with gpu.never_waits():
            tried.step()
    assert tried.skipped_steps.item() == 2
    assert_identical(snapshot(tried), snapshot(train(spared, 1, start=1)))


@rehearsed()
@each_backend
def test_the_norm_is_that_of_the_unscaled_gradients(backend, gpu):
    scaled, plain = (AdamW(params_for(gpu), max_grad_norm=0.5, backend=backend) for _ in range(2))
    # GradScaler sets these two around its call. A power of two is undone exactly.
    scaled.grad_scale, scaled.found_inf = torch.tensor([1024.0, 0.0], device=gpu.device)
    for step in range(2):
        set_grads(params_of(scaled), step)
        torch._foreach_mul_([param.grad for param in params_of(scaled)], 1024.0)
        scaled.step()
    train(plain, 2)
    assert scaled.grad_norm.item() == pytest.approx(plain.grad_norm.item(), rel=1e-6)
    torch.testing.assert_close(snapshot(scaled), snapshot(plain), rtol=1e-5, atol=1e-7)


@rehearsed()
@each_backend
def test_each_replay_clips_or_skips_by_its_own_gradients(backend, gpu):
    captured, eager = (capturable(BY_STEM["adamw"], backend, gpu.device, max_grad_norm=2.0) for _ in range(2))
    eager.step()
    replay = gpu.capture(captured.step)
    for step, size in enumerate([0.01, math.nan, 30.0], 1):
        for optimizer in (eager, captured):
            load_step(optimizer, step)
            torch._foreach_mul_([param.grad for param in params_of(optimizer)], size)
        eager.step()
        replay()
        assert_identical(captured.grad_norm, eager.grad_norm)
        assert_identical(snapshot(captured), snapshot(eager))
    assert captured.skipped_steps.item() == 1


@rehearsed()
def test_a_long_run_of_skips_is_noticed_with_no_wait(gpu):
    """The device writes the count to pinned memory. The test lets it catch up between steps."""
    optimizer = train(SGD(params_for(gpu), lr=0.1, max_grad_norm=1.0), 1)
    params_of(optimizer)[0].grad.fill_(math.nan)
    with pytest.warns(UserWarning, match="has skipped 25 steps in a row"):
        for count in range(1, 28):
            with gpu.never_waits():
                optimizer.step()
            assert optimizer.skipped_steps.item() == count

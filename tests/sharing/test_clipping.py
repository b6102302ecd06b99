"""`max_grad_norm` gives what `clip_grad_norm_` and then a step would, and never writes a gradient."""

import copy
import math

import pytest
import torch

import optdsl
from optdsl.optim import SGD, AdamW, Prodigy
from optdsl.tools.timing import peak_bytes
from optdsl.wrappers import EMA
from tests.support.catalogue import ONE_OF_EACH, SPECS
from tests.support.device import BACKENDS, QUICK_BACKENDS, TORCH_BACKENDS
from tests.support.oracle import assert_identical, make_params, params_of, random, resume, set_grads, snapshot, train
from tests.support.replay import Recorder

SHAPES = [(3, 4), (5,), (2, 3)]


def in_groups(params):
    return [{"params": params[:1]}, {"params": params[1:]}]


def norm_of(params):
    grads = [each.grad.to_dense() for each in params if each.grad is not None]
    return math.hypot(*(value for each in grads for value in each.to(torch.complex128).abs().flatten().tolist()))


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.quick(spec=ONE_OF_EACH)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_it_is_clipping_and_then_a_step(spec, backend):
    if backend == "triton" and spec.stem not in ("adamw", "adafactor", "prodigy", "muon"):
        pytest.skip("the interpreter is slow, and the norm's kernels are the same for every rule")
    options = spec.busy_options | {"backend": backend} | ({"ns_bfloat16": False} if spec.stem == "muon" else {})
    ours, plain = (
        spec.cls(in_groups(make_params(spec.shapes(SHAPES))), **options, **more)
        for more in ({"max_grad_norm": 2.0}, {})
    )
    for step, size in enumerate([1.0, 0.01, 30.0]):
        for optimizer in (ours, plain):
            set_grads(params_of(optimizer), step)
            torch._foreach_mul_([param.grad for param in params_of(optimizer)], size)
        grads = [param.grad.clone() for param in params_of(ours)]
        norm = torch.nn.utils.clip_grad_norm_(params_of(plain), 2.0)
        ours.step(), plain.step()
        torch.testing.assert_close(ours.grad_norm, norm, rtol=1e-12, atol=0)
        assert_identical([param.grad for param in params_of(ours)], grads)
    torch.testing.assert_close(snapshot(ours), snapshot(plain), rtol=1e-9, atol=1e-12)


@pytest.mark.quick(backend=[*TORCH_BACKENDS, "c"])
@pytest.mark.quick(size=[3e37])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e25, 3e37])
def test_the_norm_spans_dtypes_and_layouts_and_does_not_overflow(size, backend):
    dtypes = [
        torch.float32,
        torch.bfloat16,
        torch.float64,
        torch.complex64,
        torch.float32,
        torch.float32,
        torch.float16,
    ]
    params = [torch.zeros(30, 40, dtype=dtype) for dtype in dtypes] + [torch.zeros(0), torch.zeros(2)]
    set_grads(params[:-1], 0)
    for param in params[:6]:
        param.grad *= size
    params[4].grad = params[4].grad.t().contiguous().t()
    twice = torch.sparse_coo_tensor([[3, 3]], params[5].grad[:2], (30, 40), check_invariants=True)
    params[5].grad, params[6].grad = twice, params[6].grad * (size == 1)
    optimizer = SGD(params, lr=1, max_grad_norm=1e-20 if size < 1 else 1, backend=backend)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(norm_of(params), rel=1e-5)
    if size >= 1:
        assert math.hypot(*(each.to(torch.complex128).norm() for each in params)) == pytest.approx(1, rel=1e-2)


@pytest.mark.quick(backend=TORCH_BACKENDS)
@pytest.mark.quick(backend=["c"], limit=[1.0])
@pytest.mark.quick(backend=["triton"], limit=[1.0], cls=["ema"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("cls", [AdamW, Prodigy, "ema"])
@pytest.mark.parametrize("limit", [1.0, math.inf])
def test_a_norm_that_is_not_finite_skips_the_step(cls, limit, capturable, backend):
    cls = EMA[SGD] if cls == "ema" else cls
    ours, plain = (
        cls(make_params(SHAPES), max_grad_norm=limit, backend=backend, capturable=capturable) for _ in range(2)
    )
    for step, bad in enumerate([math.nan, math.inf]):
        set_grads(params_of(ours), step)
        params_of(ours)[1].grad[2], params_of(ours)[0].grad = bad, None
        ours.step()
        assert not ours.grad_norm.isfinite() and ours.skipped_steps == step + 1
        assert_identical(snapshot(ours), snapshot(plain))
        assert ours.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
        train(ours, 1, step), train(plain, 1, step)
    assert_identical(snapshot(ours), snapshot(plain))
    assert (copy.deepcopy(ours).skipped_steps, plain.skipped_steps) == (2, 0)


@pytest.mark.parametrize("limit", [None, 0, math.inf])
def test_limits_that_do_not_clip(limit):
    optimizer = train(AdamW(make_params(SHAPES), max_grad_norm=limit), 2)
    assert_identical(snapshot(optimizer), snapshot(train(AdamW(make_params(SHAPES)), 2)))
    assert optimizer.grad_norm == (pytest.approx(norm_of(params_of(optimizer))) if limit else None)


@pytest.mark.parametrize("fused", [None, True])
def test_under_a_grad_scaler(fused):
    ours, plain = (AdamW(make_params(SHAPES, torch.float32), max_grad_norm=0.5, fused=fused) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu")
    for step, factor in enumerate([1.0, math.inf, 1.0]):
        ours.zero_grad()
        set_grads(params_of(plain), step)
        pairs = zip(params_of(ours), params_of(plain), strict=True)
        scaler.scale(factor * sum((mine * other.grad).sum() for mine, other in pairs)).backward()
        scaler.step(ours), scaler.update()
        if factor == 1:
            plain.step()
            torch.testing.assert_close(ours.grad_norm, plain.grad_norm)
    torch.testing.assert_close(snapshot(ours), snapshot(plain))


@pytest.mark.parametrize("backend", ["single", "foreach"])
@pytest.mark.parametrize("cls", [AdamW, Prodigy])
def test_replays_clip_and_skip_with_no_read_on_the_host(cls, backend):
    captured, eager = (
        cls(make_params(SHAPES), max_grad_norm=1, backend=backend, capturable=each) for each in (True, False)
    )
    captured.preinitialize()
    set_grads(params_of(captured), 0), set_grads(params_of(eager), 0)
    with Recorder() as recorder:
        captured.step()
    eager.step()
    for step, size in enumerate([0.01, math.nan, 5.0]):
        for param in params_of(captured) + params_of(eager):
            param.grad.copy_(size * random(param.shape, step))
        recorder.replay(), eager.step()
        torch.testing.assert_close(captured.grad_norm, eager.grad_norm, equal_nan=True)
        torch.testing.assert_close(snapshot(captured), snapshot(eager), rtol=1e-9, atol=1e-14)
    assert captured.skipped_steps == eager.skipped_steps == 1


def test_autograd_passes_through_it():
    def step(start, grad):
        param = start.clone()
        param.grad = grad
        SGD([param], lr=0.5, max_grad_norm=0.1, differentiable=True).step()
        return param

    assert torch.autograd.gradcheck(step, [random((4,), seed).requires_grad_() for seed in range(2)])


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_memory_does_not_grow_with_the_parameters(backend):
    def peak(count):
        optimizer = train(
            EMA[Prodigy](make_params([(512, 512)] * count, torch.float32), max_grad_norm=1, backend=backend), 2
        )
        return peak_bytes(optimizer.step, "cpu")

    assert peak(8) <= peak(2) + 4096


@pytest.mark.parametrize("limit", [-1, math.nan, "1.0", True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="max_grad_norm must be a number"):
        AdamW(make_params(SHAPES), max_grad_norm=limit)


def test_what_it_cannot_do_is_refused():
    first, *others = make_params(SHAPES)
    with pytest.raises(ValueError, match="need one max_grad_norm"):
        AdamW([{"params": [first]}, {"params": others, "max_grad_norm": 2}], max_grad_norm=1)
    optimizer = AdamW([first, *others], max_grad_norm=1)
    with pytest.raises(RuntimeError, match="max_grad_norm needs all the gradients"):
        optdsl.step_in_backward(optimizer)
    optimizer.param_groups[0]["params"] = [torch.zeros(23)]
    with pytest.raises(RuntimeError, match=r"max_grad_norm depends on each parameter's shape or totals"):
        train(optimizer, 1)


def test_a_checkpoint_brings_its_limit_and_takes_none_away():
    def loaded(saved, given):
        source, target = (AdamW(make_params(SHAPES), max_grad_norm=each) for each in (saved, given))
        return resume(target, train(source, 1)).param_groups[0]["max_grad_norm"]

    assert [loaded(2.0, None), loaded(None, 3.0), loaded(2.0, 3.0)] == [2.0, 3.0, 2.0]


def test_a_spec_and_a_subclass_keep_their_own_names():
    text = "optimizer Own:\n    option max_grad_norm: float = 3\n    update:\n        param -= max_grad_norm * grad\n"
    optimizer = optdsl.loads(text)([param := torch.zeros(1)], foreach=True)
    param.grad, optimizer.skipped_steps = torch.tensor([10.0]), "mine"
    optimizer.step()
    assert (param.item(), optimizer.grad_norm, optimizer.skipped_steps) == (-30, None, "mine")

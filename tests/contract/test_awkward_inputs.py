"""Each kind of input that other optimizers get wrong, on every spec."""

import pytest
import torch

from tests.support.catalogue import BY_STEM, ONE_OF_EACH, SPECS
from tests.support.device import BACKENDS, DEVICE, KERNELS, QUICK_BACKENDS
from tests.support.oracle import Oracle, assert_identical, make_params, params_of, random, set_grads, snapshot, train

pytestmark = [pytest.mark.parametrize("spec", SPECS, ids=repr), pytest.mark.quick(spec=ONE_OF_EACH)]

GUARD = 12345.0
LAYOUTS = {
    "transposed": lambda base: base[1:25].view(6, 4).t(),
    "gaps": lambda base: base[:48].view(4, 12)[:, :6],
    "strided": lambda base: base[:48].view(4, 12)[:, ::2],
    "offset": lambda base: base[3:27].view(4, 6),
}


def laid_out(layout, values):
    base = values.new_full((50,), GUARD)
    return base, LAYOUTS[layout](base).copy_(values)


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_layout_of_the_parameter_and_the_gradient(spec, backend):
    pairs = [(first, second) for first in LAYOUTS for second in LAYOUTS]
    bases, views = zip(*(laid_out(layout, random((4, 6), seed)) for seed, (layout, _) in enumerate(pairs)), strict=True)
    oracle = Oracle(spec, spec.cls([torch.nn.Parameter(view) for view in views], backend=backend))
    for step in range(1 if backend == "triton" else 2):
        # The gradient's layout changes between steps, too.
        for param, (_, layout) in zip(params_of(oracle.optimizer), pairs[step:] + pairs[:step], strict=True):
            param.grad = laid_out(layout, random((4, 6), 100 + step))[1]
        oracle.step()
        oracle.check()
    assert all((base == GUARD).sum() == 50 - 24 for base in bases)


def test_gradients_that_are_lazy_views(spec):
    oracle = Oracle(spec, spec.cls(make_params([(4, 6)])))
    values = random((4, 6), 1)
    for grad in (values, torch._neg_view(values), values[:1].expand(4, 6), values):
        params_of(oracle.optimizer)[0].grad = grad
        oracle.step()
        oracle.check()


@pytest.mark.quick(spec=[BY_STEM["adamw"], BY_STEM["adafactor"]])
@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float32, 1e10),
        (torch.float32, 1e-12),
        (torch.float16, 200),
        (torch.float16, 1e-4),
        (torch.bfloat16, 1e-4),
    ],
    ids=str,
)
def test_large_and_small_gradients(spec, backend, dtype, scale):
    params = make_params(spec.shapes([(2, 2), (2, 1024), (9,)]), dtype)
    oracle = Oracle(spec, spec.cls(params, **spec.with_lr, backend=backend))
    for step in range(2):
        for param in params:
            param.grad = (scale * random(param.shape, step)).to(dtype)
        oracle.resync()
        oracle.step()
        oracle.check()


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_zeros_make_no_nan(spec, backend, dtype):
    params = make_params([(3, 4)] * 3 + spec.shapes([(5,)]), dtype)
    params[0].data.zero_()
    oracle = Oracle(spec, spec.cls(params, **spec.with_lr, backend=backend))
    for step in range(3):
        set_grads(params, step)
        params[1].grad.zero_()
        params[2].grad[1] = params[2].grad[:, 2] = params[-1].grad[0] = 0
        oracle.resync()
        oracle.step()
        oracle.check()
    assert all(param.isfinite().all() for param in params)


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_a_gradient_of_another_dtype(spec, backend):
    param = make_params([(4, 4)], torch.bfloat16)[0]
    param.grad_dtype = torch.float32
    oracle = Oracle(spec, spec.cls([param], **spec.with_lr, backend=backend, state_dtype=torch.float32))
    for step in range(2):
        param.grad = random((4, 4), step + 1, torch.float32)
        oracle.resync()
        oracle.step()
        oracle.check()
    assert torch.bfloat16 not in {value.dtype for value in oracle.optimizer.state[param].values()}


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_one_tensor_does_not_affect_another(spec, backend):
    if spec.cls.rule.measures:
        pytest.skip("its parameters share totals")
    alone = train(spec.cls(make_params([(2, 3)], torch.float32), **spec.with_lr, backend=backend), 2)
    others = make_params([(2, 3)], torch.bfloat16) + make_params([(2, 3)], torch.float32)
    others[1].data.fill_(torch.nan)
    together = train(spec.cls(make_params([(2, 3)], torch.float32) + others, **spec.with_lr, backend=backend), 2)
    assert_identical(snapshot(together)[0], snapshot(alone)[0])


@pytest.mark.parametrize("backend", KERNELS)
def test_a_step_that_the_scaler_skips_changes_nothing(spec, backend):
    scaled, plain = (
        spec.cls(make_params([(3, 4)]), **spec.busy_options, fused=True, backend=backend) for _ in range(2)
    )
    scaled.preinitialize()
    param, scaler = params_of(scaled)[0], torch.amp.GradScaler(DEVICE, init_scale=1024.0)
    scaler.scale(torch.ones((), device=DEVICE))
    for step in (None, 0, None, 1):
        set_grads([param], step or 0)
        param.grad *= torch.inf if step is None else scaler.get_scale()
        before = snapshot(scaled)
        scaler.step(scaled)
        scaler.update()
        if step is None:
            assert_identical(snapshot(scaled), before)
    plain.param_groups[0].update(fused=None, backend="single")
    torch.testing.assert_close(snapshot(scaled), snapshot(train(plain, 2)), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("sparse_dims", [1, 2])
def test_sparse_gradients_are_right_or_refused(spec, sparse_dims):
    for options in ({}, spec.busy_options):
        oracle = Oracle(spec, spec.cls(make_params([(6, 3)]), **options))
        param = params_of(oracle.optimizer)[0]
        for step in range(3):
            dense = random((6, 3), step + 1) * (torch.arange(6, device=DEVICE) % 3 == step)[:, None]
            halves = (dense / 2).to_sparse(sparse_dims)
            # Not coalesced: each row is named twice.
            indices, values = halves.indices().repeat(1, 2), torch.cat([halves.values()] * 2)
            param.grad = torch.sparse_coo_tensor(indices, values, dense.shape, check_invariants=True)
            if not spec.program.accepts_sparse:
                with pytest.raises(RuntimeError, match="parameter 0 has a sparse gradient"):
                    oracle.optimizer.step()
                assert not oracle.optimizer.state
                return
            oracle.step()
            oracle.check()

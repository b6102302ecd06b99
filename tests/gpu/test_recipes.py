"""Sparse rows, work on neurons and under views, and combined optimizers, on a GPU."""

import math

import pytest
import torch

import optdsl
from optdsl.optim import SGD, AdamW, SparseAdam
from tests.gpu.support import FEW_TILES, follow, rehearsed
from tests.support.lives import rule_named
from tests.support.neurons import KINDS, neuron_spec, viewing_spec
from tests.support.oracle import (
    Oracle,
    assert_identical,
    backends_of,
    params_of,
    set_grads,
    set_sparse_grads,
    snapshot,
    train,
)
from tests.triton.support import params_on

each_backend = pytest.mark.parametrize("backend", ["triton", "foreach"])
FORMATS = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "8-bit, exact": (torch.bfloat16, {"state_dtype": torch.int8, "exact_weights": True}),
}


def filters_for(gpu):
    """Two convolutions' weights, of which the second is channels_last."""
    params = params_on(gpu.device, gpu.shapes([(128, 64, 3, 3)] * 2, [(4, 2, 3, 3)] * 2))
    params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
    return params


@rehearsed()
@pytest.mark.parametrize("backend", ["triton", "single"])
@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize("name", ["sparse_adam", "row_wise_adagrad", "Lazy[EMA[Adagrad]]"])
def test_sparse_rows_follow_the_interpreter(name, storage, backend, gpu):
    spec, (dtype, options) = rule_named(name), FORMATS[storage]
    params = params_on(gpu.device, gpu.shapes([(5000, 128), (700, 67)], [(70, 67)]), dtype)
    oracle = Oracle(spec, spec.cls(params, lr=0.05, max_grad_norm=10, backend=backend, **options))
    for step in range(3):
        set_sparse_grads(params, step)
        oracle.step()
        oracle.check()
    assert backends_of(oracle.optimizer) == {backend}


@rehearsed()
def test_a_sparse_gradient_that_is_made_dense_follows_the_interpreter(gpu):
    spec, params = rule_named("EMA[SparseAdam]"), params_on(gpu.device, [(70, 67)])
    oracle = Oracle(spec, spec.cls(params, lr=0.05, backend="triton"))
    for step in range(2):
        set_sparse_grads(params, step)
        oracle.step()
        oracle.check()


@rehearsed()
def test_an_index_out_of_range_reaches_no_kernel(gpu):
    optimizer = train(SparseAdam(params := params_on(gpu.device, [(6, 4)]), backend="triton"), 1)
    before, grad = snapshot(optimizer), params[0].grad.cpu()[:2]
    params[0].grad = torch.sparse_coo_tensor([[1, 6]], grad, (6, 4), check_invariants=False).to(gpu.device)
    with pytest.raises(RuntimeError, match="has the index 6"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@rehearsed()
@each_backend
@pytest.mark.parametrize("kind", KINDS)
def test_neurons_follow_the_interpreter(kind, backend, gpu):
    spec = neuron_spec(kind)
    follow(spec, spec.cls(filters_for(gpu), backend=backend), 2)


@rehearsed()
@each_backend
@pytest.mark.parametrize("options", [{}, {"transposed": True, "parts": 2}], ids=str)
def test_rows_under_a_view_follow_the_interpreter(options, backend, gpu):
    spec = viewing_spec(has_state=True)
    follow(spec, optimizer := spec.cls(filters_for(gpu), backend=backend, **options), 2)
    assert backends_of(optimizer) == {backend}


def recipe(gpu, device, backend):
    """nanochat's recipe, with one norm."""
    first, *others = params_on(device, gpu.shapes(FEW_TILES, [(6, 4), (3, 4), (5,)]), torch.float64)
    cls, options = rule_named("Monitor[CautiousDecay[NorMuon]]").cls, {"weight_decay": 0.1, "backend": backend}
    matrices = cls([first], lr=0.02, ns_coefficients="polar_express", ns_bfloat16=False, **options)
    return optdsl.combine(matrices, AdamW(others, **options), max_grad_norm=0.5)


@rehearsed()
@each_backend
def test_a_combined_step_is_clipped_or_skipped_with_no_wait(backend, gpu):
    optimizer = train(recipe(gpu, gpu.device, backend), 1)
    for spoilt in (math.nan, None):
        set_grads(params_of(optimizer), 1)
        if spoilt:
            params_of(optimizer)[-1].grad[-1] = spoilt
        with gpu.never_waits():
            optimizer.step()
    reference = train(recipe(gpu, "cpu", "single"), 2)
    assert optimizer.skipped_steps.item() == 1
    torch.testing.assert_close(snapshot(optimizer), snapshot(reference), rtol=1e-8, atol=1e-8)
    torch.testing.assert_close(*(list(each.report().values()) for each in (optimizer, reference)))


@rehearsed()
@pytest.mark.parametrize("is_table_on_the_host", [False, True])
def test_a_sparse_part_is_clipped_with_a_dense_one(is_table_on_the_host, gpu):
    def trained(table_device, device, backend):
        table, dense = params_on(table_device, [(70, 67)]), params_on(device, [(3, 4)])
        parts = SparseAdam(table, eps=0.1, backend=backend), SGD(dense, lr=0.1, backend=backend)
        optimizer = optdsl.combine(*parts, max_grad_norm=0.5)
        for step in range(2):
            set_sparse_grads(table, step), set_grads(dense, step)
            optimizer.step()
        return snapshot(optimizer)

    ours = trained("cpu" if is_table_on_the_host else gpu.device, gpu.device, "auto")
    torch.testing.assert_close(ours, trained("cpu", "cpu", "single"))

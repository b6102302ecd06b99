"""A lazy step updates the rows that a sparse gradient holds, on every back end and in every format, and no others."""

import copy
import pickle

import pytest
import torch

import optdsl
from optdsl.optim import SGD, Adagrad, AdamW, RowWiseAdagrad, SparseAdam
from optdsl.runtime.backends.c import libraries
from optdsl.runtime.model.errors import BuildError
from optdsl.wrappers import Lazy
from tests.support.catalogue import BY_STEM, spec_from_text, spec_of
from tests.support.device import KERNELS
from tests.support.oracle import (
    Oracle,
    assert_identical,
    backends_of,
    make_params,
    params_of,
    random,
    resume,
    set_grads,
    set_sparse_grads,
    snapshot,
)

BACKENDS = ("single", *KERNELS)
FORMATS = {
    "float32": (torch.float32, {}),
    "float64": (torch.float64, {}),
    "bfloat16": (torch.bfloat16, {}),
    "float16": (torch.float16, {}),
    "exact": (torch.bfloat16, {"exact_weights": True}),
    "8-bit": (torch.float32, {"state_dtype": torch.int8}),
    "8-bit, exact": (torch.bfloat16, {"state_dtype": torch.int8, "exact_weights": True}),
}
# It has each thing that a kernel must find by the row's index: states of every level, their first values, the sizes
# of the whole, and noise.
BUSY = """
optimizer Busy:
    option lr: float = 0.1
    option warm: bool = False

    require param.ndim >= 2
    accept lazy

    state count = 1
    state start = param
    state size = squeeze(full(mean(param, axis=-1), lr))
    if warm:
        state average = full(param, 2 * lr)
    if param.ndim > 2:
        state across = zeros(mean(param, axis=-2))
        state whole = full(mean(param, axis=(-2, -1)), 0.5)

    update:
        count = 0.5 * count + step
        size = lerp(size, rms(grad, axis=-1), 0.5)
        if warm:
            average = lerp(average, grad, 0.5)
            grad = average
        if param.ndim > 2:
            across += amax(grad, axis=-2)
            whole += mean(across, axis=-1)
            grad += whole
        param -= lr * (grad / (size + 1) + param - start + randn(param) / count + 50 / param.numel) / param.shape[0]
"""
BY_NEURON = """
optimizer ByNeuron:
    option lr: float = 0.1
    accept lazy
    state total = full(mean(param, per=neuron), lr)
    state average = zeros(param)
    update:
        total += mean(grad ** 2, per=neuron)
        average = lerp(average, grad, 0.5)
        param -= lr * average * rsqrt(total)
"""


def sparse(indices, values, shape):
    return torch.sparse_coo_tensor(torch.tensor(indices, dtype=torch.int64), values, shape, check_invariants=False)


def stored_rows(optimizer, param):
    """Copies of every array that has the parameter's rows, bit for bit as it is stored."""
    held = [param.detach(), *optimizer.state_dict()["state"][params_of(optimizer).index(param)].values()]
    return [each.clone() for each in torch.utils._pytree.tree_leaves(held) if torch.is_tensor(each) and each.ndim]


def follow(spec, optimizer, steps=2):
    """Holds sparse steps to the interpreter, and the first parameter's absent rows to their bits."""
    oracle, params = Oracle(spec, optimizer), params_of(optimizer)
    for step in range(steps):
        set_sparse_grads(params, step)
        before = stored_rows(optimizer, params[0]) if step else None
        oracle.step()
        oracle.check()
        absent = ~torch.isin(torch.arange(len(params[0])), params[0].grad._indices())
        for new, old in zip(stored_rows(optimizer, params[0]), before, strict=True) if before else ():
            assert_identical(new[absent], old[absent])


@pytest.mark.quick(backend=["single"])
@pytest.mark.quick(backend=["c"], format_=["float32", "bfloat16", "8-bit, exact"])
@pytest.mark.quick(backend=["triton"], format_=["8-bit, exact"], stem=["sparse_adam"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("stem", ["sparse_adam", "row_wise_adagrad"])
def test_formats(stem, format_, backend):
    spec, (dtype, options) = BY_STEM[stem], FORMATS[format_]
    shapes = spec.shapes([(60, 70), (9, 1), (5, 1100), (11,), (4, 3, 5), (75, 7)])
    optimizer = spec.cls(make_params(shapes, dtype), lr=0.05, backend=backend, **options)
    follow(spec, optimizer)
    assert backends_of(optimizer) == {backend}


@pytest.mark.quick(backend=["single", "c"], format_=["float64"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format_", ["float64", "exact", "8-bit"])
@pytest.mark.parametrize("text", [BUSY, BY_NEURON], ids=["busy", "by neuron"])
def test_all_that_a_lazy_rule_may_do(text, format_, backend):
    spec, (dtype, options) = spec_from_text(text), FORMATS[format_]
    shapes = [(35, 2, 64), (7, 33), (5, 2, 3, 4), (3, 2100)]
    optimizer = spec.cls(make_params(shapes, dtype), backend=backend, **options)
    follow(spec, optimizer)
    assert backends_of(optimizer) == {backend}


@pytest.mark.quick(backend=["single"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_state_that_starts_in_mid_run_starts_in_every_row(backend):
    spec = spec_from_text(BUSY)
    oracle = Oracle(spec, optimizer := spec.cls(params := make_params([(9, 4)]), backend=backend))
    for step in range(4):
        optimizer.param_groups[0]["warm"] = step >= 2
        set_sparse_grads(params, step)
        oracle.step()
        oracle.check()


@pytest.mark.parametrize("backend", BACKENDS)
def test_rows_of_zeros_move_and_empty_gradients_only_count(backend):
    [table] = params = make_params([(6, 4)], torch.float32)
    optimizer = SparseAdam(params, lr=0.1, backend=backend)
    set_grads(params, 0)
    optimizer.step()
    for named in ([2], []):
        before = table.detach().clone()
        table.grad = sparse([named], torch.zeros(len(named), 4), (6, 4))
        optimizer.step()
        assert (table != before).any(1).nonzero().flatten().tolist() == named
    assert optimizer.state[table]["step"] == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_repeats_are_summed_in_float32(backend):
    table = torch.nn.Parameter(torch.zeros(3, 2, dtype=torch.bfloat16))
    table.grad = sparse([[1] * 1024], torch.ones(1024, 2, dtype=torch.bfloat16), (3, 2))
    SGD([table], lr=1, backend=backend).step()
    assert table[:, 0].tolist() == [0, -1024, 0]


@pytest.mark.parametrize("cls", [SparseAdam, RowWiseAdagrad])
def test_threads_change_no_bit(cls):
    results, threads = [], torch.get_num_threads()
    for count in (1, 3):
        optimizer = cls(params := make_params([(3000, 24), (900, 24), (70, 24)], torch.float32), backend="c")
        torch.set_num_threads(count)
        try:
            follow(spec_of(cls), optimizer)
            params[1].grad = None
            optimizer.step()
        finally:
            torch.set_num_threads(threads)
        results.append(snapshot(optimizer))
    assert_identical(*results)


def test_triton_follows_the_number_of_rows():
    spec = BY_STEM["row_wise_adagrad"]
    oracle = Oracle(spec, spec.cls(params := make_params([(600, 3)]), backend="triton"))
    for count in (5, 300, 600, 0, 256):
        params[0].grad = sparse([list(range(600))[::-1][:count]], random((count, 3), count), (600, 3))
        oracle.step()
        oracle.check()


@pytest.mark.quick(backend=["single", "c"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_may_change_between_dense_and_sparse(backend):
    spec = BY_STEM["sparse_adam"]
    oracle = Oracle(spec, spec.cls(params := make_params([(8, 5), (6, 5)], torch.float32), backend=backend))
    for step in range(5):
        set_grads(params, step)
        set_sparse_grads([params[step % 2]] if step < 4 else params, step)
        oracle.step()
        oracle.check()


FORMS = {
    "elements": lambda grad: grad.to_sparse(),
    "whole": lambda grad: torch.sparse_coo_tensor(torch.empty(0, 1), grad[None], grad.shape, check_invariants=True),
}


@pytest.mark.parametrize("format_", ["float64", "exact", "8-bit"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stem", ["sparse_adam", "row_wise_adagrad"])
def test_gradients_that_do_not_list_rows(stem, form, format_):
    spec, (dtype, options) = BY_STEM[stem], FORMATS[format_]
    oracle = Oracle(spec, spec.cls(params := make_params([(64, 70)], dtype), lr=0.05, **options))
    for step in range(3):
        grad = random((64, 70), step + 1, dtype)
        params[0].grad = FORMS[form](grad * (grad > 1.5) * (torch.arange(64) % 4 != step)[:, None])
        oracle.step()
        oracle.check()
    assert backends_of(oracle.optimizer) == {"single"}


def test_parameters_that_no_kernel_takes():
    params = [torch.nn.Parameter(random((5, 8), 0).T), *make_params([(), (0, 3)]), random((7, 2), 1, torch.complex128)]
    follow(BY_STEM["sparse_adam"], SparseAdam(params, lr=0.1), steps=3)


def test_a_vector_keeps_its_absent_elements_though_the_rule_reduces_over_it():
    update = "size = rms(grad, axis=-1) if param.ndim else 1\n        param -= start * 0.1 + grad / (size + 1)"
    spec = spec_from_text(f"optimizer A:\n    accept lazy\n    state start = param\n    update:\n        {update}\n")
    follow(spec, optimizer := spec.cls(make_params([(12,), (6, 3)]), backend="single"))
    assert ["made dense" in each.reason for each in optimizer.plan()] == [True, False]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("indices", "message"),
    [([[1, 6]], "index 6, .* axis 0 of size 6"), ([[-1, 2]], "index -1"), ([[0, 1], [0, 4]], "index 4, .* axis 1")],
)
@pytest.mark.parametrize(("cls", "options"), [(SparseAdam, {}), (SGD, {"momentum": 0.9, "max_grad_norm": 1})])
def test_an_index_out_of_range_is_refused_before_any_write(cls, options, indices, message, backend):
    params = make_params([(6, 4)] * 3, torch.float32)
    optimizer = cls(params, backend="single" if cls is SGD else backend, **options)
    for step in range(2):
        before = snapshot(optimizer)
        set_grads(params[:1], step), set_sparse_grads(params[1:], step)
        good, params[2].grad = params[2].grad, sparse(indices, torch.ones((2, 4)[: 3 - len(indices)]), (6, 4))
        with pytest.raises(RuntimeError, match=f"sparse gradient of parameter 2 has the {message}"):
            optimizer.step()
        assert_identical(snapshot(optimizer), before)
        params[2].grad = good
        optimizer.step()


def test_values_whose_memory_is_gone_are_refused():
    [table] = params = make_params([(6, 4)], torch.float32)
    table.grad = sparse([[1, 2]], values := torch.ones(2, 4), (6, 4))
    values.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="its storage has been freed"):
        SparseAdam(params).step()


@pytest.mark.parametrize("layer", [torch.nn.Embedding, torch.nn.EmbeddingBag])
@pytest.mark.parametrize("maximize", [False, True])
def test_training_follows_torch(layer, maximize):
    ours, words = layer(50, 8, sparse=True, padding_idx=0), torch.Generator().manual_seed(0)
    models = ours, copy.deepcopy(ours)
    pairs = zip((SparseAdam, torch.optim.SparseAdam), models, strict=True)
    optimizers = [cls(model.parameters(), 0.1, (0.8, 0.9), 1e-3, maximize) for cls, model in pairs]
    for step in range(6):
        batches = torch.randint(50, (2, 4, 5), generator=words)
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            model(batches[0]).sum().backward()  # Its values are an expanded view.
            model(batches[1]).square().sum().backward() if step % 3 else None
            optimizer.step()
        torch.testing.assert_close(*map(snapshot, optimizers), check_dtype=False, rtol=1e-5, atol=1e-5)
    assert backends_of(optimizers[0]) == {"c"}


@pytest.mark.quick(backend=["single", "c"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_clipping_and_loss_scales(backend):
    plain, scaled = (SparseAdam(make_params([(9, 4), (3,)]), eps=0.1, max_grad_norm=1, backend=backend) for _ in "ab")
    oracle, scaler = Oracle(BY_STEM["sparse_adam"], plain), torch.amp.GradScaler("cpu", init_scale=4.0)
    for step in range(3):
        set_sparse_grads(params_of(plain), step)
        factor = scaler.scale(torch.tensor(1.0)).item()
        for param, source in zip(params_of(scaled), params_of(plain), strict=True):
            param.grad = source.grad * factor
        if step == 1:
            params_of(scaled)[0].grad._values()[0, 0] = torch.inf
        else:
            oracle.step()
            oracle.check()
        scaler.step(scaled)
        scaler.update()
        torch.testing.assert_close(snapshot(scaled), snapshot(plain))


def test_a_fused_step_unscales_gradients_that_share_memory_once():
    tables, values = [torch.zeros(3, 2, requires_grad=True) for _ in range(2)], torch.full((1, 2), 4.0)
    for table in tables:
        table.grad = sparse([[1]], values, (3, 2))
    (scaler := torch.amp.GradScaler("cpu", init_scale=4.0)).scale(torch.ones(()))
    scaler.step(SGD(tables, lr=1, fused=True))
    assert [table[:, 0].tolist() for table in tables] == [[0, -1, 0]] * 2


@pytest.mark.quick(format_=["8-bit, exact"])
@pytest.mark.parametrize("format_", ["float32", "8-bit, exact"])
def test_a_run_resumes_exactly(format_):
    dtype, options = FORMATS[format_]
    first, second = (Lazy[Adagrad](make_params([(64, 70)], dtype), 0.1, 0, 0.1, 0.5, **options) for _ in "ab")
    set_sparse_grads(params_of(first), 0)
    first.step()
    runs = first, resume(second, first), pickle.loads(pickle.dumps(first))
    for optimizer in runs:
        set_sparse_grads(params_of(optimizer), 1)
        optimizer.step()
        assert_identical(snapshot(optimizer), snapshot(first))


def _trained(prepare):
    table = torch.nn.Embedding.from_pretrained(random((20, 4), 0, torch.float32), freeze=False, sparse=True)
    step = prepare(optimizer := SparseAdam(table.parameters(), lr=0.1))
    for words in ([1, 5, 1], [7], [5, 19]):
        table(torch.tensor(words)).square().sum().backward()
        step()
        table.zero_grad()
    return snapshot(optimizer)


def _in_backward(optimizer):
    handle = optdsl.step_in_backward(optimizer)
    return lambda: handle


def _among_other_work(optimizer):
    return torch.compile(lambda: (optimizer.step(), params_of(optimizer)[0].sum()), backend="aot_eager")


@pytest.mark.parametrize(
    "prepare", [_in_backward, lambda optimizer: torch.compile(optimizer.step, backend="aot_eager"), _among_other_work]
)
def test_other_ways_to_step(prepare):
    assert_identical(_trained(prepare), _trained(lambda optimizer: optimizer.step))


def test_autograd_passes_through_a_lazy_step():
    def stepped(weights, values):
        table = weights.clone()
        table.grad = sparse([[2, 0, 2]], values, (4, 3))
        RowWiseAdagrad([table], lr=0.1, eps=0.5, differentiable=True).step()
        return table

    assert torch.autograd.gradcheck(stepped, make_params([(4, 3), (3, 3)]))


def test_the_plan_tells_when_a_gradient_is_made_dense():
    set_sparse_grads(params := make_params([(9, 4)], torch.float32), 0)
    oracle = Oracle(BY_STEM["sgd"], optimizer := SGD(params, lr=0.1))
    for momentum, backend in ((0, "c"), (0.9, "single"), (0, "c")):
        optimizer.param_groups[0]["momentum"] = momentum
        [line] = optimizer.plan()
        assert (line.backend, "made dense" in line.reason, "Lazy[" in line.reason) == (backend, *[momentum > 0] * 2)
        oracle.step()
        oracle.check()
    assert backends_of(Lazy[SGD](params, momentum=0.9)) == {"c"}
    with pytest.raises(RuntimeError, match=r"does not accept: use SparseAdam, or .* Lazy\[AdamW\]"):
        AdamW(params).step()


def test_an_option_that_is_no_flag_can_make_a_gradient_dense():
    head = "optimizer A:\n    option pulls: bool = False\n    accept sparse\n    update:\n"
    spec = spec_from_text(head + "        param -= grad + (0.1 if pulls else 0) * param\n")
    oracle = Oracle(spec, optimizer := spec.cls(params := make_params([(9, 4)]), backend="single"))
    for step in range(3):
        optimizer.param_groups[0]["pulls"] = step == 1
        set_sparse_grads(params, step)
        oracle.step()
        oracle.check()


def test_one_bad_gradient_refuses_every_part_of_a_combination():
    dense, table = make_params([(3, 4), (6, 4)], torch.float32)
    optimizer = optdsl.combine(AdamW([dense]), SparseAdam([table]), max_grad_norm=1)
    set_grads([dense], 0)
    table.grad, before = sparse([[-1]], torch.ones(1, 4), (6, 4)), snapshot(optimizer)
    with pytest.raises(RuntimeError, match="has the index -1"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    table.grad = sparse([[5, 5]], torch.ones(2, 4), (6, 4))
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx((dense.grad.square().sum().item() + 16) ** 0.5)
    assert (table != before[1]["param"]).any(1).tolist() == [False] * 5 + [True]


def test_a_kernel_that_cannot_be_built_gives_way_to_torch_operations(monkeypatch):
    def fail():
        raise BuildError("no sparse kernel can be built here")

    start = libraries.start
    monkeypatch.setattr(
        libraries, "start", lambda first, *rest, **named: fail if "-DSPARSE=1" in first.defines else start(first)
    )
    with pytest.warns(UserWarning, match="using torch operations"):
        follow(BY_STEM["sparse_adam"], optimizer := SparseAdam(make_params([(9, 4)])))
    assert backends_of(optimizer) == {"single"}

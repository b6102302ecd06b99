"""Products, decompositions and state of other shapes, in any spec."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import optdsl
from optdsl import interpret
from optdsl.interpret.matrices import decompose
from optdsl.ir import Matrix, walk, with_loops
from optdsl.passes import lower
from optdsl.runtime import decompositions, matrices
from optdsl.runtime.plan import counts
from optdsl.tools.choices import Choices
from tests.support.catalogue import spec_from_text
from tests.support.device import BACKENDS, QUICK_BACKENDS
from tests.support.oracle import Oracle, assert_identical, make_params, random, resume, set_grads, snapshot, train

# Every level enters the stage and leaves it, and so do conditions. States swap, and start from products.
CROSSING = """
def series(x, terms):
    total, weight = 0, 1
    for k in range(1, terms):
        weight /= k + 1
        total += weight * x
        x = tanh(x @ x.T @ x)
    return total


optimizer Crossing:
    option lr: float = 0.1
    option width: int = 2
    option extra: bool = True

    require param.ndim >= 2

    state gram = param @ param.T
    state older = eye(param.shape[-2])
    state thin = full(zeros(param.shape[-2], width), lr)
    state rows = zeros(mean(param, axis=-1))
    state size = 1
    state pull = param @ param.T @ param

    update:
        gram, older = lerp(older, grad @ grad.T, 1 / (step + 1)) * size / rms(grad), gram.T
        thin = tanh(gram @ thin) + mean(grad, axis=-1)
        if norm(grad, axis=(-2, -1)) > 3:
            thin = 0.5 * thin
        rows = sum(thin, axis=-1) + rows / 2
        size = rms(gram) / 10
        direction = gram @ where(grad > 0, grad, 0) * amax(param, axis=-2) + rows + 0.01 * pull
        if extra and amax(gram) > 1:
            direction += series(grad, 3) + sum(grad.T @ grad, axis=-2)
        param -= lr * tanh(direction) * (sum(thin > 0) + 1) / param.numel
"""
PERIODIC = """
def inverse_root(x):
    values, vectors = eigh(x)
    return (vectors * (max(values, 0) + 0.1) ** -0.25) @ vectors.T


optimizer Periodic:
    option every: int = 3
    option whiten: bool = True

    require param.ndim >= 2
    if whiten:
        state left = zeros(param @ param.T)
        state root = eye(param.shape[-2])

    update:
        if whiten:
            left += grad @ grad.T
            if is_new(root) or step % every == 0:
                fresh = inverse_root(left)
                if norm(fresh, axis=(-2, -1)) < inf:
                    root = fresh
            grad = root @ grad
        param -= 0.1 * grad
"""
SHAPES = [(3, 5), (5, 3), (3, 5), (1, 4), (2, 3, 4), (0, 3)]


@pytest.fixture(scope="module")
def crossing():
    return spec_from_text(CROSSING)


@pytest.fixture(scope="module")
def periodic():
    return spec_from_text(PERIODIC)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))

    def count(self, word):
        return sum(word in name for name in self.names)


@pytest.mark.parametrize(
    "form",
    [
        *({"backend": backend} for backend in BACKENDS),
        {"backend": "single", "capturable": True, "extra": False},
        {"backend": "foreach", "capturable": True, "lr": torch.tensor(0.125)},
        {"differentiable": True},
    ],
    ids=str,
)
def test_every_level_crosses_the_border_of_the_stage(crossing, form):
    shapes = SHAPES[4:5] if form.get("backend") == "triton" else SHAPES
    Oracle(crossing, crossing.cls([param.detach() for param in make_params(shapes)], **form)).follow(3)


@pytest.mark.quick(first=["lr"])
@pytest.mark.parametrize(
    ("first", "update", "expected"),
    [
        ("0", "param -= lr * sum(sum(gram + amax(grad)), per=optimizer)\n        gram = grad @ grad.T", -4.5),
        ("0", "gram += grad @ grad.T\n        param -= lr * gram @ grad / amax(gram @ grad, per=optimizer)", -0.5),
        ("lr", "_w, v = eigh(grad @ grad.T)\n        param -= sum(gram * amax(grad))\n        gram = v", -4.5),
        ("lr", "param -= gram @ grad\n    method before:\n        param -= sum(gram + mean(param, axis=-1))", -6),
    ],
)
def test_a_uniform_first_value_has_the_shape_of_its_state(first, update, expected):
    head = "optimizer Uniform:\n    option lr: float = 0.5\n    require param.ndim >= 2\n"
    spec = spec_from_text(f"{head}    state gram = full(param @ param.T, {first})\n    update:\n        {update}\n")
    param = torch.zeros(3, 4)
    optimizer, param.grad = spec.cls([param], lr=0.5), torch.ones(3, 4)
    if "before" in update:
        optimizer.before()
    optimizer.step()
    torch.testing.assert_close(param, torch.full((3, 4), float(expected)))


def test_the_smaller_side_of_a_choice_fills_the_larger_shape():
    spec = spec_from_text(
        "def gram(x):\n    return x.T @ x\n"
        "optimizer Choice:\n    require param.ndim >= 2\n    view param.T\n    update:\n"
        "        u, _s, _v = svd(param)\n"
        "        param -= param @ gram(where(step > 1, amax(grad, axis=-2), 1 * every(3))) * amax(u)\n"
    )
    Oracle(spec, spec.cls(make_params([(3, 5)]))).follow(3)


@pytest.mark.parametrize(
    "functions",
    [
        "def unit(x):\n    return x / norm(x)\ndef scaled(x):\n    return unit(x.T).T\n",
        "def scaled(x):\n    _u, values, _v = svd(x)\n    return x / norm(values)\n",
    ],
    ids=["a routine's helper", "a decomposition"],
)
def test_the_matrices_of_a_batch_are_reduced_apart(functions):
    spec = spec_from_text(
        f"{functions}optimizer Unit:\n    require param.ndim >= 2\n    update:\n        param -= scaled(grad)\n"
    )
    param = torch.zeros(2, 3, 4)
    param.grad = torch.arange(24.0).reshape(2, 3, 4)
    spec.cls([param]).step()
    torch.testing.assert_close(param, -param.grad / param.grad.norm(dim=(1, 2), keepdim=True))


@pytest.mark.parametrize("backend", BACKENDS)
def test_parameters_at_different_steps_each_follow_their_own_count(periodic, backend):
    params = make_params([(3, 5)] * 3)
    oracle = Oracle(periodic, periodic.cls(params, backend=backend))
    for step in range(5):
        set_grads(params, step)
        params[step % 3].grad = None
        oracle.step()
        oracle.check()


def test_work_under_a_condition_on_the_step_is_skipped(periodic):
    optimizer, found = periodic.cls(make_params([(3, 5)])), []
    for step in range(6):
        with Calls() as calls:
            train(optimizer, 1, step)
        found.append((calls.count("eigh"), calls.count("eye") > 0))
    assert found == [(1, True), (0, False), (1, False), (0, False), (0, False), (1, False)]


def test_counts_on_a_device_are_read_only_after_something_else_has_written_them(periodic, monkeypatch):
    monkeypatch.setattr(counts, "is_remote", lambda _: True)
    oracle, reads = Oracle(periodic, optimizer := periodic.cls(make_params([(3, 5)]), backend="c")), []
    for step in range(6):
        if step == 4:
            next(iter(optimizer.state.values()))["step"].fill_(8)
            oracle.resync()
        set_grads(optimizer.param_groups[0]["params"], step)
        with Calls() as calls:
            oracle.step()
        oracle.check()
        reads.append(calls.count("stack") > 0)
    assert reads == [True, False, False, False, True, False]


def test_it_refuses_capture_only_where_the_host_must_decide(periodic):
    with pytest.raises(ValueError, match="Periodic can't take capturable=True"):
        periodic.cls(make_params([(3, 5)]), capturable=True)
    optimizer = train(periodic.cls(make_params([(3, 5)]), capturable=True, whiten=False), 1)
    optimizer.param_groups[0]["whiten"] = True
    with pytest.raises(RuntimeError, match="Periodic can't take capturable=True"):
        train(optimizer, 1)


@pytest.mark.parametrize("name", ["crossing", "periodic"])
def test_a_skipped_step_leaves_matrix_state(name, request):
    cls = request.getfixturevalue(name).cls
    optimizer = train(cls(make_params([(3, 5)]), max_grad_norm=1e3, capturable=name == "crossing", foreach=True), 2)
    before = snapshot(optimizer)
    optimizer.param_groups[0]["params"][0].grad.fill_(torch.inf)
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_rule_can_keep_its_basis_when_a_decomposition_is_not_finite(periodic):
    params = make_params([(2, 3, 5)])
    optimizer = train(periodic.cls(params, every=1), 1)
    before = optimizer.state[params[0]]["root"].clone()
    params[0].grad[0, 0, 0] = torch.nan
    optimizer.step()
    after = optimizer.state[params[0]]["root"]
    assert torch.equal(after[0], before[0])
    assert after[1].isfinite().all() and not torch.equal(after[1], before[1])


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_matrix_state_is_float32_at_least_and_resumes(periodic, dtype, backend):
    def made():
        return periodic.cls(make_params([(64, 80)], dtype), state_dtype=torch.int8, backend=backend)

    optimizer = made()
    optimizer.preinitialize()
    for start in (0, 2):
        resumed = resume(made(), optimizer)
        assert_identical(snapshot(train(resumed, 2, start)), snapshot(train(optimizer, 2, start)))
    assert snapshot(optimizer)[0]["left"].dtype == torch.promote_types(dtype, torch.float32)


def test_a_size_that_is_changed_or_negative_is_refused(crossing):
    with pytest.raises(ValueError, match=r"state 'thin' of parameter 0 would have sizes \(3.0, -1.0\)"):
        train(crossing.cls(make_params([(3, 5)]), width=-1), 1)
    optimizer = train(crossing.cls(make_params([(3, 5)])), 1)
    saved, optimizer.param_groups[0]["width"] = optimizer.state_dict(), 4
    with pytest.raises(ValueError, match="change of width from 2 to 4 would give the state of parameter 0 another"):
        train(optimizer, 1)
    saved["param_groups"][0]["width"] = 4
    with pytest.raises(ValueError, match=r"state 'thin' of parameter 0 has shape \(3, 2\), where \(3, 4\) is needed"):
        optimizer.load_state_dict(saved)


def result_of(lines, grad):
    body = "".join(f"        {line}\n" for line in lines)
    spec = spec_from_text(f"optimizer One:\n    require param.ndim >= 2\n    update:\n{body}")
    param = torch.zeros_like(grad)
    param.grad = grad
    spec.cls([param], foreach=True).step()
    np.testing.assert_allclose(
        interpret.step(spec.program, 0 * grad.numpy(), grad.numpy(), {}, {})[0], param, atol=1e-12
    )
    return param


@pytest.mark.parametrize("shape", [(2, 3, 5), (5, 3)])
def test_the_factors_make_up_the_matrix(shape):
    grad = random(shape, 0).cpu()
    lines = [
        "u, values, v = svd(grad)",
        "q, r = qr(grad)",
        "squares, vectors = eigh(grad @ grad.T)",
        "param = (u * values) @ v.T + q @ r + (vectors * squares) @ vectors.T @ grad",
    ]
    torch.testing.assert_close(result_of(lines, grad), 2 * grad + grad @ grad.mT @ grad)


def test_first_columns_and_sort_take_the_largest_first():
    grad = random((4, 6), 0).cpu()
    u, values, vh = torch.linalg.svd(grad, full_matrices=False)
    lines = ["u, _values, _v = svd(grad)", "top = first_columns(u, 2)", "param = top @ top.T @ grad"]
    torch.testing.assert_close(result_of(lines, grad), (u[:, :2] * values[:2]) @ vh[:2])
    lines = ["param = sort(sort(grad, by=sum(grad, axis=-2)), by=sum(grad, axis=-1).T, axis=-2)"]
    rows, columns = (grad.sum(axis).argsort(descending=True) for axis in (1, 0))
    assert torch.equal(result_of(lines, grad), grad[rows][:, columns])


def test_a_reduction_is_of_the_whole_tensor_outside_a_routine_unless_it_names_both_axes():
    grad = random((2, 3, 3), 0).cpu()
    gram = grad @ grad.mT
    found = result_of(["param = grad * norm(grad @ grad.T) + norm(grad @ grad.T, axis=(-2, -1))"], grad)
    torch.testing.assert_close(found, grad * gram.norm() + gram.norm(dim=(1, 2), keepdim=True))


def test_a_routine_may_read_a_name_under_the_condition_that_assigned_it():
    text = """
def turned(x):
    if x.shape[-2] > x.shape[-1]:
        small = x.T @ x
    else:
        unused = 1
    if x.shape[-1] < x.shape[-2]:
        x = x @ small
    return x

optimizer Turned:
    require param.ndim == 2
    update:
        param = turned(grad)
"""
    spec = spec_from_text(text)
    Oracle(spec, spec.cls(make_params([(3, 2), (2, 3)]), foreach=True)).follow(1)
    with pytest.raises(optdsl.SpecError, match="for some shapes, 'small' has no value here"):
        optdsl.loads(text.replace("x.shape[-1] < x.shape[-2]", "x.shape[-1] <= x.shape[-2]"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = x @ x.T", [True]),
        ("y = x.T @ x; y = x @ (y @ y) @ x.T", [True, False, False, True]),
        ("g = x @ x.T; y = g @ (2 * g + eye(x.shape[-2])) + 3 * g", [True, True]),
        ("g = x @ x.T; y = g @ (g + 1)", [True, False]),
        ("g = x @ x.T; y = g @ (g * g)", [True, False]),
        ("g = x @ x.T; z = tanh(x); y = g @ (z @ z.T)", [True, False, True]),
        ("g = x @ x.T; y = g; for _ in range(3): y = y @ g", [True, True]),
        ("g = x @ x.T; y = g; for _ in range(3): y = tanh(y @ g)", [True, False]),
        ("y = eye(x.shape[-2]); for _ in range(3): x = tanh(x); y = y @ (x @ x.T)", [False, True]),
    ],
)
def test_only_products_that_are_surely_symmetric_are_marked(body, expected):
    before, _, loop = body.partition("; for _ in range(3): ")
    lines = [*before.split("; "), *(["for _ in range(3):", *(f"    {x}" for x in loop.split("; "))] if loop else [])]
    function = "def f(x):\n" + "".join(f"    {line}\n" for line in lines) + "    return sum(y, axis=-1)\n"
    program = spec_from_text(
        f"{function}optimizer One:\n    require param.ndim == 2\n    update:\n        param -= f(grad)\n"
    ).program
    nodes = (node for each in with_loops(lower(program).variants[0].body) for node in walk(each.value))
    assert [node.is_symmetric for node in nodes if isinstance(node, Matrix) and "product" in node.name] == expected


@pytest.mark.parametrize("name", ["eigh", "qr", "svd", "order"])
def test_the_interpreter_follows_a_decomposition_only_if_it_is_right(name, monkeypatch):
    x = random((1, 1, 1 if name == "order" else 4, 4), 0).cpu()
    x = x @ x.mT if name == "eigh" else x
    for own, ours in zip(decompose(name, x[0, 0].numpy()), decompositions.decompose(name, x), strict=True):
        np.testing.assert_allclose(ours[0, 0], own, atol=1e-12)
    real = decompositions.decompose
    monkeypatch.setattr(decompositions, "decompose", lambda *given: [each.flip(-1) for each in real(*given)])
    with (choices := Choices()).recording():
        decompositions.decompose(name, x)
    np.testing.assert_array_equal(choices(name, x[0, 0].numpy())[0], decompose(name, x[0, 0].numpy())[0])


@pytest.mark.parametrize("shape", [(37, 37), (50, 21), (21, 50)])
@pytest.mark.parametrize("rank", [0, 3, 50])
def test_qr_in_panels(shape, rank, monkeypatch):
    x = (random((1, 1, shape[0], rank), 0) @ random((rank, shape[1]), 1)).cpu()
    [whole] = decompositions.qr(x)
    monkeypatch.setattr(decompositions, "_LARGE", 1)
    monkeypatch.setattr(decompositions, "_PANEL_WIDTHS", (16, 5))
    [q] = decompositions.qr(x)
    torch.testing.assert_close(q[..., :rank], whole[..., :rank])
    torch.testing.assert_close((q.mT @ q)[0, 0], torch.eye(min(shape), dtype=x.dtype))
    torch.testing.assert_close(q @ (q.mT @ x).triu(), x)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_qr_keeps_its_dtype_whatever_the_default(requires_grad, monkeypatch):
    x = random((1, 1, 9, 7), 0).float().cpu().requires_grad_(requires_grad)
    monkeypatch.setattr(decompositions, "_LARGE", 1)
    [expected] = decompositions.qr(x)
    torch.set_default_dtype(torch.float64)
    try:
        [found] = decompositions.qr(x)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("size", [30, 300, 430])
def test_a_gram_matrix_is_added_in_place_to_a_state_that_is_not_symmetric(size):
    base, x = random((1, 2, size, size), 0).cpu(), random((1, 2, size, 8), 1).cpu()
    expected = 0.5 * base + 2 * x @ x.mT
    assert matrices.add_gram_(base, x, x.mT, 0.5, 2.0) is base
    torch.testing.assert_close(base, expected)

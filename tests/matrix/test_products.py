"""Products on each kind of CPU. A test pretends that 16-bit instructions exist, and torch then emulates them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optdsl.runtime import matrices
from tests.support.catalogue import spec_from_text
from tests.support.oracle import Oracle, make_params, random, set_grads

HALVES = (torch.bfloat16, torch.float16)


@pytest.fixture
def native(monkeypatch):
    """Sets the native dtypes, and lets small matrices take the way of large ones."""
    monkeypatch.setattr(matrices, "_LARGE_PRODUCT", 1 << 16)
    monkeypatch.setattr(matrices, "_BANDS", (32, 8))
    monkeypatch.setattr(matrices, "_BANDS_IN_16_BITS", (32, 4))
    return lambda *dtypes: monkeypatch.setattr(matrices, "_native_dtypes", lambda: frozenset(dtypes))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.seen.append((function.overloadpacket.__name__, args))
        return function(*args, **kwargs or {})

    def of(self, *names):
        return [args for name, args in self.seen if name in names]


def whole_numbers(shape, dtype, by_columns):
    """Their sums of products are exact in float32, so a result that is rounded once has only one right value."""
    x = random(shape, 0).cpu().mul(3).round().to(dtype)
    return x.mT.contiguous().mT if by_columns else x


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("shape", [(2, 2, 101, 70), (1, 1, 101, 9), (3, 1, 5, 7)])
def test_a_product_is_rounded_once_however_it_is_cut(shape, by_columns, is_native, dtype, native):
    native(*HALVES * is_native)
    x = whole_numbers(shape, dtype, by_columns)
    exact = x.double() @ x.double().mT
    gram = matrices.product(x, x.mT, symmetric=True)
    assert torch.equal(gram, exact.to(dtype))
    found = matrices.add_product(gram.mT if by_columns else gram, x, x.mT, beta=0.5, alpha=2.0, symmetric=True)
    assert torch.equal(found, (0.5 * gram.double() + 2 * exact).to(dtype))
    mixing = whole_numbers(gram.shape, dtype, by_columns=False)
    found = matrices.add_product(x, mixing, x, beta=3.0)
    assert torch.equal(found, (3 * x.double() + mixing.double() @ x.double()).to(dtype))
    assert found.mT.is_contiguous() == by_columns


@pytest.mark.parametrize("by_columns", [False, True])
def test_native_bands_are_multiplied_where_they_lie(by_columns, native):
    native(torch.bfloat16)
    x = whole_numbers((1, 2, 96, 64), torch.bfloat16, by_columns)
    with Calls() as calls:
        matrices.product(x, x.mT, symmetric=True)
    assert not calls.of("bmm", "clone", "_to_copy")
    assert sum(len(left) * right.shape[1] for left, right in calls.of("mm")) == 2 * (96 * 96 * 2 // 3)
    assert sum(target.numel() for target, _ in calls.of("copy_")) == 2 * (96 * 96 // 3)


@pytest.mark.parametrize("count", [1, 50])
def test_small_native_matrices_take_one_call_with_the_strides_that_onednn_takes(count, native):
    native(torch.bfloat16)
    x = whole_numbers((count, 1, 8, 24), torch.bfloat16, by_columns=False)
    with Calls() as calls:
        matrices.product(x, x.mT, symmetric=True)
    [(left, right)] = calls.of("bmm", "mm")
    assert (left.stride(), right.stride()) == ((192, 24, 1), (192, 1, 24))


def test_a_native_product_is_differentiable(native):
    native(torch.bfloat16)
    x = whole_numbers((1, 1, 96, 64), torch.bfloat16, by_columns=False).requires_grad_()
    [found] = torch.autograd.grad(matrices.product(x, x.mT, symmetric=True).sum(), x)
    assert torch.equal(found, 2 * x.sum(-2, keepdim=True).expand_as(x))


def test_nothing_is_native_while_onednn_is_disabled(native):
    native(torch.bfloat16)
    assert matrices.prefers_bfloat16(torch.device("cpu"))
    assert not matrices.prefers_bfloat16(torch.device("cuda"))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert not matrices.multiplies_quickly(torch.bfloat16)


CHOOSING = """
def shaped(x):
    if param.prefers_bfloat16:
        return x @ x.T @ x
    return 2 * x


optimizer Choosing:
    require param.ndim == 2

    update:
        param -= shaped(grad)
"""


@pytest.mark.parametrize("prefers", [False, True])
def test_a_routine_and_the_interpreter_know_what_the_processor_prefers(prefers, native):
    native(*[torch.bfloat16] * prefers)
    spec, [param] = spec_from_text(CHOOSING), make_params([(3, 4)])
    optimizer = spec.cls([param], foreach=True)
    oracle, before = Oracle(spec, optimizer), param.detach().clone()
    set_grads([param], 0)
    oracle.step()
    oracle.check()
    grad = param.grad
    torch.testing.assert_close(before - param, grad @ grad.T @ grad if prefers and param.is_cpu else 2 * grad)


NAMESAKES = {
    "option": ("option prefers_bfloat16: float = 3", ""),
    "state": ("state prefers_bfloat16 = full(param, 1)", "prefers_bfloat16 += 2"),
    "value": ("", "prefers_bfloat16 = 3"),
}


@pytest.mark.parametrize("kind", NAMESAKES)
def test_a_spec_may_have_its_own_prefers_bfloat16(kind, native):
    native(torch.bfloat16)
    declaration, statement = NAMESAKES[kind]
    text = CHOOSING.replace("    update:", f"    {declaration}\n    update:\n        {statement}")
    spec = spec_from_text(text.replace("-= shaped", "-= prefers_bfloat16 * shaped"))
    param = torch.zeros(3, 4, dtype=torch.float64)
    param.grad = grad = random((3, 4), 0).cpu()
    spec.cls([param], foreach=True).step()
    torch.testing.assert_close(param, -3 * grad @ grad.T @ grad)

"""Operators keep IEEE's special cases, and 16-bit stores round as the other back ends do."""

import itertools
import math

import numpy as np
import pytest
import torch

from optdsl import interpret
from tests.support.oracle import as_array, assert_identical, random, snapshot
from tests.triton.support import each_device, local_spec, quiet_spec

pytestmark = each_device

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.0, 3.0, -3.0, 0.375, -2.5, 2**-13, 11.25, math.inf, -math.inf, math.nan]
EXACT = {"negated", "magnitude", "signed", "root", "floored", "quotient", "least", "most", "ends", "order"}

COPIES = """
optimizer Copies:
    state first = zeros(param)
    state second = zeros(param)
    update:
        first = grad
        second = grad
        param = grad
"""


def stepped(spec, x, y, device, backend="triton", **options):
    param = x.to(device, copy=True)
    param.grad_dtype = y.dtype
    param.grad = y.to(device)
    optimizer = spec.cls([param], backend=backend, **options)
    optimizer.step()
    return optimizer, optimizer.state[param]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_operators(dtype, device):
    spec = local_spec("operators")
    x, y = torch.tensor(list(itertools.product(SPECIAL, repeat=2)), dtype=dtype).T.contiguous()
    _, state = stepped(spec, x, y, device)
    _, expected = interpret.step(spec.program, as_array(x), as_array(y), {}, {})
    for name in expected.keys() - {"step"}:
        actual, wanted = as_array(state[name]), as_array(torch.from_numpy(expected[name]).to(dtype))
        tolerance = 0 if name in EXACT else 8 * torch.finfo(dtype).eps
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, err_msg=name)
        # Which of two zeros is the lesser is left open.
        zeros = (wanted == 0) & (name not in ("least", "most"))
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(wanted[zeros]), err_msg=name)


def test_subnormals_are_not_flushed(device):
    x = torch.tensor([1e-40, -1e-40, 3e-45])
    _, state = stepped(local_spec("operators"), x, torch.full((3,), 2.0), device)
    for name, expected in {"root": x.sqrt(), "quotient": x / 2, "floored": x.floor()}.items():
        assert_identical(state[name].cpu(), expected)


@pytest.mark.parametrize("step", [7, 10**6, 2**24 + 1])
def test_a_power_of_the_step_is_float64(step, device):
    optimizer, state = stepped(local_spec("scalars"), torch.zeros(2), torch.zeros(2), device)
    state["step"].fill_(step - 1)
    optimizer.step()
    assert state["step"].item() == step
    assert state["decayed"].item() == pytest.approx(0.99999**step, rel=1e-14, abs=0)


def awkward_floats():
    """Ties, their neighbours, the edges of both 16-bit ranges, and NaNs whose payload could carry."""
    words = [0x3F808000, 0x3F818000, 0x3F807FFF, 0x3F808001, 0x7F7FFFFF, 0x00008000, 0x00018000, 0x7FFFFFFF, -1]
    edges = torch.tensor([*SPECIAL, 65519.0, 65520.0, 3e-8, 1 + 2**-11, 1e-40])
    ordinary = random((5000,), 0, torch.float32).cpu()
    return torch.cat([torch.tensor(words, dtype=torch.int32).view(torch.float32), edges, ordinary])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_to_nearest(dtype, device):
    values = awkward_floats()
    start = torch.zeros_like(values, dtype=dtype)
    optimizer, _ = stepped(quiet_spec(COPIES), start, values, device, rounding="nearest")
    assert_identical(snapshot(optimizer)[0]["param"], values.to(dtype))


def test_every_bfloat16_is_loaded_exactly(device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    _, state = stepped(quiet_spec(COPIES), torch.zeros(2**16), values, device)
    assert_identical(state["first"].cpu(), values.float())


@pytest.mark.quick(shape=[(503, 10)])
@pytest.mark.parametrize("rule", ["first = grad", "first = grad + 0 * amax(param * 0 + 1 > 2, axis=-1)"])
@pytest.mark.parametrize("shape", [(10, 503), (503, 10), (503, 2, 5)])
def test_stochastic_bits_are_those_of_the_reference(rule, shape, device):
    text = COPIES.replace("first = grad", rule).replace("    update:", "    require param.ndim >= 2\n    update:")
    spec, values = quiet_spec(text), awkward_floats().view(shape)
    start = torch.zeros(shape, dtype=torch.bfloat16)
    ours, _ = stepped(spec, start, values, device, rounding_seed=2**40 + 3)
    reference, _ = stepped(spec, start, values, "cpu", "single", rounding_seed=2**40 + 3)
    for step in (2, 2**32 + 5):
        for optimizer in (ours, reference):
            next(iter(optimizer.state.values()))["step"].fill_(step - 1)
            optimizer.step()
        assert_identical(snapshot(ours), snapshot(reference))

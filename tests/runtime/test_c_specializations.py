"""The C kernels are specialized for each tensor's shape, and every specialization gives the right values."""

import pytest
import torch

from optdsl.optim import SGD, Adafactor
from optdsl.runtime.backends.c import backend as c
from tests.support.oracle import Oracle, assert_identical, make_params, snapshot, train
from tests.triton.support import local_spec

# More than one block of each, and the last is short.
QUICK = {"1x1": [(1100, 1, 1)], "3x3": [(12, 11, 3, 3)], "wide": [(130, 4101), (2, 3, 256), (1, 70001)]}
OTHER_SIZES = [(1, 7), (7, 1), (2, 2), (4, 4), (5, 5), (3, 8), (2, 12), (16, 16), (1, 256), (256, 1)]
SHAPES = [
    *(pytest.param(shapes, id=name) for name, shapes in QUICK.items()),
    *(pytest.param([(300, *size)], id="x".join(map(str, size)), marks=pytest.mark.slow) for size in OTHER_SIZES),
]


@pytest.fixture
def built(monkeypatch):
    """Gives even small tensors a library for their exact size, and lists the specializations that are chosen."""
    chosen, specialization_of = set(), c.specialization_of
    monkeypatch.setattr(c, "WORTH_A_BUILD", 1)
    monkeypatch.setattr(c, "specialization_of", lambda *tensor: chosen.add(each := specialization_of(*tensor)) or each)
    return chosen


@pytest.mark.parametrize("shapes", SHAPES)
def test_every_reduction(shapes, built):
    spec = local_spec("reductions")
    Oracle(spec, spec.cls(make_params(shapes), num_warps=True, backend="c")).follow(3, resync=True)
    rows, columns = shapes[0][-2:]
    assert built == {
        c.Specialization(wide=True) if rows * columns > c.SMALL_MATRIX else c.Specialization(True, False, rows, columns)
    }


@pytest.mark.parametrize("shapes", SHAPES)
def test_a_nan_stays_in_its_own_row_and_column(shapes, built):
    """Short runs are copied past their end, into the next row or matrix."""
    (param,) = make_params(shapes[:1], torch.float32)
    param.grad = torch.ones_like(param)
    param.grad.view(-1)[param.numel() // 2] = torch.nan
    optimizer = Adafactor([param], backend="c")
    optimizer.step()
    for name, axis in (("row_var", -1), ("col_var", -2)):
        assert_identical(optimizer.state[param][name], param.grad.mean(axis, keepdim=True))


def test_other_tensors_in_the_step_change_no_bit():
    def first_of(shapes):
        return snapshot(train(Adafactor(make_params(shapes, torch.float32), backend="c"), 2))[0]

    assert_identical(first_of([(50, 3, 3), (8000, 3, 3)]), first_of([(50, 3, 3)]))


def test_short_rows_of_every_width_in_float32():
    """They are summed eight at a time, by reads that run into the next row."""
    params = make_params([(21, width) for width in (*range(2, 42), 127, 128)], torch.float32)
    for param in params:
        param.grad = torch.arange(float(param.numel())).remainder(7).view_as(param)
        param.grad[10, 0] = torch.nan
    optimizer = Adafactor(params, backend="c")
    optimizer.step()
    for param in params:
        assert_identical(optimizer.state[param]["row_var"], param.grad.square().sum(-1, keepdim=True) / param.shape[1])


@pytest.mark.parametrize("size", [1, 2, 127, 1025, 1026])
@pytest.mark.parametrize("start", [1, 2])
def test_pairs_of_bfloat16_leave_their_neighbours_alone(size, start):
    def stepped(backend):
        (memory,) = make_params([(size + 4,)], torch.bfloat16)
        param = memory.detach()[start : start + size]
        param.grad = torch.linspace(1, 2, size + 1).bfloat16()[1:]
        SGD([param], lr=2**-9, backend=backend).step()
        return memory

    assert_identical(stepped("c"), stepped("single"))

"""The C kernels are specialized for each tensor's shape, and every specialization gives the right values."""

import pytest
import torch

from optdsl.optim import Adafactor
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

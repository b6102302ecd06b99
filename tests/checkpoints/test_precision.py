"""A checkpoint loses no precision in loading, unless the user has chosen a narrower format."""

import bitsandbytes
import pytest
import torch

from optdsl.optim import AdamW
from tests.support.oracle import assert_identical, make_params, resume, snapshot, train

SHAPES = [(6, 7), (5,)]


def new(dtype=torch.bfloat16, **options):
    return AdamW(make_params(SHAPES, dtype), backend="single", **options)


def in_full(optimizer):
    return list(optimizer.float32_weights().values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_extra_bits_are_kept_by_default(dtype):
    source = train(new(dtype, exact_weights=True), 3)
    target = resume(new(dtype), resume(new(dtype), source))
    assert_identical(in_full(train(target, 3, 3)), in_full(train(source, 3, 3)))


@pytest.mark.parametrize("options", [{"exact_weights": False}, {"differentiable": True}], ids=str)
def test_extra_bits_are_dropped_if_the_user_has_said_so(options):
    target = resume(new(**options), train(new(exact_weights=True), 3))
    assert [sorted(state) for state in target.state.values()] == [["exp_avg", "exp_avg_sq", "step"]] * 2
    assert not target.param_groups[0]["exact_weights"]


@pytest.mark.parametrize("name", ["AdamW32bit", "AdamW8bit"])
def test_the_float32_moments_of_bitsandbytes_are_kept(name):
    theirs = train(getattr(bitsandbytes.optim, name)(make_params([(64, 70)], torch.bfloat16)), 2)
    ours, wide = (
        resume(AdamW(make_params([(64, 70)], torch.bfloat16), state_dtype=each), theirs) for each in (None, "float32")
    )
    assert_identical(snapshot(ours), snapshot(wide))
    if name == "AdamW32bit":
        assert_identical(snapshot(ours)[0]["exp_avg_sq"], snapshot(theirs)[0]["state2"])

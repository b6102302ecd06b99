"""What torch's class accepts and handles sensibly, ours accepts, with the same result."""

import copy
import inspect
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optdsl import optim
from tests.support.oracle import make_params, params_of, train_beside_torch

NAMES = [name for name in optim.__all__ if hasattr(torch.optim, name) and hasattr(getattr(optim, name), "rule")]
CHOOSERS = ("foreach", "fused", "capturable", "differentiable")


def values_for(key, default):
    if key == "adjust_lr_fn":
        return st.sampled_from([None, "original", "match_rms_adamw"])
    if key == "ns_steps":
        return st.sampled_from([0, 1, np.int64(3)])
    if isinstance(default, bool):
        return st.sampled_from([False, True, None, 0, 1, np.True_])
    if isinstance(default, tuple):
        members = st.tuples(*(values_for(key, each) for each in default))
        return st.one_of(members, members.map(list))
    numbers = st.sampled_from([default or 0.0, default or 0.0, 0.0, 0.25, 0.5, 1.0, 2.0, -0.25])
    spellings = st.sampled_from([float, float, np.float64, np.array, lambda x: int(x) if x % 1 == 0 else x])
    return st.builds(lambda spell, number: spell(float(number)), spellings, numbers)


def options_for(name):
    parameters = inspect.signature(getattr(torch.optim, name)).parameters
    values = {
        key: values_for(key, each.default) for key, each in parameters.items() if key not in ("params", *CHOOSERS)
    }
    keys = st.lists(st.sampled_from(sorted(values)), max_size=3, unique=True)
    return keys.flatmap(lambda chosen: st.fixed_dictionaries({key: values[key] for key in chosen}))


def has_no_meaning(name, group):
    """torch checks nothing in a group. We refuse these there, as its constructors do."""
    betas, (shrink, grow) = group.get("betas", [0]), group.get("etas", (0.5, 1.2))
    decays = [*betas, group.get("rho", 0)]
    in_range = 0 <= min(decays) <= max(decays) <= 1 and 0 < shrink < 1 <= grow and group.get("beta2_decay", 0) <= 0
    # These never gather any weight. And torch ignores a group's own first value for Adagrad.
    in_range &= not (name in ("RAdam", "SparseAdam") and 1 in betas) and "initial_accumulator_value" not in group
    return not in_range or min(each or 0 for each in np.ravel(group.get("eps", 0))) < 0


def run(cls, arguments, groups, **more):
    arguments, groups = copy.deepcopy((arguments, groups))
    params = make_params([(3, 4), (2, 5)])
    first, second = ({"params": [param], **group} for param, group in zip(params, groups, strict=True))
    optimizer = cls([first], **arguments, **more)
    optimizer.add_param_group(second)
    return params_of(train_beside_torch(optimizer, 4))


@pytest.mark.quick(name=["Adafactor", "AdamW"])
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=6 * settings().max_examples)
@given(data=st.data())
def test_arguments_and_groups(name, data):
    arguments, *groups = (data.draw(options_for(name)) for _ in range(3))
    groups = [{} if has_no_meaning(name, group) else group for group in groups]
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = run(getattr(torch.optim, name), arguments, groups)
        except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError):
            return
    if not all(each.isfinite().all() and each.abs().max() < 1e4 for each in expected):
        return
    actual = run(getattr(optim, name), arguments, groups, foreach=True)
    # torch keeps some scalars in float32, and Muon iterates in bfloat16.
    tolerance = 0.05 if name == "Muon" else 1e-5
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)

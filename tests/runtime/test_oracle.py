"""The oracle that judges the back ends fails a planted fault, in each dtype and format."""

import pytest
import torch

from optdsl.optim import SGD
from optdsl.tools.comparison import first_difference
from optdsl.tools.oracle import TOLERANCE
from optdsl.tools.runs import Trial
from optdsl.wrappers import SAM
from tests.support.catalogue import BY_STEM, spec_of
from tests.support.oracle import Oracle, make_params, params_of, set_grads

FORMATS = {
    "float64": (torch.float64, {}),
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "float16": (torch.float16, {}),
    "bfloat16 to nearest": (torch.bfloat16, {"rounding": "nearest"}),
    "float16 to nearest": (torch.float16, {"rounding": "nearest"}),
    "8-bit state": (torch.float32, {"state_dtype": torch.int8}),
    "bfloat16 and 8-bit state": (torch.bfloat16, {"state_dtype": torch.int8}),
    "exact bfloat16": (torch.bfloat16, {"exact_weights": True}),
    "exact float16": (torch.float16, {"exact_weights": True}),
}

each_format = pytest.mark.parametrize("format_name", FORMATS)
each_factor = pytest.mark.parametrize("factor", [0, 0.5, 2])


def oracle_for(format_name, shape, lr, spec=BY_STEM["adamw"]):
    dtype, options = FORMATS[format_name]
    return Oracle(spec, spec.cls(make_params([shape], dtype), lr=lr, foreach=True, **options))


def plant(optimizer, factor, method="step", option="lr"):
    """From now on that call moves the weights `factor` times as far as the groups say."""
    right, [group] = getattr(optimizer, method), optimizer.param_groups

    def wrong():
        value, group[option] = group[option], factor * group[option]
        right()
        group[option] = value

    setattr(optimizer, method, wrong)


@each_format
@each_factor
@pytest.mark.parametrize(("shape", "lr"), [((), 0.05), ((5, 19), 1e-3), ((64, 70), 1e-5)], ids=str)
def test_a_wrong_update_fails_even_if_it_is_below_the_last_place(format_name, factor, shape, lr):
    oracle = oracle_for(format_name, shape, lr)
    oracle.follow(1)
    plant(oracle.optimizer, factor)
    with pytest.raises(AssertionError, match=r"^parameter 0"):
        oracle.follow(1)


@each_format
def test_one_weight_that_stays_behind_fails(format_name):
    oracle = oracle_for(format_name, (64, 70), 1e-3)
    [param] = params_of(oracle.optimizer)
    before = param.detach().clone()
    oracle.follow(1)
    moved = tuple((param != before).nonzero()[0])
    param.data[moved] = before[moved]
    with pytest.raises(AssertionError, match=r"^parameter 0.*: 1 of 4480 are wrong"):
        oracle.check()


@each_format
@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
def test_a_state_that_is_slightly_wrong_fails(format_name, key):
    oracle = oracle_for(format_name, (64, 70), 1e-3)
    oracle.follow(2)
    state = oracle.optimizer.state[params_of(oracle.optimizer)[0]][key]
    state.mul_(1.02)
    with pytest.raises(AssertionError, match=f"^'{key}'"):
        oracle.check()


@each_format
@each_factor
def test_a_wrong_method_fails(format_name, factor):
    oracle = oracle_for(format_name, (64, 70), 1e-3, spec_of(SAM[SGD]))
    set_grads(params_of(oracle.optimizer), 0)
    for call in ("first_step", "restore"):
        oracle.call(call)
        oracle.check()
    plant(oracle.optimizer, factor, "first_step", "sam_rho")
    oracle.call("first_step")
    with pytest.raises(AssertionError, match=r"^parameter 0"):
        oracle.check()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("factor", [0, 0.5, 1, 2])
def test_verify_judges_a_small_update(dtype, factor):
    oracle = oracle_for(str(dtype).removeprefix("torch."), (5, 19), 1e-5)
    plant(oracle.optimizer, factor)
    fault = first_difference(oracle, set_grads, Trial(steps=2), TOLERANCE[dtype])
    assert fault is None if factor == 1 else fault.startswith("step 1, the parameter itself")

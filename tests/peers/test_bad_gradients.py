"""A NaN or an infinity spoils at most its own parameter, under rules whose parameters share state."""

import pytest
import torch

from optdsl import optim
from tests.support.catalogue import SPECS
from tests.support.oracle import make_params, random

SHARING = [spec for spec in SPECS if spec.cls.rule.shared or spec.cls.rule.measures]
RATES = {"SGDScheduleFree": 0.3, "AdamWScheduleFree": 0.1, "RAdamScheduleFree": 0.5}
# Under its limiter, d would need all 80 steps just to grow from 1e-6 to 1.
UNLIMITED = {"ProdigyPlusScheduleFree": {"d_limiter": False}}


def errors_after(cls, spoil, bad_step, steps=80, **options):
    """The distance of the sound parameter from its target, at each step. The spoilt one is much the larger."""
    large, small = params = make_params([(50, 40), (9,)], torch.float32)
    optimizer, errors = cls(params, **options), []
    for step in range(steps):
        for param in params:
            param.grad = param.detach() - random(param.shape, 7, torch.float32)
        if step == bad_step:
            spoil(large.grad)
        errors.append(small.grad.norm().item())
        optimizer.step()
    assert all(float(optimizer.param_groups[0][each.name]) < torch.inf for each in optimizer.rule.shared)
    return errors


SPOILERS = {
    "one NaN": lambda grad: grad[3, 4].fill_(torch.nan),
    "one infinity": lambda grad: grad[3, 4].fill_(-torch.inf),
    "all NaN": lambda grad: grad.fill_(torch.nan),
}


@pytest.mark.parametrize(("spoiler", "bad_step"), [("one NaN", 0), ("one infinity", 8), ("all NaN", 0), ("all NaN", 8)])
@pytest.mark.parametrize("spec", SHARING, ids=repr)
def test_the_other_parameters_go_on_learning(spec, spoiler, bad_step):
    options = {"lr": RATES.get(spec.program.name, 1.0), "backend": "single"} | UNLIMITED.get(spec.program.name, {})
    errors = errors_after(spec.cls, SPOILERS[spoiler], bad_step, **options)
    assert errors[-1] < 0.2 * errors[0]


@pytest.mark.parametrize("backend", [pytest.param("c", marks=pytest.mark.slow), "foreach"])
@pytest.mark.parametrize("cls", [optim.Prodigy, optim.DAdaptAdam])
def test_losing_a_large_parameter_does_not_inflate_the_step(cls, backend):
    """The L2 penalty keeps its gradient NaN from then on."""
    options = {"weight_decay": 1e-3, "decouple": False, "backend": backend}
    errors = errors_after(cls, SPOILERS["all NaN"], 25, **options)
    assert max(errors[25:]) < 1.5 * errors[0] and errors[-1] < 0.2 * errors[0]

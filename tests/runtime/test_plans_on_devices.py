"""On stand-ins for a GPU and for MPS, where scalars may lie on either side, a step is planned only once."""

from unittest import mock

import pytest
import torch

from optdsl.runtime.plan.planner import Arrangement
from tests.support.lives import RULES, rule_named
from tests.support.oracle import make_params, params_of, set_grads
from tests.support.pretend import PretendDevice


def plans_in_the_fourth_step(name, kind, change=lambda optimizer, step: None):
    spec = rule_named(name)
    with PretendDevice(kind) as pretend:
        params = make_params(spec.shapes([(6, 6), (6, 6), (5,)]), torch.bfloat16, pretend.device)
        optimizer = spec.cls(params, **spec.busy_options, exact_weights=True, max_grad_norm=1.0)
        for step in range(4):
            set_grads(params, step)
            change(optimizer, step)
            with mock.patch.object(Arrangement, "__init__", autospec=True, side_effect=Arrangement.__init__) as made:
                for method in (*spec.program.probe, "step"):
                    getattr(optimizer, method)()
    return made.call_count


@pytest.mark.quick(name=["soap", "prodigy", "SAM[AdamW]"])
@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("name", RULES)
def test_a_clipped_step_is_not_planned_again(name, kind):
    assert plans_in_the_fourth_step(name, kind) == 0


def test_a_gradient_that_comes_and_goes_needs_no_plan():
    def change(optimizer, step):
        if step % 2:
            params_of(optimizer)[0].grad = None

    assert plans_in_the_fourth_step("EMA[AdamW]", "cuda", change) == 0


def test_a_new_plan_is_noticed():
    def change(optimizer, step):
        optimizer.param_groups[0]["backend"] = "single" if step % 2 else "foreach"

    assert plans_in_the_fourth_step("soap", "cuda", change) > 0

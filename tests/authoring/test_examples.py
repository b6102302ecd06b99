"""The check in examples/finetune_t5.py tells right updates from wrong ones, and nanochat's recipe trains."""

from itertools import islice

import pytest
import torch

from examples.finetune_t5 import Float64Judge
from examples.nanochat import RULES, beside_adamw
from examples.tiny_lm import seeded_model, training
from optdsl.optim import Adafactor
from tests.support.oracle import make_params, set_grads


@pytest.mark.parametrize(("lr", "least", "most"), [(3e-4, 0, 1e-5), (3.003e-4, 5e-4, 2e-3), (0, 0.99, 1.01)])
def test_updates_are_judged_against_float64s(lr, least, most):
    params = make_params([(64, 48), (256,)], torch.float32, "cpu")
    optimizer, judge = Adafactor(params, lr=lr, foreach=True), Float64Judge(params, 3e-4)
    for step in range(3):
        set_grads(params, step)
        judge.remember()
        optimizer.step()
        assert least <= judge.error() <= most


@pytest.mark.quick(name=["nanochat's recipe"])
@pytest.mark.parametrize("name", RULES)
def test_a_rule_beside_adamw_trains_every_parameter(name):
    model, first = seeded_model(16, 1), seeded_model(16, 1)
    optimizer = beside_adamw(RULES[name], model, 0.02)
    losses = [loss for loss, _ in islice(training(model, optimizer, 4), 20)]
    assert losses[-1] < losses[0] - 0.5
    assert not any(map(torch.equal, model.parameters(), first.parameters()))
    assert sum(len(group["params"]) for group in optimizer.parts[0].param_groups) == 4

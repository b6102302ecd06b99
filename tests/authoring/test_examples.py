"""The check in examples/finetune_t5.py passes right updates, and fails wrong ones."""

import pytest
import torch

from examples.finetune_t5 import Float64Judge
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

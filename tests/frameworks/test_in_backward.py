"""Stepping during the backward pass."""

import warnings

import pytest
import torch

import optdsl
from optdsl.optim import Adafactor, AdamW
from optdsl.tools.timing import peak_bytes
from tests.support.device import QUICK_BACKENDS
from tests.support.oracle import assert_identical, params_of, random, snapshot


def model_and_loss(width, layers, dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, dtype=dtype) for _ in range(layers)))
    # The first layer is used twice, as a tied embedding is.
    return model, lambda step: model[0](model(random((2, width), step, dtype))).square().sum()


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("cls", [AdamW, Adafactor])
def test_it_gives_the_bits_of_an_ordinary_step(cls, backend):
    def run(in_backward):
        model, loss = model_and_loss(6, 3, torch.bfloat16)
        optimizer = cls([{"params": model[0].parameters()}, {"params": model[1:].parameters()}], backend=backend)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, cycle_momentum=cls is AdamW)
        if in_backward:
            optdsl.step_in_backward(optimizer)
        for step in range(4):
            loss(step).backward()
            if not in_backward:
                optimizer.step()
                optimizer.zero_grad()
            assert all(param.grad is None for param in params_of(optimizer))
            with warnings.catch_warnings(action="error"):
                schedule.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return snapshot(optimizer)

    assert_identical(run(True), run(False))


def test_it_holds_few_gradients_at_once_and_can_be_removed():
    model, loss = model_and_loss(256, 20, torch.float32)
    optimizer, size = Adafactor(model.parameters()), sum(param.nbytes for param in model.parameters())
    optimizer.preinitialize()
    with optdsl.step_in_backward(optimizer):
        assert peak_bytes(loss(0).backward, "cpu") < 0.25 * size
    assert peak_bytes(loss(1).backward, "cpu") > size
    assert all(state["step"] == 1 for state in optimizer.state.values())


def test_it_refuses_another_optimizer():
    with pytest.raises(TypeError, match="not SGD"):
        optdsl.step_in_backward(torch.optim.SGD([torch.ones(1)]))


@pytest.mark.parametrize("name", ["clip_grad_norm_", "clip_grad_value_"])
def test_clipping_that_would_find_no_gradients_is_refused(name):
    (model, loss), (other, other_loss) = (model_and_loss(6, 2, torch.float32) for _ in range(2))
    with optdsl.step_in_backward(AdamW(model.parameters(), foreach=True)):
        clip = getattr(torch.nn.utils, name)
        loss(0).backward(), other_loss(0).backward()
        with pytest.raises(RuntimeError, match="can't be clipped"):
            clip(model.parameters(), 0.01)
        clip(other.parameters(), 0.01)
    assert 0 < other[0].weight.grad.abs().max() <= 0.01


def test_a_scaled_loss_that_is_then_divided_is_refused():
    (model, loss), scaler = model_and_loss(6, 2, torch.float32), torch.amp.GradScaler("cpu")
    optimizer = AdamW(model.parameters(), foreach=True)
    with optdsl.step_in_backward(optimizer), pytest.raises(RuntimeError, match="GradScaler"):
        (scaler.scale(loss(0)) / 2).backward()
    assert not optimizer.state

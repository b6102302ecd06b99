"""`eval_weights()` with offloaded state, and the memory that it takes."""

import pytest
import torch

from optdsl.optim import AdamW, AdamWScheduleFree
from optdsl.wrappers import EMA
from tests.offload.support import FORMATS, build
from tests.support.averages import assert_foretells_eval
from tests.support.oracle import make_params, train


def trained(name, pretend, shapes, dtype, **options):
    optimizer = build(EMA[AdamW] if name == "EMA" else AdamWScheduleFree, pretend, shapes, dtype, **options)
    optimizer.train()
    return train(optimizer, 2)


@pytest.mark.parametrize("name", ["EMA", "Schedule-Free"])
def test_the_values_are_on_the_device_and_nothing_stays_pinned(name, pretend):
    optimizer = trained(name, pretend, [(16, 32), (5,)], torch.bfloat16, **FORMATS)
    pinned = pretend.memory.pinned
    assert all(value.device == param.device for param, value in optimizer.eval_weights().items())
    assert pretend.memory.pinned == pinned
    assert_foretells_eval(optimizer)


@pytest.mark.parametrize("options", [{}, {"ema_ramp": True}, {"ema_warmup": True}], ids=["constant", "ramp", "warm-up"])
def test_a_late_average_on_the_device_is_that_on_the_host_and_nothing_waits(options, pretend):
    options = {"lr": 0.1, "ema_decay": 0.5, "ema_start": 3, "backend": "foreach", **options}
    pair = [EMA[AdamW](make_params([(4, 3)], torch.float32, each), **options) for each in ("cpu", pretend.device)]
    for optimizer in pair:
        train(optimizer, 1).eval_weights()
    waits = len(pretend.waits)
    for optimizer in pair * 5:
        optimizer.step()
    [expected], [found] = (each.eval_weights().values() for each in pair)
    assert len(pretend.waits) == waits
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.parametrize(("name", "copies"), [("EMA", 2), ("Schedule-Free", 1)])
def test_it_copies_only_what_eval_writes(name, copies, pretend):
    """EMA's `eval()` writes a backup beside the weights. The rest of the bound is one tensor's temporaries."""
    optimizer = trained(name, pretend, [(32, 32)] * 16, torch.float32, offload=False, backend="single")
    with pretend.memory.measuring() as usage:
        optimizer.eval_weights()
    assert copies <= usage.peak / (16 * 32 * 32 * 4) < copies + 0.5

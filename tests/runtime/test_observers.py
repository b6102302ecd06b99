"""A step goes round torch's wrapper only while nothing would notice."""

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from optdsl.optim import SGD
from tests.support.oracle import make_params, train


def test_global_hooks_that_come_and_go_are_run():
    optimizer, calls = train(SGD(make_params([(2,)])), 1), []
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda *_, name=register.__name__: calls.append(name)):
            optimizer.step()
        optimizer.step()
    assert calls == ["register_optimizer_step_pre_hook", "register_optimizer_step_post_hook"]


def test_the_profiler_sees_the_step():
    optimizer = train(SGD(make_params([(2,)])), 1)
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in {each.name for each in profile.events()}

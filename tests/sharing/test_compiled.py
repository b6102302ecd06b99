"""Clipping, shared state and wrappers under `torch.compile`."""

import pytest
import torch

from optdsl.optim import AdamW, AdamWScheduleFree, Prodigy
from optdsl.wrappers import EMA, SAM
from tests.support.oracle import assert_identical, make_params, params_of, set_grads, snapshot


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["AdamW", "Prodigy", "EMA", "SAM"])
def test_a_step_is_one_graph(name):
    cls = {"AdamW": AdamW, "Prodigy": Prodigy, "EMA": EMA[AdamWScheduleFree], "SAM": SAM[AdamW]}[name]
    compiled, eager = (cls(make_params([(3, 4), (5,)], torch.float32), max_grad_norm=1) for _ in range(2))
    steps = {compiled: torch.compile(compiled.step, fullgraph=True, backend="aot_eager"), eager: eager.step}
    for step in range(4):
        for optimizer, take_step in steps.items():
            set_grads(params_of(optimizer), step)
            getattr(optimizer, "train", getattr(optimizer, "first_step", list))()
            take_step()
    assert_identical([snapshot(compiled), compiled.grad_norm], [snapshot(eager), eager.grad_norm])
    assert compiled.state_dict()["param_groups"] == eager.state_dict()["param_groups"]


def test_compiled_code_reads_what_the_step_has_left():
    def run(wrap):
        optimizer, seen = EMA[Prodigy](make_params([(3, 4)], torch.float32), max_grad_norm=1), []

        @wrap
        def iteration():
            before = optimizer.param_groups[0]["k"] + 0
            optimizer.step()
            logged = [before, optimizer.param_groups[0]["k"] + 0, optimizer.grad_norm + 0]
            optimizer.eval()
            logged.append(params_of(optimizer)[0].sum().detach())
            optimizer.train()
            return logged

        for step in range(3):
            set_grads(params_of(optimizer), step)
            seen.append(iteration())
        return seen

    assert_identical(run(torch.compile(backend="aot_eager")), run(lambda function: function))

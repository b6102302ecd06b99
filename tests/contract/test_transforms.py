"""Autograd passes through every step, and torch.compile takes it whole."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.catalogue import ONE_OF_EACH, SPECS
from tests.support.oracle import assert_identical, make_params, params_of, random, set_grads, snapshot, train

pytestmark = [pytest.mark.parametrize("spec", SPECS, ids=repr), pytest.mark.quick(spec=ONE_OF_EACH)]


def test_gradcheck(spec):
    def two_steps(start, first, second, lr):
        param = start.clone()
        optimizer = spec.cls([param], **spec.busy_options | spec.with_lr | {"lr": lr}, differentiable=True)
        for grad in (first, second):
            param.grad = grad
            optimizer.step()
        return param, *(value for value in optimizer.state[param].values() if value.requires_grad)

    inputs = [*(random((2, 3), seed) for seed in range(3)), torch.tensor(0.05, dtype=torch.float64)]
    assert torch.autograd.gradcheck(two_steps, [each.requires_grad_() for each in inputs], fast_mode=True)


@pytest.mark.parametrize("is_alone", [True, False], ids=["alone", "among other work"])
def test_one_graph_follows_a_tensor_rate(spec, is_alone):
    torch.compiler.reset()
    shapes = spec.shapes([(3, 4), (5,)])
    compiled, eager = (
        spec.cls(make_params(shapes, torch.float32), **spec.with_lr | {"lr": torch.tensor(0.05)}) for _ in range(2)
    )
    counter = CompileCounterWithBackend("aot_eager")
    code = compiled.step if is_alone else lambda: (torch.ones(1) + 1, compiled.step())
    step = torch.compile(code, fullgraph=True, backend=counter)
    for count in range(3):
        for optimizer in (compiled, eager):
            optimizer.param_groups[0]["lr"].mul_(0.5)
        set_grads(params_of(compiled), count)
        step()
        assert_identical(snapshot(compiled), snapshot(train(eager, 1, start=count)))
        # Dynamo starts its first compilation again on finding a float64 scalar, which a shared state is.
        assert counter.frame_count == 1 + bool(spec.program.shared and not is_alone)

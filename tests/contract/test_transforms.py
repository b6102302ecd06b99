"""Autograd passes through every step, and torch.compile takes it whole."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.catalogue import ONE_OF_EACH, SPECS
from tests.support.oracle import assert_identical, make_params, params_of, random, set_grads, snapshot, train

pytestmark = [pytest.mark.parametrize("spec", SPECS, ids=repr), pytest.mark.quick(spec=ONE_OF_EACH)]


def two_steps(spec, options, start, first, second, lr):
    param = start.clone()
    optimizer = spec.cls([param], **options | spec.with_lr | {"lr": lr}, differentiable=True)
    for grad in (first, second):
        param.grad = grad
        optimizer.step()
    return param, *(value for value in optimizer.state[param].values() if value.requires_grad)


def test_gradcheck(spec):
    # A gradient projected on its own singular vectors from both sides is diagonal, and a root has no derivative at 0.
    options = spec.busy_options | ({"proj_type": "std"} if spec.stem == "galore" else {})
    inputs = [*(random((2, 3), seed) for seed in range(3)), torch.tensor(0.05, dtype=torch.float64)]
    inputs = [each.requires_grad_() for each in inputs]
    assert torch.autograd.gradcheck(partial(two_steps, spec, options), inputs, fast_mode=True)


def test_the_gradient_of_the_rate_under_default_options(spec):
    steps = partial(two_steps, spec, {}, *(random((2, 3), seed) for seed in range(3)))
    assert torch.autograd.gradcheck(steps, torch.tensor(0.05, dtype=torch.float64, requires_grad=True))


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

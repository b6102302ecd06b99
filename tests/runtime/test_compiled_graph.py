"""A graph that only steps is compiled without any tensor. Any other has them, and keeps copies of them apart."""

import pytest
import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.testing import CompileCounterWithBackend

from optdsl.optim import SGD, Adam
from tests.support.oracle import assert_identical, make_params, params_of, set_grads, snapshot, train


def operators_used(code, make, compiler="aot_eager"):
    """Checks that compiled `code` does what eager `code` does, over three steps."""
    torch.compiler.reset()
    compiled, eager, counter = make(), make(), CompileCounterWithBackend(compiler)
    run_compiled = torch.compile(code, fullgraph=True, backend=counter)
    results, expected = [], []
    for count in range(3):
        set_grads(params_of(compiled), count)
        set_grads(params_of(eager), count)
        results.append(run_compiled(compiled))
        expected.append(code(eager))
        assert_identical((results, snapshot(compiled)), (expected, snapshot(eager)))
    [module] = counter.graphs
    return [str(node.target).split(".")[1] for node in module.graph.nodes if str(node.target).startswith("optdsl.")]


def adam():
    return Adam(make_params([(3, 4), (3, 4)], torch.float32), lr=torch.tensor(0.25))


def adam_on_one_buffer():
    flat = torch.linspace(-1, 1, 12)
    return Adam([torch.nn.Parameter(view) for view in (flat[1:6], flat[6::2], flat[7::2])], lr=0.25)


def only_steps(optimizer):
    optimizer.step()


def steps_and_drops_the_gradients(optimizer):
    optimizer.step()
    for param in optimizer.param_groups[0]["params"]:
        param.grad = None


def moves_a_gradient(optimizer):
    first, second = optimizer.param_groups[0]["params"]
    first.grad, second.grad = None, first.grad
    optimizer.step()


def reads_before(optimizer):
    doubled = optimizer.param_groups[0]["params"][1].detach() * 2
    optimizer.step()
    return doubled


def writes_after(optimizer):
    optimizer.step()
    optimizer.param_groups[0]["params"][1].detach().clamp_(min=0)


def steps_twice(optimizer):
    optimizer.step()
    optimizer.step()


def returns_what_is_no_copy(optimizer):
    first, second = optimizer.param_groups[0]["params"]
    optimizer.step()
    return first.detach(), torch.vmap(torch.amax)(second.detach())


def returns_copies(optimizer):
    first, second = (param.detach() for param in optimizer.param_groups[0]["params"])
    optimizer.step()
    kept = torch.empty_like(second)
    kept[:] = second
    return first[1].clone(), kept


def returns_a_copy_from_between_steps(optimizer):
    optimizer.step()
    kept = optimizer.param_groups[0]["params"][0].detach().clone()
    optimizer.step()
    return kept


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("make", [adam, adam_on_one_buffer])
def test_every_compiler_keeps_an_operator_that_writes_no_argument(make, compiler):
    assert operators_used(only_steps, make, compiler) == ["lone_step"]


@pytest.mark.parametrize(
    ("code", "operators"),
    [
        (steps_and_drops_the_gradients, ["lone_step"]),
        (moves_a_gradient, ["step"]),
        (reads_before, ["step"]),
        (writes_after, ["step"]),
        (steps_twice, ["step", "step"]),
        (returns_what_is_no_copy, ["step"]),
    ],
)
def test_parameters_stay_in_a_graph_with_other_work(code, operators):
    assert operators_used(code, adam) == operators


@pytest.mark.parametrize(
    ("code", "operators"),
    [
        (returns_copies, ["step", "opaque_copy", "opaque_copy"]),
        (returns_a_copy_from_between_steps, ["step", "opaque_copy", "step"]),
    ],
)
def test_later_steps_leave_a_returned_copy_alone(code, operators):
    assert operators_used(code, adam, "inductor") == operators


def test_a_step_alone_is_compiled_once_whatever_happens_to_the_optimizer():
    def run(compiler):
        torch.compiler.reset()
        optimizer = adam()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = compiler(optimizer.step)
        for count in range(4):
            set_grads(params_of(optimizer), count)
            params_of(optimizer)[count % 2].grad = None
            step()
            scheduler.step()
            optimizer.param_groups[0]["maximize"] = count == 1
            optimizer.param_groups[0]["params"] += make_params([(count + 1,)], torch.float32)
        return snapshot(optimizer)

    counter = CompileCounterWithBackend("aot_eager")
    assert_identical(run(torch.compile(backend=counter)), run(lambda each: each))
    [module] = counter.graphs
    assert not module.graph.find_nodes(op="placeholder") + module.graph.find_nodes(op="get_attr")


def test_a_step_compiled_alone_refuses_to_become_differentiable():
    torch.compiler.reset()
    optimizer = train(adam(), 1)
    step = torch.compile(optimizer.step, backend="eager")
    step()
    optimizer.param_groups[0]["differentiable"] = True
    with pytest.raises(RuntimeError, match="compiled before a group had differentiable=True"):
        step()


def test_freezing_does_not_take_a_step_while_it_compiles():
    torch.compiler.reset()
    param = torch.nn.Parameter(torch.zeros(1))
    param.grad = torch.ones(1)
    torch._dynamo.mark_static_address(param.grad, guard=True)
    step = torch.compile(SGD([param], lr=1.0).step, fullgraph=True)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        step()
        step()
    assert param.item() == -2


def test_a_torch_without_the_hook_steps_eagerly(monkeypatch):
    monkeypatch.delattr(OutputGraph, "add_graph_finalizer")
    torch.compiler.reset()
    compiled, eager, run_compiled = train(adam(), 1), train(adam(), 1), torch.compile(returns_copies)
    assert_identical([run_compiled(compiled) for _ in range(2)], [returns_copies(eager) for _ in range(2)])


@pytest.mark.parametrize("backend", ["single", "foreach", "c"])
def test_autograd_learns_that_the_parameters_changed(backend):
    torch.compiler.reset()
    param = torch.nn.Parameter(torch.ones(3))
    optimizer = train(SGD([param], backend=backend), 1)
    stale = param.square().sum()
    torch.compile(optimizer.step, fullgraph=True)()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()

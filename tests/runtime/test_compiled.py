"""A step under torch.compile, among other compiled code."""

from collections import defaultdict

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.two_tensor import TwoTensor

import optdsl
from optdsl.optim import SGD, Adam
from tests.support.oracle import assert_identical, make_params, params_of, set_grads, snapshot, train


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_step_keeps_its_place_in_the_graph(backend):
    def run(compiler):
        torch.compiler.reset()
        optimizer = Adam(make_params([(4,)], torch.float32), lr=0.5)
        param = params_of(optimizer)[0]

        def around_a_step():
            before = param.detach().clone()
            optimizer.param_groups[0]["lr"] = 0.25
            optimizer.step()
            return before, param.detach().clone()

        set_grads([param], 0)
        return compiler(around_a_step)(), snapshot(optimizer)

    assert_identical(run(lambda each: torch.compile(each, fullgraph=True, backend=backend)), run(lambda each: each))


@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
def test_complex_parameters_under_inductor():
    compiled, eager = (Adam([*make_params([(3, 4), ()], torch.complex64), *make_params([(5,)])]) for _ in range(2))
    step = torch.compile(compiled.step, fullgraph=True)
    for count in range(3):
        set_grads(params_of(compiled), count)
        step()
        assert_identical(snapshot(compiled), snapshot(train(eager, 1, start=count)))


def resets_momentum(optimizer, param):
    optimizer.state[param]["momentum_buffer"].mul_(0)
    optimizer.step()


def reads_momentum(optimizer, param):
    optimizer.step()
    return optimizer.state[param]["momentum_buffer"] * 2


def sets_an_int_and_a_flag(optimizer, param):
    optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["maximize"] = 2, True
    optimizer.step()
    optimizer.param_groups[0]["maximize"] = False


def steps_on_a_sparse_gradient(optimizer, param):
    optimizer.step()


def replaces_the_state(optimizer, param):
    optimizer.state = defaultdict(dict)
    optimizer.step()


def swaps_the_parameters(optimizer, param):
    optimizer.param_groups[0]["params"] = optimizer.param_groups[0]["params"][::-1]
    optimizer.step()


def steps_one_parameter(optimizer, param):
    group = optimizer.param_groups[0]
    both, group["params"] = group["params"], group["params"][1:]
    optimizer.step()
    group["params"] = both


def changes_a_setting(optimizer, param):
    optimizer.param_groups[0]["state_dtype"] = torch.float64
    optimizer.step()
    optimizer.param_groups[0]["state_dtype"] = None


def makes_an_optimizer(optimizer, param):
    SGD([param], lr=0.5).step()


@pytest.mark.parametrize(
    "code",
    [
        resets_momentum,
        reads_momentum,
        sets_an_int_and_a_flag,
        steps_on_a_sparse_gradient,
        pytest.param(
            replaces_the_state,
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo can't assign to any optimizer"),
        ),
        swaps_the_parameters,
        steps_one_parameter,
        changes_a_setting,
        makes_an_optimizer,
    ],
)
def test_compiled_code_around_a_step_means_what_eager_code_does(code):
    def run(function):
        params = make_params([(2,), (2,)], torch.float32)
        optimizer = train(SGD(params, lr=0.25, momentum=0.5), 1)
        if code is steps_on_a_sparse_gradient:
            params[0].grad = params[0].grad.to_sparse()
        return [function(optimizer, params[0]) for _ in range(3)], snapshot(optimizer)

    torch.compiler.reset()
    assert_identical(run(torch.compile(code, backend="aot_eager")), run(code))


def test_code_that_restores_an_order_is_compiled_again_when_that_is_a_change():
    def run(compiler):
        torch.compiler.reset()
        first, second = make_params([(2,), (2,)])
        optimizer = train(SGD([first, second], lr=0.25, momentum=0.5), 1)

        @compiler
        def in_order():
            optimizer.param_groups[0]["params"] = [first, second]
            optimizer.step()

        in_order()
        optimizer.param_groups[0]["params"].reverse()
        in_order()
        return snapshot(optimizer)

    assert_identical(run(torch.compile(backend="aot_eager")), run(lambda each: each))


def test_two_forms_and_a_gradient_made_dense_in_one_graph():
    def run(compiler):
        torch.compiler.reset()
        real, paired = (train(SGD(make_params([(2,)], dtype)), 1) for dtype in (torch.float32, torch.complex64))
        (param,) = params_of(real)
        dense, param.grad = param.grad, param.grad.to_sparse()

        @compiler
        def step_both():
            param.grad = dense
            real.step()
            paired.step()

        step_both()
        return snapshot(real), snapshot(paired)

    assert_identical(run(torch.compile(backend="aot_eager", fullgraph=True)), run(lambda each: each))


def test_a_scaler_drives_a_compiled_step():
    torch.compiler.reset()
    param, scaler, values = torch.ones(1), torch.amp.GradScaler("cpu", init_scale=4.0), []
    optimizer = SGD([param], lr=0.25, fused=True)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager", fullgraph=True)
    scaler.scale(param)
    for grad in (4.0, torch.inf, 2.0):
        param.grad = torch.tensor([grad])
        scaler.step(optimizer)
        scaler.update()
        values.append(param.item())
    assert values == [0.75, 0.75, 0.5]


def test_dynamic_shapes_make_symbols_of_the_rate_and_the_seed():
    torch.compiler.reset()
    compiled, eager = (SGD(make_params([(40,)], torch.bfloat16), rounding_seed=7) for _ in range(2))
    step = torch.compile(compiled.step, dynamic=True, fullgraph=True, backend="aot_eager")
    for count in range(3):
        for optimizer in (compiled, eager):
            optimizer.param_groups[0].update(lr=0.25 / (count + 1), rounding_seed=7 + count)
        set_grads(params_of(compiled), count)
        step()
        assert_identical(snapshot(compiled), snapshot(train(eager, 1, start=count)))


def test_a_subclass_that_runs_each_operator_twice_is_stepped_once():
    torch.compiler.reset()
    param = torch.nn.Parameter(TwoTensor(torch.ones(1), torch.ones(1)))
    param.grad = TwoTensor(torch.ones(1), torch.ones(1))
    torch.compile(SGD([param], lr=0.25).step, backend="aot_eager")()
    assert (param.a.item(), param.b.item()) == (0.75, 0.75)


def test_steps_in_a_backward_pass_are_not_traced():
    torch.compiler.reset()
    param, counter = torch.nn.Parameter(torch.ones(2)), CompileCounter()
    with optdsl.step_in_backward(SGD([param], lr=0.25, backend="single")):
        torch.compile(lambda: param.sum().backward(), backend=counter)()
    assert (param.tolist(), counter.frame_count) == ([0.75, 0.75], 1)


def test_a_subclass_that_counts_its_steps_keeps_count():
    class Warm(SGD):
        count = 0

        def step(self):
            self.count += 1
            self.param_groups[0]["lr"] = 0.125 * self.count
            super().step()

    def run(compiler):
        torch.compiler.reset()
        optimizer = Warm(make_params([(2,)]))
        set_grads(params_of(optimizer), 0)
        step = compiler(optimizer.step)
        for _ in range(3):
            step()
        return optimizer.count, snapshot(optimizer)

    assert_identical(run(torch.compile(backend="aot_eager")), run(lambda each: each))

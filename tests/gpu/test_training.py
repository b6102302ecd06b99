"""The default back end on a GPU, among the rest of a training loop."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import optdsl
from optdsl.optim import SGD, Adafactor, AdamW
from tests.support.catalogue import BY_STEM, ROOT
from tests.support.oracle import (
    Oracle,
    assert_identical,
    make_params,
    params_of,
    random,
    set_grads,
    snapshot,
    train,
)

pytestmark = pytest.mark.gpu
each_class = pytest.mark.parametrize("cls", [Adafactor, AdamW])


def twin_models():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 300), nn.Tanh(), nn.Linear(300, 8)).cuda()
    return model, copy.deepcopy(model)


def iterate(model, optimizer, inputs):
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()


def batch(seed):
    return random((16, 24), seed, torch.float32)


def in_a_new_process(code, **environment):
    prelude = "import torch; from optdsl.optim import SGD; p = torch.ones(64, device='cuda'); p.grad = p.clone()\n"
    command = [sys.executable, "-c", prelude + code]
    return subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)


def test_each_tensor_gets_the_fastest_that_can_serve_it():
    params = [*make_params([(4, 6)]), *make_params([(4, 6)], device="cpu"), random((4, 12), 1)[:, :6]]
    optimizer = Adafactor(params)
    assert [(each.backend, each.names) for each in optimizer.plan()] == [
        ("triton", (0,)),
        ("c", (1,)),
        ("foreach", (2,)),
    ]
    Oracle(BY_STEM["adafactor"], optimizer).follow(2)


def test_where_triton_cannot_build(tmp_path):
    code = "for _ in range(2): SGD([p], lr=0.25).step()\nprint(p.sum().item())\nSGD([p], fused=True).step()"
    result = in_a_new_process(code, CC="false", TRITON_CACHE_DIR=str(tmp_path))
    assert result.stdout == "32.0\n"
    assert result.stderr.count("optdsl is using torch operations") == 1
    assert "BuildError: Triton could not build its kernels" in result.stderr


def test_kernels_may_first_be_compiled_during_capture(tmp_path):
    code = """
optimizer = SGD([p], lr=0.25, capturable=True)
optimizer.preinitialize()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    optimizer.step()
graph.replay()
optimizer.step()
graph.replay()
print(p.sum().item(), optimizer.plan()[0].backend)
"""
    result = in_a_new_process(code, TRITON_CACHE_DIR=str(tmp_path))
    assert result.stdout == "16.0 triton\n", result.stderr


@each_class
def test_a_graph_of_a_whole_iteration(cls):
    """Its gradients are allocated during capture."""
    captured, eager = ((model, cls(model.parameters(), capturable=True)) for model in twin_models())
    inputs, warm_up = batch(0), torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        iterate(*captured, inputs)
    torch.cuda.current_stream().wait_stream(warm_up)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        iterate(*captured, inputs)
    iterate(*eager, inputs)
    for seed in range(1, 4):
        inputs.copy_(batch(seed))
        graph.replay()
        iterate(*eager, inputs)
    torch.testing.assert_close(snapshot(captured[1]), snapshot(eager[1]), rtol=1e-5, atol=1e-7)


@each_class
def test_a_step_runs_on_the_current_stream(cls):
    """Each gradient is written late, so a kernel on another stream would read the one before."""
    roaming, plain = (train(cls(make_params([(40, 300), (7,)])), 1) for _ in range(2))
    grads = [param.grad for param in params_of(roaming)]
    for step in range(1, 4):
        train(plain, 1, start=step)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            torch._foreach_copy_(grads, [param.grad for param in params_of(plain)])
            roaming.step()
        torch.cuda.synchronize()
    assert_identical(snapshot(roaming), snapshot(plain))


@each_class
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("is_alone", [False, True], ids=["among other work", "alone"])
def test_a_compiled_step(cls, mode, is_alone):
    torch.compiler.reset()
    compiled, eager = (cls(make_params([(40, 300), (7,)]), lr=torch.tensor(0.05, device="cuda")) for _ in range(2))

    def halve_and_step(optimizer):
        if not is_alone:
            for param in optimizer.param_groups[0]["params"]:
                param.grad.mul_(0.5)
        optimizer.step()

    run_compiled = torch.compile(halve_and_step, fullgraph=True, mode=mode)
    for step in range(4):
        for optimizer in (compiled, eager):
            optimizer.param_groups[0]["lr"].mul_(0.5)
            set_grads(params_of(optimizer), step)
        run_compiled(compiled)
        halve_and_step(eager)
        assert_identical(snapshot(compiled), snapshot(eager))


@each_class
def test_stepping_during_the_backward_pass(cls):
    early, plain = ((model, cls(model.parameters())) for model in twin_models())
    with optdsl.step_in_backward(early[1]):
        for seed in range(3):
            iterate(*early, batch(seed))
            iterate(*plain, batch(seed))
    assert_identical(snapshot(early[1]), snapshot(plain[1]))


@pytest.mark.slow
@pytest.mark.parametrize(("cls", "shape"), [(SGD, (2**31 + 9,)), (Adafactor, (2**16 + 8, 2**15))])
def test_more_than_two_to_the_31_elements(cls, shape):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB on the GPU")
    param = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
    param.grad = torch.ones_like(param)
    cls([param], lr=0.5, rounding="nearest").step()
    assert [each.item() for each in param.aminmax()] == [0.5, 0.5]
    del param
    torch.cuda.empty_cache()

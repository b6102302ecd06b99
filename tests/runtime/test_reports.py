"""`report()` gives every parameter's numbers, and reads all that they need from a device at once."""

import pytest
import torch

import optdsl
from optdsl.optim import SGD, AdamMini, HFAdafactor
from optdsl.wrappers import Monitor
from tests.support.oracle import make_params, params_of, train
from tests.support.pretend import PretendDevice

SIZES = """
optimizer Sizes:
    option lr: float = 0.5

    state size = 7
    state calls = 0 per optimizer

    report size = size
    report travelled = lr * step + 100 * calls

    update:
        size = amax(abs(grad))
        calls += 1
        param -= lr * grad
"""


def made(device="cpu", dtype=torch.float64, **options):
    params = make_params([(3, 4), (5,), (2,)], dtype, device) + make_params([(2, 2), (3,)], torch.float32, device)
    groups = [{"params": params[:2]}, {"params": params[2:4], "lr": torch.tensor([0.25], device=device)}]
    sizes = optdsl.loads(SIZES)(groups, backend="foreach", **options)
    return optdsl.combine(sizes, SGD(params[4:], backend="foreach"))


def expected(optimizer, steps):
    *params, plain = params_of(optimizer)
    rates = zip(params, [0.5, 0.5, 0.25, 0.25], strict=True)
    numbers = ({"size": float(x.grad.abs().max()), "travelled": (rate + 100) * steps} for x, rate in rates)
    return dict(zip(params, numbers, strict=True)) | {plain: {}}


def test_every_parameter_is_mapped_to_its_numbers():
    optimizer = made()
    params = params_of(optimizer)
    assert optimizer.report()[params[0]] == {"size": 7, "travelled": 0}
    assert not optimizer.state
    found = train(optimizer, 2).report()
    assert found == expected(optimizer, 2) == {param: optimizer.report(param) for param in params}
    assert optimizer.parts[0].report() == {param: found[param] for param in params[:4]}
    assert optimizer.report(param=params[0]) == found[params[0]]
    with pytest.raises(ValueError, match="not one of the optimizer's parameters"):
        optimizer.report(torch.zeros(1))


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [("cuda", torch.float64, {}), ("cuda", torch.bfloat16, {"capturable": True}), ("mps", torch.float32, {})],
)
def test_the_host_waits_once(kind, dtype, options):
    with PretendDevice(kind) as pretend:
        optimizer = train(made(pretend.device, dtype, **options), 2)
        with pretend.watching() as waits:
            found = optimizer.report()
        assert found == expected(optimizer, 2)
    assert len(waits) == 1


def test_a_logging_schedule_finds_each_groups_rate():
    params = make_params([(3, 4), (5,)])
    optimizer = train(optdsl.combine(SGD(params[:1], lr=0.5), HFAdafactor(params[1:], backend="foreach")), 1)
    rates = [optimizer._get_lr(group, optimizer.state[group["params"][0]]) for group in optimizer.param_groups]
    assert rates == [0.5, optimizer.report()[params[1]]["lr"]]


def test_a_state_that_is_a_scalar_only_for_some_parameters_is_not_read():
    matrix, vector = make_params([(3, 4), (5,)])
    optimizer = train(Monitor[AdamMini]([("mlp.weight", matrix), ("norm.weight", vector)], backend="single"), 1)
    assert [optimizer.state[each]["vmean"].numel() for each in (matrix, vector)] == [3, 1]
    found = [each["weight_rms"] for each in optimizer.report().values()]
    assert found == pytest.approx([each.square().mean().sqrt().item() for each in (matrix, vector)])

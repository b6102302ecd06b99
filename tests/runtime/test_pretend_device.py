"""The stand-in for a device notices each kind of fault, and lets pass what a real device does without waiting."""

import pytest
import torch

from optdsl import optim
from tests.support.pretend import PretendDevice


def causes_of(action):
    with PretendDevice("cuda") as pretend:
        action(torch.zeros(3, device=pretend.device).exp())
    assert all(wait.place.startswith("test_pretend_device.py:") for wait in pretend.waits)
    return [wait.cause for wait in pretend.waits]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda x: x.sum().item(), "a read"),
        (lambda x: bool(x.sum() > 0), "a read"),
        (lambda x: torch.equal(x, x), "a read"),
        (lambda x: x.add_(x, alpha=x.sum()), "a read"),
        (lambda x: torch.linalg.inv(x.diag()), "a read"),
        (lambda x: x.tolist(), "tolist"),
        (lambda x: torch.linalg.eigh(x.diag()), "linalg_eigh"),
        (lambda x: x.nonzero(), "a size that depends on values"),
        (lambda x: x[x > 0], "a mask as an index"),
        (lambda x: x[[0, 1]], "an index from the host"),
        (lambda x: x.__setitem__(0, 1.0), "a number assigned to an element"),
        (lambda x: x.copy_(torch.ones(3)), "a copy to the device"),
        (lambda x: torch.tensor([1.0], device=x.device), "a copy to the device"),
        (lambda x: x[1:].cpu(), "a copy to the host"),
    ],
)
def test_a_wait_is_noticed(fault, cause):
    assert causes_of(fault) == [cause]


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.mul_(torch.tensor(2.0)),
        lambda x: x.add_(x, alpha=torch.tensor(2.0)),
        lambda x: torch.where(x > 0, x, 0.0),
        lambda x: x[x.long()],
        lambda x: x.copy_(torch.ones(3).pin_memory(), non_blocking=True),
        lambda x: torch.full((), 2.0, device=x.device),
        lambda x: torch.ones(3).sum().item(),
    ],
)
def test_what_needs_no_wait_has_none(action):
    assert causes_of(action) == []


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * torch.ones(3),
        lambda x: torch.tensor(1.0).add_(x.sum()),
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: x.addcdiv(torch.tensor(1.0), x),
        lambda x: torch.add(x.sum(), 1, out=torch.empty(())),
        lambda x: torch._foreach_add_([x, x], [x, torch.ones(3)]),
        lambda x: torch.ones(3)[x.long()],
    ],
)
def test_mixed_devices_are_refused(fault, kind):
    with PretendDevice(kind) as pretend, pytest.raises(RuntimeError, match=f"{kind}:0"):
        fault(torch.ones(3, device=pretend.device))


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (torch.Tensor.double, TypeError),
        (lambda x: x.sum(dtype=torch.float64), TypeError),
        (lambda x: x.sum().mul(torch.ones((), dtype=torch.float64)), TypeError),
        (lambda x: x.to("cpu", torch.float64), TypeError),
        (lambda x: torch.zeros(2, dtype=torch.float64, device=x.device), TypeError),
        (torch.linalg.svd, NotImplementedError),
    ],
)
def test_what_mps_lacks_is_refused(fault, error):
    with PretendDevice("mps") as pretend, pytest.raises(error, match=r"(?i)mps"):
        fault(torch.ones(2, 2, device=pretend.device))


def test_the_calls_inside_8_bit_state_are_seen():
    with PretendDevice("cuda") as pretend:
        optimizer = optim.AdamW([param := torch.ones(64, 64, device=pretend.device)], state_dtype=torch.int8)
        optimizer.preinitialize()
        state = optimizer.state[param]["exp_avg"]
        assert (state + 1).device == state.device == pretend.device
        state.scales = state.scales.cpu()
        with pytest.raises(RuntimeError, match="on the CPU"):
            state + 1

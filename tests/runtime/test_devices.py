"""On stand-ins for a GPU and for MPS, a step is right, plans once, and makes the host wait only where it must."""

import warnings
from random import Random

import pytest
import torch

from optdsl import optim
from optdsl.runtime.plan import members, stacks
from optdsl.wrappers import EMA, SAM, Lookahead
from tests.search import random_specs
from tests.support.catalogue import SPECS, spec_from_text
from tests.support.oracle import backends_of, random
from tests.support.pretend import PretendDevice

SHAPES = [(6, 6), (6, 6), (5,)]
CLIPPED = {"max_grad_norm": 1.0}
# No decomposition falls in the last step.
WITH_DECOMPOSITIONS = [
    (optim.SOAP, {}),
    (optim.Shampoo, {"precondition_frequency": 3}),
    (optim.GaLore, {"rank": 2}),
]


def trained(cls, options, pretend=None, dtype=torch.float32, shapes=SHAPES, form=lambda grad: grad):
    """After four steps. The stand-in has counted the last."""
    device = pretend.device if pretend else "cpu"
    params = [torch.nn.Parameter(random(shape, seed, dtype).to(device)) for seed, shape in enumerate(shapes)]
    optimizer = cls(params, **{"backend": "foreach", **options})
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in range(4):
        for seed, param in enumerate(params):
            param.grad = form(random(param.shape, 10 * step + seed + 10, dtype).to(device))
        if pretend:
            pretend.forget()
        if hasattr(optimizer, "first_step"):
            optimizer.first_step()
        optimizer.step()
    return optimizer


def on(kind, cls, options, tolerance=1e-4, **others):
    """Checks the weights against those on the CPU, and that the last step did no planning. It gives the waits."""
    with PretendDevice(kind) as pretend:
        optimizer = trained(cls, options, pretend, **others)
        waits = list(pretend.waits.elements())
        assert pretend.plans == 0
    found, expected = (each.param_groups[0]["params"] for each in (optimizer, trained(cls, options, **others)))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return waits


def causes(waits):
    return [each.partition(" at ")[0] for each in waits]


@pytest.mark.parametrize(("cls", "options"), WITH_DECOMPOSITIONS)
def test_a_clipped_matrix_rule_waits_only_to_learn_whether_its_step_is_skipped(cls, options):
    assert causes(on("cuda", cls, options | CLIPPED)) == ["item"]


def test_a_skipped_step_of_a_matrix_rule_changes_nothing():
    with PretendDevice("cuda") as pretend:
        optimizer = trained(optim.SOAP, CLIPPED, pretend)
        tensors = [each for param, state in optimizer.state.items() for each in (param, *state.values())]
        before = [each.detach().clone() for each in tensors]
        tensors[0].grad.fill_(torch.nan)
        optimizer.step()
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize(
    ("wrapper", "cls"), [(EMA, optim.SOAP), (SAM, optim.AdamW), (Lookahead, optim.Prodigy)], ids=["EMA", "SAM", "other"]
)
def test_a_wrapper_adds_no_wait(wrapper, cls):
    assert on("cuda", wrapper[cls], {}) == []


def test_a_missing_gradient_and_a_scaled_loss_add_no_wait_or_planning():
    with PretendDevice("cuda") as pretend:
        optimizer = trained(EMA[optim.AdamW], CLIPPED, pretend)
        optimizer.param_groups[0]["params"][0].grad = None
        optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device=pretend.device)
        for _ in range(2):
            pretend.forget()
            optimizer.step()
    assert (dict(pretend.waits), pretend.plans) == ({}, 0)


def test_the_triton_kernels_add_no_wait():
    with PretendDevice("cuda") as pretend:
        optimizer = trained(optim.AdamW, CLIPPED | {"backend": "triton"}, pretend, shapes=[(5,)])
        assert (dict(pretend.waits), pretend.plans, backends_of(optimizer)) == ({}, 0, {"triton"})


def test_clipping_reads_a_tensor_option_that_decides_whether_a_state_exists():
    options = {"lr": 0.1, "momentum": torch.tensor(0.9), **CLIPPED}
    assert "item" in causes(on("cuda", optim.SGD, options))


def test_a_graph_cannot_capture_a_clipped_rule_that_decides_on_the_host(monkeypatch):
    with PretendDevice("cuda") as pretend:
        optimizer = trained(optim.SOAP, CLIPPED, pretend)
        monkeypatch.setattr(stacks, "is_capturing", lambda: True)
        with pytest.raises(ValueError, match="the host has to wait for its decompositions"):
            optimizer.step()


@pytest.mark.parametrize(
    ("cls", "options"),
    [(optim.AdaMuon, {"ns_bfloat16": False}), (optim.Prodigy, {}), (optim.Adafactor, {}), *WITH_DECOMPOSITIONS],
)
def test_a_clipped_rule_runs_on_mps(cls, options):
    on("mps", cls, options | CLIPPED)


@pytest.mark.parametrize(
    "others", [{"dtype": torch.complex64}, {"form": torch.Tensor.to_sparse}], ids=["complex", "sparse"]
)
def test_clipping_takes_any_gradient_on_mps(others):
    on("mps", optim.SGD, {"lr": 0.1, **CLIPPED}, **others)


@pytest.mark.parametrize("name", ["capturable", "differentiable"])
def test_what_needs_float64_is_refused_on_mps(name):
    with PretendDevice("mps") as pretend, pytest.raises(RuntimeError, match=f"{name}=True needs float64"):
        trained(optim.AdamW, {name: True}, pretend)


@pytest.mark.parametrize("seed", [3, 18, *(pytest.param(each, marks=pytest.mark.slow) for each in range(20, 50))])
def test_specs_that_nobody_wrote_run_on_mps(seed):
    rng = Random(seed)
    with warnings.catch_warnings(action="ignore"):
        spec = spec_from_text(random_specs.spec(rng, is_sharing=seed % 2, has_matrices=seed % 3 == 0).text)
        with PretendDevice("mps") as pretend:
            optimizer = trained(spec.cls, random_specs.options(rng), pretend, shapes=spec.shapes(SHAPES))
            assert (backends_of(optimizer), pretend.plans) == ({"foreach"}, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_every_rule_with_every_format(spec, kind):
    options = {"state_dtype": torch.int8, "exact_weights": True, **spec.busy_options, **CLIPPED}
    with PretendDevice(kind) as pretend:
        trained(spec.cls, options, pretend, torch.bfloat16, spec.shapes([(64, 64), (5,)]))
    assert pretend.plans == 0
    assert not (kind == "cuda" and spec.can_capture and pretend.waits)


def test_the_stand_in_notices_planning_at_every_step(monkeypatch):
    """The planted fault keeps the step counts of a matrix rule on the host, while the clipping moves them."""
    right = members.BucketKey.scalars_on_device.fget
    monkeypatch.setattr(
        members.BucketKey, "scalars_on_device", property(lambda key: right(key) and not key.variant.stage)
    )
    monkeypatch.setattr(members.BucketKey, "capturable", property(lambda key: key.waits and not key.variant.stage))
    with PretendDevice("cuda") as pretend:
        trained(optim.SOAP, CLIPPED, pretend)
    assert pretend.plans > 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda x: x.__setitem__(0, 1.0), "a number assigned to an element"),
        (lambda x: bool(x.sum() > 0), "__bool__"),
        (lambda x: x.copy_(torch.ones(3)), "a copy to the device"),
        (lambda x: x[1:].cpu(), "a copy to the host"),
    ],
)
def test_the_stand_in_notices_a_wait(fault, cause):
    with PretendDevice("cuda") as pretend:
        fault(torch.zeros(3, device=pretend.device).exp())
    assert causes(pretend.waits) == [cause]


@pytest.mark.parametrize(
    ("fault", "error"),
    [(torch.Tensor.double, TypeError), (torch.linalg.svd, NotImplementedError), (torch.ones(2).mul, RuntimeError)],
)
def test_the_stand_in_refuses_what_mps_does(fault, error):
    with PretendDevice("mps") as pretend, pytest.raises(error, match=r"(?i)mps"):
        fault(torch.ones(2, 2, device=pretend.device))

"""On stand-ins for a GPU and for MPS, every rule gives the CPU's results, and the host waits only where it must."""

import warnings
from functools import cache
from random import Random

import pytest
import torch

from optdsl import optim
from optdsl.wrappers import EMA, SAM, Lookahead
from tests.search import random_specs
from tests.support.catalogue import spec_from_text, spec_of
from tests.support.lives import RULES, Life, rule_named
from tests.support.oracle import backends_of, params_of, random
from tests.support.pretend import PretendDevice

SHAPES = [(6, 6), (6, 6), (5,)]
CLIPPED = {"max_grad_norm": 1.0}
# The shapes of each dtype, and the options. Squares have full rank, so a decomposition of one has only one answer.
SETUPS = {
    "plain": ({torch.float32: [(6, 6), (6, 6), (1,)], torch.bfloat16: [(4, 4)]}, {}),
    "clipped": ({torch.float32: [(6, 6), (6, 6), (1,)]}, CLIPPED),
    "formats": ({torch.bfloat16: [(64, 64), (1,)]}, {"state_dtype": torch.int8, "exact_weights": True, **CLIPPED}),
}
# Each kind of device, back end and setup that every rule lives through, with the rules that do so without --slow.
WAYS = {
    ("cuda", "triton", "plain"): ["adafactor", "muon"],
    ("cuda", "triton", "formats"): ["EMA[AdamW]"],
    ("cuda", "foreach", "plain"): ["prodigy", "SAM[AdamW]", "Lookahead[AdamW]"],
    ("cuda", "foreach", "formats"): ["adamw", "soap", "adamw_schedule_free"],
    ("cuda", "single", "clipped"): ["adafactor"],
    ("mps", "auto", "plain"): ["adamw", "ada_muon", "SAM[AdamW]"],
    ("mps", "auto", "formats"): ["prodigy", "shampoo", "EMA[AdamW]"],
}
# No decomposition falls in the last step.
WITH_DECOMPOSITIONS = [
    (optim.SOAP, {}),
    (optim.Shampoo, {"precondition_frequency": 3}),
    (optim.GaLore, {"rank": 2}),
]


@cache
def on_the_cpu(name, setup):
    shapes, options = SETUPS[setup]
    return Life(rule_named(name), shapes, options | {"backend": "foreach"}).live()


def waits_allowed(spec, call, kind, backend, setup):
    """How often a call may wait once it has been planned, outside its decompositions. None sets no limit."""
    is_clipped, has_totals = setup != "plain", any(rule.measures for rule in spec.cls.rule.family)
    if kind == "mps":  # Sums are finished on the CPU, in float64.
        reads_sums = is_clipped or has_totals or not spec.is_elementwise
    else:  # As in torch, these paths read each tensor's sums. Totals keep them on the device, as `capturable` does.
        reads_sums = backend != "triton" and not (is_clipped or has_totals or spec.is_elementwise)
    if reads_sums:
        return None
    if call.name == "train":  # It asks whether the user has written the weights that it is about to replace.
        return 1
    # A rule that decides on the host has to learn whether the clipping skips its step.
    return int(call.name == "step" and is_clipped and not spec.can_capture)


def check_life(name, kind, backend, setup, spec=None):
    """Lives on the stand-in, which raises for what the device would refuse. `spec` takes the rule's place there."""
    (shapes, options), spec = SETUPS[setup], spec or rule_named(name)
    with PretendDevice(kind) as pretend:
        life = Life(spec, shapes, options | {"backend": backend}, pretend.device, pretend.watching).live()
        assert backends_of(life.optimizer) == {"foreach" if backend == "auto" else backend}
        states = [each for state in life.optimizer.state.values() for each in state.values() if each.ndim]
        assert {each.device for each in (*params_of(life.optimizer), *states)} == {pretend.device}
    for call in (each for each in life.calls if not each.is_first):
        waits = [wait for wait in call.waits if not wait.place.startswith("decompositions.py")]
        allowed = waits_allowed(spec, call, kind, backend, setup)
        assert allowed is None or len(waits) <= allowed, f"{call.name}() waits: {waits}"
        assert not call.replaced, f"{call.name}() replaces states: {call.replaced}"
    life.check_against(on_the_cpu(name, setup))


@pytest.mark.parametrize(
    ("name", "kind", "backend", "setup"),
    [
        pytest.param(name, *way, marks=() if name in quick else pytest.mark.slow)
        for name in RULES
        for way, quick in WAYS.items()
    ],
)
def test_every_rule(name, kind, backend, setup):
    check_life(name, kind, backend, setup)


@pytest.mark.parametrize("name", ["adamw", "prodigy"])
def test_not_even_the_first_step_after_a_load_waits(name):
    with PretendDevice("cuda") as pretend:
        life = Life(rule_named(name), *SETUPS["clipped"], pretend.device, pretend.watching).live()
    assert [call.waits for call in life.calls] == [[]] * 5


def _average(optimizer):
    return optimizer.state[params_of(optimizer)[0]]["ema"]


def _moment(optimizer):
    return optimizer.state[params_of(optimizer)[0]]["exp_avg"]


def _replace_count(optimizer):
    state = optimizer.state[params_of(optimizer)[0]]
    state["step"] = state["step"].clone()


def _leave_on_the_host(optimizer):
    for state in optimizer.state.values():
        state["ema"] = state["ema"].cpu()
    params_of(optimizer)[0].detach().sub(_average(optimizer))


# The kind of device, the method that the fault follows, the fault, and what the failure says.
FAULTS = {
    "a step waits": ("cuda", "step", lambda self: _average(self).sum().item(), r"step\(\) waits"),
    "a method waits": ("cuda", "eval", lambda self: _average(self).cpu(), r"eval\(\) waits"),
    "clipping waits": ("cuda", "step", lambda self: self.grad_norm > 1 or None, r"step\(\) waits"),
    "a format waits": ("cuda", "step", lambda self: _moment(self).tolist(), r"step\(\) waits"),
    "a step mixes devices": ("cuda", "step", lambda self: _average(self).mul_(torch.ones(64)), "on the CPU"),
    "a method mixes devices": ("mps", "eval", lambda self: _average(self) + torch.zeros(64), "on the CPU"),
    "clipping mixes devices": ("cuda", "step", lambda self: torch.ones(()).mul_(self.grad_norm), "on the CPU"),
    "a format mixes devices": ("cuda", "step", lambda self: _moment(self).add_(torch.zeros(64)), "on the CPU"),
    "a load mixes devices": ("cuda", "load_state_dict", _leave_on_the_host, "on the CPU"),
    "a step has float64": ("mps", "step", lambda self: _average(self).sum(dtype=torch.float64), "MPS has no"),
    "a method has float64": ("mps", "eval", lambda self: _average(self).double(), "MPS has no"),
    "clipping has float64": ("mps", "step", lambda self: self.grad_norm.to("mps"), "MPS has no"),
    "a format has float64": ("mps", "step", lambda self: _moment(self).double(), "MPS has no"),
    "a load has float64": ("mps", "load_state_dict", lambda self: _average(self).double(), "MPS has no"),
    "a step replaces a state": ("cuda", "step", _replace_count, "replaces states"),
    "a load loses a state": ("cuda", "load_state_dict", lambda self: _moment(self).zero_(), "is wrong by"),
    "a step moves too far": ("mps", "step", lambda self: params_of(self)[0].data.mul_(1.02), "move of parameter 0"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    kind, method, plant, message = FAULTS[fault]
    right = rule_named(name := "EMA[AdamW]")

    def faulty(self, *arguments):
        getattr(right.cls, method)(self, *arguments)
        plant(self)

    spec = spec_of(type("Faulty", (right.cls,), {method: faulty}), right.program)
    with pytest.raises((AssertionError, RuntimeError, TypeError), match=message):
        check_life(name, kind, "foreach", "formats", spec)


def trained(cls, options, pretend=None, dtype=torch.float32, shapes=SHAPES, form=lambda grad: grad):
    """After four steps. The stand-in holds the waits of the last."""
    device = pretend.device if pretend else "cpu"
    params = [torch.nn.Parameter(random(shape, seed, dtype).to(device)) for seed, shape in enumerate(shapes)]
    optimizer = cls(params, **{"backend": "foreach", **options})
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in range(4):
        for seed, param in enumerate(params):
            param.grad = form(random(param.shape, 10 * step + seed + 10, dtype).to(device))
        if pretend:
            pretend.waits.clear()
        if hasattr(optimizer, "first_step"):
            optimizer.first_step()
        optimizer.step()
    return optimizer


def on(kind, cls, options, tolerance=1e-4, **others):
    """Checks the weights against those on the CPU, and gives the causes of the last step's waits."""
    with PretendDevice(kind) as pretend:
        optimizer = trained(cls, options, pretend, **others)
        waits = [wait.cause for wait in pretend.waits]
    found, expected = (each.param_groups[0]["params"] for each in (optimizer, trained(cls, options, **others)))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return waits


@pytest.mark.parametrize(("cls", "options"), WITH_DECOMPOSITIONS)
def test_a_clipped_matrix_rule_waits_only_to_learn_whether_its_step_is_skipped(cls, options):
    assert on("cuda", cls, options | CLIPPED) == ["a read"]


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


def test_a_missing_gradient_and_a_scaled_loss_add_no_wait():
    with PretendDevice("cuda") as pretend:
        optimizer = trained(EMA[optim.AdamW], CLIPPED, pretend)
        optimizer.param_groups[0]["params"][0].grad = None
        optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device=pretend.device)
        for _ in range(2):
            pretend.waits.clear()
            optimizer.step()
    assert pretend.waits == []


def test_clipping_reads_a_tensor_option_that_decides_whether_a_state_exists():
    options = {"lr": 0.1, "momentum": torch.tensor(0.9), **CLIPPED}
    assert "a read" in on("cuda", optim.SGD, options)


def test_a_graph_cannot_capture_a_clipped_rule_that_decides_on_the_host(monkeypatch):
    with PretendDevice("cuda") as pretend:
        optimizer = trained(optim.SOAP, CLIPPED, pretend)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(ValueError, match="the host has to wait for its decompositions"):
            optimizer.step()


@pytest.mark.parametrize(
    "others", [{"dtype": torch.complex64}, {"form": torch.Tensor.to_sparse}], ids=["complex", "sparse"]
)
def test_clipping_takes_any_gradient_on_mps(others):
    on("mps", optim.SGD, {"lr": 0.1, **CLIPPED}, **others)


@pytest.mark.parametrize("backend", ["triton", "foreach"])
def test_sparse_rows_on_a_gpu(backend):
    options = {"lr": 0.1, "initial_accumulator_value": 0.5, "backend": backend, **CLIPPED}
    on("cuda", optim.Adagrad, options, shapes=[(6, 4)], form=lambda grad: grad.relu().to_sparse(1))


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
            assert backends_of(optimizer) == {"foreach"}

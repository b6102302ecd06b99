"""The wrappers that take a rule's step, against the libraries that have them built in."""

import heavyball
import optimi
import pytest
import schedulefree
import torch

import optdsl
from optdsl import optim
from optdsl.wrappers import Accumulate, Cautious, CautiousDecay, CorrectedDecay, Hyperball, ScheduleFree
from tests.support.device import TORCH_BACKENDS
from tests.support.oracle import make_params, params_of, random, set_grads
from tests.support.timm import from_timm

SHAPES = [(6, 5), (7,), (3, 2, 4)]
ADAM = {"lr": 0.05, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.3}

pytestmark = pytest.mark.parametrize("backend", TORCH_BACKENDS)


def new(cls, **options):
    return cls([param.requires_grad_() for param in make_params(SHAPES)], **options)


def assert_alike(ours, theirs, tolerance=1e-12):
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=tolerance, atol=tolerance)


def follow(ours, theirs, tolerance=1e-12):
    """Some steps under a falling rate."""
    for step in range(6):
        for optimizer in (ours, theirs):
            set_grads(params_of(optimizer), step)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.8
        assert_alike(ours, theirs, tolerance)


def with_empty_state(optimizer):
    """ScheduleFreeWrapper puts z in the rule's state, after which a rule of torch's would not make its own."""
    [group], lr = optimizer.param_groups, optimizer.defaults["lr"]
    set_grads(group["params"], 0)
    group["lr"] = 0
    optimizer.step()
    group["lr"] = lr
    for state in optimizer.state.values():
        for value in state.values():
            value.zero_()
    return optimizer


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(heavyball.utils, "compile_mode", None)


def test_cautious_adamw(backend):
    theirs = new(from_timm("optim.adamw").AdamWLegacy, caution=True, **ADAM)
    follow(new(Cautious[optim.AdamW], backend=backend, **ADAM), theirs)


def test_cautious_lion(backend):
    options = {"lr": 0.05, "betas": (0.9, 0.99), "weight_decay": 0.3}
    theirs = new(from_timm("optim.lion").Lion, caution=True, **options)
    follow(new(Cautious[optim.Lion], backend=backend, **options), theirs)


def test_corrected_decay(backend):
    theirs = new(from_timm("optim.adamw").AdamWLegacy, corrected_weight_decay=True, **ADAM)
    follow(new(CorrectedDecay[optim.AdamW], backend=backend, **ADAM), theirs)


def test_cautious_with_corrected_decay(backend):
    theirs = new(from_timm("optim.adamw").AdamWLegacy, caution=True, corrected_weight_decay=True, **ADAM)
    follow(new(Cautious[CorrectedDecay[optim.AdamW]], backend=backend, **ADAM), theirs)


# HeavyBall keeps its moments in float32, and has eps as a floor.
@pytest.mark.filterwarnings("ignore:Learning rate changed")
def test_cautious_decay(backend, uncompiled):
    theirs = new(heavyball.AdamW, cautious_weight_decay=True, **ADAM)
    follow(new(CautiousDecay[optim.AdamW], backend=backend, **ADAM), theirs, 2e-6)


@pytest.mark.parametrize("is_cautious", [False, True])
def test_hyperball(is_cautious, backend, uncompiled):
    theirs = new(heavyball.HyperBallAdamW, cautious_weight_decay=is_cautious, **ADAM)
    cls = Hyperball[CautiousDecay[optim.AdamW] if is_cautious else optim.AdamW]
    follow(new(cls, backend=backend, **ADAM | {"betas": (0, 0.99)}), theirs, 2e-6)  # That class has no momentum.


@pytest.mark.parametrize(
    ("rule", "inner", "outer"),
    [
        ("RMSprop", {"lr": 0.05}, {}),
        ("SGD", {"lr": 0.05, "weight_decay": 0.3}, {"weight_decay_at_y": 0.2, "r": 0.5, "weight_lr_power": 1}),
        ("AdamW", ADAM, {"weight_decay_at_y": 0.2}),
    ],
)
def test_schedule_free(rule, inner, outer, backend):
    base = with_empty_state(new(getattr(torch.optim, rule), **inner))
    theirs = schedulefree.ScheduleFreeWrapper(base, momentum=0.8, **outer)
    ours = new(ScheduleFree[getattr(optim, rule)], schedule_free_momentum=0.8, backend=backend, **inner, **outer)
    for _ in range(2):
        ours.train(), theirs.train()
        follow(ours, theirs)
        ours.eval(), theirs.eval()
        assert_alike(ours, theirs)
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.08


def test_accumulate_while_gradients_are_released(backend):
    models = [torch.nn.ParameterList(make_params(SHAPES)) for _ in range(2)]
    ours = Accumulate[optim.AdamW](models[0].parameters(), accumulate_steps=3, backend=backend, **ADAM | {"eps": 0})
    theirs = optimi.AdamW(models[1].parameters(), gradient_release=True, **ADAM | {"eps": 0})
    optimi.prepare_for_gradient_release(models[1], theirs)
    with optdsl.step_in_backward(ours):
        for step in range(1, 8):
            theirs.optimizer_accumulation = step % 3 != 0
            for model in models:
                sum((param - random(param.shape, step)).square().sum() for param in model).backward()
            assert_alike(ours, theirs, 1e-6)  # It counts its steps in float32.

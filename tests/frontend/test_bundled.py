"""Each bundled spec, run by the interpreter, against the class that it replaces."""

import inspect
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.optimization import Adafactor as TransformersAdafactor

from optdsl import interpret
from optdsl.frontend import analyse, read_source
from optdsl.ir.printer import format_program
from optdsl.ir.verify import verify
from tests.frontend.support import BUNDLED, bundled, run

HERE = Path(__file__).parent
DECAYS = [{"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled_weight_decay": True}]
CASES = {
    "adadelta": [{"rho": 0.5, "lr": 0.3, "weight_decay": 0.1}],
    "adafactor": [{"eps": (1e-3, 2.0), "d": 1.5, "beta2_decay": -0.5, "weight_decay": 0.1, "lr": 0.5}],
    "adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}],
    "adam": [*DECAYS, {"amsgrad": True, "betas": (0.3, 0.5)}],
    "adamax": [{"weight_decay": 0.1, "betas": (0.3, 0.5)}],
    "adamw": [{"weight_decay": 0}, {"amsgrad": True, "betas": (0.3, 0.5)}],
    "asgd": [{"t0": 4, "lambd": 0.1, "alpha": 0.5, "weight_decay": 0.1}],
    "hf_adafactor": [
        {"warmup_init": True, "beta1": 0.9, "weight_decay": 0.1},
        {"lr": 0.1, "relative_step": False, "scale_parameter": False, "clip_threshold": 0.5},
        {"lr": 0.1, "relative_step": False, "eps": (0.1, 2.0), "decay_rate": -0.5, "beta1": 0.0},
    ],
    "nadam": [*DECAYS, {"momentum_decay": 0.5}],
    "radam": [*DECAYS, {"betas": (0.5, 0.9)}],
    "rmsprop": [{"centered": True}, {"momentum": 0.9, "alpha": 0.5, "weight_decay": 0.1}],
    "rprop": [{"etas": (0.3, 1.5), "step_sizes": (0.005, 0.02)}],
    "sgd": [{"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, {"momentum": 0.5, "nesterov": True}],
}
SHAPES = [(), (5,), (3, 4), (2, 1, 3), (2, 2, 3, 1)]
PROVIDED = {"params", "maximize", "foreach", "fused", "capturable", "differentiable"}


def peer_of(program):
    return TransformersAdafactor if program.name == "HFAdafactor" else getattr(torch.optim, program.name)


@pytest.fixture
def float64_scalars():
    """torch keeps scalar state in its default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: path.stem)
def test_is_sound_and_documented(path):
    analysis = analyse(read_source(path))
    assert not analysis.warnings
    if analysis.program:
        verify(analysis.program)
        assert analysis.program.doc
        assert analysis.program.name.lower() == path.stem.replace("_", "")


@pytest.mark.parametrize("path", sorted(HERE.glob("specs/*.opt")), ids=lambda path: path.stem)
def test_checked_ir(path, golden):
    program = analyse(read_source(path)).program
    verify(program)
    golden(path.with_suffix(".ir"), format_program(program))


@pytest.mark.parametrize("stem", CASES)
@pytest.mark.usefixtures("float64_scalars")
def test_follows_its_peer(stem):
    program, random = bundled(stem), np.random.default_rng(0)
    flipped = [] if stem == "hf_adafactor" else [{"maximize": True}]
    for options, shape in itertools.product([{}, *flipped, *CASES[stem]], SHAPES):
        param, state = random.normal(size=shape), {}
        theirs = torch.tensor(param)
        peer = peer_of(program)([theirs], **options)
        for _ in range(20):
            grad = random.normal(size=shape)
            theirs.grad = torch.tensor(grad)
            peer.step()
            param, state = interpret.step(program, param, grad, state, options)
        assert state.keys() == {"step", *peer.state[theirs]}
        for key, expected in {"param": theirs, **peer.state[theirs]}.items():
            actual, expected = {"param": param, **state}[key], np.asarray(expected)
            assert np.shape(actual) == expected.shape, (key, options)
            np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-14, err_msg=f"{key} {options}")
        for report in program.reports:
            expected = peer._get_lr(peer.param_groups[0], peer.state[theirs])
            assert interpret.evaluate(program, report.value, options, state=state) == pytest.approx(expected)


@pytest.mark.parametrize("stem", CASES)
def test_has_its_peers_arguments(stem):
    program = bundled(stem)
    theirs = inspect.signature(peer_of(program)).parameters
    expected = [(name, repr(theirs[name].default)) for name in theirs if name not in PROVIDED]
    assert [(option.name, repr(option.default)) for option in program.options if not option.pinned] == expected


def other_values(option):
    if option.is_tuple:
        first, second = option.default
        return [pair for value in (-1.0, 0.0, 1.0, 2.0) for pair in ((value, second), (first, value))]
    return [not option.default] if option.fields[0].kind == "bool" else [-1.0, 0.0, 0.5, 1.0, 2.0]


@pytest.mark.parametrize("stem", CASES)
def test_refuses_what_its_peer_refuses(stem):
    program = bundled(stem)
    changes = [{o.name: value} for o in program.options if not o.pinned for value in other_values(o)]
    for options in (a | b for a, b in itertools.product([{}, *CASES[stem]], changes)):
        try:
            peer_of(program)([torch.zeros(1)], **options)
            is_valid = True
        except ValueError:
            is_valid = False
        holds = all(interpret.evaluate(program, rule.holds, options) for rule in program.requirements)
        assert holds == is_valid, options


def test_the_published_adamax_is_the_bundled_one():
    published = analyse(read_source(HERE / "specs" / "adamax.opt")).program
    results = [run(program, [1.0, -2.0], [0.5, -3, 1], weight_decay=0.1) for program in (published, bundled("adamax"))]
    np.testing.assert_equal(*results)


def test_rprop_sees_the_agreement_of_tiny_gradients():
    _, state = run(bundled("rprop"), 1.0, [1e-200, 1e-200])
    assert state["step_size"] == pytest.approx(1.2e-2)


def test_centered_rmsprop_survives_a_steady_gradient():
    grad = np.linspace(0.1, 1, 50)
    param, _ = run(bundled("rmsprop"), np.ones(50), [grad] * 100, centered=True, alpha=0.3)
    assert np.isfinite(param).all()


def test_hf_adafactor_leaves_idle_rows_and_columns_alone():
    param, _ = run(bundled("hf_adafactor"), np.ones((2, 2)), [[[1e100, 0], [0, 0]]], eps=(1e-300, 1e-3))
    np.testing.assert_allclose(param, [[0.99, 1], [1, 1]])


def test_nadam_does_not_overflow_its_corrected_second_moment():
    _, state = run(bundled("nadam"), 0.0, [1.0])
    state["exp_avg_sq"] = state["exp_avg_sq"] * 1e155 * 1e155
    state["exp_avg"] = state["exp_avg"] * 1e155
    param, _ = interpret.step(bundled("nadam"), 0.0, 1.0, state, {})
    assert param < -1e-5

"""A capturable step can be recorded once and replayed, following a tensor `lr`."""

import pytest
import torch

from tests.support.catalogue import BY_STEM, CAPTURABLE, ONE_OF_EACH
from tests.support.device import DEVICE
from tests.support.oracle import make_params, params_of, random, snapshot
from tests.support.replay import HostRead, Recorder

each_form = pytest.mark.parametrize("backend", ["single", "foreach"])


def check_replay(cls, shapes, options, dtype=torch.float64, steps=7):
    """Records the very first step, so that first values and early branches must be selects too."""
    captured, eager = (
        cls(make_params(shapes, dtype), **options | {"lr": torch.tensor(0.05, device=DEVICE), "capturable": capturable})
        for capturable in (True, False)
    )
    captured.preinitialize()
    for param in params_of(captured) + params_of(eager):
        param.grad = torch.empty_like(param)
    recorder = Recorder()
    for step in range(steps):
        for optimizer in (captured, eager):
            optimizer.param_groups[0]["lr"].fill_(0.05 / (1 + step))
            for index, param in enumerate(params_of(optimizer)):
                param.grad.copy_(random(param.shape, 10 * step + index))
        if step:
            recorder.replay()
        else:
            with recorder:
                captured.step()
        eager.step()
        torch.testing.assert_close(snapshot(captured), snapshot(eager), rtol=1e-9, atol=1e-12)


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.quick(spec=ONE_OF_EACH)
@each_form
@pytest.mark.parametrize("spec", CAPTURABLE, ids=repr)
def test_replays_match_eager_steps(spec, backend):
    options = spec.busy_options | spec.with_lr | {"backend": backend}
    check_replay(spec.cls, spec.shapes([(), (5,), (3, 4), (2, 5), (2, 3, 2)]), options)


@each_form
def test_stochastic_rounding_draws_new_bits_in_each_replay(backend):
    # Halving is exact, so the two forms agree to the bit before they round.
    options = {"backend": backend, "momentum": 0.5}
    check_replay(BY_STEM["sgd"].cls, [(300,)], options, torch.bfloat16, steps=2)


@each_form
def test_a_condition_on_a_tensor_option_becomes_a_select(backend):
    check_replay(BY_STEM["adamax"].cls, [(5,)], {"backend": backend, "weight_decay": torch.tensor(0.25, device=DEVICE)})


@each_form
def test_a_tensor_option_that_guards_state_is_refused(backend):
    optimizer = BY_STEM["sgd"].cls(make_params([(5,)]), momentum=torch.tensor(0.9), backend=backend, capturable=True)
    with pytest.raises(RuntimeError, match="momentum decides whether the state 'momentum_buffer' exists"):
        optimizer.preinitialize()


def reads_the_rate(optimizer):
    optimizer.param_groups[0]["lr"].item()


def counts_in_python(optimizer):
    optimizer.count = getattr(optimizer, "count", -1) + 1
    for state in optimizer.state.values():
        state["step"].fill_(optimizer.count)


def rebinds_state(optimizer):
    for state in optimizer.state.values():
        state["exp_avg"] = state["exp_avg"].clone()


@each_form
@pytest.mark.parametrize("fault", [reads_the_rate, counts_in_python, rebinds_state])
def test_the_check_catches_a_planted_fault(backend, fault):
    class Faulty(BY_STEM["adamax"].cls):
        def step(self):
            fault(self)
            super().step()

    with pytest.raises(HostRead if fault is reads_the_rate else AssertionError):
        check_replay(Faulty, [(5,)], {"backend": backend})


@each_form
def test_the_eager_form_would_not_pass(backend):
    optimizer = BY_STEM["adafactor"].cls(make_params([(3, 4)]), backend=backend)
    params_of(optimizer)[0].grad = random((3, 4), 1)
    with pytest.raises(HostRead), Recorder():
        optimizer.step()

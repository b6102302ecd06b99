"""Checkpoints move between back ends, and a bad one is refused whole."""

import copy

import pytest
import torch

from tests.support.catalogue import ONE_OF_EACH, SPECS
from tests.support.device import NATIVE, QUICK_BACKENDS
from tests.support.oracle import assert_identical, backends_of, make_params, params_of, resume, snapshot, train

pytestmark = [pytest.mark.parametrize("spec", SPECS, ids=repr), pytest.mark.quick(spec=ONE_OF_EACH)]


def build(spec, dtype=torch.float64, **options):
    usual = {**spec.busy_options, "maximize": True} if dtype == torch.float64 else spec.with_lr
    return spec.cls(make_params(spec.shapes([(3, 4), (5,), (4, 2)]), dtype), **usual | options)


def test_a_run_passes_through_every_back_end(spec):
    optimizer = train(build(spec, backend="single"), 2)
    for turn, backend in enumerate([NATIVE, "foreach", "triton", "single"]):
        optimizer = train(resume(build(spec, backend=backend), optimizer), 1, start=2 + turn)
        assert backends_of(optimizer) == {backend}
    torch.testing.assert_close(snapshot(optimizer), snapshot(train(build(spec), 6)), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_a_stochastic_run_resumes_bit_for_bit(spec, backend):
    first = train(build(spec, torch.bfloat16, backend=backend, rounding_seed=7), 2)
    second = resume(build(spec, torch.bfloat16, backend=backend), first)
    assert_identical(snapshot(train(second, 2, start=2)), snapshot(train(first, 2, start=2)))


def test_the_state_dtype_survives(spec):
    first, second = (build(spec, torch.bfloat16, backend="foreach", state_dtype=torch.float32) for _ in range(2))
    assert_identical(snapshot(resume(second, train(first, 2))), snapshot(first))
    assert torch.bfloat16 not in {value.dtype for state in second.state.values() for value in state.values()}


def test_flags_are_saved_at_torchs_defaults(spec):
    group = build(spec, foreach=True, capturable=spec.can_capture).state_dict()["param_groups"][0]
    assert [group[key] for key in ("foreach", "fused", "capturable", "differentiable")] == [None, None, False, False]


def test_loading_copies_and_keeps_a_tensor_rate(spec):
    source, rate = train(build(spec, **spec.with_lr), 1), torch.tensor(0.5, dtype=torch.float64)
    target, before = build(spec, **spec.with_lr | {"lr": rate}), snapshot(source)
    target.load_state_dict(source.state_dict())
    train(target, 1)
    assert_identical(snapshot(source), before)
    assert target.param_groups[0]["lr"] is rate
    assert rate == 0.05


def test_unused_state_is_still_unused_after_loading(spec):
    source = build(spec)
    source.preinitialize()
    target, plain = resume(build(spec), source), build(spec)
    for optimizer in (target, plain):
        optimizer.param_groups[0]["lr"] = 0.02
    assert_identical(snapshot(train(target, 2)), snapshot(train(plain, 2)))


def test_an_older_checkpoint_loads(spec):
    source = train(build(spec), 2)
    old = copy.deepcopy(source.state_dict())
    for state in old["state"].values():
        state["step"] = 2
    for key in ("foreach", "fused", "capturable", "differentiable", "backend", "rounding", "rounding_seed"):
        del old["param_groups"][0][key]
    target = resume(build(spec), source)
    target.load_state_dict(old)
    assert_identical(snapshot(train(target, 1, start=2)), snapshot(train(source, 1, start=2)))


def test_what_others_keep_in_a_state_or_a_group_survives(spec):
    source = train(build(spec), 1)
    source.state[params_of(source)[0]].update(shadow=torch.arange(3), note="text")
    source.param_groups[0].update(initial_lr=0.5, name="body")
    saved = train(resume(build(spec), source), 1).state_dict()
    assert saved["state"][0]["shadow"].tolist() == [0, 1, 2] and saved["state"][0]["note"] == "text"
    assert saved["param_groups"][0].items() >= {"initial_lr": 0.5, "name": "body"}.items()


@pytest.mark.parametrize("fault", ["shape", "key of another", "missing key", "not a tensor", "count"])
def test_a_checkpoint_that_does_not_fit_is_refused_whole(spec, fault):
    optimizer = train(build(spec), 1)
    bad = copy.deepcopy(train(build(spec), 2).state_dict())
    bad["param_groups"][0]["lr"] = 123.0
    position = max(bad["state"])
    state = bad["state"][position]
    always = [each.name for each in spec.program.variant_for(2).states if not each.guard]
    key = max(state, key=lambda key: state[key].numel())
    if fault == "shape":
        state[key] = torch.zeros(7, 7)
    elif fault == "not a tensor":
        state[key] = "zeros"
    elif fault == "count":
        key = "step"
        state[key] = -1
    elif fault == "missing key" and always:
        del state[key := always[0]]
    else:
        del bad["param_groups"][0]["rounding_seed"]  # As torch's classes save it.
        state[key := "acc_delta" if "step_size" in state else "step_size"] = torch.zeros(())
    before, rate = snapshot(optimizer), optimizer.param_groups[0]["lr"]
    with pytest.raises(ValueError, match=f"parameter {position}") as refusal:
        optimizer.load_state_dict(bad)
    assert f"'{key}'" in str(refusal.value)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == rate

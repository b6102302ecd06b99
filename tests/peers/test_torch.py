"""The bundled classes against torch's and Hugging Face's, in float64, on torch's own table of configurations."""

import copy
import inspect
import warnings

import pytest
import torch
import transformers.optimization
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import optdsl.optim
from tests.support.catalogue import SPECS
from tests.support.device import BACKENDS, QUICK_BACKENDS, TORCH_BACKENDS
from tests.support.oracle import SHAPES, make_params, params_of, set_grads, snapshot
from tests.support.oracle import train_beside_torch as train

# Those that optdsl has a class of its own for.
TABLE = {
    info.optim_cls.__name__: info
    for info in optim_db
    if getattr(optdsl.optim, info.optim_cls.__name__, info.optim_cls) is not info.optim_cls
}
# tests/matrix compares the rules that ask for less than float64.
TABLE.pop("Muon", None)
PEERS = {name: info.optim_cls for name, info in TABLE.items()} | {"HFAdafactor": transformers.optimization.Adafactor}
# torch keeps these two's scalar state in float32.
TOLERANCES = {"NAdam": 1e-6, "ASGD": 1e-6}

HF_OPTIONS = [
    {},
    {"warmup_init": True, "weight_decay": 0.1},
    {"lr": 1e-2, "relative_step": False, "scale_parameter": False},
    {"lr": 1e-2, "relative_step": False, "beta1": 0.9, "clip_threshold": 0.5, "decay_rate": -0.5, "eps": (1e-3, 1.0)},
]


def configurations(name):
    if name == "HFAdafactor":
        return HF_OPTIONS
    found = [case.kwargs for case in TABLE[name].optim_inputs_func(device="cpu")]
    # torch's SparseAdam computes its step size in the dtype of a tensor lr.
    widened = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.double, found)
    return widened if name == "SparseAdam" else found


def pair(name, shapes, options, backend="auto"):
    ours = getattr(optdsl.optim, name)(make_params(shapes), **copy.deepcopy(options), backend=backend)
    numbers = torch.utils._pytree.tree_map_only(torch.Tensor, float, options)
    return ours, PEERS[name](make_params(shapes), **numbers)


def assert_same(name, ours, theirs):
    tolerance = TOLERANCES.get(name, 1e-11)
    for mine, peer in zip(snapshot(ours), snapshot(theirs), strict=True):
        # torch's SGD counts no steps.
        assert mine.keys() - {"step"} == peer.keys() - {"step"}
        mine = {key: mine[key] for key in peer}
        torch.testing.assert_close(mine, peer, rtol=tolerance, atol=tolerance / 10, check_dtype=False)


def test_the_catalogue_is_exported():
    assert {spec.program.name for spec in SPECS} <= set(optdsl.optim.__all__)
    assert len(TABLE) == 13


def test_imports_from_submodules():
    from optdsl.optim.adamw import AdamW
    from optdsl.optim.lr_scheduler import StepLR
    from optdsl.optim.optimizer import Optimizer

    assert (AdamW, StepLR, Optimizer) == (optdsl.optim.AdamW, torch.optim.lr_scheduler.StepLR, torch.optim.Optimizer)


@pytest.mark.quick(backend=TORCH_BACKENDS)
@pytest.mark.quick(backend=["c"], name=["Adafactor", "AdamW", "SGD"])
@pytest.mark.quick(backend=["triton"], name=["SGD"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", PEERS)
def test_each_step_follows_the_peer(name, backend):
    for options in configurations(name):
        steps, shapes = (3, [(3, 4)]) if backend == "triton" else (20, [(), (7,), (5, 19), (2, 3, 3, 3)])
        ours, theirs = pair(name, shapes, options, backend)
        for step in range(steps):
            assert_same(name, train(ours, 1, start=step), train(theirs, 1, start=step))


@pytest.mark.quick(backend=[*TORCH_BACKENDS, "c"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_adafactor_for_twenty_steps_on_every_shape(backend):
    ours, theirs = pair("Adafactor", SHAPES, {"weight_decay": 0.1}, backend)
    assert_same("Adafactor", train(ours, 20), train(theirs, 20))


@pytest.mark.quick(backend=TORCH_BACKENDS)
@pytest.mark.quick(name=["AdamW"])
@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("name", [name for name, info in TABLE.items() if info.supports_complex])
def test_complex_parameters_follow_the_peer(name, backend):
    ours = getattr(optdsl.optim, name)(make_params([(3, 4)], torch.complex128), backend=backend)
    assert_same(name, train(ours, 5), train(PEERS[name](make_params([(3, 4)], torch.complex128)), 5))


@pytest.mark.parametrize("name", PEERS)
def test_arguments_and_defaults_are_the_peers(name):
    ours, theirs = (inspect.signature(cls).parameters for cls in (getattr(optdsl.optim, name), PEERS[name]))
    assert {key: ours[key].default for key in theirs} == {key: each.default for key, each in theirs.items()}
    provided = ("foreach", "maximize", "capturable", "differentiable")
    positional = [key for key, each in theirs.items() if each.kind != each.KEYWORD_ONLY and key not in provided]
    assert list(ours)[: len(positional)] == positional
    mine, peer = (each.state_dict()["param_groups"][0] for each in pair(name, [(2, 2)], {}))
    assert mine.items() >= peer.items()


@pytest.mark.parametrize("name", TABLE)
def test_invalid_configurations_raise_the_same_type(name):
    for case in TABLE[name].optim_error_inputs_func(device="cpu", dtype=torch.float32):
        given = case.optimizer_error_input

        def attempt(given=given, case=case):
            params = make_params([(2,)]) if given.params is None else given.params
            optimizer = getattr(optdsl.optim, name)(params, **given.kwargs)
            if case.error_on == OptimizerErrorEnum.STEP_ERROR:
                optimizer.step()

        tensors = [each for each in torch.utils._pytree.tree_leaves(given.kwargs) if isinstance(each, torch.Tensor)]
        if tensors and all(each.numel() == 1 for each in tensors):
            attempt()  # torch limits where a one-element tensor may stand, and optdsl does not.
        elif "SparseAdam does not support complex" in case.error_regex:
            attempt()
        elif "SparseAdam requires dense parameter" in case.error_regex:
            optimizer = optdsl.optim.SparseAdam(given.params)
            with pytest.raises(RuntimeError, match="parameters must be dense"):  # As in every class, the step refuses.
                optimizer.preinitialize()
        elif issubclass(case.error_type, Warning):
            with pytest.warns(case.error_type):
                attempt()
        else:
            with pytest.raises(case.error_type):
                attempt()


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", PEERS)
def test_checkpoints_go_both_ways_in_mid_training(name, foreach):
    for options in configurations(name):
        ours, theirs = pair(name, [(3, 4), (5,)], options, "foreach" if foreach else "single")
        unbroken = train(pair(name, [(3, 4), (5,)], options)[1], 9)
        for start, (source, target) in zip((0, 3), [(theirs, ours), (ours, theirs)], strict=True):
            train(source, 3, start)
            for param, saved in zip(params_of(target), params_of(source), strict=True):
                param.data.copy_(saved.data)
            target.load_state_dict(copy.deepcopy(source.state_dict()))
        theirs.param_groups[0]["foreach"] = foreach
        assert_same(name, train(theirs, 3, start=6), unbroken)


@pytest.mark.parametrize("name", PEERS)
def test_unused_state_does_not_look_used_to_the_peer(name):
    for options in configurations(name):
        ours, theirs = pair(name, [(3, 4)], options)
        ours.preinitialize()
        theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
        assert_same(name, train(theirs, 3), train(pair(name, [(3, 4)], options)[1], 3))


def test_the_schedule_of_transformers_logs_the_rate():
    ours, theirs = pair("HFAdafactor", [(3, 4)], {"warmup_init": True})
    schedules = [transformers.optimization.AdafactorSchedule(each) for each in (ours, theirs)]
    for step in range(3):
        for optimizer, schedule in zip((ours, theirs), schedules, strict=True):
            train(optimizer, 1, start=step)
            schedule.step()
        assert schedules[0].get_last_lr() == pytest.approx([float(schedules[1].get_last_lr()[0])], rel=1e-12)
    assert ours.report(params_of(ours)[0]) == {"lr": schedules[0].get_last_lr()[0]}


SCHEDULERS = {
    "one cycle": lambda each: torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=10),
    "cyclic": lambda each: torch.optim.lr_scheduler.CyclicLR(each, 0.01, 0.1, step_size_up=2),
    "cosine": lambda each: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(each, 3),
    "from zero": lambda each: torch.optim.lr_scheduler.LambdaLR(each, lambda step: step / 4),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_schedulers_drive_both_alike(name, options, scheduler):
    optimizers = pair(name, [(3, 4)], options)
    for optimizer in optimizers:
        with warnings.catch_warnings(action="error"):
            schedule = SCHEDULERS[scheduler](optimizer)
            for step in range(8):
                set_grads(params_of(optimizer), step)
                optimizer.step()
                schedule.step()
    assert_same(name, *optimizers)

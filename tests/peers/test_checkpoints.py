"""Checkpoints pass between our classes and the peers', whole, or are refused."""

import copy
import json

import came_pytorch
import pytest
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import optdsl
from optdsl import optim
from tests.support.catalogue import BY_STEM, ONE_OF_EACH, SPECS
from tests.support.oracle import assert_identical, make_params, params_of, resume, snapshot, train, train_beside_torch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")

IN_TORCH = [spec.program.name for spec in SPECS if hasattr(torch.optim, spec.program.name)]
OPTIONS = {"SGD": {"momentum": 0.9, "dampening": 0.5}, "RMSprop": {"momentum": 0.5, "centered": True}}
SHAPES = [(3, 4), (4, 2)]


def build(home, name, dtype=torch.float32, **options):
    return getattr(home, name)(make_params(SHAPES, dtype), lr=0.05, **OPTIONS.get(name, {}), **options)


def through_dcp(target, source, folder, flatten=False):
    """As trainers do it: the target makes its state by a step with zero gradients, and the files fill that in."""
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    models = [torch.nn.ParameterList(params_of(each)) for each in (source, target)]
    for model in models:
        model.zero_grad()
    dcp.save(get_optimizer_state_dict(models[0], source, options=options), checkpoint_id=folder, no_dist=True)
    loaded = get_optimizer_state_dict(models[1], target, options=options)
    dcp.load(loaded, checkpoint_id=folder, no_dist=True)
    set_optimizer_state_dict(models[1], target, loaded, options=options)
    models[1].load_state_dict(models[0].state_dict())
    return target


@pytest.mark.parametrize("home", [optim, torch.optim], ids=["ours", "torch's"])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
def test_a_full_state_dict_resumes(name, home):
    source, target = train(build(home, name), 3), build(optim, name)
    options = StateDictOptions(full_state_dict=True)
    models = [torch.nn.ParameterList(params_of(each)) for each in (source, target)]
    saved = get_optimizer_state_dict(models[0], source, options=options)
    set_optimizer_state_dict(models[1], target, saved, options=options)
    models[1].load_state_dict(models[0].state_dict())
    assert not any(value is ... for value in target.param_groups[0].values())
    torch.testing.assert_close(params_of(train(target, 3, 3)), params_of(train(source, 3, 3)))


@pytest.mark.quick(way=["file", "distributed"])
@pytest.mark.quick(name=["AdamW", "Adafactor", "Muon", "SGD"])
@pytest.mark.parametrize("way", ["file", "distributed", "flattened"])
@pytest.mark.parametrize("homes", [(optim, torch.optim), (torch.optim, optim)], ids=["to torch", "from torch"])
@pytest.mark.parametrize("name", IN_TORCH)
def test_a_run_goes_on_in_the_other_class(name, homes, way, tmp_path):
    if name == "SparseAdam" and homes[1] is torch.optim and way != "file":
        pytest.skip("torch makes its state by a step with dense zeros, which its own SparseAdam refuses")
    source, target = train_beside_torch(build(homes[0], name), 3), build(homes[1], name)
    source.param_groups[0]["lr"] = 0.02
    resume(target, source) if way == "file" else through_dcp(target, source, tmp_path, way == "flattened")
    tolerance = 2e-3 if name == "Muon" else 1e-5
    results = [params_of(train_beside_torch(each, 3, start=3)) for each in (source, target)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.quick(spec=[*ONE_OF_EACH, BY_STEM["prodigy"], BY_STEM["soap"]])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_our_distributed_checkpoint_resumes_bit_for_bit(spec, dtype, steps, tmp_path):
    def new():
        return spec.cls(make_params(SHAPES, dtype), **spec.busy_options, foreach=True)

    target = through_dcp(new(), train(new(), steps), tmp_path, flatten=True)
    results = [params_of(train(target, 2, start=steps)), params_of(train(new(), steps + 2))]
    assert_identical(*results)


@pytest.mark.parametrize("dampening", [0, 0.5])
def test_a_trainer_that_makes_the_state_appear_by_itself(dampening):
    source, target = (optim.SGD(make_params(SHAPES), lr=0.1, momentum=0.9, dampening=dampening) for _ in range(2))
    train(source, 3)
    for param, saved in zip(params_of(target), params_of(source), strict=True):
        param.data, param.grad = saved.data.clone(), torch.zeros_like(param)
    target.param_groups[0]["lr"] = 0.0
    target.step()
    target.param_groups[0]["lr"] = 0.1
    template = target.state_dict()
    for position, state in template["state"].items():
        for key, tensor in state.items():
            tensor.copy_(source.state_dict()["state"][position][key])
    target.load_state_dict(template)
    assert_identical(params_of(train(target, 2, start=3)), params_of(train(source, 2, start=3)))


@pytest.mark.parametrize("way", ["file", "distributed"])
def test_float32_state_of_bfloat16_weights_is_not_rounded(way, tmp_path):
    source = train(build(optim, "AdamW", torch.bfloat16, state_dtype=torch.float32), 3)
    target = build(optim, "AdamW", torch.bfloat16)
    resume(target, source) if way == "file" else through_dcp(target, source, tmp_path)
    asked = resume(build(optim, "AdamW", torch.bfloat16, state_dtype=torch.bfloat16), source)
    assert {each["exp_avg"].dtype for each in asked.state.values()} == {torch.bfloat16}
    assert_identical(snapshot(train(target, 2, start=3)), snapshot(train(source, 2, start=3)))


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("Adam", "SGD"), ("SGD", "Adam"), ("AdamW", "RMSprop"), ("Lion", "SGD"), ("Adagrad", "Adadelta"), ("LAMB", "SGD")],
)
def test_another_optimizers_checkpoint_is_refused(ours, theirs, steps):
    optimizer = train(getattr(optim, ours)(make_params(SHAPES)), 1)
    before = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match="another optimizer's"):
        optimizer.load_state_dict(train(getattr(torch.optim, theirs)(make_params(SHAPES), lr=0.1), steps).state_dict())
    assert_identical(snapshot(optimizer), before[0])
    assert optimizer.state_dict()["param_groups"] == before[1]


def test_a_count_that_is_kept_in_the_group():
    source, target = train(build(optim, "Adam"), 5), build(optim, "Adam")
    saved = copy.deepcopy(resume(target, source).state_dict())
    for state in saved["state"].values():
        del state["step"]
    with pytest.raises(ValueError, match="no 'step' for parameter 0"):
        target.load_state_dict(saved)
    saved["param_groups"][0]["step"] = 5
    target.load_state_dict(saved)
    assert_identical(snapshot(train(target, 1, start=5)), snapshot(train(source, 1, start=5)))


def test_a_trip_through_json():
    source, target = train(build(optim, "Adam"), 2), build(optim, "Adam")
    saved = json.loads(json.dumps(resume(target, source).state_dict(), default=torch.Tensor.tolist))
    with pytest.raises(ValueError, match="must be a tensor, not list"):
        target.load_state_dict(saved)
    saved["state"] = {at: {k: torch.tensor(v) for k, v in state.items()} for at, state in saved["state"].items()}
    target.state.clear()
    target.load_state_dict(saved)
    assert_identical(snapshot(train(target, 1, start=2)), snapshot(train(source, 1, start=2)))
    saved["state"][7] = saved["state"].pop("1")
    with pytest.raises(ValueError, match="parameter 7, which is in none of its groups"):
        target.load_state_dict(saved)


def test_a_wrapper_that_keeps_its_own_state_in_ours():
    def wrapped():
        wrapper = schedulefree.ScheduleFreeWrapper(build(optim, "RMSprop"), momentum=0.9)
        wrapper.train()
        return wrapper

    source = train(wrapped(), 3)
    target = resume(wrapped(), source)
    assert all("z" in state for state in target.state.values())
    assert_identical(params_of(train(target, 2, start=3)), params_of(train(source, 2, start=3)))


def test_a_checkpoint_of_came_pytorch():
    source = train(came_pytorch.CAME(make_params([(3, 4), (5,)], torch.float32), lr=0.01), 3)
    target = resume(optim.CAME(make_params([(3, 4), (5,)], torch.float32)), source)
    torch.testing.assert_close(params_of(train(target, 2, start=3)), params_of(train(source, 2, start=3)))


@pytest.mark.parametrize("key", ["exact_weights", "max_grad_norm"])
def test_a_key_of_every_group_is_no_sign_of_another_optimizer(key):
    other = optdsl.loads(f"optimizer Other:\n  option {key}: float = 3\n  update:\n    param -= {key} * grad\n")
    plain = optdsl.loads("optimizer Plain:\n  update:\n    param -= grad\n")
    saved, optimizer = train(plain(make_params(SHAPES), max_grad_norm=2.0), 1).state_dict(), plain(make_params(SHAPES))
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["max_grad_norm"] == 2.0 and key in other(make_params(SHAPES)).defaults

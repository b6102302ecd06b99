"""In one process, `torch.distributed.checkpoint` resumes whatever `load_state_dict` does, with no preparation."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from optdsl import optim
from optdsl.wrappers import EMA
from tests.checkpoints.support import WAYS, assert_go_on_alike, model_of, move, new, without_ranks
from tests.support.oracle import assert_identical, params_of, set_grads, train

pytestmark = without_ranks
each_way = pytest.mark.parametrize("way", WAYS[1:])


@each_way
def test_while_gradients_exist(way, tmp_path):
    source, target = train(new(EMA[optim.AdamW]), 3), new(EMA[optim.AdamW])
    set_grads(params_of(target), 0)
    grads = [param.grad for param in params_of(target)]
    move(target, source, way, tmp_path)
    assert all(param.grad is grad for param, grad in zip(params_of(target), grads, strict=True))
    assert_go_on_alike(target, source)


ROWS = [[3.0, -4.0, 2.0], [1.875, -1.25, 0.375]]
TABLES = {"row": tuple(ROWS[0]), "lists": ROWS, "tensor": torch.tensor(ROWS), "tensors": list(torch.tensor(ROWS))}


@each_way
@pytest.mark.parametrize(("saved", "live"), [*((each, "row") for each in TABLES), ("row", "lists"), ("row", "tensors")])
def test_muon(way, saved, live, tmp_path):
    source = train(new(optim.Muon, ns_coefficients=TABLES[saved], ns_bfloat16=False), 3)
    target = new(optim.Muon, ns_coefficients=copy.deepcopy(TABLES[live][::-1]))
    assert_go_on_alike(move(target, source, way, tmp_path), source)


@each_way
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_torchs_checkpoint_before_or_after_a_step_of_ours(name, steps, way, tmp_path):
    options = {"momentum": 0.9} if name == "SGD" else {}
    source = train(new(getattr(torch.optim, name), lr=0.05, **options), 3)
    target = move(train(new(getattr(optim, name), max_grad_norm=1e6), steps), source, way, tmp_path)
    assert target.param_groups[0]["max_grad_norm"] == 1e6
    torch.testing.assert_close(*(params_of(train(each, 3, 3)) for each in (target, source)))


def test_torchs_sgd_on_bfloat16_weights(tmp_path):
    source = train(new(torch.optim.SGD, torch.bfloat16, momentum=0.9), 3)
    target = move(new(optim.SGD, torch.bfloat16), source, "files", tmp_path)
    assert_identical(*([state["momentum_buffer"] for state in each.state.values()] for each in (target, source)))


@each_way
@pytest.mark.parametrize(
    "options",
    [
        {"exact_weights": True},
        {"state_dtype": torch.float32},
        {"rounding_seed": 7, "max_grad_norm": 0.5, "amsgrad": True},
    ],
    ids=["exact", "wide", "options"],
)
def test_arguments_need_not_be_given_again(options, way, tmp_path):
    source = train(new(optim.AdamW, torch.bfloat16, **options), 3)
    assert_go_on_alike(move(new(optim.AdamW, torch.bfloat16), source, way, tmp_path), source)


@each_way
@pytest.mark.parametrize(("saved", "wanted"), [(torch.int8, None), (None, torch.int8)], ids=str)
def test_formats_convert(saved, wanted, way, tmp_path):
    source = train(new(optim.AdamW, shapes=[(64, 64)], state_dtype=saved), 2)
    target, expected = (
        move(new(optim.AdamW, shapes=[(64, 64)], state_dtype=wanted), source, each, tmp_path) for each in (way, "plain")
    )
    assert_go_on_alike(target, expected)


@each_way
def test_saved_in_evaluation(way, tmp_path):
    train(source := new(EMA[optim.AdamW]), 3).eval()
    move(target := new(EMA[optim.AdamW]), source, way, tmp_path).train(), source.train()
    assert_go_on_alike(target, source)


@each_way
def test_an_unused_and_a_frozen_parameter_and_keys_of_the_users(way, tmp_path):
    source, target = (new(optim.AdamW, shapes=[(3,), (4,), (5,)]) for _ in range(2))
    del train(source, 2).state[params_of(source)[0]]
    source.param_groups[0] |= {"initial_lr": 0.5, "tags": {"kind": "body"}}
    models = [model_of(each) for each in (source, target)]
    for model in models:
        model["w1"].requires_grad_(False)
    move(target, source, way, tmp_path)
    assert (target.param_groups[0]["initial_lr"], target.param_groups[0]["tags"]) == (0.5, {"kind": "body"})
    assert_go_on_alike(target, source)


@pytest.mark.parametrize("flatten", [False, True])
def test_a_parameter_that_the_files_lack_is_still_an_error(flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    source, target = train(new(optim.AdamW), 2), new(optim.AdamW)
    dcp.save(get_optimizer_state_dict(model_of(source), source, options=options), checkpoint_id=tmp_path, no_dist=True)
    model = torch.nn.ParameterDict(dict(zip(("w0", "renamed"), params_of(target), strict=True)))
    with pytest.raises((dcp.CheckpointException, RuntimeError), match=r"Missing .*renamed"):
        dcp.load(
            saved := get_optimizer_state_dict(model, target, options=options), checkpoint_id=tmp_path, no_dist=True
        )
        set_optimizer_state_dict(model, target, saved, options=options)


def test_the_optimizer_itself_as_an_entry(tmp_path):
    source, target = train(new(optim.AdamW, torch.bfloat16, exact_weights=True), 3), new(optim.AdamW, torch.bfloat16)
    dcp.save({"model": model_of(source), "optimizer": source}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"model": model_of(target), "optimizer": target}, checkpoint_id=tmp_path, no_dist=True)
    assert_go_on_alike(target, source)


@pytest.mark.parametrize("flatten", [False, True])
def test_beside_an_optimizer_of_torchs(flatten, tmp_path):
    def run():
        params = params_of(new(optim.SGD))
        optimizers = [optim.AdamW(params[:1], backend="single", rounding_seed=3), torch.optim.Adam(params[1:])]
        return torch.nn.ParameterDict({"a": params[0], "b": params[1]}), optimizers

    (model, sources), (other, targets) = run(), run()
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved = get_optimizer_state_dict(model, [train(each, 2) for each in sources], options=options)
    dcp.save({"optimizers": saved}, checkpoint_id=tmp_path, no_dist=True)
    loaded = get_optimizer_state_dict(other, targets, options=options)
    dcp.load({"optimizers": loaded}, checkpoint_id=tmp_path, no_dist=True)
    set_optimizer_state_dict(other, targets, loaded, options=options)
    other.load_state_dict(model.state_dict())
    for pair in zip(targets, sources, strict=True):
        assert_go_on_alike(*pair)

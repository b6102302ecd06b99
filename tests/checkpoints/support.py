"""Builds small runs, and moves them from one optimizer to another in each way that torch offers."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from tests.support.oracle import assert_identical, make_params, params_of, resume, snapshot, train

SHAPES = [(4, 6), (5, 3)]
WAYS = ["plain", "files", "flat files", "memory", "flat memory", "full memory"]
without_ranks = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")


def new(cls, dtype=torch.float32, shapes=SHAPES, **options):
    backend = {"backend": "single"} if hasattr(cls, "rule") else {}
    optimizer = cls(make_params(shapes, dtype), **backend, **options)
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def model_of(optimizer):
    return torch.nn.ParameterDict({f"w{at}": param for at, param in enumerate(params_of(optimizer))})


def move(target, source, way, folder=None):
    """Gives `target` the checkpoint of `source`, and only then its weights."""
    if way == "plain":
        return resume(target, source)
    options = StateDictOptions(flatten_optimizer_state_dict="flat" in way, full_state_dict="full" in way)
    saved = copy.deepcopy(get_optimizer_state_dict(model_of(source), source, options=options))
    if "files" in way:
        dcp.save(saved, checkpoint_id=folder, no_dist=True)
        saved = get_optimizer_state_dict(model_of(target), target, options=options)
        dcp.load(saved, checkpoint_id=folder, no_dist=True)
    set_optimizer_state_dict(model_of(target), target, saved, options=options)
    model_of(target).load_state_dict(model_of(source).state_dict())
    return target


def assert_go_on_alike(target, source):
    assert_identical(*(snapshot(train(each, 3, start=10)) for each in (target, source)))


def assert_refused(optimizer, saved, message):
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups

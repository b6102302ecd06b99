"""`optdsl.checkpoint` resumes a run whose program, when it starts again, makes other groups than were saved."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim import lr_scheduler

import optdsl
from optdsl import checkpoint, optim
from tests.checkpoints.support import without_ranks
from tests.support.oracle import assert_identical, snapshot
from tests.support.runs import Net, assert_go_on_alike, freeze, set_grads, train

# The model is in bfloat16, so that a parameter which drew other random bits would show.
net = partial(Net, dtype=torch.bfloat16)
VECTORS = ("bias", "norm", "long")
SCHEDULERS = {
    "function": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: (1 + step) / 10),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=9),
    "sequence": lambda x: lr_scheduler.SequentialLR(x, [lr_scheduler.LinearLR(x), SCHEDULERS["cosine"](x)], [4]),
}


def created(model, name="adamw", **options):
    return model, optdsl.create(model, name, backend="single", **options)


def listed(model, *layers, cls=optim.AdamW):
    """An optimizer with a group for each of these layers, whose rate follows from its name."""
    groups = [{"params": model.get_submodule(each).parameters(), "lr": 0.01 * len(each)} for each in layers]
    return model, cls(groups, **({"backend": "single"} if hasattr(cls, "rule") else {}))


def members(optimizer):
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def assert_resumes(folder, source, target, kind=None, is_built_first=True, steps=0):
    """Takes `steps` under a scheduler of that kind, and then saves, loads and compares."""
    saved = {"scheduler": SCHEDULERS[kind](source[1])} if kind else {}
    checkpoint.save(folder, *train(*source, steps, **saved), **saved)
    if not is_built_first:
        checkpoint.load(folder, *target)
    loaded = {"scheduler": SCHEDULERS[kind](target[1])} if kind else {}
    checkpoint.load(folder, *(target if is_built_first else ()), **loaded)
    train(*source, 3, start=5, **saved), train(*target, 3, start=5, **loaded)
    assert_go_on_alike(target, source)


@pytest.mark.quick(name=["muon"], frozen=[("weight",)])
@pytest.mark.parametrize("frozen", [("first",), ("weight",), VECTORS], ids=str)
@pytest.mark.parametrize("name", ["adamw_8bit", "muon", "ema[adamw]", "prodigy", "adamw_schedule_free", "adam_mini"])
def test_create_may_leave_out_what_was_frozen_midway(name, frozen, tmp_path):
    source, target = train(*created(net(0), name), 2), created(freeze(net(1), *frozen), name)
    freeze(source[0], *frozen)
    getattr(train(*source, 1)[1], "eval", lambda: None)()
    assert_resumes(tmp_path, source, target)
    source[0].requires_grad_(), target[0].requires_grad_()
    assert_go_on_alike(target, source)
    assert_resumes(tmp_path, target, created(net(2), name))


@pytest.mark.quick(name=["prodigy"], frozen=[("weight",)])
@pytest.mark.parametrize("frozen", [("first",), ("weight",), VECTORS], ids=str)
@pytest.mark.parametrize("name", ["adamw", "muon", "ema[adamw]", "prodigy", "adamw_schedule_free"])
def test_create_may_list_what_the_saved_run_left_out(name, frozen, tmp_path):
    source, (model, optimizer) = train(*created(freeze(net(0), *frozen), name), 3), created(net(1), name)
    getattr(source[1], "eval", lambda: None)()
    assert_resumes(tmp_path, source, (freeze(model, *frozen), optimizer))
    assert set(train(model.requires_grad_(), optimizer, 1)[1].state) >= set(model.first.parameters())


@pytest.mark.quick(kind=["function"], is_thawed=[True], is_built_first=[True])
@pytest.mark.parametrize("is_built_first", [True, False])
@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("is_thawed", [False, True])
def test_a_group_that_was_added_comes_back(is_thawed, kind, is_built_first, tmp_path):
    source, target = created(freeze(net(0), "first")), created(net(1) if is_thawed else freeze(net(1), "first"))
    thawed = train(*source, 2)[0].first.requires_grad_().named_parameters("first")
    source[1].add_param_group({"params": list(thawed), "lr": 0.05, "state_dtype": "int8"})
    train(*source, 1)
    freeze(source[0], *([] if is_thawed else ["first"]))
    assert_resumes(tmp_path, source, target, kind, is_built_first, steps=2)
    assert target[1].param_groups[2]["param_names"] == ["first.weight", "first.bias"]


@pytest.mark.parametrize("cls", [optim.AdamW, torch.optim.AdamW])
def test_a_group_that_trains_is_added_with_a_warning(cls, tmp_path):
    source, target = listed(net(0), "last", "first", cls=cls), listed(net(1), "last", cls=cls)
    with pytest.warns(UserWarning, match="group 1, and so trains 'first.bias', 'first.weight' too"):
        assert_resumes(tmp_path, source, target, "function", steps=2)


@pytest.mark.quick(kind=["sequence"], cls=[optim.AdamW])
@pytest.mark.parametrize("is_built_first", [True, False])
@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("cls", [optim.AdamW, torch.optim.AdamW])
def test_groups_in_another_order_keep_their_places(cls, kind, is_built_first, tmp_path):
    source, target = listed(net(0), "last", "first", cls=cls), listed(net(1), "first", "last", cls=cls)
    before = members(target[1])
    assert_resumes(tmp_path, source, target, kind, is_built_first, steps=2)
    assert members(target[1]) == before


def test_the_kept_positions_serve_a_copy_and_a_step_during_the_backward_pass(tmp_path):
    source, target = listed(net(0), "last", "first"), listed(net(1), "first", "last")
    assert_resumes(tmp_path, source, target, steps=1)
    model, optimizer = copy.deepcopy(target)
    set_grads(source[0], 7)
    source[1].step()
    with optdsl.step_in_backward(optimizer):
        pairs = zip(model.parameters(), source[0].parameters(), strict=True)
        torch.autograd.backward(*zip(*((x, y.grad) for x, y in pairs if y.grad is not None), strict=True))
    assert_identical(list(model.parameters()), list(source[0].parameters()))


def test_a_new_group_joins_the_schedule_where_the_others_are(tmp_path):
    source, target = listed(net(0), "last"), listed(net(1), "first", "last")
    saved, loaded = (SCHEDULERS["cosine"](run[1]) for run in (source, target))
    checkpoint.save(tmp_path, *train(*source, 3, scheduler=saved), scheduler=saved)
    checkpoint.load(tmp_path, *target, scheduler=loaded)
    train(*source, 2, scheduler=saved), train(*target, 2, scheduler=loaded)
    [rate] = saved.get_last_lr()
    assert loaded.get_last_lr() == pytest.approx([rate * 5 / 4, rate])
    assert_identical(target[0].last.weight, source[0].last.weight)


def test_the_scheduler_of_a_second_optimizer_gets_its_own_rate(tmp_path):
    first, (model, second) = listed(net(0), "last"), listed(net(1), "first")
    train(model, second, 2, scheduler=(saved := SCHEDULERS["cosine"](second)))
    checkpoint.save(tmp_path, *first, second=second, scheduler=saved)
    checkpoint.load(tmp_path, scheduler=SCHEDULERS["cosine"](loaded := listed(model, "first")[1]))
    assert loaded.param_groups[0]["lr"] == second.param_groups[0]["lr"]


def test_each_part_of_a_combined_optimizer_gets_its_groups(tmp_path):
    def run(model, layers, order):
        parts = listed(model, *layers)[1], listed(model, "second", cls=optim.Lion)[1]
        return model, optdsl.combine(*parts[::order])

    source, target = train(*run(net(0), ["first", "last"], 1), 2), run(freeze(net(1), "first"), ["last"], -1)
    freeze(source[0], "first")
    assert_resumes(tmp_path, source, target, "function", steps=1)
    assert [len(part.param_groups) for part in target[1].parts] == [1, 2]


@without_ranks
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_checkpoint_of_torchs_functions_is_regrouped_too(is_flat, tmp_path):
    source, target = train(*listed(Net(0), "last", "first", "norm"), 2), listed(freeze(Net(1), "last"), "norm", "first")
    states = get_state_dict(*source, options=StateDictOptions(flatten_optimizer_state_dict=is_flat))
    dcp.save(dict(zip(("model", "optim"), states, strict=True)), checkpoint_id=tmp_path)
    checkpoint.load(tmp_path, *target)
    target[0].requires_grad_()
    assert_go_on_alike(target, source)


@pytest.mark.quick(seed=[0, 1])
@pytest.mark.parametrize("seed", range(30))
def test_any_order_and_any_frozen_parameters_resume(seed, tmp_path):
    draw, names = random.Random(seed), [name for name, _ in Net().named_parameters()]
    group_of, frozen = {name: draw.randrange(4) for name in names}, draw.sample(names, draw.randrange(8))

    def run(model, left_out):
        order = [name for name in draw.sample(names, len(names)) if name not in left_out]
        groups = {group_of[name]: {"params": [], "lr": 0.01 * (1 + group_of[name])} for name in order}
        for name in order:
            groups[group_of[name]]["params"].append(model.get_parameter(name))
        return model, optim.AdamW(groups.values(), backend="single")

    source = train(*run(net(0), draw.sample(frozen, len(frozen) // 2)), 2)
    freeze(source[0], *frozen)
    for restart in (1, 2):
        target = run(net(restart), draw.sample(frozen, len(frozen) // 2))
        freeze(target[0], *frozen)
        assert_resumes(tmp_path, source, target, steps=1)
        source = target


@pytest.mark.parametrize("name", ["adamw_8bit", "adamw"])
def test_embeddings_keep_their_32_bits_under_other_names_or_when_left_out(name, tmp_path):
    def tables(seed):
        torch.manual_seed(seed)
        return nn.ModuleDict({"words": nn.Embedding(70, 64), "places": nn.Embedding(70, 64), "head": nn.Linear(64, 70)})

    source = train(*created(nn.DataParallel(tables(0)), "adamw_8bit"), 2)
    model, optimizer = created(freeze(tables(1), "places"), name)
    checkpoint.save(tmp_path, *source)
    checkpoint.load(tmp_path, model, optimizer)
    assert_go_on_alike((model.requires_grad_(), optimizer), source)


def test_a_refusal_takes_back_the_changes_of_groups(tmp_path):
    source, (model, optimizer) = created(net(0)), train(*created(freeze(net(1), *VECTORS, "first"), "lion"), 1)
    checkpoint.save(tmp_path, *train(*source, 1), scheduler=SCHEDULERS["function"](source[1]))
    scheduler = SCHEDULERS["function"](optimizer)
    before = members(optimizer), copy.deepcopy(scheduler.state_dict()), snapshot(optimizer)
    with pytest.raises(ValueError, match="Lion can't continue"):
        checkpoint.load(tmp_path, model, optimizer, scheduler=scheduler)
    assert (members(optimizer), scheduler.state_dict()) == before[:2]
    assert_identical(snapshot(optimizer), before[2])


def test_the_optimizer_of_other_layers_is_refused(tmp_path):
    checkpoint.save(tmp_path, *listed(net(), "last"))
    with pytest.raises(ValueError, match=r"'last\.weight', which the optimizer lacks"):
        checkpoint.load(tmp_path, *listed(net(), "first"))
    with pytest.raises(ValueError, match=r"'first\.weight', which the checkpoint's lacks"):
        checkpoint.load(tmp_path, *listed(freeze(net(), "last"), "first"))

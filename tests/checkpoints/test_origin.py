"""A checkpoint loads only into the rule that made it."""

import copy
from pathlib import Path

import pytest
import pytorch_optimizer
import torch

import optdsl
from optdsl import optim
from optdsl.wrappers import EMA
from tests.checkpoints.support import assert_go_on_alike, assert_refused, move, new, without_ranks
from tests.support.catalogue import SPECS
from tests.support.oracle import resume, train, train_beside_torch

CLASSES = {spec.program.name: getattr(optim, spec.program.name) for spec in SPECS}
SAME = {("Adam", "AdamW"), ("AdamW", "Adam")}
# By class and number of steps, for one parameter of this shape. They don't name their rule.
RELEASED, SHAPES = torch.load(Path(__file__).with_name("every_rule_of_3c33f21.checkpoints")), [(4, 6)]
MINE = (
    "optimizer Mine:\n  option lr: float = 0.1\n{}  state m = zeros(param)\n  update:\n    m += grad\n    param -= {}\n"
)


def pairs_that_load(checkpoints):
    found = set()
    for name, cls in CLASSES.items():
        optimizer = new(cls, shapes=SHAPES)
        for writer, saved in checkpoints.items():
            try:
                optimizer.load_state_dict(saved)
            except ValueError:
                assert writer != name
            else:
                found.add((writer, name))
                optimizer = new(cls, shapes=SHAPES)
    return {(writer, name) for writer, name in found if writer != name}


@pytest.mark.parametrize("steps", [0, 2])
def test_every_pair_of_classes(steps):
    checkpoints = {name: train(new(cls, shapes=SHAPES), steps).state_dict() for name, cls in CLASSES.items()}
    assert pairs_that_load(checkpoints) == SAME


@pytest.mark.parametrize(
    ("steps", "alike"), [(0, {"Adamax", "Grams", "LaProp", "StableAdamW"}), (2, {"Grams", "StableAdamW"})]
)
def test_every_pair_with_a_released_checkpoint(steps, alike):
    """The rules that are `alike` saved the very same keys."""
    found = pairs_that_load({name: saved for (name, taken), saved in RELEASED.items() if taken == steps})
    assert {pair for pair in found if not alike.issuperset(pair)} == SAME


@pytest.mark.parametrize("steps", [0, 2])
def test_every_class_of_torch_into_every_class(steps):
    theirs = {name: getattr(torch.optim, name) for name in CLASSES if hasattr(torch.optim, name)}
    checkpoints = {name: train_beside_torch(new(x, shapes=SHAPES), steps).state_dict() for name, x in theirs.items()}
    assert pairs_that_load(checkpoints) == SAME


@pytest.mark.parametrize(("writer", "reader"), [("Prodigy", "AdamW"), ("DAdaptAdam", "AdamW"), ("LaProp", "Grams")])
def test_another_librarys_rule_that_has_our_states_and_more(writer, reader):
    theirs = getattr(pytorch_optimizer, writer)([torch.nn.Parameter(torch.ones(SHAPES[0]))])
    saved = train(theirs, 2).state_dict()
    saved["param_groups"][0].pop("weight_decouple", None)  # It would be refused for this key first.
    assert_refused(new(CLASSES[reader], shapes=SHAPES), saved, f"as {writer}'s does")


def test_a_refusal_names_the_writer_and_changes_nothing():
    assert_refused(train(new(optim.GaLore), 1), train(new(optim.Lion), 2).state_dict(), "Lion saved it")


@without_ranks
@pytest.mark.parametrize("way", ["files", "flat files", "flat memory"])
def test_a_distributed_checkpoint_of_a_rule_with_the_same_keys(way, tmp_path):
    with pytest.raises(ValueError, match="Grams saved it"):
        move(target := new(optim.StableAdamW), train(new(optim.Grams), 2), way, tmp_path)
    assert_go_on_alike(target, new(optim.StableAdamW))


@pytest.mark.parametrize("home", [optim, torch.optim], ids=["ours", "torch's"])
def test_coupled_decay_does_not_become_decoupled(home):
    saved = train(new(home.Adam, weight_decay=0.1), 2).state_dict()
    assert_refused(new(optim.AdamW), saved, "decoupled_weight_decay=False")


@pytest.mark.parametrize(("writer", "reader"), sorted(SAME))
def test_a_derived_spec_and_its_base(writer, reader):
    source = train(new(CLASSES[writer]), 2)
    assert_go_on_alike(resume(new(CLASSES[reader]), source), source)


@pytest.mark.parametrize("is_named", [True, False])
def test_a_wrapper_is_not_dropped(is_named):
    saved = train(new(EMA[optim.AdamW]), 2).state_dict()
    if not is_named:
        del saved["param_groups"][0]["optdsl_rule"]
    assert_refused(new(optim.AdamW), saved, "another optimizer's.*EMA")


def test_an_edited_spec_and_a_renamed_one():
    source = train(new(optdsl.loads(MINE.format("", "lr * m"))), 2)
    edited = optdsl.loads(text := MINE.format("  option boost: float = 1\n", "lr * boost * m"))
    saved, renamed = copy.deepcopy(source.state_dict()), new(optdsl.loads(text.replace("Mine", "Yours")))
    assert_go_on_alike(resume(new(edited), source), source)
    assert_refused(renamed, saved, "delete 'optdsl_rule'")
    del saved["param_groups"][0]["optdsl_rule"]
    renamed.load_state_dict(saved)
    assert [state["step"] for state in renamed.state.values()] == [2, 2]

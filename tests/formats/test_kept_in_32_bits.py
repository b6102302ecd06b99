"""`keep_32bit`, which spares some members of a group its 8-bit state."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import optdsl
from optdsl import checkpoint, optim
from optdsl.runtime.formats.blocks.tensor import Quantized
from tests.support.oracle import assert_identical, make_params, params_of, resume, snapshot, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def model(dtype=torch.float32):
    return nn.ParameterList(make_params([(16, 64)] * 3, dtype))


def kept(source, backend="single", **settings):
    settings = {"state_dtype": "int8", "keep_32bit": ["1"]} | settings
    return optim.AdamW(source.named_parameters(), backend=backend, **settings)


def formats(optimizer):
    averages = (optimizer.state[param]["exp_avg"] for param in params_of(optimizer))
    return [torch.int8 if isinstance(each, Quantized) else each.dtype for each in averages]


MIXED = [torch.int8, torch.float32, torch.int8]


@pytest.mark.quick(backend=["single", "c"])
@pytest.mark.parametrize("backend", ["single", "foreach", "c"])
def test_it_equals_a_group_of_its_own(backend):
    actual, (first, second, third) = kept(model(torch.bfloat16), backend), model(torch.bfloat16)
    groups = [{"params": [first]}, {"params": [second], "state_dtype": "float32"}, {"params": [third]}]
    expected = optim.AdamW(groups, state_dtype="int8", backend=backend)
    assert_identical(snapshot(train(actual, 3)), snapshot(train(expected, 3)))
    assert formats(actual) == MIXED


def test_it_can_change_midway_and_means_nothing_without_8_bits():
    optimizer = train(kept(model()), 1)
    optimizer.param_groups[0]["keep_32bit"] = ("0", "2")
    assert formats(train(optimizer, 1, 1)) == [torch.float32, torch.int8, torch.float32]
    assert formats(train(kept(model(), state_dtype="bfloat16"), 1)) == [torch.bfloat16] * 3


def test_a_step_during_the_backward_pass():
    optdsl.step_in_backward(optimizer := kept(source := model()))
    sum(each.square().sum() for each in source).backward()
    assert formats(optimizer) == MIXED


@pytest.mark.slow
def test_a_compiled_step():
    optimizer = kept(source := model())
    sum(each.square().sum() for each in source).backward()
    torch.compile(optimizer.step, fullgraph=True, backend="aot_eager")()
    assert formats(optimizer) == MIXED


def test_a_checkpoint_with_other_names_and_a_copy_resume_exactly():
    source = train(kept(nn.Sequential(model()), keep_32bit=["0.1"]), 2)
    others = resume(kept(model()), source), copy.deepcopy(source)
    train(source, 2, 2)
    for each in others:
        assert_identical(snapshot(train(each, 2, 2)), snapshot(source))
        assert formats(each) == MIXED


def test_a_folder_restores_it(tmp_path):
    first, second = model(), model()
    checkpoint.save(tmp_path / "run", first, source := train(kept(first), 2))
    checkpoint.load(tmp_path / "run", second, target := optim.AdamW(second.parameters(), backend="single"))
    assert_identical(snapshot(train(target, 2, 2)), snapshot(train(source, 2, 2)))


@pytest.mark.parametrize("settings", [{"keep_32bit": ()}, {"keep_32bit": ["0"]}, {"min_8bit_size": 4096}], ids=str)
def test_torchs_functions_convert_each_state_to_the_format_that_the_new_optimizer_has(settings, tmp_path):
    source = train(kept(first := model()), 2)
    dcp.save({"optimizer": get_optimizer_state_dict(first, source)}, checkpoint_id=tmp_path)
    target = kept(second := model(), **settings)
    dcp.load(read := {"optimizer": get_optimizer_state_dict(second, target)}, checkpoint_id=tmp_path)
    set_optimizer_state_dict(second, target, read["optimizer"])
    second.load_state_dict(first.state_dict())
    assert_identical(snapshot(target), snapshot(resume(kept(model(), **settings), source)))


def test_a_name_that_no_parameter_has_is_refused():
    with pytest.raises(ValueError, match="keep_32bit has 'embed', which is the name of no parameter here: one is '0'"):
        kept(model(), keep_32bit=["embed"])
    with pytest.raises(ValueError, match=r"pass model\.named_parameters"):
        optim.AdamW8bit(model().parameters(), keep_32bit=["1"])

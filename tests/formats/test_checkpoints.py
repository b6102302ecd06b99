"""Checkpoints of each format resume, convert and import. A damaged one is refused."""

import copy
import io
import math

import bitsandbytes
import pytest
import torch
import torchao.optim

from optdsl import optim
from optdsl.runtime.formats.blocks.tensor import Quantized
from optdsl.tools.timing import peak_bytes
from optdsl.tools.workloads import WORKLOADS
from tests.peers.test_checkpoints import through_dcp
from tests.support.device import QUICK_BACKENDS, TORCH_BACKENDS
from tests.support.oracle import assert_identical, make_params, params_of, resume, set_grads, snapshot, train

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPES = [(64, 70), (5,), (2, 17, 128)]
BOTH = {"state_dtype": torch.int8, "exact_weights": True}


def new(dtype=torch.bfloat16, cls=optim.AdamW, **options):
    return cls(make_params(SHAPES, dtype), **options)


def moments(optimizer):
    return [each[key].float() for each in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq") if key in each]


@pytest.mark.quick(backend=TORCH_BACKENDS)
@pytest.mark.quick(name=["AdamW"])
@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("way", ["file", "copy", "distributed"])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_run_resumes_bit_for_bit(name, way, backend, tmp_path):
    options = BOTH | {"backend": backend, "cls": getattr(optim, name)} | ({"momentum": 0.9} if name == "SGD" else {})
    source, target = train(new(**options), 3), new(**options)
    if way == "distributed":
        through_dcp(target, source, tmp_path)
    else:
        target = resume(target, source) if way == "file" else copy.deepcopy(source)
    assert_identical(*(list(train(each, 3, 3).float32_weights().values()) for each in (target, source)))


def test_formats_convert_both_ways():
    plain = train(new(torch.float32), 3)
    coded = resume(new(torch.bfloat16, **BOTH), plain)
    assert isinstance(coded.state[params_of(coded)[0]]["exp_avg"], Quantized)
    torch.testing.assert_close(moments(coded), moments(plain), rtol=0.05, atol=1e-4)
    back = resume(new(torch.float32), train(coded, 1, 3))
    assert_identical(moments(back), moments(coded))
    assert {type(value) for state in train(back, 1, 4).state.values() for value in state.values()} == {torch.Tensor}
    assert [*map(sorted, back.state.values())] == [["exp_avg", "exp_avg_sq", "step"]] * 3


@pytest.mark.parametrize("change", [torch.zeros_like, torch.clone, lambda each: each.to("cpu", copy=True)])
def test_data_can_be_assigned(change):
    ours, expected = (train(new(**BOTH), 2) for _ in range(2))
    ours.state[params_of(ours)[0]]["exp_avg"].data = change(ours.state[params_of(ours)[0]]["exp_avg"].data)
    state = expected.state[params_of(expected)[0]]
    state["exp_avg"] = change(state["exp_avg"])
    assert_identical(*(moments(train(each, 1, 2)) for each in (ours, expected)))


def test_a_state_can_be_printed_copied_and_saved():
    state, file = next(iter(train(new(**BOTH), 2).state.values()))["exp_avg"], io.BytesIO()
    assert f"{state[0, 1]:.3f}" == f"{state.float()[0, 1]:.3f}"
    assert_identical(copy.deepcopy(state[1]), state.float()[1])
    torch.save(state, file), file.seek(0)
    assert_identical(torch.load(file).float(), state.float())


def test_torch_does_not_take_codes_for_numbers():
    theirs = resume(new(torch.float32, torch.optim.AdamW), train(new(torch.float32, state_dtype="int8"), 1))
    with pytest.raises((AttributeError, TypeError)):
        train(theirs, 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["exp_avg"].pop("scales"), "needs 'codes' and 'scales'"),
        (lambda state: state["exp_avg"].update(codes=state["exp_avg"]["codes"][:1]), "the codes of state 'exp_avg'"),
        (lambda state: state["exp_avg"].update(codes=state["exp_avg"]["codes"].float()), "must be torch.uint8"),
        (lambda state: state["exp_avg"].update(scales=torch.ones(3)), "the scales of state 'exp_avg'"),
        (lambda state: state["exp_avg"]["scales"].fill_(math.nan), "are damaged"),
        (lambda state: state.update({"param:remainder": torch.zeros(3).short()}), "has shape"),
        (lambda state: state.update({"param:remainder": state["param:remainder"][..., 0]}), "has dtype"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, message):
    saved, target = train(new(**BOTH), 2).state_dict(), train(new(**BOTH), 1)
    before = snapshot(target)
    damage(saved["state"][2])
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(saved)
    assert_identical(snapshot(target), before)


def test_adamw_takes_at_most_2_15_bytes_on_gpt2():
    params = [torch.empty(shape, device="meta") for shape in WORKLOADS["gpt2"]]
    (optimizer := optim.AdamW(params, state_dtype=torch.int8)).preinitialize()
    size = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
    assert 2.125 < size / sum(map(torch.numel, params)) < 2.15


def test_memory_stays_near_that_of_the_state():
    first, second = (optim.AdamW(make_params([(2048, 2048)], torch.float32), state_dtype="int8") for _ in range(2))
    set_grads(params_of(first), 0)
    state, file = 2.125 * 2048**2, io.BytesIO()
    assert peak_bytes(first.step, "cpu") < 1.01 * state
    assert peak_bytes(first.step, "cpu") < 0.01 * state
    assert (
        peak_bytes(lambda: torch.save(first.state_dict(), file), "cpu")
        < 0.01 * state
        < state
        < file.tell()
        < 1.01 * state
    )
    assert peak_bytes(lambda: second.load_state_dict(first.state_dict()), "cpu") < 1.1 * state
    wide = train(optim.AdamW(params_of(first)), 1).state_dict()
    assert peak_bytes(lambda: second.load_state_dict(wide), "cpu") < 1.6 * state


@pytest.mark.parametrize("name", ["Adam8bit", "AdamW8bit", "AdamW32bit", "Lion8bit", "Lion32bit"])
def test_it_continues_a_run_of_bitsandbytes(name):
    theirs = train(new(torch.float32, getattr(bitsandbytes.optim, name), lr=0.01, weight_decay=0.3), 3)
    cls = getattr(optim, name.removesuffix("8bit").removesuffix("32bit"))
    ours, coded = (resume(new(torch.float32, cls, state_dtype=each), theirs) for each in (None, torch.int8))
    torch.testing.assert_close(moments(coded), moments(ours), rtol=0.05, atol=1e-4)
    torch.testing.assert_close(params_of(train(ours, 1, 3)), params_of(train(theirs, 1, 3)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("absmax2"), "lacks its codes"),
        (lambda state: state.update(absmax1=state["absmax1"][1:]), "is damaged"),
        (lambda state: state.update(state1=state["state1"].flatten()[:-1]), "has shape"),
        (lambda state: [state.pop(f"{key}2") for key in ("state", "qmap", "absmax")], "lacks 'exp_avg_sq'"),
    ],
)
def test_a_damaged_one_of_bitsandbytes_is_refused(damage, message):
    saved, target = train(new(torch.float32, bitsandbytes.optim.AdamW8bit), 1).state_dict(), new(torch.float32)
    damage(saved["state"][0]["__bnb_optimizer_quant_state__"])
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(saved)
    assert not target.state


def test_another_rule_of_bitsandbytes_is_refused():
    with pytest.raises(ValueError, match="another optimizer's"):
        resume(new(torch.float32, optim.Lion), train(new(torch.float32, bitsandbytes.optim.AdamW8bit), 1))


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_it_continues_a_run_of_torchao(name):
    with torch.compiler.set_stance("force_eager"):
        theirs = train(new(torch.float32, getattr(torchao.optim, name), lr=0.01), 3)
        ours, coded = (resume(new(torch.float32, state_dtype=each), theirs) for each in (None, torch.int8))
        torch.testing.assert_close(moments(coded), moments(ours), rtol=0.05, atol=1e-4)
        torch.testing.assert_close(params_of(train(ours, 1, 3)), params_of(train(theirs, 1, 3)))

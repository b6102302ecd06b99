"""bitsandbytes' classes in `optdsl.optim`, beside that library's own on a CPU."""

import copy
import inspect
import pickle
import pkgutil
import subprocess
import sys
import typing

import bitsandbytes
import pytest
import torch

import optdsl
from optdsl import bnb_stubs, checkpoint, optim, wrappers
from optdsl.bnb import MEMBERS
from optdsl.runtime.formats.blocks.tensor import Quantized
from tests.support.oracle import assert_identical, make_params, params_of, resume, snapshot, train

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")
# The first doesn't end with a full block of bitsandbytes'. The last has 8-bit state only without `min_8bit_size`.
SHAPES = [(64, 70), (5,), (2, 16, 128), (16, 64)]
OPTIONS = {
    "Adam": {"betas": (0.8, 0.9), "eps": 1e-3},
    "AdamW": {"betas": (0.8, 0.9), "eps": 1e-3},
    "Lion": {"betas": (0.8, 0.9)},
    "AdEMAMix": {"betas": (0.8, 0.9, 0.99), "alpha": 3.0, "t_alpha": 5, "t_beta3": 4},
    "RMSprop": {"alpha": 0.8, "eps": 1e-3},
    "SGD": {"momentum": 0.8},
}
WITH_BITS = [f"{name}{bits}bit" for name in OPTIONS for bits in (8, 32)]


def new(cls, dtype=torch.float32, **options):
    return cls(make_params(SHAPES, dtype), **options)


def ours(name, **options):
    return new(getattr(optim, name), backend="single", **options)


def theirs(name, **options):
    return new(getattr(bitsandbytes.optim, name), **options)


def unusual(name):
    return {"lr": 0.01, "weight_decay": 0.3, **OPTIONS[MEMBERS[name].family.rule]}


def are_coded(optimizer):
    states = (optimizer.state[param].values() for param in params_of(optimizer))
    return [any(isinstance(x, Quantized) or getattr(x, "dtype", None) == torch.uint8 for x in each) for each in states]


def moves(optimizer):
    return [now.detach() - first.detach() for now, first in zip(params_of(optimizer), make_params(SHAPES), strict=True)]


def test_every_class_of_these_updates_is_there():
    names = {name for name in dir(bitsandbytes.optim) if name.endswith("bit") or name.startswith("Paged")}
    assert set(MEMBERS) == {name for name in names if not name.startswith(("Adagrad", "LAMB", "LARS"))}
    assert set(MEMBERS) <= set(optim.__all__) & set(dir(optim))


@pytest.mark.parametrize("name", MEMBERS)
def test_the_arguments_have_its_order_and_its_defaults(name):
    cls = pkgutil.resolve_name(f"optdsl.optim.{name}")
    assert pickle.loads(pickle.dumps(cls)) is cls and cls.__name__ == name
    found, expected = (inspect.signature(each).parameters for each in (cls, getattr(bitsandbytes.optim, name)))
    assert [x.name for x in found.values() if x.kind is x.POSITIONAL_OR_KEYWORD][: len(expected)] == list(expected)
    defaults = {key: each.default for key, each in expected.items() if each.default is not each.empty}
    assert {key: found[key].default for key in defaults} == defaults
    assert typing.get_type_hints(cls.__init__).keys() == found.keys()


def test_the_stubs_for_type_checkers_have_the_same_bases_and_arguments():
    def leading(cls):
        arguments = inspect.signature(cls).parameters.values()
        return [(each.name, each.default) for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD]

    stubs = vars(bnb_stubs)
    exec("from optdsl.optim import *", imported := {})
    for name in MEMBERS:
        assert leading(stubs[name]) == leading(imported[name]), name
        assert stubs[name].__mro__[2] is imported[name].__base__


@pytest.mark.parametrize("name", MEMBERS)
def test_it_follows_bitsandbytes(name):
    actual, expected = (train(make(name, **unusual(name)), 7) for make in (ours, theirs))
    assert are_coded(actual) == are_coded(expected)
    for is_coded, found, wanted in zip(are_coded(actual), moves(actual), moves(expected), strict=True):
        # The two libraries round to 8 bits in their own ways, and Lion then takes other signs.
        assert (found - wanted).norm() < (1e-4 if not is_coded else 0.1 if "Lion" in name else 0.03) * wanted.norm()


@pytest.mark.parametrize("name", WITH_BITS)
def test_it_resumes_a_checkpoint_of_bitsandbytes_with_the_options_that_were_saved(name):
    source = train(theirs(name, **unusual(name)), 3)
    coded, exact = (resume(ours(name, state_dtype=each), source) for each in (None, "float32"))
    assert are_coded(coded) == are_coded(source)
    torch.testing.assert_close(
        *([{key: x.float() for key, x in each.state[p].items()} for p in params_of(each)] for each in (coded, exact)),
        rtol=0.05,
        atol=1e-3,
    )
    torch.testing.assert_close(params_of(train(exact, 1, 3)), params_of(train(source, 1, 3)))
    again = resume(ours(name), coded)
    assert_identical(snapshot(train(again, 2, 3)), snapshot(train(coded, 2, 3)))


@pytest.mark.parametrize("name", ["Adam8bit", "AdEMAMix8bit"])  # Without state, nothing marks the others as its.
def test_it_resumes_a_checkpoint_from_before_the_first_step(name):
    source = theirs(name, **unusual(name))
    target = resume(ours(name), source)
    torch.testing.assert_close(params_of(train(target, 1)), params_of(train(source, 1)))


@pytest.mark.parametrize("name", ["AdamW8bit", "Lion8bit", "AdEMAMix8bit", "RMSprop8bit", "SGD8bit", "Adagrad8bit"])
def test_no_other_update_takes_its_checkpoint(name):
    source = train(theirs(name, lr=0.01, **({"momentum": 0.9} if "SGD" in name else {})), 1)
    takers = set()
    for other in ("AdamW", "Lion", "AdEMAMix", "RMSprop", "SGD", "Adagrad", "Adadelta", "LARS", "Muon", "RMSpropTF"):
        params = make_params(SHAPES, torch.float32)
        target = getattr(optim, other)([{"params": params, "algorithm": "adamw"}] if other == "Muon" else params)
        try:
            takers.add(type(resume(target, source)).__name__)
        except ValueError:
            assert not target.state
    assert takers == {name.removesuffix("8bit")}


@pytest.mark.parametrize("idle_rows", [[], [0, 1, 2, 3, 4, 60, 61, 62, 63]], ids=["all rows", "idle ends"])
def test_the_slow_average_is_read_as_the_kernels_of_a_cpu_or_of_a_gpu_lay_it_out(idle_rows):
    source = theirs("AdEMAMix8bit")
    weight = params_of(source)[0]
    weight.grad = torch.arange(1.0, 1 + weight.numel()).view_as(weight).index_fill(0, torch.tensor(idle_rows).long(), 0)
    source.step()
    from_cpu = resume(ours("AdEMAMix8bit"), source)
    scales = source.state[weight]["absmax1"].view(-1)
    # A GPU's kernels find the second average's scales at numel // 256, where this has 18 for the first.
    scales[17:] = torch.cat([scales[18:], torch.zeros(1)])
    for target in (from_cpu, resume(ours("AdEMAMix8bit"), source)):
        assert (snapshot(target)[0]["exp_avg_slow"] - 1e-4 * weight.grad).abs().max() < 0.01 * 1e-4 * weight.grad.max()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("AdamW8bit", {"amsgrad": True}, r"amsgrad=True.*AdamW\(..., state_dtype='int8'\)"),
        ("RMSprop32bit", {"momentum": 0.9}, "momentum=0.9, which bitsandbytes never applies"),
        ("SGD8bit", {"momentum": 0.9, "nesterov": True}, "nesterov=True"),
        ("Lion8bit", {"percentile_clipping": 5}, "percentile_clipping must be 100.*max_grad_norm"),
        ("Adam8bit", {"block_wise": False}, "block_wise must be True"),
        ("Adam8bit", {"args": object()}, "args must be None"),
        ("Adam8bit", {"is_paged": 5}, "is_paged must be"),  # Older releases had `percentile_clipping` in its place.
        ("PagedAdamW", {"optim_bits": 16}, "optim_bits must be 32 or 8"),
        ("AdamW32bit", {"optim_bits": 8}, "has 32-bit state"),
        ("AdamW8bit", {"learning_rate": 1}, r"AdamW8bit\(\) got an unexpected keyword argument 'learning_rate'"),
    ],
)
def test_an_argument_that_would_not_be_honoured_is_refused(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours(name, **options)


@pytest.mark.parametrize("size", [1024, 4096, 4097, 16384])
def test_optim_bits_and_min_8bit_size_choose_the_format_as_they_do_there(size):
    options = {"optim_bits": 8, "min_8bit_size": size}
    actual = ours("PagedAdamW", **options, percentile_clipping=100, block_wise=True)
    assert are_coded(train(actual, 1)) == are_coded(train(theirs("PagedAdamW", **options), 1))
    assert are_coded(resume(ours("AdamW8bit", min_8bit_size=size), actual)) == are_coded(actual)


def test_state_of_32_bits_is_that_for_16_bit_weights_too():
    optimizer = train(ours("PagedAdamW32bit", dtype=torch.bfloat16), 1)
    assert {each["exp_avg"].dtype for each in optimizer.state.values()} == {torch.float32}
    assert not optimizer.param_groups[0]["offload"]


def test_small_bfloat16_parameters_have_its_32_bits_and_resume_them_exactly():
    source = train(theirs("AdamW8bit", dtype=torch.bfloat16), 2)
    fresh, resumed = train(ours("AdamW8bit", dtype=torch.bfloat16), 1), ours("AdamW8bit", dtype=torch.bfloat16)
    resumed.load_state_dict(source.state_dict())
    for at in (1, 3):
        saved, new, loaded = (each.state[params_of(each)[at]] for each in (source, fresh, resumed))
        assert new["exp_avg_sq"].dtype == torch.float32
        assert_identical(loaded["exp_avg_sq"], saved["state2"])


def test_a_checkpoint_moves_to_the_rule_with_the_same_settings_and_back():
    source = train(ours("AdamW8bit", lr=0.1), 2)
    plain = resume(ours("AdamW", state_dtype="int8", min_8bit_size=4096), source)
    back = resume(ours("AdamW8bit"), train(plain, 1, 2))
    assert_identical(snapshot(train(back, 1, 3)), snapshot(train(source, 2, 2)))


def test_a_folder_tells_the_rule_which_parameters_had_8_bits(tmp_path):
    models = [torch.nn.ParameterList(make_params(SHAPES, torch.float32)) for _ in range(2)]
    source, target = train(optim.AdamW8bit(models[0], backend="single"), 2), optim.AdamW(models[1], backend="single")
    checkpoint.save(tmp_path / "run", models[0], source)
    checkpoint.load(tmp_path / "run", models[1], target)
    assert_identical(snapshot(train(target, 2, 2)), snapshot(train(source, 2, 2)))


def test_copies_and_new_groups_keep_the_format():
    first, *others = make_params(SHAPES, torch.float32)
    optimizer = optim.Adam8bit(others, 0.1, (0.8, 0.9), 1e-3, 0.3, backend="single", max_grad_norm=1.0)
    optimizer.add_param_group({"params": [first]})
    assert are_coded(train(optimizer, 1)) == [False, True, False, True]
    assert optim.Adam8bit(others, **optimizer.defaults).defaults == optimizer.defaults
    copies = [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    train(optimizer, 1, 1)
    for each in copies:
        assert type(each) is optim.Adam8bit
        assert_identical(snapshot(train(each, 1, 1)), snapshot(optimizer))


def test_they_combine():
    params = make_params(SHAPES, torch.float32)
    parts = optim.Lion8bit(params[:2], backend="single"), optim.AdamW32bit(params[2:], backend="single")
    assert are_coded(train(optdsl.combine(*parts), 1)) == [True, False, False, False]


@pytest.mark.quick(names=["EMA"])
@pytest.mark.parametrize("names", [*wrappers.__all__, "EMA Cautious"])
def test_a_wrapper_keeps_the_format_and_the_arguments(names):
    cls, plain = optim.Adam8bit, optim.Adam
    for name in reversed(names.split()):
        cls, plain = (getattr(wrappers, name)[each] for each in (cls, plain))
    assert pickle.loads(pickle.dumps(cls)) is cls and cls.__name__ == f"{names.replace(' ', '')}Adam8bit"
    actual = cls(make_params(SHAPES, torch.float32), 0.1, (0.8, 0.9), 1e-3, 0.3, False, 32, backend="single")
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3, "decoupled_weight_decay": True}
    expected = new(plain, **options, state_dtype="int8", min_8bit_size=4096, backend="single")
    assert actual.rule is expected.rule and actual.defaults == expected.defaults
    assert type(pickle.loads(pickle.dumps(actual))) is cls


def test_a_subclass_is_not_mistaken_for_its_base():
    class Own(optim.AdamW8bit):
        def __init__(self, params):
            super().__init__(params, lr=0.5, backend="single")

    assert are_coded(train(new(Own), 1)) == [True, False, True, False]
    with pytest.raises(TypeError, match="subclass the result instead"):
        wrappers.EMA[Own]


@pytest.mark.slow
def test_another_process_needs_no_bitsandbytes(tmp_path):
    source = train(theirs("AdEMAMix8bit"), 2)
    torch.save((source.state_dict(), params_of(source), wrappers.EMA[optim.AdEMAMix8bit]), tmp_path / "saved.pt")
    script = f"""
import sys, torch
from optdsl import optim
sys.modules["bitsandbytes"] = None
assert "AdamW8bit" not in vars(optim)
saved, params, cls = torch.load({str(tmp_path / "saved.pt")!r}, weights_only=False)
optimizer = cls(params)
optimizer.load_state_dict(saved)
assert cls.__name__ == "EMAAdEMAMix8bit" and optimizer.state[params[0]]["step"] == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)

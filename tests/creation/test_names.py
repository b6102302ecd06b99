"""What a name stands for, and how options are read from text."""

import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import optdsl
from optdsl import optim, wrappers
from optdsl.creation import catalogue, resolve, split_options
from tests.support.catalogue import SPECS
from tests.support.oracle import assert_identical, snapshot, train

PLAIN = "optimizer Plain:\n    option lr: float = 0.5\n\n    update:\n        param -= lr * grad\n"
HALVED = (
    "optimizer Halved[Inner]:\n    option share: float = 0.5\n\n    update:\n        grad *= share\n        Inner()\n"
)


def matrices():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 3, bias=False))


def test_the_catalogue_is_the_bundled_specs():
    assert list(catalogue()) == sorted(spec.stem for spec in SPECS)


@pytest.mark.parametrize("name", catalogue())
def test_every_optimizer_is_built_from_its_defaults_as_text(name):
    cls = catalogue()[name]
    usual = optdsl.create(matrices(), cls.__name__)
    as_text = {key: str(value) for key, value in usual.defaults.items() if key not in cls.rule.first_modes}
    optimizer = optdsl.create(matrices(), name.upper(), **as_text)
    assert type(optimizer) is type(usual) is cls
    assert optimizer.defaults == usual.defaults


@pytest.mark.quick(name=["EMA"])
@pytest.mark.parametrize("name", wrappers.__all__)
def test_every_wrapper(name):
    optimizer = optdsl.create(matrices(), f" {name.lower()} [ adamw_torch_8bit ] ", lr="1e-2", weight_decay=1)
    assert type(optimizer) is getattr(wrappers, name)[optim.AdamW]
    assert (optimizer.defaults["lr"], optimizer.defaults["state_dtype"]) == (0.01, torch.int8)


@pytest.mark.slow
def test_nested_wrappers_step_as_the_class_does():
    ours = optdsl.create(matrices(), "ema[cautious[lion]]", lr="1e-2", ema_decay="0.5", foreach="true")
    cls = wrappers.EMA[wrappers.Cautious[optim.Lion]]
    expected = cls(matrices().named_parameters(), lr=1e-2, ema_decay=0.5, foreach=True)
    assert_identical(snapshot(train(pickle.loads(pickle.dumps(ours)), 3)), snapshot(train(expected, 3)))


def test_paths_keep_their_capitals_and_brackets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path("ema[1] Runs")).mkdir()
    (plain := folder / "Plain.opt").write_text(PLAIN)
    (halved := folder / "Halved.opt").write_text(HALVED)
    assert resolve(plain).cls is resolve(str(plain)).cls is optdsl.load(plain)
    optimizer = optdsl.create(model := matrices(), f"{halved}[{plain}]", share="0.25", foreach=True)
    model[0].weight.grad, before = torch.ones(6, 4), model[0].weight.detach().clone()
    optimizer.step()
    torch.testing.assert_close(model[0].weight, before - 0.125)
    with pytest.raises(ValueError, match="holds a wrapper"):
        resolve(halved)
    with pytest.raises(ValueError, match="only a wrapper takes brackets"):
        resolve(f"{plain}[adamw]")
    with pytest.raises(FileNotFoundError, match=r"no spec at 'plain\.opt'"):
        resolve("ema[plain.opt]")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adamww", "Did you mean 'adamw'"),
        ("adamw_torch8", "Did you mean 'adamw_torch'"),
        ("emma[adamw]", "no wrapper is named 'emma'. Did you mean 'EMA'"),
        ("ema[loin]", "no optimizer is named 'loin'. Did you mean 'lion'"),
        ("ema", r"is a wrapper.*'ema\[adamw\]'"),
        ("ema[adamw", "check its brackets"),
        ("ema[adamw]]", "check its brackets"),
        ("ema[]", "no optimizer is named ''"),
        ("AdamW(lr=1)", "no optimizer is named"),
        ("lr_scheduler", "no optimizer is named"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        resolve(name)


def test_the_arguments_must_be_a_model_and_a_name():
    with pytest.raises(TypeError, match="takes the model itself"):
        optdsl.create(matrices().parameters(), "adamw")
    with pytest.raises(TypeError, match="must be text or a path"):
        optdsl.create(matrices(), optim.AdamW)


@pytest.mark.parametrize(
    ("name", "option", "texts", "expected"),
    [
        ("adamw", "lr", ["1e-4", " 0.0001 ", "'1E-4'"], 1e-4),
        (
            "adamw",
            "betas",
            ["0.9,0.95", "(0.9, 0.95)", "[0.9,0.95]", "0.9 0.95", "0.9,0.95,", ["0.9", 0.95]],
            (0.9, 0.95),
        ),
        ("adamw", "amsgrad", ["False", "false", "no", "OFF", "0"], False),
        ("adamw", "offload", ["True", "yes", "1"], True),
        ("adamw", "fused", ["false"], False),
        ("adamw", "max_grad_norm", ["none", "None", "null", "~"], None),
        ("adamw", "max_grad_norm", ["inf", ".inf"], float("inf")),
        ("adamw", "rounding_seed", ["1e3", "1000", "1_000", 1000.0], 1000),
        ("adamw", "rounding_seed", [str(2**60 + 1)], 2**60 + 1),
        ("adamw", "state_dtype", ["bfloat16", "torch.bfloat16", "BF16"], "bfloat16"),
        ("adamw", "backend", ["Triton"], "triton"),
        ("adan", "no_prox", ["false"], False),
        ("adafactor", "eps", ["None, 1e-3"], (None, 1e-3)),
        ("muon", "ns_coefficients", ["3,-4,2", "[3, -4, 2]"], (3.0, -4.0, 2.0)),
        (
            "muon",
            "ns_coefficients",
            ["(3,-4,2), (1,2,3)", [["3", "-4", "2"], "1,2,3"]],
            ((3.0, -4.0, 2.0), (1.0, 2.0, 3.0)),
        ),
        ("muon", "ns_coefficients", ["polar_express"], "polar_express"),
    ],
)
def test_text_is_read_by_the_declared_type(name, option, texts, expected):
    for text in texts:
        assert repr(resolve(name).read({option: text})) == repr({option: expected}), text


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("weight_dacay", "0", "adamw: there is no option 'weight_dacay'. Did you mean 'weight_decay'"),
        ("learning_rate", "0", "Did you mean 'lr'"),
        ("params", "0", "no option 'params'"),
        ("adamw_lr", "0", "no option 'adamw_lr'"),
        *[("lr", each, "lr must be a number, not") for each in ("fast", "", "nan", "none", "1/3")],
        *[("amsgrad", each, "amsgrad must be true or false") for each in ("flase", "2", "none", "")],
        *[("rounding_seed", each, "must be a whole number") for each in ("1.5", "inf", "1e999999999")],
        *[("betas", each, r"betas must be \(beta1, beta2\)") for each in ("0.9", "0,9,0,95", "")],
        *[("betas", each, "check its commas and brackets") for each in ("(0.9, 0.95", "0.9,,0.95", "0.9,0.95]")],
        ("betas", "0.9,(0.95)", "beta2 must be a number"),
        ("state_dtype", "int4", "state_dtype must be 'float32' or"),
    ],
)
def test_bad_options_are_refused(option, text, message):
    with pytest.raises(ValueError, match=message):
        optdsl.create(matrices(), "adamw", **{option: text})


def test_later_layers_and_members_replace_earlier_values():
    recipe, rate = resolve("adamw_torch"), torch.tensor(0.1)
    options = recipe.read({"beta2": "0.5", "betas": "0.1,0.2", "lr": 1}, {"beta1": 0.3, "lr": rate})
    assert options["betas"] == (0.3, 0.5) and options["lr"] is rate
    assert resolve("muon").read({"adamw_beta2": "0.95"}) == {"adamw_betas": (0.9, 0.95)}


@given(st.floats(allow_nan=False), st.tuples(st.floats(0, 1), st.floats(0, 1)), st.integers(), st.booleans())
def test_printed_values_come_back(lr, betas, seed, flag):
    options = {"lr": lr, "betas": betas, "rounding_seed": seed, "amsgrad": flag}
    text = ", ".join(f"{name} = {value}" for name, value in options.items())
    assert repr(resolve("adamw").read(split_options(text))) == repr(options)


@pytest.mark.parametrize("text", ["rank", "rank=", "=1", "rank=1 scale=2", "rank=1,rank=2"])
def test_a_bad_list_of_options_is_refused(text):
    with pytest.raises(ValueError, match="must be name=value"):
        split_options(text)


def test_a_class_of_bitsandbytes_has_its_own_arguments_and_defaults():
    optimizer = optdsl.create(matrices(), "Lion8bit", min_8bit_size="1e3", is_paged="false")
    assert type(optimizer) is optim.Lion8bit
    assert optimizer.defaults == optim.Lion8bit(matrices().parameters(), min_8bit_size=1000).defaults

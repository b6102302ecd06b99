"""Arguments as configuration files, frameworks and subclasses give them."""

import warnings

import numpy as np
import pytest
import torch
import transformers.optimization
from omegaconf import OmegaConf

import optdsl
from optdsl.optim import SGD, Adam, AdamW, AdEMAMix, HFAdafactor, Muon
from tests.support.catalogue import SPECS
from tests.support.device import QUICK_BACKENDS
from tests.support.oracle import assert_identical, make_params, params_of, resume, snapshot, train

SHAPES = [(3, 4), (4, 2)]


def test_values_from_configuration_are_copied_as_plain_ones():
    config, rate = OmegaConf.create({"betas": [0.5, 0.75]}), np.array(0.25)
    first, second = make_params(SHAPES)
    groups = [{"params": [first]}, {"params": [second], "lr": np.float64(0.25), "betas": config.betas}]
    given = AdamW(groups, lr=rate, betas=config.betas)
    config.betas[0], rate[...] = 0.0, 9.0
    plain = AdamW([{"params": [each]} for each in make_params(SHAPES)], lr=0.25, betas=(0.5, 0.75))
    assert_identical(snapshot(train(given, 2)), snapshot(train(plain, 2)))
    assert resume(plain, given).param_groups[1]["betas"] == (0.5, 0.75)


@pytest.mark.parametrize("key", ["maximize", "amsgrad", "foreach", "fused", "capturable", "differentiable"])
def test_a_flag_that_is_a_string_is_refused(key):
    with pytest.raises(ValueError, match=f"{key} must be True or False"):
        AdamW(make_params(SHAPES), **{key: "False"})


@pytest.mark.parametrize(
    ("cls", "given", "meant"),
    [
        (AdamW, {"state_dtype": "bfloat16"}, {"state_dtype": torch.bfloat16}),
        (AdamW, {"state_dtype": "torch.float32"}, {"state_dtype": torch.float32}),
        (SGD, {"nesterov": None}, {}),
        (AdEMAMix, {"alpha_warmup": 0, "beta3_warmup": 0}, {}),
    ],
)
def test_other_spellings(cls, given, meant):
    assert_identical(*(snapshot(train(cls(make_params(SHAPES), **each, foreach=True), 3)) for each in (given, meant)))


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_the_defaults_of_one_make_another(spec):
    ours = spec.cls(make_params(SHAPES), **spec.busy_options)
    assert spec.cls(make_params(SHAPES), **ours.defaults).defaults == ours.defaults
    if peer := getattr(torch.optim, spec.program.name, None):
        assert isinstance(ours, peer)
        theirs = peer(make_params(SHAPES)).defaults
        assert spec.cls(make_params(SHAPES), **theirs).defaults.items() >= theirs.items()


@pytest.mark.parametrize(
    ("cls", "peer", "options", "group"),
    [
        (HFAdafactor, transformers.optimization.Adafactor, {}, {"lr": 0.1}),
        (SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, {"momentum": 0}),
        (AdamW, torch.optim.AdamW, {}, {"lr": -0.1}),
    ],
)
def test_a_group_may_hold_what_the_constructor_refuses(cls, peer, options, group):
    with pytest.raises(ValueError, match="requires"):
        cls(make_params(SHAPES), **options | group)
    runs = (train(each([{"params": make_params(SHAPES), **group}], **options), 3) for each in (cls, peer))
    torch.testing.assert_close(*map(params_of, runs), rtol=1e-11, atol=1e-11)


def test_a_misspelt_key_is_kept_with_one_warning():
    with pytest.warns(UserWarning, match="'weight_decy'.*did you mean 'weight_decay'") as caught:
        optimizer = train(AdamW([{"params": [each], "weight_decy": 0.0} for each in make_params(SHAPES)]), 2)
    assert len(caught) == 1 and optimizer.param_groups[1]["weight_decy"] == 0.0
    with warnings.catch_warnings(action="error"):
        AdamW([{"params": make_params(SHAPES), "name": "head", "initial_lr": 1.0, "lr_scale": 2, "max_lr": 1.0}])


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("betas", [(1.0, 0.999), (0.9, 1.0)])
def test_an_option_that_would_divide_by_zero_refuses_the_step(betas, backend):
    optimizer = train(Adam([{"params": [each]} for each in make_params(SHAPES)], backend=backend), 1)
    optimizer.param_groups[1]["betas"], before = betas, snapshot(optimizer)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match=r"beta\d \(in betas\) is 1.0"):
            optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_an_infinity_that_the_rule_discards_is_no_fault():
    text = "optimizer Capped:\n    option n: float = 0\n    update:\n        param -= min(1, step / n) * grad\n"
    param = torch.ones(1)
    param.grad = torch.ones(1)
    optdsl.loads(text)([param], foreach=True).step()
    assert param == 0


@pytest.mark.parametrize("marks", [{"use_muon": False}, {"algorithm": "adamw"}])
def test_a_muon_group_that_follows_adamw_takes_its_names(marks):
    options = {"lr": 0.1, "betas": (0.5, 0.75), "eps": 0.1, "weight_decay": 0.2}
    ours = Muon([{"params": make_params([(3, 4), (5,)]), **marks, **options}])
    theirs = torch.optim.AdamW(make_params([(3, 4), (5,)]), **options)
    torch.testing.assert_close(params_of(train(ours, 3)), params_of(train(theirs, 3)), rtol=1e-11, atol=1e-11)


def test_a_subclass_has_its_own_names_and_runs_hooks_once():
    class Mine(AdamW):
        def __init__(self, params):
            super().__init__(params)
            self.rule = self._store = self._markers = "mine"

        def step(self, closure=None):
            return super().step(closure)

    plain, mine, calls = AdamW(make_params(SHAPES)), Mine(make_params(SHAPES)), []
    mine.register_step_pre_hook(lambda *_: calls.append("before"))
    mine.register_step_post_hook(lambda *_: calls.append("after"))
    assert_identical(snapshot(resume(mine, train(mine, 1))), snapshot(train(plain, 1)))
    assert calls == ["before", "after"] and mine.rule == "mine"

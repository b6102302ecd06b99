"""`prefer`, `pin`, `default`, `formerly` and `alias`: what a spec says about arguments and groups."""

import pytest
import torch

import optdsl
from optdsl import optim
from optdsl.wrappers import EMA
from tests.frontend.support import checked, failure, spec

RATES = spec(
    "param -= lr * rounds * grad",
    """
    option lr: float = 1
    option rounds: int = 1
    option is_slow: bool = False
    option slow_lr: float | None = None
    if is_slow:
        default lr = lr / 4 if slow_lr is None else slow_lr
        default rounds = 2 * rounds
    """,
)


def groups_with(*options):
    return [{"params": [torch.zeros(1)], **each} for each in options]


def test_wrappers_and_derived_specs_inherit_a_preference():
    derived = "from sgd_schedule_free import SGDScheduleFree\noptimizer Mine(SGDScheduleFree):\n    option lr = 0.1"
    assert checked(derived).prefers_exact_weights
    assert checked("from sgd import SGD\noptimizer Mine(SGD):\n    prefer exact_weights").prefers_exact_weights
    assert all(rule.prefers_exact_weights for rule in EMA[optim.SGDScheduleFree].rule.family)
    assert not optim.SGD.rule.prefers_exact_weights


@pytest.mark.parametrize("word", ["prefer", "default", "formerly", "exact_weights"])
def test_the_words_are_still_free_as_names(word):
    declarations = f"option {word}: float = 1\nmethod {word}:\n    param *= 2"
    update = f"{word}()\n{word} += 1\n{word}, x = 2, {word}\nparam -= {word} * x * grad"
    assert not checked(spec(update, declarations)).prefers_exact_weights


def test_a_default_reads_the_arguments_and_yields_to_the_group():
    groups = groups_with({}, {"is_slow": True}, {"is_slow": True, "lr": 7}, {"is_slow": True, "slow_lr": 5})
    optimizer = optdsl.loads(RATES)(groups, lr=2)
    assert [(group["lr"], group["rounds"]) for group in optimizer.param_groups] == [(2, 1), (0.5, 2), (7, 2), (0.5, 2)]
    assert type(optimizer.param_groups[1]["rounds"]) is int
    assert optdsl.loads(RATES)(groups_with({"is_slow": True}), slow_lr=3).param_groups[0]["lr"] == 3


BY_NAME = spec(
    'param -= lr * (sign(grad) if kind == "sign" else grad)',
    """
    option lr: float = 1
    option kind: "plain" | "sign" = "plain"
    require lr < 10
    default lr = 3 * lr for "head", "out"
    default lr = 0 for "frozen"
    if lr > 0:
        default kind = "sign" for "embed"
    """,
)


def named(*names):
    return ((name, torch.zeros(1)) for name in names)


def test_a_name_chooses_defaults_for_a_group_of_its_own():
    optimizer = optdsl.loads(BY_NAME)(named("Embed.weight", "frozen.lm_head", "frozen.bias", "other"), lr=2)
    optimizer.add_param_group({"params": named("out", "embed"), "lr": 0, "name": "mine"})
    optimizer.add_param_group({"params": [torch.zeros(1), torch.zeros(1)], "param_names": ["head", "tail"]})
    assert [(each["name"], *each["param_names"], each["lr"], each["kind"]) for each in optimizer.param_groups] == [
        ("embed.weight", "Embed.weight", 2, "sign"),
        ("frozen.lm_head", "frozen.lm_head", 6, "plain"),
        ("frozen.bias", "frozen.bias", 0, "plain"),
        ("other", "other", 2, "plain"),
        ("mine", "out", 0, "plain"),
        ("mine", "embed", 0, "plain"),
        ("head", "head", 6, "plain"),
        ("tail", "tail", 2, "plain"),
    ]


def test_a_group_stays_whole_if_names_have_nothing_to_choose():
    cls = optdsl.loads(BY_NAME)
    [unnamed] = cls(torch.zeros(1) for _ in range(2)).param_groups
    [settled] = cls([{"params": named("head", "embed"), "lr": 5, "kind": "plain"}]).param_groups
    assert (len(unnamed["params"]), unnamed["lr"], len(settled["params"]), settled["lr"]) == (2, 1, 2, 5)


def test_no_group_is_added_if_one_of_them_is_refused():
    optimizer = optdsl.loads(BY_NAME)(named_parameters=named("first"), lr=4)
    with pytest.raises(ValueError, match="requires lr < 10"):
        optimizer.add_param_group({"params": named("second", "head")})
    assert [group["name"] for group in optimizer.param_groups] == ["first"]


@pytest.mark.parametrize(("value", "other"), [(False, True), ("adamw", "lion"), (0, 0.5), (None, 1.0)])
def test_a_pinned_option_is_an_argument_with_one_value(value, other):
    cls = optdsl.loads(spec("param -= grad", f"pin kind = {value!r}"))
    assert cls(groups_with({}), kind=value).param_groups[0]["kind"] == value
    with pytest.raises(ValueError, match="fixes kind"):
        cls(groups_with({}), kind=other)
    with pytest.raises(ValueError, match="fixes kind"):
        cls(groups_with({"kind": other}))


def test_a_derived_spec_pins_a_new_key_unless_it_looks_like_a_slip():
    opening = "from sgd import SGD\noptimizer Mine(SGD):\n"
    assert checked(opening + "    pin cautious = False").options[-1].pinned
    assert "did you mean 'nesterov'" in str(failure(opening + "    pin nesterv = True"))


def test_former_values_reach_the_rule():
    declarations = "option a: int = 1\noption b: (c: float, d: float) = (1, 2)\nformerly a, b = 0, (3, 4)"
    cls = optdsl.loads(spec("param -= a * c * d * grad", declarations))
    assert cls.rule.formerly == ({"a": 0, "b": (3, 4)},)
    assert EMA[cls].rule.formerly == (*cls.rule.formerly, {"ema_start": 0, "ema_ramp": False, "ema_min_decay": 0})


def test_an_alias_that_always_applies_is_an_argument():
    cls = optdsl.loads(spec("param -= lr * grad", "option lr: float = 1\nalias rate = lr"))
    assert [cls(groups_with({}), **given).defaults["lr"] for given in ({}, {"rate": 0}, {"lr": 2})] == [1, 0, 2]


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("prefer exact", "can't prefer 'exact'"),
        ("if lr > 0:\n    prefer exact_weights", "'prefer' can't be under an 'if'"),
        ("default lrr = 1", "did you mean 'lr'"),
        ("default lr = step", "a group's default can't read 'step'"),
        ("option pair: (a: int, b: int) = (1, 2)\ndefault pair = 1", "not a number, a bool or a choice"),
        ("formerly rate = 1", "'rate' is not an option"),
        ("formerly lr = True", "must be a number"),
        ("formerly lr, lr = 1", "2 on the left"),
        ("pin kind = 1 + 1", "must be written out"),
    ],
)
def test_a_mistake_is_named(declaration, message):
    assert message in str(failure(spec("param -= lr * grad", f"option lr: float = 1\n{declaration}")))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGDScheduleFree", {"lr": 0.1}),
        pytest.param("AdamWScheduleFree", {"lr": 0.01}, marks=pytest.mark.slow),
        # With the default betas its rate is still rising after 800 steps, and so is the error, in float32 too.
        pytest.param("RAdamScheduleFree", {"lr": 0.01, "betas": (0.9, 0.95)}, marks=pytest.mark.slow),
    ],
)
def test_schedule_frees_average_keeps_improving_in_bfloat16(name, options):
    def errors(dtype):
        generator = torch.Generator().manual_seed(0)
        param = (target := (1 + torch.rand(256, generator=generator)).bfloat16().float()).to(dtype, copy=True)
        optimizer = getattr(optim, name)([param], **options, foreach=False)
        for steps in (100, 700):
            optimizer.train()
            for _ in range(steps):
                param.grad = (param - target + 0.1 * torch.randn(256, generator=generator)).to(dtype)
                optimizer.step()
            optimizer.eval()
            yield (optimizer.float32_weights()[param] - target).square().mean().sqrt()

    (early, late), (_, expected) = errors(torch.bfloat16), errors(torch.float32)
    assert late < 0.6 * early and late < 1.3 * expected

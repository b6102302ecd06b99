"""The values of transformers' `optim`, each beside the optimizer that the real `Trainer` builds for it."""

import copy
import re
from collections import OrderedDict

import apollo_torch
import bitsandbytes
import pytest
import torch
import transformers
from torch import nn
from transformers.trainer_optimizer import _BITSANDBYTES_OPTIMIZERS
from transformers.training_args import OptimizerNames

import optdsl
from optdsl import optim
from optdsl.creation import resolve, split_options
from optdsl.creation.transformers_names import REFUSED, SERVED, TRAINER_ARGUMENTS
from optdsl.runtime.formats.blocks.tensor import Quantized
from tests.peers import noise
from tests.support.catalogue import ROOT
from tests.support.oracle import random

pytestmark = pytest.mark.filterwarnings("ignore")

ARGUMENTS = {"learning_rate": 0.05, "weight_decay": 0.2, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-2}
GALORE, APOLLO = "rank=3, scale=0.5, proj_type=reverse_std", "rank=3, scale=2, scale_type=tensor"
# With each name's `optim_args`. bitsandbytes' names have their own tests, and torchdistx can't be installed.
CASES = {
    "adamw_torch": None,
    "adamw_torch_fused": None,
    "adamw_torch_8bit": "bf16_stochastic_round=True",
    "adafactor": None,
    "sgd": "momentum=0.9, nesterov=yes",
    "adagrad": "lr_decay=0.1, eps=1e-2",
    "rmsprop": "momentum=0.5, alpha=0.9, centered=true",
    "stable_adamw": "kahan_sum=True, max_lr=1",
    "schedule_free_adamw": "r=1, weight_lr_power=1",
    "schedule_free_radam": "r=0.5",
    "schedule_free_sgd": "weight_lr_power=1",
    **{f"galore_adamw{bits}{way}": GALORE for bits in ("", "_8bit") for way in ("", "_layerwise")},
    "apollo_adamw": APOLLO,
    "apollo_adamw_layerwise": f"{APOLLO}, proj=svd",
}


def network():
    torch.manual_seed(0)
    layers = OrderedDict(embed=nn.Embedding(10, 12), attn=nn.Linear(12, 9), norm=nn.LayerNorm(9))
    return nn.Sequential(OrderedDict(**layers, mlp=nn.Linear(9, 14), head=nn.Linear(14, 10)))


@pytest.fixture(autouse=True)
def peers_on_a_cpu(monkeypatch):
    """Has APOLLO draw our noise, and mends GaLore's 8-bit class, which waits for a GPU and fits an older base class."""
    base = bitsandbytes.optim.optimizer.Optimizer2State
    construct = base.__init__
    monkeypatch.setattr(base, "__init__", lambda self, *given, **named: construct(self, *given[:9], **named))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(apollo_torch, "APOLLOAdamW", noise.APOLLOAdamW)


def of_trainer(model, name, folder, **arguments):
    args = transformers.TrainingArguments(folder, optim=name, use_cpu=True, report_to=[], **arguments)
    return args, transformers.Trainer(model, args).create_optimizer()


def moves(model, optimizer, steps=7):
    start = copy.deepcopy(model)
    getattr(optimizer, "train", lambda: None)()
    for step in range(steps):
        params = enumerate(model.parameters())
        # Some gradients are small enough for the place of epsilon to matter.
        sum((x * random(x.shape, 100 * step + at, x.dtype) * 1e-4 ** (at % 3)).sum() for at, x in params).backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        model.zero_grad()
    return {name: (x - start.get_parameter(name)).detach() for name, x in model.named_parameters()}


def options_of(model, optimizer):
    parts = getattr(optimizer, "optimizer_dict", {None: optimizer}).values()
    groups = {x: group for part in parts for group in part.param_groups for x in group["params"]}
    return {name: groups[x] for name, x in model.named_parameters()}


def test_every_name_is_served_or_refused():
    assert sorted([*SERVED, *REFUSED]) == sorted(each.value for each in OptimizerNames)
    assert len(SERVED) >= 30


def test_every_name_that_is_not_bitsandbytes_has_a_case():
    assert SERVED.keys() - {each.value for each in _BITSANDBYTES_OPTIMIZERS} == {*CASES, "adamw_anyprecision"}


def test_the_docs_list_every_name():
    page = (ROOT / "docs/names.md").read_text(encoding="utf-8")
    served, refused = (set(re.findall(r"`(\w+)`", each)) for each in page.split("These are refused"))
    assert SERVED.keys() <= served and REFUSED.keys() <= refused - served


def test_the_defaults_are_those_of_the_arguments():
    for name, default in TRAINER_ARGUMENTS.values():
        assert getattr(transformers.TrainingArguments, name) == default


@pytest.mark.quick(name=[each for each in CASES if "_layerwise" not in each or "8bit" in each])
@pytest.mark.parametrize("name", CASES)
def test_a_name_takes_the_steps_of_trainers_optimizer(name, tmp_path):
    model, twin = (network().to(torch.float32 if "8bit" in name else torch.float64) for _ in range(2))
    targets = {"optim_target_modules": ["attn", "m.p"]} if SERVED[name].projected else {}
    args, theirs = of_trainer(twin, name, tmp_path, optim_args=CASES[name], warmup_steps=3, **ARGUMENTS, **targets)
    recipe = resolve(name, transformers_first=True)
    taken = {option: getattr(args, TRAINER_ARGUMENTS[option].name) for option in recipe.row.takes}
    source = [{"params": model.parameters()}] if targets else model  # `Trainer` spares no bias from GaLore's decay.
    ours = recipe.build(source, taken, split_options(args.optim_args), targets, {"foreach": True}, model=model)
    found, expected = moves(model, ours), moves(twin, theirs)
    for key, move in expected.items():
        rounding = 8 * torch.finfo(move.dtype).eps
        torch.testing.assert_close(found[key], move, rtol=0, atol=rounding + 1e-4 * float(move.abs().max()), msg=key)


@pytest.mark.parametrize("name", CASES)
def test_a_name_alone_has_trainers_defaults(name, tmp_path):
    model, twin = network(), network()
    targets = {"optim_target_modules": "all-linear"} if SERVED[name].projected else {}
    ours = options_of(model, resolve(name, transformers_first=True).build(model))
    theirs = options_of(twin, of_trainer(twin, name, tmp_path, **targets)[1])
    for key in ("embed.weight", "attn.weight", "head.weight"):
        shared = (ours[key].keys() & theirs[key].keys()) - {"params", "foreach", "fused"}
        assert {"lr", "weight_decay"} <= shared and ("rank" in shared) == bool(targets and key != "embed.weight")
        assert {x: ours[key][x] for x in shared} == {x: pytest.approx(theirs[key][x]) for x in shared}


@pytest.mark.parametrize("name", ["adamw_torch_8bit", "galore_adamw_8bit"])
def test_8_bit_names_keep_8_bits_and_stay_near(name, tmp_path):
    model, twin = (nn.Sequential(nn.Linear(256, 128, bias=False)) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    targets = {"optim_target_modules": "all-linear"} if SERVED[name].projected else {}
    ours, (_, theirs) = optdsl.create(model, name, foreach=True), of_trainer(twin, name, tmp_path, **targets)
    [found], [expected] = moves(model, ours).values(), moves(twin, theirs).values()
    assert 0 < (found - expected).norm() < 0.1 * expected.norm()
    assert sum(isinstance(each, Quantized) for each in ours.state[model[0].weight].values()) == 2


def test_any_precision_is_adamw_with_the_precision_that_is_asked_for():
    model, twin = network(), network()
    ours = optdsl.create(model, "adamw_anyprecision", lr=0.05, foreach=True)
    torch.testing.assert_close(
        moves(model, ours), moves(twin, torch.optim.AdamW(twin.parameters(), 0.05, weight_decay=0))
    )
    model = network().bfloat16()
    moves(model, ours := optdsl.create(model, "adamw_anyprecision", foreach=True), steps=1)
    assert ours.state[model.mlp.weight]["exp_avg_sq"].dtype == torch.float32
    asked = split_options("use_kahan_summation=True, momentum_dtype=bfloat16, variance_dtype=bfloat16")
    group = optdsl.create(model, "adamw_anyprecision", **asked).param_groups[0]
    assert (group["state_dtype"], group["exact_weights"]) == (torch.bfloat16, True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adamw_anyprecision", {"variance_dtype": "bfloat16"}, "both moments have one dtype"),
        ("adamw_torch_8bit", {"block_size": "128"}, "block_size can't be 128"),
        ("stable_adamw", {"decouple_lr": "True"}, "decouple_lr is not supported"),
        ("galore_adamw", {"optim_target_modules": "atn"}, "matches no linear layer that trains. One is 'attn'"),
        ("galore_adamw", {"optim_target_modules": "*attn"}, "'[*]attn' is no regular expression"),
        ("adamw_torch", {"optim_target_modules": "attn"}, "no option 'optim_target_modules'"),
    ],
)
def test_what_a_name_can_not_honour_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        resolve(name, transformers_first=True).build(network(), options)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_name_says_why_and_what_is_nearest(name):
    with pytest.raises(ValueError, match=f"can't serve transformers' '{name}': .+ The nearest is"):
        optdsl.create(network(), name)
    assert resolve(re.findall(r"'(\w+)'", REFUSED[name].nearest)[0])


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("all-linear", ["attn", "mlp", "head"]),
        (r"(attn|m\w{1,2})", ["attn", "mlp"]),
        (["tt", "embed"], ["attn"]),
        ("attn, head", ["attn", "head"]),
        ("['mlp']", ["mlp"]),
    ],
)
def test_targets_are_projected(targets, expected):
    model = torch.compile(network())
    optimizer = optdsl.create(model, "galore_adamw", rank="4", optim_target_modules=targets)
    [projected] = (group for group in optimizer.param_groups if group["rank"] is not None)
    assert (projected["rank"], projected["param_names"]) == (4, [f"_orig_mod.{each}.weight" for each in expected])


def test_a_name_with_two_meanings_is_the_catalogues_unless_asked():
    assert type(optdsl.create(network(), "adafactor")) is optim.Adafactor
    assert resolve("adafactor", transformers_first=True).cls is optim.HFAdafactor
    assert resolve("lion", transformers_first=True).row is None

"""The values of transformers' `optim` that mean bitsandbytes, each beside what the real `Trainer` builds for it."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.trainer_optimizer import _BITSANDBYTES_OPTIMIZERS

import optdsl
from optdsl import optim
from optdsl.bnb import MEMBERS
from optdsl.creation import resolve, split_options
from optdsl.creation.transformers_names import TRAINER_ARGUMENTS
from optdsl.frameworks.transformers import configure
from optdsl.runtime.formats.blocks.tensor import Quantized
from tests.creation.test_transformers_names import ARGUMENTS, moves, of_trainer, options_of

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = [each.value for each in _BITSANDBYTES_OPTIMIZERS]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(70, 64), nn.Linear(64, 128), nn.LayerNorm(128), nn.Linear(128, 8))


def twins(name, folder):
    """A model with our optimizer, and its twin with `Trainer`'s, under unusual arguments."""
    model, twin = network(), network()
    optim_args = "beta1=0.7, beta3=0.99, alpha=3, t_alpha=5, t_beta3=4" if "ademamix" in name else None
    args, theirs = of_trainer(twin, name, folder, optim_args=optim_args, **ARGUMENTS)
    recipe = resolve(name, transformers_first=True)
    taken = {option: getattr(args, TRAINER_ARGUMENTS[option].name) for option in recipe.row.takes}
    return model, recipe.build(model, taken, split_options(args.optim_args), {"foreach": True}), twin, theirs


@pytest.mark.parametrize("name", NAMES)
def test_a_name_takes_the_steps_of_trainers_optimizer(name, tmp_path):
    model, ours, twin, theirs = twins(name, tmp_path)
    found, expected = moves(model, ours), moves(twin, theirs)
    coded = [x for x, param in model.named_parameters() if Quantized in map(type, ours.state[param].values())]
    assert coded == (["1.weight"] if "8bit" in name else [])
    for key, move in expected.items():
        tolerance = 1e-4 if key not in coded else 0.1 if "lion" in name else 0.03
        assert (found[key] - move).norm() < tolerance * move.norm(), key


@pytest.mark.parametrize("name", NAMES)
def test_a_name_alone_has_trainers_defaults(name, tmp_path):
    model, twin = network(), network()
    ours = options_of(model, resolve(name, transformers_first=True).build(model))
    for key, group in options_of(twin, of_trainer(twin, name, tmp_path)[1]).items():
        if "rmsprop" in name:
            assert (ours[key]["alpha"], ours[key]["momentum"]) == group["betas"]
        shared = (ours[key].keys() & group.keys()) - {"params"}
        assert {"lr", "weight_decay"} < shared and {x: ours[key][x] for x in shared} == {x: group[x] for x in shared}


@pytest.mark.parametrize(
    "name", ["paged_adamw_8bit", "paged_adamw_32bit", "lion_8bit", "ademamix_8bit", "rmsprop_bnb_8bit"]
)
def test_a_name_resumes_the_checkpoint_of_trainers_optimizer(name, tmp_path):
    model, ours, twin, theirs = twins(name, tmp_path)
    moves(twin, theirs, steps=3)
    dtypes = [theirs.state[layer.weight]["state1"].dtype for layer in twin[:2]]
    assert dtypes == [torch.float32, torch.uint8 if "8bit" in name else torch.float32]
    model.load_state_dict(twin.state_dict())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    saved, loaded = theirs.state[twin[0].weight]["state1"], ours.state[model[0].weight]
    assert torch.equal(loaded.get("exp_avg", loaded.get("square_avg")), saved[0] if "ademamix" in name else saved)
    found, expected = moves(model, ours, steps=1), moves(twin, theirs, steps=1)
    for key, move in expected.items():
        assert (found[key] - move).norm() < (0.1 if "lion" in name else 0.02) * move.norm(), key


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw_8bit", "paged_ademamix_8bit"])
def test_trainer_resumes_its_run_of_bitsandbytes_with_our_class(name, tmp_path):
    def trainer_in(folder, **given):
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
        rows = [{"input_ids": each, "labels": each} for each in torch.randint(100, (48, 8))]
        steps = {"max_steps": 6, "save_steps": 3, "learning_rate": 1e-3, "weight_decay": 0.1}
        args = transformers.TrainingArguments(tmp_path / folder, optim=name, use_cpu=True, report_to=[], **steps)
        return transformers.Trainer(model, args, train_dataset=rows, **given)

    (theirs := trainer_in("theirs")).train()
    saved, cls = tmp_path / "theirs" / "checkpoint-3", resolve(name).cls
    by_class, by_name = trainer_in("class", optimizer_cls_and_kwargs=(cls, {"foreach": True})), trainer_in("name")
    configure(by_name, foreach=True)
    for ours in (by_class, by_name):
        ours.train(resume_from_checkpoint=str(saved))
        assert type(ours.optimizer.optimizer) is cls
        for key, start in transformers.LlamaForCausalLM.from_pretrained(saved).named_parameters():
            wanted = theirs.model.get_parameter(key)
            assert (ours.model.get_parameter(key) - wanted).norm() < 0.05 * (wanted - start).norm(), key


def test_embeddings_keep_32_bits_in_trainers_groups():
    model = network()
    model[3] = nn.Linear(64, 70)
    model[3].weight = model[0].weight

    def kept(name, **options):
        optimizer = optdsl.create(model, name, **options)
        assert len(optimizer.param_groups) == 2
        return optimizer.defaults["keep_32bit"]

    assert kept("adamw_8bit") == kept("ema[lion_8bit]") == ("0.weight",)
    assert kept("AdamW8bit") == kept("adamw_torch_8bit") == kept("adamw_8bit", keep_32bit="") == ()
    assert kept("AdamW8bit", keep_32bit="['0.weight', '1.weight']") == ("0.weight", "1.weight")
    model[0].requires_grad_(False)
    assert kept("adamw_8bit") == ()


def test_the_name_of_a_class_gives_that_class_with_its_own_defaults():
    assert [name for name in MEMBERS if (found := resolve(name)).row or found.cls is not getattr(optim, name)] == []
    group = optdsl.create(network(), "AdamW8bit", percentile_clipping="100", min_8bit_size="16384").param_groups[0]
    assert (group["lr"], group["weight_decay"], group["min_8bit_size"]) == (1e-3, 0.01, 16384)
    assert resolve("adam_8bit").cls is optim.Adam8bit
    assert resolve("adamw_8bit").row and resolve("AdamW_8bit").row


def test_a_wrapper_keeps_what_the_name_means():
    group = optdsl.create(network(), "ema[lion_8bit]", ema_decay="0.9").param_groups[0]
    assert (group["state_dtype"], group["lr"], group["betas"], group["ema_decay"]) == (
        torch.int8,
        5e-5,
        (0.9, 0.999),
        0.9,
    )

"""The parameter groups that `create` makes."""

import copy
from collections import OrderedDict

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import optdsl
from optdsl.creation import catalogue, resolve
from tests.distributed.world import on_ranks
from tests.support.oracle import set_grads

pytestmark = pytest.mark.filterwarnings("ignore")

LAYOUT = ("algorithm", "flatten", "batched", "parts", "transposed")
DECAYED = ["embed.weight", "attn.in_proj_weight", "attn.out_proj.weight", "conv.weight", "head.weight"]
OWN_MUON = """
    from newton_schulz import orthogonalized

    optimizer Mine:
        option shrink: float = 0.1
        option use_muon: bool = True
        alias wd = shrink
        require param.ndim >= 2 or not use_muon

        update:
            param *= 1 - shrink
            if param.ndim >= 2 and use_muon:
                param -= orthogonalized(grad)
            else:
                param -= grad
"""


def network():
    torch.manual_seed(0)
    layers = OrderedDict(embed=nn.Embedding(10, 8), attn=nn.MultiheadAttention(8, 2, add_bias_kv=True))
    layers |= {"scaler": nn.LayerNorm((3, 8)), "conv": nn.Conv2d(8, 8, 2), "bn": nn.BatchNorm2d(8), "act": nn.PReLU()}
    return nn.Sequential(OrderedDict(**layers, head=nn.Linear(8, 10)))


def language_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def groups_by_name(optimizer):
    return {name: group for group in optimizer.param_groups for name in group["param_names"]}


def having(optimizer, key, value=None):
    """The names of the parameters whose option has this value, or by default a true one."""
    groups = groups_by_name(optimizer).items()
    return sorted(name for name, group in groups if (group[key] if value is None else group[key] == value))


def test_frozen_parameters_are_left_out_and_tied_ones_come_once():
    model = network()
    model.head.weight = model.embed.weight
    model.attn.requires_grad_(False)
    optimizer = optdsl.create(model, "adamw")
    pairs = [
        each for group in optimizer.param_groups for each in zip(group["param_names"], group["params"], strict=True)
    ]
    expected = [(name, x) for name, x in model.named_parameters() if x.requires_grad]
    assert sorted((name, id(x)) for name, x in pairs) == sorted((name, id(x)) for name, x in expected)
    with pytest.raises(ValueError, match="no parameter has requires_grad"):
        optdsl.create(model.requires_grad_(False), "adamw")


@pytest.mark.parametrize("name", [name for name, cls in catalogue().items() if "weight_decay" in cls.rule.own_keys])
def test_biases_and_norms_do_not_decay(name):
    assert having(optdsl.create(network(), name, weight_decay="0.5"), "weight_decay") == sorted(DECAYED)


def test_decays_of_other_names():
    assert having(optdsl.create(network(), "mars"), "weight_decay_1d") == sorted(DECAYED)
    asked = optdsl.create(network(), "mars", weight_decay_1d=0.3)
    assert groups_by_name(asked)["bn.weight"]["weight_decay_1d"] == 0.3
    assert groups_by_name(optdsl.create(network(), "nor_muon", adamw_wd=0.3))["bn.weight"]["weight_decay"] == 0


@pytest.mark.slow
def test_a_wrappers_decay_and_a_wrapped_muon():
    optimizer = optdsl.create(network(), "schedule_free[muon]", weight_decay_at_y=0.1)
    assert having(optimizer, "weight_decay_at_y") == sorted(DECAYED)
    assert having(optimizer, "algorithm", "muon") == sorted(DECAYED[1:-1])


@pytest.mark.parametrize("name", ["muon", "nor_muon", "ada_muon", "soap", "shampoo", "galore", "apollo"])
def test_matrix_rules_get_muon_groups(name):
    model, cls = network(), catalogue()[name]
    found, expected = groups_by_name(optdsl.create(model, name)), groups_by_name(cls(optdsl.muon_groups(model)))
    assert found["attn.in_proj_weight"]["parts"] == 3
    for key, group in expected.items():
        assert [found[key][each] for each in LAYOUT] == [group[each] for each in LAYOUT]


def test_a_users_muon_is_known_by_what_it_declares(tmp_path):
    (path := tmp_path / "mine.opt").write_text(OWN_MUON.replace("\n    ", "\n"))
    optimizer = optdsl.create(network(), path)
    assert having(optimizer, "use_muon") == sorted(DECAYED[1:-1])
    assert having(optimizer, "shrink") == sorted(DECAYED)
    assert not any("parts" in group for group in optimizer.param_groups)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["muon", "adam_mini"])
def test_a_language_model_trains(name, lora):
    model, tokens = language_model(), torch.arange(12).view(2, 6)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], use_dora=True))
    optimizer, losses = optdsl.create(model, name, lr=1e-2, weight_decay=0.1, foreach=True), []
    for _ in range(4):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    matrices = sorted(key for key, x in model.named_parameters() if x.requires_grad and x.ndim == 2)
    assert having(optimizer, "weight_decay") == matrices
    if name == "muon":
        assert having(optimizer, "algorithm", "muon") == [each for each in matrices if "embed" not in each]
    else:
        assert (optimizer.defaults["dim"], optimizer.defaults["n_heads"]) == (16, 2)
        assert len(having(optimizer, "block", "head")) == (0 if lora else 2)


@pytest.mark.parametrize("name", catalogue())
def test_every_optimizer_steps_an_ordinary_model_at_the_given_rate(name):
    model = network()
    optimizer, start = optdsl.create(model, name, lr="0.02", backend="single"), copy.deepcopy(model)
    assert {group["lr"] * group.get("lr_1d_factor", 1) for group in optimizer.param_groups} == {0.02}
    for step in range(6 if name == "radam_schedule_free" else 3):  # It stands still for four, and SOAP for one.
        set_grads(list(model.parameters()), step)
        optimizer.step()
    assert not any(map(torch.equal, model.parameters(), start.parameters()))


def test_what_goes_without_saying_gives_way_to_what_is_said():
    def options(name, *keys, **given):
        return tuple(map(optdsl.create(network(), name, **given).defaults.get, keys))

    assert options("hf_adafactor", "relative_step", "scale_parameter") == (True, True)
    assert options("hf_adafactor", "relative_step", "scale_parameter", lr=0.1) == (False, False)
    assert options("hf_adafactor", "scale_parameter", lr=0.1, relative_step=False) == (True,)
    assert options("mars", "lr_1d_factor", "lr_1d", lr=0.1, lr_1d=0.2) == (None, 0.2)
    assert options("galore", "rank") == options("apollo", "rank") == (128,)
    assert options("galore", "rank", rank="none") == options("galore_adamw", "rank") == (None,)


@pytest.mark.parametrize("name", ["muon", "nor_muon", "ada_muon", "soap", "shampoo", "galore", "apollo"])
@pytest.mark.parametrize("adamw_lr", [None, 0.5])
def test_the_rate_and_the_decay_reach_the_groups_of_adamw(name, adamw_lr):
    optimizer = optdsl.create(network(), name, lr=0.25, weight_decay=0.125, adamw_lr=str(adamw_lr))
    for key, group in groups_by_name(optimizer).items():
        rate = 0.25 if key in DECAYED[1:-1] else adamw_lr or 0.25
        assert (group["lr"], group["weight_decay"]) == (rate, 0.125 * (key in DECAYED)), key


def test_a_frameworks_groups_are_kept():
    model = network()
    vectors, others = ([x for x in model.parameters() if (x.ndim < 2) == wanted] for wanted in (True, False))
    groups = [{"params": others, "lr_scale": 2}, {"params": []}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = resolve("mars").build(groups, {"weight_decay": "0.1"}, model=model)
    found = [
        (len(x["params"]), x.get("lr_scale"), x["weight_decay"], x["weight_decay_1d"]) for x in optimizer.param_groups
    ]
    assert found == [(len(others), 2, 0.1, 0.1), (0, None, 0.1, 0.1), (len(vectors), None, 0, 0)]
    assert groups[0].keys() == {"params", "lr_scale"}
    muon = resolve("muon").build(groups, model=model)
    assert having(muon, "algorithm", "muon") == sorted(DECAYED[1:-1])
    assert groups_by_name(muon)["conv.weight"]["lr_scale"] == 2
    with pytest.raises(ValueError, match="Rprop has no weight_decay"):
        resolve("rprop").build([{"params": others, "weight_decay": 0.1}])


def test_parameters_without_a_model():
    model = language_model()
    from_model, from_names = optdsl.create(model, "muon"), resolve("muon").build(model.named_parameters())
    assert from_names.state_dict() == from_model.state_dict()
    bare = resolve("adamw").build(model.parameters())
    assert [{x.ndim for x in group["params"]} for group in bare.param_groups] == [{2}, {1}]


def test_a_copy_and_a_checkpoint_keep_the_groups():
    optimizer, other = (optdsl.create(network(), "muon", adamw_betas=each) for each in ("0.8,0.9", "0.1,0.2"))
    other.load_state_dict(optimizer.state_dict())
    assert other.state_dict() == copy.deepcopy(optimizer).state_dict() == optimizer.state_dict()


@pytest.mark.slow
@on_ranks
def test_wrapped_and_sharded_models_get_the_same_groups():
    def layout(model, name):
        groups = optdsl.create(model, name).param_groups
        bare = [
            [x.removeprefix("module.").removeprefix("_fsdp_wrapped_module.") for x in g["param_names"]] for g in groups
        ]
        return bare, [[group.get(key) for key in ("weight_decay", *LAYOUT)] for group in groups]

    def flattened(use_orig_params):
        return FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for model in (DistributedDataParallel(network()), fully_shard(network(), mesh=mesh)):
        assert layout(model, "muon") == layout(network(), "muon")
    assert layout(flattened(True), "adamw") == layout(network(), "adamw")
    with pytest.raises(ValueError, match="use_orig_params=True"):
        optdsl.create(flattened(False), "adamw")
    assert len(optdsl.create(flattened(False), "adamw", weight_decay=0).param_groups) == 1


@pytest.mark.slow
@on_ranks
def test_an_embedding_keeps_32_bits_on_shards():
    def trained(wrap, **options):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64, bias=False)))
        optimizer = optdsl.create(model, "ema[adamw_8bit]", foreach=True, max_grad_norm=1, **options)
        for _ in range(2):
            model(torch.arange(8)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.load_state_dict(saved := optimizer.state_dict())
        return [isinstance(state["exp_avg"], dict) for state in saved["state"].values()]

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    assert trained(DistributedDataParallel, shard_state=True) == [False, True]
    assert trained(lambda model: fully_shard(model, mesh=mesh)) == [False, True]

"""`muon_groups` with patterns, with wrapped models, and with fused and stacked matrices."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import optdsl
from optdsl.optim import Muon
from tests.matrix.test_groups import ADAMW, DECODER, choices, model_named

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "pad_token_id": 0}
DBRX = {"vocab_size": 50, "d_model": 32, "n_layers": 1, "n_heads": 4}
DBRX |= {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4}, "ffn_config": {"ffn_hidden_size": 16, "hidden_size": 32}}


def built(name, **config):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**config))


def only(found, ending):
    [options] = [each for name, each in found.items() if name.endswith(ending)]
    return options


def test_a_patterns_options_are_added_to_the_choice():
    patterns = {"*wte*": {"lr": 0.05}, "*c_attn.weight": {"lr": 0.2}, "*attn*": {"lr": 0.3, "weight_decay": 0.0}}
    found = choices(optdsl.muon_groups(model_named("gpt2"), patterns, adamw={"lr": 1e-3, "betas": (0.8, 0.9)}))
    assert only(found, "wte.weight") == ADAMW | {"lr": 0.05, "betas": (0.8, 0.9)}
    assert only(found, "c_attn.weight") == {"parts": 3, "transposed": True, "lr": 0.2, "weight_decay": 0.0}
    assert only(found, "c_attn.bias") == ADAMW | {"lr": 0.3, "weight_decay": 0.0, "betas": (0.8, 0.9)}


def test_a_pattern_may_change_the_rule():
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Bilinear(4, 4, 4), nn.Linear(4, 4), nn.Conv1d(4, 2, 3))
    patterns = {"0.weight": ADAMW, "1.*": {"batched": True}, "3.weight": {"algorithm": "muon"}}
    found = choices(groups := optdsl.muon_groups(model, patterns, adamw={"lr": 0.1}))
    assert (found["0.weight"], found["1.weight"]) == (ADAMW | {"lr": 0.1}, {"batched": True})
    assert (found["1.bias"]["algorithm"], found["3.weight"]) == ("adamw", {"algorithm": "muon", "flatten": True})
    Muon(groups)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"patterns": {"0.*": {"weight_dacay": 0}}}, "sets 'weight_dacay'.*Did you mean 'weight_decay'"),
        ({"patterns": {"0.*": {"learning_rate": 1}}}, "own_keys=\\['learning_rate'\\]"),
        ({"patterns": {"0.*": {"params": []}}}, "sets 'params'"),
        ({"adamw": {"beta": (0.9, 0.9)}}, "adamw= sets 'beta'.*'betas'"),
        ({"patterns": {"2.*": {"lr": 1}}}, "no parameter's name matches"),
        ({"patterns": {"*": {"lr": 1}, "0.*": {"lr": 2}}}, "has no effect"),
    ],
)
def test_what_would_have_no_effect_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        optdsl.muon_groups(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), **arguments)


def test_the_keys_of_wrappers_of_trainers_and_of_the_user_pass():
    options = {"ema_decay": 0.9, "name": "all", "state_dtype": "int8", "depth": 3}
    found = choices(optdsl.muon_groups(nn.Linear(4, 2), {"*": options}, own_keys=["depth"]))
    assert found["weight"] == ADAMW | options


class Block(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.qkv, self.head = wrap(nn.Linear(8, 24, bias=False)), wrap(nn.Linear(8, 8, bias=False))


def head(outputs=50):
    return nn.Linear(8, outputs, bias=False)


HEADS = {
    "named": lambda wrap: {"lm_head": wrap(head(3)), "extra": head(8)},
    "sized": lambda wrap: {"out": wrap(head()), "extra": head(8)},
    "last": lambda wrap: {"out": wrap(head(3))},
    "a sequence": lambda wrap: {"head": wrap(nn.Sequential(nn.LayerNorm(8), head(3))), "extra": head(8)},
    "a named list": lambda wrap: {"heads": nn.ModuleList(wrap(head(each)) for each in (3, 5)), "extra": head(8)},
    "a list": lambda wrap: {"out": nn.ModuleList(wrap(head(each)) for each in (3, 5))},
    "a list of one": lambda wrap: {"out": nn.ModuleList([wrap(head())])},
    "a list of sequences": lambda wrap: {"next_heads": nn.ModuleList(wrap(nn.Sequential(head())) for _ in range(2))},
    "after blocks": lambda wrap: {"more": nn.ModuleList([wrap(Block(wrap)), wrap(head(3))])},
    "after blocks, with a norm": lambda wrap: {
        "more": nn.ModuleList([wrap(Block(wrap)), wrap(nn.Sequential(nn.LayerNorm(8), wrap(head())))])
    },
    "after layers": lambda wrap: {"more": nn.ModuleList(wrap(head(each)) for each in (8, 8, 3))},
    "a list of models": lambda wrap: {"models": nn.ModuleList(nn.ModuleDict({"head": wrap(head())}) for _ in range(2))},
    "none": lambda wrap: {},
}


@pytest.mark.parametrize("wrap", [lambda module: module, checkpoint_wrapper, torch.compile], ids=["bare", "ac", "jit"])
@pytest.mark.parametrize("heads", HEADS)
def test_a_head_is_found_inside_wrappers_and_lists(heads, wrap):
    blocks = nn.ModuleList(wrap(Block(wrap)) for _ in range(2))
    model = wrap(nn.ModuleDict({"embed": wrap(nn.Embedding(50, 8)), "blocks": blocks, **HEADS[heads](wrap)}))
    groups = optdsl.muon_groups(model, {"blocks.1.qkv.weight": {"lr": 0.5}})
    for group in groups:
        for name, param in zip(group["param_names"], group["params"], strict=True):
            assert (group.get("algorithm") == "adamw") == (param.ndim == 1 or len(param) not in (8, 24)), name
            assert group.get("parts") == (3 if len(param) == 24 else None), name
    assert [len(group["params"]) for group in groups if "lr" in group] == [1]


def by_parameter(model):
    return {param: choices([group])[name] for group in optdsl.muon_groups(model) for name, param in named(group)}


def named(group):
    return zip(group["param_names"], group["params"], strict=True)


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, torch.compile])
def test_a_declared_head_is_found_inside_a_wrapper(wrap):
    expected = by_parameter(model := model_named("llama"))
    model.lm_head, model.model.layers[0] = wrap(model.lm_head), wrap(model.model.layers[0])
    assert by_parameter(wrap(model)) == expected


def test_ddp_and_fsdp2_change_no_choice():
    expected = choices(optdsl.muon_groups(model := built("DbrxForCausalLM", **DBRX)))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        replicated = choices(optdsl.muon_groups(nn.parallel.DistributedDataParallel(model)))
        assert {name.removeprefix("module."): each for name, each in replicated.items()} == expected
        block, mesh = model.transformer.blocks[0], init_device_mesh("cpu", (1,))
        for module in (block.ffn.experts.mlp, block.norm_attn_norm.attn, block, model.lm_head, model):
            fully_shard(module, mesh=mesh)
        assert choices(optdsl.muon_groups(model)) == expected
    finally:
        dist.destroy_process_group()


def test_lora_on_a_head_an_embedding_and_a_fused_layer():
    config = peft.LoraConfig(r=4, target_modules=["lm_head", "embed_tokens", "qkv_proj"])
    found = choices(optdsl.muon_groups(peft.get_peft_model(built("Phi3ForCausalLM", **DECODER), config)))
    for name, options in found.items():
        if "lm_head" in name or "embed_tokens" in name:
            assert options == ADAMW, name
    assert only(found, "qkv_proj.base_layer.weight") == {"parts": 4}
    assert only(found, "qkv_proj.lora_A.default.weight") == only(found, "qkv_proj.lora_B.default.weight") == {}


def test_the_modules_that_peft_saves():
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["o_proj"], modules_to_save=["mlp"])
    found = choices(optdsl.muon_groups(peft.get_peft_model(built("Phi3ForSequenceClassification", **DECODER), config)))
    assert only(found, "score.modules_to_save.default.weight") == ADAMW
    assert only(found, "mlp.modules_to_save.default.gate_up_proj.weight") == {"parts": 2}


@pytest.mark.parametrize(
    ("name", "config", "layer", "parts"),
    [
        ("DbrxForCausalLM", DBRX, "Wqkv", 8),
        ("Phi3ForCausalLM", SMALL | {"num_key_value_heads": 2}, "qkv_proj", 8),
        ("Phi3ForCausalLM", SMALL | {"num_key_value_heads": 4}, "qkv_proj", 3),
        ("Phi3ForCausalLM", SMALL | {"num_key_value_heads": 1, "head_dim": 16}, "qkv_proj", 6),
        ("FalconForCausalLM", SMALL, "query_key_value", 6),
        ("FalconForCausalLM", SMALL | {"new_decoder_architecture": True, "num_kv_heads": 2}, "query_key_value", 8),
        ("GPTNeoXForCausalLM", SMALL | {"intermediate_size": 8}, "query_key_value", 12),
        ("GPTBigCodeForCausalLM", SMALL, "c_attn", 6),
        ("GPTBigCodeForCausalLM", SMALL | {"multi_query": False}, "c_attn", 12),
        ("GPT2LMHeadModel", SMALL | {"add_cross_attention": True}, "crossattention.c_attn", 2),
    ],
)
def test_no_part_of_a_fused_projection_mixes_query_key_and_value(name, config, layer, parts):
    assert only(choices(optdsl.muon_groups(built(name, **config))), f"{layer}.weight")["parts"] == parts


def test_each_of_dbrxs_experts_steps_as_it_would_alone():
    torch.manual_seed(0)
    model = built("DbrxForCausalLM", **DBRX)
    mlp = model.transformer.blocks[0].ffn.experts.mlp
    stacks = [mlp.w1, mlp.v1, mlp.w2]
    experts = [each.detach().clone() for stack in stacks for each in stack.chunk(mlp.moe_num_experts)]
    for expert in experts:
        expert.grad = torch.randn_like(expert)
    for stack, grad in zip(stacks, torch.cat([each.grad for each in experts]).chunk(3), strict=True):
        stack.grad = grad
    for params in (optdsl.muon_groups(model), experts):
        Muon(params, lr=0.1, ns_bfloat16=False, foreach=True).step()
    torch.testing.assert_close(torch.cat(stacks), torch.cat(experts))
    assert "parts" not in only(choices(optdsl.muon_groups(model)), "router.layer.weight")

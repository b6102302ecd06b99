"""`muon_groups(by_head=True)`, on real models, against orthogonalizing each head by hand."""

import peft
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import optdsl
from optdsl.optim import Muon
from tests.matrix.test_groups import choices
from tests.matrix.test_groups_in_stacks import SMALL, built, only
from tests.support.oracle import random

GROUPED = SMALL | {"num_key_value_heads": 2, "intermediate_size": 16}
LATENT = GROUPED | {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10, "first_k_dense_replace": 1}
LATENT |= {"qk_rope_head_dim": 2, "qk_nope_head_dim": 4, "v_head_dim": 3}
GPT2 = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 8}
T5 = {"vocab_size": 50, "d_model": 32, "d_kv": 6, "d_ff": 16, "num_layers": 1, "num_heads": 4}


def attention(**attributes):
    """A model with one attention module that has these layers and numbers."""
    block = nn.Module()
    for name, value in attributes.items():
        setattr(block, name, nn.Linear(32, value[0]) if isinstance(value, list) else value)
    return nn.ModuleDict({"attn": block, "head": nn.Linear(32, 5)})


def each_of(names, size):
    return {f".{name}.weight": size for name in names.split()}


# Each model, with the size of a head in each matrix that has heads.
MODELS = {
    "grouped queries": (lambda: built("LlamaForCausalLM", **GROUPED), each_of("q_proj k_proj v_proj", 8)),
    "wide heads": (lambda: built("Qwen3ForCausalLM", **GROUPED, head_dim=12), each_of("q_proj k_proj v_proj", 12)),
    "fused and grouped": (lambda: built("Phi3ForCausalLM", **GROUPED), each_of("qkv_proj", 8)),
    "interleaved": (lambda: built("GPTNeoXForCausalLM", **SMALL, intermediate_size=16), each_of("query_key_value", 8)),
    "Conv1D": (lambda: built("GPT2LMHeadModel", **GPT2, add_cross_attention=True), each_of("c_attn q_attn", 8)),
    "BERT": (lambda: built("BertForMaskedLM", **SMALL, intermediate_size=16), each_of("query key value", 8)),
    "T5": (lambda: built("T5ForConditionalGeneration", **T5), each_of("q k v", 6)),
    "latent": (lambda: built("DeepseekV3ForCausalLM", **LATENT), each_of("q_b_proj", 6) | each_of("kv_b_proj", 7)),
    "torch's": (lambda: nn.TransformerDecoderLayer(32, 4, 16), {"in_proj_weight": 8}),
    "torch's, apart": (lambda: nn.MultiheadAttention(32, 2, kdim=6, vdim=10), {"_proj_weight": 16}),
    "only a count": (lambda: attention(heads=4, to_q=[24], to_k=[12], to_v=[12]), each_of("to_q to_k to_v", 6)),
    "only counts, fused": (lambda: attention(n_head=4, n_kv_head=1, qkv=[36]), each_of("qkv", 6)),
    "narrow values": (
        lambda: attention(head_dim=8, v_head_dim=4, wq=[32], wk=[16], wv=[8]),
        each_of("wq wk", 8) | each_of("wv", 4),
    ),
}


def by_hand(head):
    x = head / head.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return max(1, x.shape[0] / x.shape[1]) ** 0.5 * x


@pytest.mark.parametrize("name", MODELS)
def test_each_head_is_orthogonalized_alone(name):
    make, sizes = MODELS[name]
    model = make().double()
    usual, found = (choices(optdsl.muon_groups(model, by_head=each)) for each in (False, True))
    split = {key: size for key in found for ending, size in sizes.items() if key.endswith(ending)}
    assert all(any(key.endswith(ending) for key in split) for ending in sizes)
    assert all(found[key] == usual[key] for key in found.keys() - split)
    for seed, key in enumerate(split):
        param = model.get_parameter(key)
        param.grad = random(param.shape, seed).cpu()
        param.data.zero_()
    Muon(optdsl.muon_groups(model, by_head=True), lr=1, momentum=0, ns_bfloat16=False, foreach=True).step()
    for key, size in split.items():
        param = model.get_parameter(key)
        grad, move = (each.T if name == "Conv1D" else each for each in (param.grad, -param.detach()))
        torch.testing.assert_close(move, torch.cat([by_hand(head) for head in grad.split(size)]))


def test_heads_are_found_through_wrappers():
    model = peft.get_peft_model(built("LlamaForCausalLM", **GROUPED), peft.LoraConfig(target_modules=["q_proj"]))
    block = model.base_model.model.model.layers[0]
    block.self_attn = checkpoint_wrapper(block.self_attn)
    found = choices(optdsl.muon_groups(model, by_head=True))
    assert (only(found, "q_proj.base_layer.weight"), only(found, "k_proj.weight")) == ({"parts": 4}, {"parts": 2})
    assert only(found, "lora_A.default.weight") == {}


@pytest.mark.parametrize("numbers", [{}, {"head_dim": 5}, {"head_dim": 8, "v_head_dim": 4}], ids=str)
def test_heads_that_cannot_be_told_are_refused_until_a_pattern_tells(numbers):
    model = attention(qkv=[96], **numbers)
    with pytest.raises(ValueError, match=r"how many heads 'attn\.qkv\.weight' has"):
        optdsl.muon_groups(model, by_head=True)
    found = choices(optdsl.muon_groups(model, {"*qkv.weight": {"parts": 12}}, by_head=True))
    assert found["attn.qkv.weight"] == {"parts": 12}


def test_a_model_without_attention_is_refused():
    mixer = nn.ModuleDict({"key": nn.Linear(4, 4), "value": nn.Linear(4, 4), "head": nn.Linear(4, 2)})
    with pytest.raises(ValueError, match="found no attention"):
        optdsl.muon_groups(mixer, by_head=True)

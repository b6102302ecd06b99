"""`muon_groups` on real models."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations

import optdsl
from examples.tiny_lm import TinyLM
from optdsl.optim import AdaMuon, Muon, NorMuon

ADAMW = {"algorithm": "adamw"}
DECODER = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "pad_token_id": 0}
DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}),
    "llama": ("LlamaForCausalLM", DECODER),
    "llama without a head": ("LlamaModel", DECODER),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}),
    "gpt-oss": ("GptOssForCausalLM", DECODER | {"num_local_experts": 4, "head_dim": 8}),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
}


def model_named(name):
    torch.manual_seed(0)
    cls = getattr(transformers, MODELS[name][0])
    return cls(cls.config_class(**MODELS[name][1]))


def choices(groups):
    keys = ("params", "param_names")
    return {
        name: {k: v for k, v in group.items() if k not in keys} for group in groups for name in group["param_names"]
    }


@pytest.mark.quick(cls=[Muon])
@pytest.mark.parametrize(
    ("name", "cls"),
    [("gpt2", Muon), ("llama", Muon), ("mixtral", Muon), ("resnet", Muon), ("gpt2", NorMuon), ("resnet", AdaMuon)],
)
def test_it_trains_with_no_other_set_up(name, cls):
    model = model_named(name)
    optimizer, start = cls(optdsl.muon_groups(model)), [param.detach().clone() for param in model.parameters()]
    tokens = torch.randint(50, (4, 8))
    batch = (
        {"pixel_values": torch.randn(4, 3, 16, 16), "labels": tokens[:, 0] % 2}
        if name == "resnet"
        else {"input_ids": tokens, "labels": tokens}
    )
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1
    assert not any(map(torch.equal, start, model.parameters()))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", {"wte.weight": ADAMW, "wpe.weight": ADAMW, "c_attn.weight": {"parts": 3, "transposed": True}}),
        ("gpt2", {"mlp.c_proj.weight": {"transposed": True}, "c_attn.bias": ADAMW}),
        ("llama", {"lm_head.weight": ADAMW, "embed_tokens.weight": ADAMW, "down_proj.weight": {}}),
        ("llama without a head", {"down_proj.weight": {}}),
        ("mixtral", {"gate_up_proj": {"batched": True, "parts": 2}, "down_proj": {"batched": True}}),
        ("gpt-oss", {"gate_up_proj": {"batched": True, "transposed": True}, "gate_up_proj_bias": ADAMW}),
        ("resnet", {"convolution.weight": {"flatten": True}, "classifier.1.weight": ADAMW}),
    ],
)
def test_choices_for_hugging_face(name, expected):
    found = choices(optdsl.muon_groups(model := model_named(name)))
    assert sorted(found) == sorted(dict(model.named_parameters()))
    for ending, options in expected.items():
        matching = [each for key, each in found.items() if key.endswith(ending)]
        assert matching and all(each == options for each in matching), ending


def test_choices_for_torchs_own_modules():
    found = choices(optdsl.muon_groups(TinyLM(16, 1)))
    assert (found["layers.0.self_attn.in_proj_weight"], found["layers.0.linear2.weight"]) == ({"parts": 3}, {})
    assert found["head.1.weight"] == found["positions.weight"] == ADAMW
    stack = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Conv1d(4, 8, 3, groups=2), nn.Linear(8, 8), nn.Linear(8, 2))
    assert [each for key, each in sorted(choices(optdsl.muon_groups(stack)).items()) if "weight" in key] == [
        ADAMW,
        {"flatten": True},
        {},
        ADAMW,
    ]


def test_choices_for_torchtitans_layers():
    class QKVLinear(nn.Module):
        def __init__(self):
            super().__init__()
            self.head_dim, self.wqkv = 4, nn.Linear(8, 24, bias=False)

    def stacked(*shape):
        (layer := nn.Module()).weight, layer.num_linears = nn.Parameter(torch.zeros(shape)), 2
        return layer

    block = nn.ModuleDict({"qkv_linear": QKVLinear(), "w13": stacked(2, 16, 8), "experts": stacked(3, 2, 16, 8)})
    groups = optdsl.muon_groups(nn.ModuleDict({"layers": nn.ModuleDict({"3": block})}))
    assert [(len(group["params"]), group.get("parts"), group.get("batched")) for group in groups] == [
        (1, 6, None),
        (2, None, True),
    ]


def test_patterns_and_the_table():
    model = nn.Sequential(nn.Linear(4, 12), nn.Linear(12, 4, bias=False), nn.Linear(4, 2, bias=False))
    groups = optdsl.muon_groups(model, {"0.weight": {"parts": 3}, "1.*": ADAMW | {"lr": 0.5}}, adamw={"lr": 0.1})
    assert str(groups).splitlines() == [
        "parameter  shape    taken for         options",
        "0.weight   (12, 4)  matrix, 0.weight  parts=3",
        "0.bias     (12,)    vector            algorithm='adamw', lr=0.1",
        "1.weight   (4, 12)  matrix, 1.*       algorithm='adamw', lr=0.5",
        "2.weight   (2, 4)   output head       algorithm='adamw', lr=0.1",
    ]
    with pytest.raises(ValueError, match="no parameter's name matches 'qkv'"):
        optdsl.muon_groups(model, {"qkv": {"parts": 3}})
    with pytest.raises(TypeError, match="takes the model itself, not generator"):
        optdsl.muon_groups(model.parameters())


@pytest.mark.parametrize("parametrize", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrized_weight_is_sorted_by_its_layer(parametrize):
    layers = [nn.Conv2d(3, 4, 3), nn.Linear(4, 4), nn.Linear(4, 2)]
    found = choices(optdsl.muon_groups(nn.Sequential(*map(parametrize, layers))))
    for name, options in found.items():
        is_hidden = name.endswith(("original", "original1")) and not name.startswith("2")
        assert options == ([{"flatten": True}, {}][int(name[0])] if is_hidden else ADAMW), name


def test_use_muon_false_takes_the_options_for_adamw():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    found = choices(optdsl.muon_groups(model, {"0.weight": {"use_muon": False}}, adamw={"lr": 3e-4}))
    assert found["0.weight"] == {"use_muon": False, "lr": 3e-4}


def ending_in(**heads):
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16)) for _ in range(2))
    return nn.ModuleDict({"embed": nn.Embedding(50, 16), "blocks": blocks, **heads})


def branches(*widths, first=nn.LayerNorm):
    return nn.ModuleList(nn.Sequential(first(16), nn.Linear(16, width)) for width in widths)


@pytest.mark.parametrize(
    ("heads", "expected"),
    [
        ({"output": branches(50, 50)}, ["output.0.1", "output.1.1"]),
        ({"output": branches(50)}, ["output.0.1"]),
        ({"output": branches(3, 5, first=lambda width: nn.Linear(width, width))}, ["output.0.1", "output.1.1"]),
        ({"output": nn.ModuleList([nn.Linear(16, 3), nn.Linear(16, 16)])}, ["output.0", "output.1"]),
        ({"output": nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 3)])}, ["output.1"]),
        ({"policy_head": nn.Linear(16, 7), "value_head": nn.Linear(16, 4)}, ["policy_head", "value_head"]),
        ({}, []),
    ],
)
def test_heads_side_by_side(heads, expected):
    *_, adamw = optdsl.muon_groups(ending_in(**heads))
    matrices = [name for name, param in zip(adamw["param_names"], adamw["params"], strict=True) if param.ndim == 2]
    assert matrices == [f"{name}.weight" for name in ["embed", *expected]]


def test_a_key_that_would_have_no_effect_is_refused():
    with pytest.raises(ValueError, match="SOAP fixes use_muon"):
        optdsl.optim.SOAP(optdsl.muon_groups(ending_in(), {"blocks.0.0.weight": {"use_muon": False}}))
    with pytest.raises(ValueError, match="only a constructor reads: set 'lr'"):
        optdsl.muon_groups(ending_in(), adamw={"adamw_lr": 0.5})

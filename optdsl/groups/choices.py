"""Decides what a parameter is, and so whether Muon takes it and as which matrices."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from optdsl.groups.layers import CONVOLUTIONS, Layer, is_conv1d

Options = dict[str, Any]

_FUSED_ATTENTION = {"c_attn", "qkv", "qkv_proj", "query_key_value", "to_qkv", "W_pack", "Wqkv", "wqkv"}
# These attention modules of transformers interleave their heads' queries, keys and values, as `query_key_value` does.
_INTERLEAVING = ("CodeGenAttention", "GPTBigCodeAttention")
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "dim_head")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_EXPERT_COUNTS = ("moe_num_experts", "num_experts", "num_local_experts")


class Choice(NamedTuple):
    """What a parameter is taken for. `layout` tells Muon how to read it, and counts only if Muon takes it."""

    kind: str
    is_hidden: bool
    layout: Options


def choice_for(layer: Layer, name: str, param: Tensor, is_head: bool) -> Choice:
    """Decides what a parameter is, from its layer and its own name in that layer."""
    module, is_vector = layer.module, sum(size > 1 for size in param.shape) < 2
    if is_head and param.ndim >= 2:
        return choice_for(layer, name, param, is_head=False)._replace(kind="output head", is_hidden=False)
    if is_vector or "bias" in name or name == "A_log" or "Norm" in type(module).__name__:
        return Choice("vector", False, {})
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in name or "token" in name:
        return Choice("embedding", False, {})
    if isinstance(module, CONVOLUTIONS):
        is_depthwise = module.groups == module.in_channels > 1
        return Choice("depthwise filters" if is_depthwise else "convolution", not is_depthwise, {"flatten": True})
    if param.ndim == 3 and "expert" in f"{layer.name} {name} {type(module).__name__}".lower():
        parts = 2 if name == "gate_up_proj" and getattr(module, "is_concatenated", True) else 1
        return Choice("stacked experts", True, {"batched": True, **_layout(parts, _has_transposed_experts(module))})
    if param.ndim > 2:
        return Choice("unknown", False, {})
    return Choice("matrix", True, {}) if layer.adapter else _matrix(layer, name, param)


def _matrix(layer: Layer, name: str, param: Tensor) -> Choice:
    module, layer_name = layer.module, layer.path[-1] if layer.path else ""
    is_transposed = is_conv1d(module)
    outputs, inputs = param.shape[::-1] if is_transposed else param.shape
    experts = _count(_EXPERT_COUNTS, module) if "expert" in type(module).__name__.lower() else None
    if experts and outputs > experts and outputs % experts == 0:  # As in DBRX. A router has one row for each.
        return Choice("stacked experts", True, _layout(experts, is_transposed))
    if name == "in_proj_weight" and outputs in (2 * inputs, 3 * inputs):
        return Choice("fused attention", True, _layout(outputs // inputs, is_transposed))
    if layer_name in _FUSED_ATTENTION and layer.parent:
        parts = _attention_parts(layer.parent.module, layer_name, outputs, inputs)
        return Choice("fused attention" if parts > 1 else "matrix", True, _layout(parts, is_transposed))
    if layer_name == "gate_up_proj" and outputs % 2 == 0:
        return Choice("fused gate", True, _layout(2, is_transposed))
    return Choice("matrix", True, _layout(1, is_transposed))


def _attention_parts(attention: nn.Module, name: str, outputs: int, inputs: int) -> int:
    """How many matrices a fused projection holds: three if they are equal, or else one for each head of each."""
    owners = attention, getattr(attention, "config", None)
    heads = _count(_HEAD_COUNTS, *owners)
    size = _count(_HEAD_SIZES, *owners) or (inputs // heads if heads else None)
    queries = heads * size if heads and size else inputs
    if outputs == 2 * inputs and name == "c_attn" and (hasattr(attention, "q_attn") or not size):
        return 2  # The keys and values of cross-attention.
    interleaves = name == "query_key_value" or type(attention).__name__.endswith(_INTERLEAVING)
    is_equal = outputs == 3 * queries
    if size and outputs % size == 0 and (interleaves or not is_equal):
        return outputs // size
    # With no size of a head to go by, the parts are as wide as the keys.
    keys, rest = divmod(outputs - inputs, 2)
    return 3 if is_equal else outputs // keys if keys > 0 and not rest and inputs % keys == 0 else 1


def _count(names: tuple[str, ...], *owners: object) -> int | None:
    found = (getattr(owner, name, None) for owner in owners for name in names)
    return next((each for each in found if isinstance(each, int) and each > 0), None)


def _layout(parts: int, is_transposed: bool) -> Options:
    return ({"parts": parts} if parts > 1 else {}) | ({"transposed": True} if is_transposed else {})


def _has_transposed_experts(module: Any) -> bool:
    up, down = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
    by_shape = isinstance(up, Tensor) and isinstance(down, Tensor) and up.shape[-1] == 2 * down.shape[-2]
    return bool(getattr(module, "is_transposed", by_shape))

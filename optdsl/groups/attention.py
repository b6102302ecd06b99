"""Finds how attention's projections divide into queries, keys and values, and into heads."""

from torch import nn

from optdsl.groups.layers import Layer, count_in, is_conv1d, unwrapped

FUSED = {"c_attn", "qkv", "qkv_proj", "query_key_value", "to_qkv", "W_pack", "Wqkv", "wqkv"}
# These modules of transformers and torchtitan interleave heads' queries, keys and values, as `query_key_value` does.
_INTERLEAVING = ("CodeGenAttention", "GPTBigCodeAttention", "QKVLinear")
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "dim_head", "key_value_proj_dim")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_KEY_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_heads")

_QUERIES = ("q_proj", "query", "q", "wq", "to_q", "c_q", "q_lin", "query_proj", "q_attn")
_KEYS = ("k_proj", "key", "k", "wk", "to_k", "c_k", "k_lin", "key_proj")
_VALUES = ("v_proj", "value", "v", "wv", "to_v", "c_v", "v_lin", "value_proj")
_KEYS_AND_VALUES = ("kv_proj", "kv", "to_kv")
# Latent attention's projections out of its low ranks. The second holds each head's keys beside its values.
_LATENT = ("q_b_proj", "kv_b_proj")
_LAYERS = {*FUSED, *_QUERIES, *_KEYS, *_VALUES, *_KEYS_AND_VALUES, *_LATENT}
# `nn.MultiheadAttention` holds these itself.
_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def fused_parts(attention: nn.Module, name: str, outputs: int, inputs: int) -> int:
    """How many matrices a fused projection holds: three if they are equal, or else one for each head of each."""
    owners = attention, getattr(attention, "config", None)
    heads = count_in(_HEAD_COUNTS, *owners)
    size = count_in(_HEAD_SIZES, *owners) or (inputs // heads if heads else None)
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


def is_projection(layer: Layer, name: str) -> bool:
    """Whether the matrix that a layer has under this name gives an attention's queries, keys or values."""
    if name in _WEIGHTS:
        return True
    if layer.parent is None or layer.path[-1] not in _LAYERS:
        return False
    attention = layer.parent.module
    words = " ".join([type(attention).__name__, *layer.parent.path[-1:]]).lower()
    return "attn" in words or "attention" in words or bool(count_in((*_HEAD_SIZES, *_HEAD_COUNTS), attention))


def head_count(layer: Layer, name: str, outputs: int) -> int | None:
    """How many equal heads the outputs of such a matrix are, or None if its attention doesn't tell."""
    holder = None if name in _WEIGHTS else layer.parent
    attention, role = (holder.module, layer.path[-1]) if holder else (layer.module, name)
    owners = attention, getattr(attention, "config", None)
    if role in _LATENT or count_in(("kv_lora_rank",), attention):  # Its config's `head_dim` is only a part of a head.
        heads = count_in(_HEAD_COUNTS, *owners)
        return heads if heads and outputs % heads == 0 else None
    size = next(filter(None, (_head_size(attention, owner, role, outputs) for owner in owners)), None)
    if (value_size := count_in(("v_head_dim",), attention) or size) != size and role not in (*_QUERIES, *_KEYS):
        size = value_size if role in _VALUES else None
    return outputs // size if size and outputs % size == 0 else None


def _head_size(attention: nn.Module, owner: object, role: str, outputs: int) -> int | None:
    """The size of a head by what `owner` says, which is the attention itself or its config."""
    if (size := count_in(_HEAD_SIZES, owner)) or not (heads := count_in(_HEAD_COUNTS, owner)):
        return size
    key_heads = count_in(_KEY_HEAD_COUNTS, owner) or heads
    if queries := _query_outputs(attention):
        size, rest = divmod(queries, heads)
    else:
        size, rest = divmod(outputs, heads + 2 * key_heads) if role in (*FUSED, "in_proj_weight") else (None, 0)
    return None if rest else size


def _query_outputs(attention: nn.Module) -> int | None:
    """How many outputs the attention's own layer for queries has, if there is one."""
    layers = (unwrapped(each) for name, each in attention.named_children() if name in _QUERIES)
    return next((count_in(("nf" if is_conv1d(each) else "out_features",), each) for each in layers), None)

"""Decides what a parameter is, and so whether Muon takes it and as which matrices."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from optdsl.groups.attention import FUSED, fused_parts, head_count, is_projection
from optdsl.groups.layers import CONVOLUTIONS, Layer, count_in, is_conv1d

Options = dict[str, Any]

ATTENTION_HEADS, UNKNOWN_HEADS = "attention heads", "attention with unknown heads"
_EXPERT_COUNTS = ("moe_num_experts", "num_experts", "num_local_experts")


class Choice(NamedTuple):
    """What a parameter is taken for. `layout` tells Muon how to read it, and counts only if Muon takes it."""

    kind: str
    is_hidden: bool
    layout: Options


def choice_for(layer: Layer, name: str, param: Tensor, is_head: bool, by_head: bool = False) -> Choice:
    """Decides what a parameter is, from its layer and its own name in that layer. `by_head` splits attention."""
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
    if param.ndim > 2 and name == "weight" and count_in(("num_linears",), module):  # As in torchtitan.
        return Choice("stacked projections", True, {"batched": True})
    if param.ndim > 2:
        return Choice("unknown", False, {})
    return Choice("matrix", True, {}) if layer.adapter else _matrix(layer, name, param, by_head)


def _matrix(layer: Layer, name: str, param: Tensor, by_head: bool) -> Choice:
    module, layer_name = layer.module, layer.path[-1] if layer.path else ""
    is_transposed = is_conv1d(module)
    outputs, inputs = param.shape[::-1] if is_transposed else param.shape
    experts = count_in(_EXPERT_COUNTS, module) if "expert" in type(module).__name__.lower() else None
    if experts and outputs > experts and outputs % experts == 0:  # As in DBRX. A router has one row for each.
        return Choice("stacked experts", True, _layout(experts, is_transposed))
    if by_head and is_projection(layer, name):
        heads = head_count(layer, name, outputs)
        return Choice(ATTENTION_HEADS if heads else UNKNOWN_HEADS, True, _layout(heads or 1, is_transposed))
    if name == "in_proj_weight" and outputs in (2 * inputs, 3 * inputs):
        return Choice("fused attention", True, _layout(outputs // inputs, is_transposed))
    if layer_name in FUSED and layer.parent:
        parts = fused_parts(layer.parent.module, layer_name, outputs, inputs)
        return Choice("fused attention" if parts > 1 else "matrix", True, _layout(parts, is_transposed))
    if layer_name == "gate_up_proj" and outputs % 2 == 0:
        return Choice("fused gate", True, _layout(2, is_transposed))
    return Choice("matrix", True, _layout(1, is_transposed))


def _layout(parts: int, is_transposed: bool) -> Options:
    return ({"parts": parts} if parts > 1 else {}) | ({"transposed": True} if is_transposed else {})


def _has_transposed_experts(module: Any) -> bool:
    up, down = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
    by_shape = isinstance(up, Tensor) and isinstance(down, Tensor) and up.shape[-1] == 2 * down.shape[-2]
    return bool(getattr(module, "is_transposed", by_shape))

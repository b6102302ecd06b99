"""Finds which of a rule's options are weight decays, and which parameters are exempt from them."""

import re
from collections.abc import Container

from torch import Tensor, nn

from optdsl.groups.layers import CONVOLUTIONS, is_conv1d, layers_of
from optdsl.runtime.model.rule import Rule

_DECAY = re.compile(r"(^|_)(weight_decay|wd)(_|$)")
_NORM = re.compile(r"Norm(?![a-z])")  # As in LayerNorm and BatchNorm2d, but not in NormalizedLinear.
_WEIGHTED = (nn.Linear, nn.Embedding, nn.EmbeddingBag, *CONVOLUTIONS)


def decays_of(rule: Rule, given: Container[str]) -> list[str]:
    """The options to set to 0 for biases and norms. One that is just for vectors stays, if it is among the `given`."""
    aliased = {alias.option for alias in rule.aliases if _DECAY.search(alias.key)}
    numbers = (x for x in rule.options if not x.is_tuple and x.fields[0].kind == "float" and x.name not in rule.pinned)
    names = (each.name for each in numbers if _DECAY.search(each.name) or each.name in aliased)
    return [name for name in names if not (name.endswith("_1d") and name in given)]


def is_exempt(name: str, param: Tensor) -> bool:
    """Whether a parameter is a bias, a norm's or another vector, as far as its name and shape tell."""
    is_vector = not nn.parameter.is_lazy(param) and sum(size > 1 for size in param.shape) < 2 and param.ndim != 2
    return is_vector or "bias" in name.rpartition(".")[2]


def exempt_in(model: nn.Module) -> set[Tensor]:
    """The model's biases, norms and other vectors."""
    exempt = set()
    for layer in layers_of(model):
        for full_name, role, param in layer.parameters():
            name = full_name.rpartition(".")[2] if layer.adapter else role
            if name == "_flat_param":
                raise ValueError("FSDP has joined the weights to their biases and norms: pass use_orig_params=True")
            # The shape of a layer's weight tells nothing, since FSDP1 and DeepSpeed flatten it.
            if name == "weight" and (isinstance(layer.module, _WEIGHTED) or is_conv1d(layer.module)):
                continue
            is_norm = _NORM.search(type(layer.module).__name__) and name in ("weight", "scale", "gamma", "beta")
            if is_norm or is_exempt(name, param):
                exempt.add(param)
    return exempt

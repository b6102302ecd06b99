"""Finds which of a rule's options are weight decays, and which parameters are exempt from them."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from optdsl.groups.layers import CONVOLUTIONS, is_conv1d, layers_of
from optdsl.runtime.model.rule import Rule

_DECAY = re.compile(r"(^|_)(weight_decay|wd)(_|$)")
_BIAS = re.compile(r"bias[^.]*$|_bias\.weight$")  # The second is a table of biases, such as T5's.
_NORM = re.compile(r"Norm(?![a-z])")  # As in LayerNorm and BatchNorm2d, but not in NormalizedLinear.
_WEIGHTED = (nn.Linear, nn.Embedding, nn.EmbeddingBag, *CONVOLUTIONS)


def decays_of(rule: Rule, given: Container[str]) -> list[str]:
    """The options to set to 0 for biases and norms. One that is just for vectors stays, if it is among the `given`."""
    aliased = {alias.option for alias in rule.aliases if _DECAY.search(alias.key)}
    numbers = (x for x in rule.options if not x.is_tuple and x.fields[0].kind == "float" and x.name not in rule.pinned)
    names = (each.name for each in numbers if _DECAY.search(each.name) or each.name in aliased)
    return [name for name in names if not (name.endswith("_1d") and name in given)]


def refuse_flat_parameters(names: Iterable[str], rule: Rule, options: Mapping[str, Any]) -> None:
    """Refuses a decay of the parameters in which FSDP1 joins weights to their biases and norms."""
    values = {option.name: option.default for option in rule.options} | dict(options)
    if any(name.endswith("_flat_param") for name in names) and any(values[each] for each in decays_of(rule, options)):
        raise ValueError("FSDP has joined the weights to biases, which must not decay: pass use_orig_params=True")


def is_exempt(name: str, param: Tensor, shape: Sequence[int] | None = None) -> bool:
    """Whether a parameter is a bias, a norm's or another vector, as far as its name and its whole shape tell."""
    if nn.parameter.is_lazy(param):
        return bool(_BIAS.search(name))
    sizes = getattr(param, "ds_shape", param.shape) if shape is None else shape  # DeepSpeed keeps only a slice.
    return bool(_BIAS.search(name)) or (len(sizes) != 2 and sum(size > 1 for size in sizes) < 2)


def exempt_in(model: nn.Module) -> set[Tensor]:
    """The model's biases, norms and other vectors."""
    exempt, shapes = set[Tensor](), _shapes_under_fsdp1(model)
    for layer in layers_of(model):
        is_weighted = isinstance(layer.module, _WEIGHTED) or is_conv1d(layer.module)
        is_norm = not is_weighted and _NORM.search(type(layer.module).__name__)
        for name, role, param in layer.parameters():
            is_weight = is_weighted and role == "weight" and not _BIAS.search(name)
            if is_norm or role == "bias" or (not is_weight and is_exempt(name, param, shapes.get(param))):
                exempt.add(param)
    return exempt


def _shapes_under_fsdp1(model: nn.Module) -> dict[Tensor, Sequence[int]]:
    """The shapes that parameters had before FSDP1 made each a slice of a vector."""
    flats: Iterable[Any] = (getattr(vars(each).get("_handle"), "flat_param", None) for each in model.modules())
    pairs = (zip(flat._params, flat._shapes, strict=True) for flat in flats if getattr(flat, "_params", None))
    return {param: shape for each in pairs for param, shape in each}

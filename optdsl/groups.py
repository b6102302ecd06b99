"""`muon_groups`: which of a model's parameters are hidden matrices, and how each is to be seen."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

Options = dict[str, Any]

_ADAMW: Options = {"algorithm": "adamw"}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BLOCKS = (nn.ModuleList, nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_HEAD_NAMES = {"lm_head", "head", "classifier", "score"}
_FUSED_ATTENTION_NAMES = {"c_attn", "qkv", "Wqkv"}


class _Choice(NamedTuple):
    kind: str
    options: Options


class MuonGroups(list[Options]):
    """A list of parameter groups that prints as a table, with a line for each parameter."""

    def __init__(self, params: Mapping[str, Tensor], choices: Mapping[str, _Choice]) -> None:
        self._rows = [("parameter", "shape", "taken for", "options")]
        groups: dict[str, Options] = {}
        for name, (kind, options) in choices.items():
            spelled = ", ".join(f"{key}={value!r}" for key, value in sorted(options.items()))
            group = groups.setdefault(spelled, {"params": [], "param_names": [], **options})
            group["params"].append(params[name])
            group["param_names"].append(name)
            self._rows.append((name, str(tuple(params[name].shape)), kind, spelled))
        super().__init__(sorted(groups.values(), key=_follows_adamw))

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self._rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in self._rows)


def muon_groups(
    model: nn.Module, patterns: Mapping[str, Mapping[str, Any]] | None = None, *, adamw: Mapping[str, Any] | None = None
) -> MuonGroups:
    """Parameter groups for `Muon`, `NorMuon` or `AdaMuon`. Print them to see what was chosen.

    Args:
        model: Sharded or not. Make the groups after `fully_shard`, which replaces the parameters.
        patterns: Options for the parameters whose names match, as in `{"*.wqkv.weight": {"parts": 3}}`. They replace
            what would be chosen, and the first pattern that matches counts.
        adamw: More options for the parameters that follow AdamW, such as their `lr`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not {type(model).__name__}")
    params, patterns = dict(model.named_parameters()), patterns or {}
    names: dict[Tensor, list[str]] = {}
    found: dict[Tensor, _Choice] = {}
    for name, param, choice in _choices(model):
        names.setdefault(param, []).append(name)
        if param not in found or (choice.options == _ADAMW and found[param].options != _ADAMW):
            found[param] = choice  # A tied parameter follows AdamW if any of its uses does.
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for aliases in names.values() for name in aliases):
            raise ValueError(f"no parameter's name matches {pattern!r}. One is {next(iter(params), None)!r}")
    choices = {}
    for name, param in params.items():
        matching = (each for each in patterns if any(fnmatchcase(alias, each) for alias in names[param]))
        kind, options = next((_Choice(each, dict(patterns[each])) for each in matching), found[param])
        choices[name] = _Choice(kind, {**(adamw or {}), **options} if _follows_adamw(options) else options)
    return MuonGroups(params, choices)


def _follows_adamw(options: Options) -> bool:
    return options.get("algorithm") == "adamw" or not options.get("use_muon", True)


def _choices(model: nn.Module) -> Iterator[tuple[str, Tensor, _Choice]]:
    heads = _heads(model)
    for path, module in model.named_modules(remove_duplicate=False):
        layer, role = module, None
        if isinstance(module, ParametrizationList):  # It holds what its layer's weight is computed from.
            *owner, _, role = path.split(".")
            layer, role = model.get_submodule(".".join(owner)), ".".join([*owner, role])
        for own_name, param in module.named_parameters(recurse=False):
            name = f"{path}.{own_name}".removeprefix(".")
            if nn.parameter.is_lazy(param):
                raise ValueError(f"'{name}' has no shape yet: run the model once first")
            is_head = layer in heads and param.ndim >= 2
            yield name, param, _Choice("output head", _ADAMW) if is_head else _choice(layer, role or name, param)


def _choice(module: Any, name: str, param: Tensor) -> _Choice:
    *_, module_name, own_name = "", *name.split(".")
    is_vector = sum(size > 1 for size in param.shape) < 2
    if is_vector or "bias" in own_name or own_name == "A_log" or "Norm" in type(module).__name__:
        return _Choice("vector", _ADAMW)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in own_name or "token" in own_name:
        return _Choice("embedding", _ADAMW)
    if isinstance(module, _CONVOLUTIONS):
        is_depthwise = module.groups == module.in_channels > 1
        return _Choice("depthwise filters", _ADAMW) if is_depthwise else _Choice("convolution", {"flatten": True})
    if param.ndim == 3 and "expert" in f"{name} {type(module).__name__}".lower():
        is_fused = own_name == "gate_up_proj" and getattr(module, "is_concatenated", True)
        return _Choice(
            "stacked experts", {"batched": True, **_layout(2 if is_fused else 1, _has_transposed_experts(module))}
        )
    if param.ndim > 2:
        return _Choice("unknown", _ADAMW)
    is_transposed = _is_conv1d(module)
    outputs, inputs = param.shape[::-1] if is_transposed else param.shape
    if (own_name == "in_proj_weight" or module_name in _FUSED_ATTENTION_NAMES) and outputs in (2 * inputs, 3 * inputs):
        return _Choice("fused attention", _layout(outputs // inputs, is_transposed))
    if module_name == "gate_up_proj" and outputs % 2 == 0:
        return _Choice("fused gate", _layout(2, is_transposed))
    return _Choice("matrix", _layout(1, is_transposed))


def _layout(parts: int, is_transposed: bool) -> Options:
    return ({"parts": parts} if parts > 1 else {}) | ({"transposed": True} if is_transposed else {})


def _is_conv1d(module: nn.Module) -> bool:
    """Hugging Face's, which is a linear layer. `fully_shard` gives a module a subclass."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def _has_transposed_experts(module: Any) -> bool:
    up, down = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
    by_shape = isinstance(up, Tensor) and isinstance(down, Tensor) and up.shape[-1] == 2 * down.shape[-2]
    return bool(getattr(module, "is_transposed", by_shape))


def _heads(model: nn.Module) -> set[nn.Module]:
    """Those that the model declares. Or else, outside its repeated blocks, those named so, or the likeliest layer."""
    declared: list[Any] = [getattr(each, "get_output_embeddings", None) for each in model.modules()]
    in_blocks = {inner for each in model.modules() if isinstance(each, _BLOCKS) for inner in each.modules()}
    layers = {
        each: path.split(".")[-2:]
        for path, each in model.named_modules()
        if isinstance(each, (nn.Linear, *_CONVOLUTIONS)) or _is_conv1d(each)
    }
    vocabularies = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
    named = {
        each
        for each, path in layers.items()
        if not _HEAD_NAMES.isdisjoint(path[-1:] if not path[-1].isdigit() else path)
    }
    sized = [each for each in layers if getattr(each, "out_features", None) in vocabularies and each not in in_blocks]
    last = sized[-1:] or list(layers)[-1:]
    return {get() for get in declared if get} - {None} or (named - in_blocks) or set(last) - in_blocks

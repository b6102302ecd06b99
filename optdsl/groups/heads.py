"""Finds the layers that give a model's output."""

from collections.abc import Sequence

from torch import nn

from optdsl.groups.layers import CONVOLUTIONS, Layer, Path, is_conv1d, unwrapped

_BLOCKS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_SURE_NAMES = {"lm_head", "lm_heads", "classifier", "classifiers"}
_NAMES = {"head", "heads", "score"}


def heads_of(layers: Sequence[Layer]) -> set[Path]:
    """The layers that the model declares or names as heads, or else the likeliest outside its repeated blocks."""
    getters = (getattr(each.module, "get_output_embeddings", None) for each in layers)
    declared = {get() for get in getters if get}
    vocabularies = {each.module.num_embeddings for each in layers if isinstance(each.module, nn.Embedding)}
    projections = list({each.path: each for each in layers if _is_projection(each)}.values())
    outside = [each for each in projections if not _is_in_block(each)]
    sized = {each for each in projections if getattr(each.module, "out_features", None) in vocabularies}
    named = {each for each in outside if _name_of(each) in _NAMES}
    # In a block, as in one of a list of models, "head" alone may mean an attention head.
    named |= {
        each for each in projections if _name_of(each) in _SURE_NAMES or ("head" in _name_of(each) and each in sized)
    }
    found = {each.path for each in layers if each.module in declared or each in named}
    if not found:
        last = [x for x in outside if x in sized][-1:] or [x for x in projections[-1:] if x in outside]
        found = {each.path for layer in last for each in _with_siblings(layer, outside)}
        found |= {each.path for each in _branches_ends(projections)}
    return found | {each.path for each in outside if _name_of(each).endswith("_head")}


def _branches_ends(projections: Sequence[Layer]) -> list[Layer]:
    """If the model ends in a list of layers or of `Sequential`s that can't feed one another, the last layer of each."""
    member = projections[-1] if projections else None
    while member and member.parent and isinstance(unwrapped(member.parent.module), nn.Sequential):
        member = member.parent
    if not (member and (holder := member.parent) and isinstance(holder.module, nn.ModuleList)) or _is_in_block(holder):
        return []
    depth, branches = len(holder.path), dict[str, list[Layer]]()
    for each in projections:
        if each.path[:depth] == holder.path and isinstance(each.module, nn.Linear):
            branches.setdefault(each.path[depth], []).append(each)
    inputs = {each[0].module.in_features for each in branches.values()}
    ends = [each[-1] for each in branches.values()]
    are_apart = len(inputs) == 1 and any(each.module.out_features not in inputs for each in ends[:-1] or ends)
    return ends if are_apart else []


def _is_projection(layer: Layer) -> bool:
    return not layer.adapter and (isinstance(layer.module, (nn.Linear, *CONVOLUTIONS)) or is_conv1d(layer.module))


def _name_of(layer: Layer) -> str:
    """A layer's name, which for a member of a list is the list's."""
    return next((name for name in reversed(layer.path) if not name.isdigit()), "")


def _is_in_block(layer: Layer) -> bool:
    """Whether a layer is inside one of the model's repeated blocks.

    A member of a `ModuleList` is a block, unless it is one layer, one of some heads, or last and unlike the rest.
    """
    if (parent := layer.parent) is None:
        return False
    if isinstance(parent.module, _BLOCKS) or _is_in_block(parent):
        return True
    # A pipeline's stage keeps its blocks under their numbers in the whole model, and may have no head.
    if isinstance(parent.module, nn.ModuleDict) and all(map(str.isdigit, parent.module)):
        return not _is_projection(layer) and "head" not in _name_of(parent)
    if not isinstance(parent.module, nn.ModuleList) or _is_projection(layer) or "head" in _name_of(parent):
        return False
    *others, last = map(unwrapped, parent.module)
    return not (others and unwrapped(layer.module) is last and _kind_of(last) not in map(_kind_of, others))


def _kind_of(module: nn.Module) -> object:
    """A module's class, whatever `fully_shard` has made of that, and the width of its last linear layer."""
    if isinstance(module, nn.Sequential | nn.ModuleList):
        return tuple(_kind_of(unwrapped(each)) for each in module)
    widths = [each.out_features for each in module.modules() if isinstance(each, nn.Linear)]
    return type(module).__name__.removeprefix("FSDP"), widths[-1:]


def _with_siblings(head: Layer, projections: Sequence[Layer]) -> list[Layer]:
    """A head, and the other layers of its list if they all take the same input and can't be feeding one another."""
    if head.parent is None or not isinstance(head.parent.module, nn.ModuleList | nn.ModuleDict):
        return [head]
    siblings = [each for each in projections if each.parent is head.parent and isinstance(each.module, nn.Linear)]
    inputs, outputs = ({getattr(each.module, side) for each in siblings} for side in ("in_features", "out_features"))
    return [head, *siblings] if len(inputs) == 1 and inputs.isdisjoint(outputs) else [head]

"""Tells a rule how the model's matrices are laid out, if its options show that it needs to know."""

import re
from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor, nn

from optdsl.creation.decay import is_exempt
from optdsl.groups import muon_groups
from optdsl.groups.layers import count_in, layers_of
from optdsl.runtime.model.rule import Rule

Options = dict[str, Any]

# The rate of the groups that a matrix rule leaves to AdamW. Some rules have an option of this name themselves.
ADAMW_LR = "adamw_lr"
_NOT_HIDDEN = re.compile(r"emb|wte|wpe|token|(^|\.)(lm_head|head|classifier|score)\.weight$|^output\.weight$")
# The options that give the size of an attention head, with the names that models have for them.
_SIZES = {
    "dim": ("hidden_size", "d_model", "n_embd", "embed_dim", "dim"),
    "n_heads": ("num_attention_heads", "num_heads", "n_heads", "n_head"),
}


def to_adamw(rule: Rule) -> Options:
    """The options by which a rule for whole matrices leaves a group to AdamW. Any other rule has none."""
    if not any(variant.stage for variant in rule.variants):
        return {}
    if _has_choice(rule, "algorithm", "adamw"):
        return {"algorithm": "adamw"}
    return {"use_muon": False} if "use_muon" in _free_options(rule) else {}


def matrix_layouts(
    named: Iterable[tuple[str | None, Tensor]], model: nn.Module | None, rule: Rule, adamw_lr: Any
) -> dict[Tensor, Options]:
    """What `muon_groups` chooses, for a rule that works on whole matrices and can leave other parameters to AdamW."""
    if not (adamw := to_adamw(rule)):
        return {}
    free = _free_options(rule)
    if adamw_lr is not None and ADAMW_LR not in free:
        adamw["lr"] = adamw_lr
    chosen = {param: _guessed(name or "", param) for name, param in named}
    if model is not None:
        chosen |= {param: group for group in muon_groups(model) for param in group["params"]}
    return {
        param: adamw if "algorithm" in choice else {key: value for key, value in choice.items() if key in free}
        for param, choice in chosen.items()
    }


def sizes_of(model: nn.Module | None, rule: Rule) -> Options:
    """The model's width and number of attention heads, for a rule that asks for both, if the model tells them."""
    if model is None or not _SIZES.keys() <= rule.own_keys:
        return {}
    owners = (owner for each in model.modules() for owner in (getattr(each, "config", None), each))
    found = ({name: count_in(spellings, owner) for name, spellings in _SIZES.items()} for owner in owners)
    return next((sizes for sizes in found if all(sizes.values())), {})


def blocks_of_adapters(model: nn.Module | None, rule: Rule, given: Container[str]) -> dict[Tensor, Options]:
    """Has a rule that finds attention heads by name take an adapter by neurons: "q_proj.lora_A" has no heads."""
    if model is None or "block" in given or not _has_choice(rule, "block", "neuron"):
        return {}
    adapters = (param for layer in layers_of(model) if layer.adapter for _, _, param in layer.parameters())
    return {param: {"block": "neuron" if param.ndim > 1 else "element"} for param in adapters}


def _free_options(rule: Rule) -> set[str]:
    return {option.name for option in rule.options} - rule.pinned.keys()


def _has_choice(rule: Rule, name: str, choice: str) -> bool:
    return name not in rule.pinned and any(x.name == name and choice in x.fields[0].choices for x in rule.options)


def _guessed(name: str, param: Tensor) -> Options:
    """A choice like that of `muon_groups`, for a parameter whose layer is not known."""
    if is_exempt(name, param) or _NOT_HIDDEN.search(name):
        return {"algorithm": "adamw"}
    return {} if param.ndim == 2 else {"batched" if param.ndim == 3 and "expert" in name else "flatten": True}

"""Finds the weights that transformers' `optim_target_modules` names, which GaLore and APOLLO project."""

import re
from collections.abc import Sequence

from torch import Tensor, nn

from optdsl.groups.layers import is_conv1d, layers_of


def targets_in(model: nn.Module | None, targets: str | Sequence[str] | None) -> list[Tensor]:
    """The weights of the linear layers that match. A tied weight counts only under its first name.

    `targets` is "all-linear", a regular expression for a layer's whole name, or a list of those and of parts of names.
    """
    if model is None:
        raise ValueError("optim_target_modules names layers, so the optimizer needs the model")
    if isinstance(targets, str) and re.fullmatch(r"""\[\s*['"].*\]|[^{}]*,[^{}]*""", targets):  # A list, as text.
        targets = [each.strip(" '\"") for each in targets.removeprefix("[").removesuffix("]").split(",") if each]
    params = dict[str, Tensor](model.named_parameters())
    layers = layers_of(model)
    linear = [each for each in layers if isinstance(each.module, nn.Linear)]
    matching = (each.name for each in linear if any(_matches(targets, x) for x in (each.name, ".".join(each.path))))
    weights = (params.get(f"{name}.weight".removeprefix(".")) for name in matching)
    if not (found := [weight for weight in weights if weight is not None and weight.requires_grad]):
        example = f"One is {linear[0].name!r}" if linear else "The model has no nn.Linear"
        if any(is_conv1d(each.module) for each in layers):
            example = "As in transformers, Conv1D layers don't count: 'galore' and 'apollo' project those"
        asked = f"optim_target_modules={targets or 'all-linear'!r}"
        raise ValueError(f"{asked} matches no linear layer that trains. {example}")
    return found


def _matches(targets: str | Sequence[str] | None, name: str) -> bool:
    if targets is None or targets in ("all-linear", "all_linear"):
        return True
    try:
        if isinstance(targets, str):
            return bool(re.fullmatch(targets, name))
        return any(each in name or re.fullmatch(each, name) for each in targets)
    except re.error as fault:
        raise ValueError(f"in optim_target_modules, {fault.pattern!r} is no regular expression: {fault}") from None

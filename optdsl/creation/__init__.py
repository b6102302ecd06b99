"""`optdsl.create`: an optimizer for a model, from a name and options that may all be text."""

import os
from typing import Any

from torch import nn

from optdsl.creation.implied import is_schedule_free
from optdsl.creation.names import catalogue, resolve
from optdsl.creation.recipe import Recipe
from optdsl.creation.text import split_options
from optdsl.runtime import GeneratedOptimizer

__all__ = ["Recipe", "catalogue", "create", "resolve", "split_options"]


def create(model: nn.Module, name: str | os.PathLike[str], **options: Any) -> GeneratedOptimizer:
    """The optimizer of this name, for the model's parameters that train. Biases and norms don't decay.

    Args:
        model: Wrapped or sharded, or neither. Call this after `fully_shard`, which replaces the parameters.
        name: One of the catalogue's, such as "adamw"; a value of transformers' `optim`, such as "adamw_8bit"; a spec's
            path; or wrappers around any of those, such as "ema[cautious[lion]]".
        options: The optimizer's arguments. Text, such as "1e-4" or "0.9,0.95", is read by the argument's type.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"create takes the model itself, not {type(model).__name__}")
    optimizer = resolve(name).build(model, options)
    if is_schedule_free(optimizer.rule) and "train" in optimizer.rule.methods:
        optimizer.train()  # type: ignore[attr-defined]  # Schedule-Free starts as a model does: ready to train.
    return optimizer

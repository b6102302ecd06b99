"""Finds an optimizer of ours inside a trainer's wrappers."""

from typing import Any


def ours_in(optimizer: Any) -> Any:
    """An optimizer of ours, or the one that accelerate, Lightning or DeepSpeed has wrapped. For any other, None."""
    inner = getattr(optimizer, "optimizer", None)
    layers = optimizer, inner, getattr(inner, "optimizer", None)  # accelerate wraps DeepSpeed's wrapper.
    return next((each for each in layers if hasattr(each, "_optdsl_parts")), None)


def parts_of(optimizer: Any) -> Any:
    """The parts of the optimizer that `ours_in` finds. Any other has none."""
    return getattr(ours_in(optimizer), "_optdsl_parts", ())

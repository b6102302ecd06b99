"""The adapter for torch's `GradScaler`."""

from typing import Any

from torch import Tensor

from optdsl.runtime.model.settings import setting_of


def leaves_scaling_to_the_step(optimizer: Any) -> bool:
    """Whether GradScaler should leave unscaling and skipping to the step. Lightning then refuses to clip gradients.

    A step that opens with methods must be called even if it is skipped.
    """
    parts = optimizer._optdsl_parts
    return any(setting_of(each._optdsl.rule, each.defaults, "fused") or each._optdsl.rule.opening for each in parts)


def scale_and_skip(optimizer: Any) -> tuple[Tensor | None, Tensor | None]:
    """What GradScaler has set on the optimizer around its call of `step()`, if anything."""
    grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    return grad_scale, found_inf if found_inf is not None and isinstance(found_inf, Tensor) else None

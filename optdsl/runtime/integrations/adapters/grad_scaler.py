"""The adapter for torch's `GradScaler`."""

from typing import Any


def leaves_scaling_to_the_step(optimizer: Any) -> bool:
    """Whether GradScaler should leave unscaling and skipping to the step. Lightning then refuses to clip gradients.

    A step that opens with methods must be called even if it is skipped.
    """
    return bool(optimizer.defaults.get("fused") or optimizer._optdsl.rule.opening)

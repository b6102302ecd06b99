"""The adapter for torch's `GradScaler`."""

from typing import Any

from optdsl.runtime.model.settings import setting_of


def leaves_scaling_to_the_step(optimizer: Any) -> bool:
    """Whether GradScaler should leave unscaling and skipping to the step. Lightning then refuses to clip gradients.

    A step that opens with methods must be called even if it is skipped.
    """
    rule = optimizer._optdsl.rule
    return bool(setting_of(rule, optimizer.defaults, "fused") or rule.opening)

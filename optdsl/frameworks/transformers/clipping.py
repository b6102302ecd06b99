"""Moves a trainer's clipping into the optimizer's step, wherever that gives the same update."""

import math
from typing import Any

from accelerate.utils import gather_object
from torch import nn
from transformers import Trainer, TrainerCallback

from optdsl.frameworks.transformers.choice import has_flat_partitions
from optdsl.runtime.integrations.adapters.base import params_of
from optdsl.runtime.integrations.unwrapping import ours_in, parts_of
from optdsl.runtime.model.settings import max_grad_norm_of

# The methods in which a subclass may clip in its own way, or use the norm before the step.
_NEEDING_THE_NORM = ("_clip_grad_norm", "_get_grad_norm", "_run_epoch")
# Stands for a norm that the step has yet to measure.
_PENDING = float("nan")


class Clipping(Trainer):  # type: ignore[misc]
    """Hands the limit to the optimizer just before each step, so that a loop of one's own never clips twice."""

    _optdsl_original: type
    _optdsl_own_limit = 0.0  # The `max_grad_norm` that the optimizer was made with, which wins over the trainer's.
    _optdsl_clips_in_step: bool | None = None  # Decided at the first step of each run.

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        made = super().create_optimizer(*args, **kwargs)
        if self.optimizer is ours_in(self.optimizer):  # accelerate has not wrapped it, so no run has given it a limit.
            limits = (max_grad_norm_of(part._optdsl.rule, part.param_groups) for part in parts_of(self.optimizer))
            self._optdsl_own_limit = max(limits, default=0.0)
        self._optdsl_clips_in_step = None
        return made

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return None if self._optdsl_leaves_clipping() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if not self._optdsl_leaves_clipping():
            return super()._get_grad_norm(model, grad_norm=grad_norm)
        if not self._optdsl_own_limit:
            _set_limit(self.optimizer, limit if (limit := self.args.max_grad_norm) > 0 else math.inf)
        return _PENDING

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if grad_norm is _PENDING and self.control.should_log:
            # GradScaler doesn't call the step if the gradients have overflowed.
            grad_norm = math.inf if self.accelerator.optimizer_step_was_skipped else ours_in(self.optimizer).grad_norm
        return super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _optdsl_restore_limit(self) -> None:
        """Takes back any limit that the optimizer has from the trainer, or from a checkpoint."""
        _set_limit(self.optimizer, self._optdsl_own_limit or None)

    def _optdsl_leaves_clipping(self) -> bool:
        if self._optdsl_clips_in_step is None:
            self._optdsl_restore_limit()
            self._optdsl_clips_in_step = bool(parts_of(self.optimizer) and (self._optdsl_own_limit or _can_move(self)))
        return self._optdsl_clips_in_step


def _set_limit(optimizer: Any, limit: float | None) -> None:
    for part in parts_of(optimizer):
        if "max_grad_norm" not in part._optdsl.rule.own_keys:
            for group in part.param_groups:
                group["max_grad_norm"] = limit


def _can_move(trainer: Clipping) -> bool:
    """Whether the step would clip just as the trainer does, and nothing needs the clipped gradients before it."""
    if has_flat_partitions(trainer) or trainer.accelerator.distributed_type == "XLA":
        return False
    parts = parts_of(trainer.optimizer)
    if any(part._optdsl.steps_in_backward or "max_grad_norm" in part._optdsl.rule.own_keys for part in parts):
        return False
    own = trainer._optdsl_original
    if any(name in vars(trainer) or getattr(own, name) is not getattr(Trainer, name) for name in _NEEDING_THE_NORM):
        return False
    if trainer.optimizer.optimizer is not ours_in(trainer.optimizer):  # Another wrapper may use the gradients.
        return False
    # One rank may have a callback that the others lack, and all must clip alike.
    if any(gather_object([any(map(_acts_before_the_step, trainer.callback_handler.callbacks))])):
        return False
    stepped, clipped = params_of(trainer.optimizer), trainer.model.parameters()
    return {x for x in stepped if x.requires_grad} == {x for x in clipped if x.requires_grad}


def _acts_before_the_step(callback: TrainerCallback) -> bool:
    """Whether a callback from outside transformers runs between the clipping and the step."""
    hook = callback.on_pre_optimizer_step
    return not getattr(hook, "__module__", "").startswith("transformers.")

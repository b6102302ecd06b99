"""Moves a trainer's clipping into the optimizer's step, wherever that gives the same update."""

import math
from typing import Any

from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback

from optdsl.frameworks.transformers.choice import has_flat_partitions
from optdsl.runtime.integrations.adapters.base import params_of
from optdsl.runtime.integrations.unwrapping import ours_in, parts_of
from optdsl.runtime.model.settings import max_grad_norm_of

# The methods through which transformers clips and logs the norm, from release 5.3 on.
_HOOKS = ("_clip_grad_norm", "_get_grad_norm", "_maybe_log_save_evaluate")
# The methods in which a subclass may clip in its own way, or use the norm before the step.
_NEEDING_THE_NORM = ("_clip_grad_norm", "_get_grad_norm", "_run_epoch", "_inner_training_loop")
# Stands for a norm that the step has yet to measure.
_PENDING = float("nan")


class Clipping(Trainer):  # type: ignore[misc]
    """Hands the limit to the optimizer just before each step, so that a loop of one's own never clips twice."""

    _optdsl_original: type
    _optdsl_own_limit = 0.0  # The `max_grad_norm` that the optimizer was made with, which wins over the trainer's.
    _optdsl_clips_in_step: bool | None = None  # Decided at the first batch of each run.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._optdsl_own_limit = _limit_of(self.optimizer)
        try:
            return super().train(*args, **kwargs)
        finally:  # The optimizer may go on to another run, or to another trainer.
            self._optdsl_restore_limit()
            self._optdsl_clips_in_step = None

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        old = ours_in(self.optimizer)
        made = super().create_optimizer(*args, **kwargs)
        if ours_in(self.optimizer) is not old:
            self._optdsl_own_limit = _limit_of(self.optimizer)
        return made

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._optdsl_clips_in_step is None and self.is_in_train:
            self._optdsl_restore_limit()  # A checkpoint may bring the limit of another optimizer.
            self._optdsl_clips_in_step = _takes_over(self)
        return super().training_step(*args, **kwargs)

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        return None if self._optdsl_clips_in_step else super()._clip_grad_norm(*args, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        if not self._optdsl_clips_in_step:
            return super()._get_grad_norm(*args, **kwargs)
        if not self._optdsl_own_limit:
            _set_limit(self.optimizer, limit if (limit := self.args.max_grad_norm) > 0 else math.inf)
        return _PENDING

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if grad_norm is _PENDING:
            # GradScaler doesn't call the step if the gradients have overflowed.
            grad_norm = math.inf if self.accelerator.optimizer_step_was_skipped else ours_in(self.optimizer).grad_norm
        return super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if self._optdsl_clips_in_step:  # Whoever loads the optimizer must not inherit the trainer's limit.
            self._optdsl_restore_limit()
        return super()._save_checkpoint(*args, **kwargs)

    def _optdsl_restore_limit(self) -> None:
        _set_limit(self.optimizer, self._optdsl_own_limit or None)


def _limit_of(optimizer: Any) -> float:
    return max((max_grad_norm_of(part._optdsl.rule, part.param_groups) for part in parts_of(optimizer)), default=0.0)


def _set_limit(optimizer: Any, limit: float | None) -> None:
    for part in parts_of(optimizer):
        if "max_grad_norm" not in part._optdsl.rule.own_keys:
            for group in part.param_groups:
                group["max_grad_norm"] = limit


def _takes_over(trainer: Clipping) -> bool:
    """Whether the step clips in place of the trainer. It refuses a limit that the trainer's clipping would override."""
    own, theirs = trainer._optdsl_own_limit, trainer.args.max_grad_norm or 0
    if _can_turn_off(trainer):
        return bool(own or (parts_of(trainer.optimizer) and _can_move(trainer)))
    if 0 < theirs < own:
        raise ValueError(
            f"this trainer does its own clipping, to args.max_grad_norm={theirs}, so the optimizer's limit of {own} "
            "would never apply. Set the limit in the trainer's args, and leave out the optimizer's"
        )
    return False


def _can_turn_off(trainer: Clipping) -> bool:
    """Whether the overrides above reach the trainer's clipping, and no subclass has changed it."""
    own = trainer._optdsl_original
    changed = (x in vars(trainer) or getattr(own, x, None) is not getattr(Trainer, x, None) for x in _NEEDING_THE_NORM)
    return all(hasattr(Trainer, name) for name in _HOOKS) and not any(changed)


def _can_move(trainer: Clipping) -> bool:
    """Whether the step would clip just as the trainer does, and nothing needs the clipped gradients before it."""
    if has_flat_partitions(trainer) or trainer.accelerator.distributed_type == "XLA":
        return False
    parts = parts_of(trainer.optimizer)
    if any(part._optdsl.steps_in_backward or "max_grad_norm" in part._optdsl.rule.own_keys for part in parts):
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

"""A callback for Lightning's `Trainer`, whether that comes from `lightning` or from `pytorch_lightning`."""

import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.autograd.grad_mode import _unsafe_preserve_version_counter

__all__ = ["UseAverage"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _base_classes() -> Any:
    """Each package accepts only callbacks that derive from its own class. One that can't be imported is not in use."""
    found, failures = [], []
    for package in _PACKAGES:
        try:
            found.append(importlib.import_module(package).Callback)
        except Exception as failure:
            failures.append(failure)
    if not found:
        raise ImportError(f"{__name__} needs lightning or pytorch_lightning, and importing them gave {failures}")
    return found


class UseAverage(*_base_classes()):  # type: ignore[misc]
    """Has evaluation, checkpoints and the final model use the average of an optimizer such as EMA or Schedule-Free.

    It calls the optimizers' `eval()` and `train()`, and leaves alone those that have none.
    """

    # Whether code that may use or change the training weights may run before this callback's next hook.
    _is_training = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Going first gives the other callbacks the right weights, wherever the user has listed this one.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda each: each is not self)
        # Lightning reads the weights for a checkpoint before it calls any hook, and with `weights_only` it calls none.
        save = trainer.save_checkpoint
        trainer.save_checkpoint = _Saving(self._save, trainer, save.args[1] if isinstance(save, _Saving) else save)
        if stage == "fit":
            self._is_training = True  # `Tuner` saves a checkpoint, and then trains without any callback.
        else:
            # This must come before Lightning loads `ckpt_path`, whose weights `eval()` would overwrite.
            self._use_average(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._use_training_weights(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._use_training_weights(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Lightning's own hooks end with `ModelCheckpoint`'s, but one of the user's may follow a save.
        hooks = (each.on_train_batch_end for each in (*trainer.callbacks, pl_module) if each is not self)
        self._is_training = not all(str(getattr(each, "__module__", "")).startswith(_PACKAGES) for each in hooks)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._use_average(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._use_average(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._use_average(trainer)

    def _use_training_weights(self, trainer: Any) -> None:
        self._is_training = True
        _call_each(trainer, "train")

    def _use_average(self, trainer: Any) -> None:
        self._is_training = False
        _call_each(trainer, "eval")

    def _save(self, trainer: Any, save: Any, *args: Any, **kwargs: Any) -> None:
        """Saves with the average in the model.

        Between batches the average stays until the next one. Schedule-Free rounds the weights at each exchange, and a
        resumed run makes only one.
        """
        # The ranks must exchange the weights together, even if only one of them has a hook.
        if not trainer.strategy.reduce_boolean_decision(self._is_training, all=False):
            _call_each(trainer, "eval")
            save(*args, **kwargs)
            return
        # A backward pass may be pending, which would refuse weights that have been written, even if they are back.
        with _unsafe_preserve_version_counter(tuple(trainer.lightning_module.parameters())):
            try:
                _call_each(trainer, "eval")
                save(*args, **kwargs)
            finally:
                _call_each(trainer, "train")


class _Saving(partial[None]):
    """Takes the place of one trainer's `save_checkpoint`."""


def _call_each(trainer: Any, method: str) -> None:
    """Calls `eval`, or undoes it with `train`. That goes in reverse order, since optimizers may share weights."""
    optimizers = list(_averaging(trainer))
    for optimizer in reversed(optimizers) if method == "train" else optimizers:
        getattr(optimizer, method)()


def _averaging(trainer: Any) -> Iterator[Any]:
    """The optimizers that have `eval()` and `train()`, also inside `ZeroRedundancyOptimizer` or DeepSpeed's wrapper."""
    for outer in trainer.optimizers:
        for each in (outer, getattr(outer, "optim", None), getattr(outer, "optimizer", None)):
            if hasattr(each, "eval") and hasattr(each, "train"):
                yield each
                break

"""A callback for Lightning's `Trainer`, whether that comes from `lightning` or from `pytorch_lightning`."""

import importlib
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.autograd.grad_mode import _unsafe_preserve_version_counter

__all__ = ["UseAverage"]

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
# Each package has its own base class, and accepts only callbacks that derive from it.
_BASES: Any = [importlib.import_module(x).Callback for name, x in _PACKAGES.items() if importlib.util.find_spec(name)]
if not _BASES:
    raise ModuleNotFoundError(f"{__name__} needs lightning or pytorch_lightning", name="lightning")


class UseAverage(*_BASES):  # type: ignore[misc]
    """Has evaluation, checkpoints and the final model use the average of an optimizer such as EMA or Schedule-Free.

    It calls the optimizers' `eval()` and `train()`, and leaves alone those that have none.
    """

    # Whether code that may use or change the training weights may run before this callback's next hook.
    _is_training = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Lightning reads the weights for a checkpoint before it calls any hook, and with `weights_only` it calls none.
        if not isinstance(save := trainer.save_checkpoint, _Saving):
            trainer.save_checkpoint = _Saving(self._save, trainer, save)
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
        # The module's own hook, if it has one, runs after `ModelCheckpoint` has saved.
        self._is_training = pl_module.on_train_batch_end.__qualname__ != "ModelHooks.on_train_batch_end"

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
        if not self._is_training:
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
    for optimizer in _averaging(trainer):
        getattr(optimizer, method)()


def _averaging(trainer: Any) -> Iterator[Any]:
    """The optimizers that have `eval()` and `train()`, also inside `ZeroRedundancyOptimizer` or DeepSpeed's wrapper."""
    for outer in trainer.optimizers:
        for each in (outer, getattr(outer, "optim", None), getattr(outer, "optimizer", None)):
            if hasattr(each, "eval") and hasattr(each, "train"):
                yield each
                break

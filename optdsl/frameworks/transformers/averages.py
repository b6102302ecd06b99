"""Has a trainer evaluate, save and end with the weights that the optimizer's `eval()` gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from optdsl.runtime.integrations.adapters.base import params_of
from optdsl.runtime.integrations.unwrapping import ours_in, parts_of
from optdsl.runtime.model.options import unread_options
from optdsl.runtime.steps.methods import has_work


class SwitchWeights(TrainerCallback):  # type: ignore[misc]
    """Comes first, so that other callbacks find the training weights before a step, and the average at the end."""

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **others: Any) -> None:
        _call(optimizer, "train")

    on_epoch_begin = on_step_begin

    def on_train_end(self, args: Any, state: Any, control: Any, optimizer: Any = None, **others: Any) -> None:
        _call(optimizer, "eval")


class Averaging(Trainer):  # type: ignore[misc]
    """Calls the optimizer's `train()` and `eval()` wherever `Trainer` doesn't, or a subclass might not."""

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        _call(self.optimizer, "train")
        return super().training_step(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with _in_eval_mode(self):
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with _in_eval_mode(self):
            return super().predict(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with _in_eval_mode(self):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        with _lending_the_average(self), _keeping_the_weights(ours_in(self.optimizer)):
            return super().save_model(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with _in_eval_mode(self):  # The optimizer's checkpoint then holds the way back to the training weights.
            return super()._save_checkpoint(*args, **kwargs)

    def _load_best_model(self, *args: Any, **kwargs: Any) -> Any:
        _call(self.optimizer, "eval")  # A later call would otherwise put the last average over the best one.
        return super()._load_best_model(*args, **kwargs)


@contextmanager
def _in_eval_mode(trainer: Trainer) -> Iterator[None]:
    """Puts the average in the model until the next batch, or only for this block if gradients are waiting for a step.

    Schedule-Free's way back rounds, so a run makes it once, as a run that resumes from the checkpoint does.
    """
    if must_move := _holds_training_weights(trainer.optimizer):
        _call(trainer.optimizer, "eval")
    try:
        yield
    finally:
        if must_move and trainer.is_in_train and any(x.grad is not None for x in trainer.model.parameters()):
            _call(trainer.optimizer, "train")


@contextmanager
def _lending_the_average(trainer: Trainer) -> Iterator[None]:
    """Puts the average in the model for this block.

    It leaves plain parameters exactly as they were, so that one replica can save without drifting from the others.
    """
    optimizer, is_split = ours_in(trainer.optimizer), trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    if not _holds_training_weights(optimizer):
        yield
    elif is_split or any(type(param) is not nn.Parameter for param in params_of(optimizer)):
        _call(optimizer, "eval")
        try:
            yield
        finally:
            _call(optimizer, "train")
    else:
        averages = optimizer._optdsl_eval_weights()
        weights = {param: param.data for param in averages}
        try:
            for param, average in averages.items():
                param.data = average
            yield
        finally:
            for param, weight in weights.items():
                param.data = weight


@contextmanager
def _keeping_the_weights(optimizer: Any) -> Iterator[None]:
    """Turns `eval()` and `train()` off for this block, since a subclass may call them around its own saving."""
    names = [name for name in ("eval", "train") if hasattr(optimizer, name) and name not in vars(optimizer)]
    for name in names:
        setattr(optimizer, name, _do_nothing)
    try:
        yield
    finally:
        for name in names:
            delattr(optimizer, name)


def _do_nothing() -> None:
    pass


def _holds_training_weights(optimizer: Any) -> bool:
    """Whether `eval()` would change the model."""
    if getattr(ours_in(optimizer), "eval", None) is _do_nothing:  # Under `push_to_hub`, `save_model` calls itself.
        return False
    methods = ((part._optdsl.rule.methods.get("eval"), part.param_groups) for part in parts_of(optimizer))
    return any(rule and has_work([unread_options(rule, each) for each in groups], rule) for rule, groups in methods)


def _call(optimizer: Any, name: str) -> None:
    if method := getattr(ours_in(optimizer), name, None):
        method()

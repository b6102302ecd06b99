"""`configure`: the one line that has transformers' `Trainer`, or a subclass such as TRL's, use an optdsl optimizer."""

import os
from typing import Any

import transformers
from transformers import Trainer

from optdsl.creation import Recipe, resolve
from optdsl.frameworks.transformers import subclass
from optdsl.frameworks.transformers.choice import Choice, refuse_closures
from optdsl.runtime import GeneratedOptimizer
from optdsl.runtime.integrations.unwrapping import parts_of

__all__ = ["configure"]

Name = str | os.PathLike[str] | type[GeneratedOptimizer]

_OLDEST = (4, 51)
# The private methods without which checkpoints would hold the wrong weights. Without others, the trainer just clips.
_NEEDED = ("_save_checkpoint", "_load_best_model")


def configure(trainer: Trainer, name: Name | None = None, **options: Any) -> None:
    """Has a trainer use an optdsl optimizer, clip in its step, and evaluate and save its average, if it keeps one.

    Call it before `train()`. A later call replaces an earlier one, and `trainer.args` is never changed.

    Args:
        trainer: If it was given an optdsl optimizer or class, it keeps that one.
        name: A name that `optdsl.create` takes, or an optdsl class. It defaults to `args.optim`.
        options: The optimizer's arguments. They win over those of the trainer, such as its rate and `optim_args`.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"configure takes an instance of transformers' Trainer, not {trainer!r}")
    _refuse_other_releases()
    _refuse_deepspeeds_own_optimizer(trainer)
    if trainer.optimizer is None or (trainer.model_init is not None and not trainer.is_in_train):
        choice = _choice_for(trainer, name, options)
        choice.options_for(trainer)  # A wrong option is refused now, and not once the data has been loaded.
        subclass.install(trainer, choice)
    elif name is not None or options or not parts_of(trainer.optimizer):
        raise ValueError(
            "the trainer already has an optimizer, from optimizers= or from an earlier train(). Call configure on a "
            "trainer without one, or first set trainer.optimizer = None, which drops its state"
        )
    elif not isinstance(trainer, subclass.Configured):
        for part in parts_of(trainer.optimizer):
            refuse_closures(part._optdsl.rule)
        subclass.install(trainer, None)


def _choice_for(trainer: Trainer, name: Name | None, options: dict[str, Any]) -> Choice:
    if trainer.lr_scheduler is not None and not trainer._created_lr_scheduler and trainer.model_init is None:
        raise ValueError("the trainer was given a scheduler, which would not reach the new optimizer: leave it out")
    if trainer.optimizer_cls_and_kwargs is None:
        recipe = _recipe_of(trainer.args.optim if name is None else name)
        return Choice(recipe, (options,), is_explicit=name is not None or bool(options))
    cls, given = trainer.optimizer_cls_and_kwargs
    if name is not None:
        raise ValueError(f"the trainer was given optimizer_cls_and_kwargs, so it can't use {name!r}: leave one out")
    return Choice(_recipe_of(cls), (dict(given), options), is_explicit=True)


def _recipe_of(name: Name) -> Recipe:
    if not isinstance(name, type):
        return resolve(getattr(name, "value", name), transformers_first=True)  # `args.optim` is a member of an enum.
    if not issubclass(name, GeneratedOptimizer):
        raise TypeError(f"configure takes a class that optdsl built, not {name.__module__}.{name.__qualname__}")
    return Recipe(name.__name__, name)


def _refuse_other_releases() -> None:
    release = transformers.__version__
    if tuple(map(int, release.split(".")[:2])) < _OLDEST:
        raise RuntimeError(f"configure needs transformers {_OLDEST[0]}.{_OLDEST[1]} or later, and this is {release}")
    if missing := [name for name in _NEEDED if not hasattr(Trainer, name)]:
        raise RuntimeError(f"configure needs Trainer.{missing[0]}, which transformers {release} lacks: update optdsl")


def _refuse_deepspeeds_own_optimizer(trainer: Trainer) -> None:
    if trainer.is_deepspeed_enabled and "optimizer" in trainer.accelerator.state.deepspeed_plugin.deepspeed_config:
        raise ValueError("DeepSpeed would use the optimizer in its own configuration: remove 'optimizer' from that")

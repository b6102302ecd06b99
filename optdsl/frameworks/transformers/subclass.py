"""The overrides with which a configured trainer builds its optimizer, and leaves the clipping to it.

A subclass is how `Trainer` is meant to be extended, so `install` derives one from the trainer's own class.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import Trainer
from transformers.optimization import AdafactorSchedule

from optdsl.creation.implied import is_schedule_free
from optdsl.frameworks.transformers.averages import Averaging, SwitchWeights
from optdsl.frameworks.transformers.choice import REPLACED_SCHEDULES, Choice, refuse_closures
from optdsl.frameworks.transformers.clipping import Clipping
from optdsl.runtime.integrations.in_backward import StepInBackward, step_in_backward
from optdsl.runtime.integrations.unwrapping import ours_in, parts_of


def install(trainer: Trainer, choice: Choice | None) -> None:
    """Has the trainer build its optimizer by `choice`, or with None keep the one that it was given."""
    if not isinstance(trainer, Configured):
        trainer.__class__ = _derived_from(trainer.__class__)
        trainer.callback_handler.callbacks.insert(0, SwitchWeights())
    trainer._optdsl_choice = choice


class Configured(Averaging, Clipping):
    """Comes before the trainer's own class, so that it acts even where that class doesn't call its parent."""

    optimizer: Any
    lr_scheduler: Any
    _optdsl_choice: Choice | None
    _optdsl_has_built = False
    _optdsl_in_backward: StepInBackward | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._optdsl_in_backward is not None:
                self._optdsl_in_backward.remove()
                self._optdsl_in_backward = None

    def create_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """Before transformers 5.3 a run starts here, while `state` is still that of the last run."""
        choice = self._optdsl_choice if self.optimizer is None else None
        with _replaced(self, state=_changed(self.state, max_steps=0)):
            super().create_optimizer_and_scheduler(*args, **kwargs)
        if choice and not self._optdsl_has_built:
            self._optdsl_refuse_optimizer(choice)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        choice = self._optdsl_choice
        if self.optimizer is None and choice is not None:
            model = args[0] if args else kwargs.get("model")
            with self._optdsl_building(choice, self.model if model is None else model):
                super().create_optimizer(*args, **kwargs)
        else:
            super().create_optimizer(*args, **kwargs)
        if self.is_deepspeed_enabled:  # With CPU offload, accelerate would put DeepSpeed's Adam in place of ours.
            self.accelerator.state.deepspeed_plugin.deepspeed_config["zero_force_ds_cpu_optimizer"] = False
        if choice and choice.steps_in_backward and self.is_in_train and self._optdsl_in_backward is None:
            self._optdsl_in_backward = step_in_backward(ours_in(self.optimizer))
        return self.optimizer

    @contextmanager
    def _optdsl_building(self, choice: Choice, model: nn.Module) -> Iterator[None]:
        """Has the trainer's own `create_optimizer` make the groups, and give them to the chosen rule."""
        cls, options = self.get_optimizer_cls_and_kwargs(self.args, model)
        decay = options.get("weight_decay", 0.0 if choice.recipe.row else self.args.weight_decay)
        with _replaced(self, args=_changed(self.args, weight_decay=decay), optimizer_cls_and_kwargs=(cls, options)):
            yield
        if not parts_of(self.optimizer) or (choice.is_explicit and not getattr(cls, "was_called", False)):
            self._optdsl_refuse_optimizer(choice)
        for part in parts_of(self.optimizer):
            refuse_closures(part._optdsl.rule)
        self._optdsl_has_built = True

    def _optdsl_refuse_optimizer(self, choice: Choice) -> NoReturn:
        made, self.optimizer = type(self.optimizer), None
        raise RuntimeError(
            f"{type(self).__name__} makes its own optimizer, a {made.__module__}.{made.__name__}, in place of "
            f"{choice.recipe.name}. Have it do so in create_optimizer(), from self.optimizer_cls_and_kwargs"
        )

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        parts, choice = parts_of(self.optimizer), self._optdsl_choice
        groups = [group for part in parts for group in part.param_groups]
        if self.lr_scheduler is None and groups and all(group.get("relative_step") for group in groups):
            self.lr_scheduler, self._created_lr_scheduler = AdafactorSchedule(ours_in(self.optimizer)), True
        needs_none = parts and all(is_schedule_free(part._optdsl.rule) for part in parts)
        is_replaced = self.args.lr_scheduler_type in REPLACED_SCHEDULES and not (choice and choice.keeps_schedule)
        if not (needs_none and is_replaced):
            return super().create_scheduler(*args, **kwargs)
        schedule = "constant" if any(group.get("warmup_steps") for group in groups) else "constant_with_warmup"
        with _replaced(self, args=_changed(self.args, lr_scheduler_type=schedule)):
            return super().create_scheduler(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets pickle find the derived class, which no module holds. Ray's search pickles a trainer."""
        return _blank, (self._optdsl_original,), self.__getstate__()


class _Choosing(Trainer):  # type: ignore[misc]
    """Comes after the trainer's own class, which may add to the answer that it gets from its parent."""

    def get_optimizer_cls_and_kwargs(self, args: Any, model: nn.Module | None = None) -> Any:
        if (choice := self._optdsl_choice) is None:
            return super().get_optimizer_cls_and_kwargs(args, model)
        trainer = self

        class Chosen(torch.optim.Optimizer):
            """Stands for the chosen class, since `Trainer` gives its groups only to a subclass of `Optimizer`."""

            was_called = False

            def __new__(cls, params: Any, **options: Any) -> Any:
                cls.was_called = True
                return choice.build(trainer, trainer.model if model is None else model, params, options)

        return Chosen, choice.options_for(self)


@cache
def _derived_from(cls: type) -> type:
    bases = (Configured, _Choosing) if cls is Trainer else (Configured, cls, _Choosing)
    return type(cls.__name__, bases, {"__module__": cls.__module__, "_optdsl_original": cls})


def _blank(cls: type) -> Any:
    return object.__new__(_derived_from(cls))


def _changed(record: Any, **changes: Any) -> Any:
    """A trainer's `args` or `state` with these changes, in a copy. `dataclasses.replace` would set up devices again."""
    if changes.items() <= vars(record).items():
        return record
    changed = copy.copy(record)
    vars(changed).update(changes)
    return changed


@contextmanager
def _replaced(trainer: Trainer, **attributes: Any) -> Iterator[None]:
    old = {name: getattr(trainer, name) for name in attributes}
    vars(trainer).update(attributes)
    try:
        yield
    finally:
        vars(trainer).update(old)

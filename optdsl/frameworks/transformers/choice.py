"""Decides which of a trainer's arguments suit the chosen rule, and builds the optimizer with them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import nn
from transformers import Trainer, TrainingArguments

from optdsl.creation import Recipe, split_options
from optdsl.creation.implied import SCHEDULE_FREE_MODE, is_schedule_free
from optdsl.creation.targets import targets_in
from optdsl.creation.transformers_names import TARGETS, TRAINER_ARGUMENTS
from optdsl.runtime.model.rule import Rule

Options = dict[str, Any]

# A Schedule-Free rule gets a constant rate in place of these. "linear" is only what `Trainer` does unless it is told.
REPLACED_SCHEDULES = ("linear", "constant", "constant_with_warmup")
_LEAST_PLAUSIBLE_FACTOR = 0.01
# The attributes by which releases of transformers mark a model that they have split over ranks.
_SPLIT = ("is_distributed_loading_by_transformers", "is_tp_enabled")
# The options that give a Muon's step the size of AdamW's, so that the trainer's one rate suits all weights.
_LIKE_ADAMW = {"adjust_lr_fn": "match_rms_adamw", "use_adjusted_lr": True}


@dataclass(frozen=True)
class Choice:
    """What `configure` was asked for. The trainer's arguments are read at each use, since a search changes them."""

    recipe: Recipe
    given: Sequence[Mapping[str, Any]]  # The caller's options. Later ones win.
    is_explicit: bool  # Whether the caller gave a name or an option.

    @property
    def steps_in_backward(self) -> bool:
        return bool(self.recipe.row and self.recipe.row.in_backward)

    @property
    def keeps_schedule(self) -> bool:
        """Whether this is one of transformers' own Schedule-Free names, which follow whatever schedule is set."""
        return self.recipe.row is not None and SCHEDULE_FREE_MODE in self.recipe.rule.layers[0].keys

    def options_for(self, trainer: Trainer) -> Options:
        """The optimizer's arguments. It refuses a rule or an option that this trainer can't serve."""
        recipe, args = self.recipe, trainer.args
        refuse_closures(recipe.rule)
        if "lr" not in recipe.accepts:
            raise ValueError(f"Trainer sets and schedules an option named lr, which {recipe.name} lacks")
        if self.steps_in_backward and args.gradient_accumulation_steps > 1:
            raise ValueError(f"{recipe.name} steps in each backward pass, so gradient_accumulation_steps must be 1")
        explicit = split_options(args.optim_args), *self.given
        own = recipe.read(*explicit)
        if own.get("adamw_wd") is not None:
            raise ValueError("the trainer's groups each have their weight_decay, so adamw_wd would have no effect")
        options = recipe.read(self._taken_from(trainer, own), *explicit)
        if "max_grad_norm" in own and "max_grad_norm" not in recipe.rule.own_keys:
            if has_flat_partitions(trainer):
                raise ValueError("DeepSpeed and FSDP1 do their own clipping: set max_grad_norm in the trainer's args")
            if not self.steps_in_backward:
                options["max_grad_norm"] = options["max_grad_norm"] or float("inf")  # The norm is still logged.
        return options

    def build(self, trainer: Trainer, model: nn.Module, groups: Iterable[Any], options: Options) -> Any:
        """The optimizer for the groups that the trainer has made."""
        recipe, targets = self.recipe, trainer.args.optim_target_modules
        if recipe.row:  # The trainer hooks the parameters itself, for only as long as it trains.
            recipe = replace(recipe, row=replace(recipe.row, in_backward=False))
        elif targets is not None and {"rank", "algorithm"} <= recipe.accepts:
            groups = _with_adamw_outside(set(targets_in(model, targets)), groups)
        has_matrices = any(variant.has_owner for variant in recipe.rule.variants)
        replicas = {"process_group": dist.group.WORLD} if has_matrices and _is_plain_ddp(trainer, model) else {}
        return recipe.build(groups, replicas, options, model=model)

    def _taken_from(self, trainer: Trainer, own: Options) -> Options:
        """The options that the trainer's arguments fill, beside those that were given as `own`."""
        recipe, args = self.recipe, trainer.args
        # YAML leaves a number such as 2e-4 as text.
        values: Options = {option: float(getattr(args, each.name)) for option, each in TRAINER_ARGUMENTS.items()}
        values["warmup_steps"] = args.get_warmup_steps(trainer.state.max_steps)
        taken = {name: values[name] for name in recipe.row.takes} if recipe.row else _suiting(recipe, args, values)
        if TARGETS in recipe.accepts and args.optim_target_modules is not None:
            taken[TARGETS] = args.optim_target_modules
        if own.get("adamw_lr") is None:
            taken |= {name: value for name, value in _LIKE_ADAMW.items() if name in recipe.accepts}
        if own.get("relative_step"):  # Adafactor then works out its own rate.
            taken["lr"] = None
        if not recipe.row and "lr" not in own and _rate_is_a_factor(recipe):
            taken["lr"] = _factor_from(args, recipe.name)
        return taken


def refuse_closures(rule: Rule) -> None:
    if rule.probe:
        raise ValueError(
            f"{rule.name} needs a second forward and backward pass after {rule.probe[0]}(), and Trainer makes only "
            "one for each step. Use a loop of your own, or Lightning"
        )


def has_flat_partitions(trainer: Trainer) -> bool:
    """Whether DeepSpeed or FSDP1 gives the optimizer slices of concatenated parameters."""
    is_fsdp1 = trainer.is_fsdp_enabled and not getattr(trainer.accelerator, "is_fsdp2", False)
    return bool(trainer.is_deepspeed_enabled or is_fsdp1)


def _suiting(recipe: Recipe, args: TrainingArguments, values: Options) -> Options:
    """What a rule that transformers doesn't know takes. Adam's defaults never replace its own betas or epsilon."""
    taken: Options = {name: values[name] for name in ("lr", "weight_decay") if name in recipe.accepts}
    prefix = "adamw_" if "adamw_betas" in recipe.accepts else ""  # A Muon's own eps is that of its iteration.
    fields = {field.name: option.name for option in recipe.rule.options for field in option.fields}
    for name, option in (("beta1", "betas"), ("beta2", "betas"), ("eps", "eps")):
        if fields.get(prefix + name) == prefix + option and values[name] != TRAINER_ARGUMENTS[name].default:
            taken[prefix + name] = values[name]
    if is_schedule_free(recipe.rule) and "warmup_steps" in fields and args.lr_scheduler_type in REPLACED_SCHEDULES:
        taken["warmup_steps"] = values["warmup_steps"]
    return taken


def _rate_is_a_factor(recipe: Recipe) -> bool:
    """Whether the rule finds its own step size, as Prodigy and Adadelta do, and so has an `lr` of 1.

    Schedule-Free SGD has that default too, but for a true rate: one that the rule warms up itself.
    """
    defaults = {option.name: option.default for option in recipe.rule.options}
    return defaults.get("lr") == 1 and "warmup_steps" not in defaults


def _factor_from(args: TrainingArguments, name: str) -> float:
    rate = float(args.learning_rate)
    if rate in (each.__dataclass_fields__["learning_rate"].default for each in (args, TrainingArguments)):
        return 1.0
    if rate < _LEAST_PLAUSIBLE_FACTOR:
        warnings.warn(
            f"{name} finds its own step size, and learning_rate={rate} multiplies it: you probably want 1", stacklevel=1
        )
    return rate


def _with_adamw_outside(targets: set[Any], groups: Iterable[Options]) -> list[Options]:
    """Splits each group, so that only the targets are projected."""
    split = (
        {**group, **more, "params": [param for param in group["params"] if (param in targets) == is_target]}
        for group in groups
        for is_target, more in ((False, {"algorithm": "adamw"}), (True, {}))
    )
    return [group for group in split if group["params"]]


def _is_plain_ddp(trainer: Trainer, model: nn.Module) -> bool:
    """Whether there are several ranks, and each has the same copy of every parameter."""
    accelerator = trainer.accelerator
    is_replicated = accelerator.distributed_type.startswith("MULTI_")
    is_split = getattr(accelerator, "parallelism_config", None) or any(getattr(trainer, x, False) for x in _SPLIT)
    has_own = getattr(model, "_ddp_params_and_buffers_to_ignore", None)
    return bool(accelerator.num_processes > 1 and is_replicated and not is_split and not has_own)

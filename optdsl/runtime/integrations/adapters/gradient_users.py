"""Finds a library that works on an optimizer's gradients between the backward pass and the step.

None of them can be reached from the optimizer or its parameters, so `step_in_backward` searches for them, once.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.distributed.attendance import has_ranks
from optdsl.runtime.integrations.adapters.base import instances_of, params_of
from optdsl.runtime.integrations.adapters.fsdp import is_from_fsdp1

_STEP_AFTERWARDS = "call optimizer.step() after the backward pass"


def loss_factors(roots: Sequence[Any]) -> list[Tensor]:
    """The factors of a loss that may be a GradScaler's. They must be read before the backward pass frees them."""
    nodes = latest = [each for each in roots if each is not None]
    for _ in range(3):
        latest = [following for each in latest for following, _ in each.next_functions if following is not None]
        nodes = nodes + latest
    products = (each for each in nodes if type(each).__name__ == "MulBackward0")
    # A tensor that is saved through a hook is computed or fetched when it is read.
    factors = (each._saved_other for each in products if each._raw_saved_other.unpack_hook is None)
    return [x for x in factors if x is not None and (x.ndim, x.dtype, x.requires_grad) == (0, torch.float32, False)]


def work_on_gradients(optimizer: Any, factors: Sequence[Tensor]) -> Iterator[str]:
    """What each such library would do too late, with a remedy, in words that can follow "before"."""
    if has_ranks():
        if any(x.basic_optimizer is optimizer for x in instances_of("deepspeed.runtime.engine", "DeepSpeedEngine")):
            yield "DeepSpeed has averaged, accumulated and clipped it: leave the step to engine.step()"
        wrappers = instances_of("torch.nn.parallel", "DistributedDataParallel")
        averaged = {id(param) for each in wrappers for param in getattr(each, "_module_parameters", ())}
        if any(id(param) in averaged or is_from_fsdp1(param) for param in params_of(optimizer)):
            yield f"DDP or FSDP1 has averaged it over the ranks: {_STEP_AFTERWARDS}, or use FSDP2 (fully_shard)"
    for trainer in instances_of("transformers.trainer", "Trainer"):
        is_layerwise = getattr(trainer, "_optdsl_in_backward", None)  # Those names don't clip in transformers either.
        if _is_around(getattr(trainer, "optimizer", None), optimizer) and not is_layerwise:
            yield from _settings_in_use(trainer.args, "gradient_accumulation_steps", "max_grad_norm")
    for package in ("lightning.pytorch", "pytorch_lightning"):
        for trainer in instances_of(f"{package}.trainer.trainer", "Trainer"):
            if hasattr(trainer, "gradient_clip_val") and any(_is_around(x, optimizer) for x in trainer.optimizers):
                yield from _settings_in_use(trainer, "accumulate_grad_batches", "gradient_clip_val")
    scalers = instances_of("torch.amp", "GradScaler") if factors else ()
    if any(getattr(scaler, "_scale", None) is factor for scaler in scalers for factor in factors):
        yield f"GradScaler has unscaled it: {_STEP_AFTERWARDS} by scaler.step(), or use bfloat16, which needs no scaler"


def _is_around(outer: Any, optimizer: Any) -> bool:
    """Whether `outer` is the optimizer, or accelerate's wrapper of it."""
    return outer is optimizer or getattr(outer, "optimizer", None) is optimizer


def _settings_in_use(settings: Any, accumulation: str, clipping: str) -> Iterator[str]:
    if getattr(settings, accumulation) > 1:
        yield (
            f"the trainer's gradient accumulation has completed it: set {accumulation}=1 and wrap the rule in "
            f"optdsl.wrappers.Accumulate, or {_STEP_AFTERWARDS}"
        )
    if 0 < (getattr(settings, clipping) or 0) < torch.inf:
        yield f"the trainer has clipped it: set {clipping}=0, or {_STEP_AFTERWARDS}"

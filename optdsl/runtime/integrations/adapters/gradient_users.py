"""Finds a library that works on an optimizer's gradients between the backward pass and the step."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from optdsl.runtime.integrations.adapters.search import instances_of
from optdsl.runtime.plan.shapes import is_from_fsdp1

_STEP_AFTERWARDS = "call optimizer.step() after the backward pass"


def loss_factors(roots: Sequence[Any]) -> list[Tensor]:
    """What the last few operations before a backward pass have multiplied the loss by. The pass itself frees those."""
    nodes = latest = [each for each in roots if each is not None]
    for _ in range(3):
        latest = [following for each in latest for following, _ in each.next_functions if following is not None]
        nodes = nodes + latest
    products = (each for each in nodes if type(each).__name__ == "MulBackward0")
    # A tensor that is saved through a hook is computed or fetched when it is read.
    factors = (each._saved_other for each in products if each._raw_saved_other.unpack_hook is None)
    return [each for each in factors if each is not None and not each.ndim and not each.requires_grad]


def work_on_gradients(optimizer: Any, factors: Sequence[Tensor]) -> Iterator[str]:
    """Each text follows the word "before", and says what to do. The search goes over all objects, and is slow."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if any(each.basic_optimizer is optimizer for each in _instances("deepspeed.runtime.engine", "DeepSpeedEngine")):
        yield "DeepSpeed has averaged, accumulated and clipped it: leave the step to engine.step()"
    if dist.is_available() and dist.is_initialized():
        wrappers = instances_of(DistributedDataParallel)
        averaged = {id(param) for each in wrappers for param in getattr(each, "_module_parameters", ())}
        if any(id(param) in averaged or is_from_fsdp1(param) for param in params):
            yield f"DDP or FSDP1 has averaged it over the ranks: {_STEP_AFTERWARDS}, or use FSDP2 (fully_shard)"
    for trainer in _instances("transformers.trainer", "Trainer"):
        if _is_around(getattr(trainer, "optimizer", None), optimizer):
            yield from _settings_in_use(trainer.args, "gradient_accumulation_steps", "max_grad_norm")
    for package in ("lightning.pytorch", "pytorch_lightning"):
        for trainer in _instances(f"{package}.trainer.trainer", "Trainer"):
            if hasattr(trainer, "gradient_clip_val") and any(_is_around(x, optimizer) for x in trainer.optimizers):
                yield from _settings_in_use(trainer, "accumulate_grad_batches", "gradient_clip_val")
    scalers = instances_of(torch.amp.GradScaler) if factors else ()
    if any(getattr(scaler, "_scale", None) is factor for scaler in scalers for factor in factors):
        yield f"GradScaler has unscaled it: {_STEP_AFTERWARDS} by scaler.step(), or use bfloat16, which needs no scaler"


def _instances(module: str, name: str) -> list[Any]:
    return instances_of(getattr(sys.modules[module], name)) if module in sys.modules else []


def _is_around(outer: Any, optimizer: Any) -> bool:
    """accelerate wraps an optimizer in one of its own."""
    return outer is optimizer or getattr(outer, "optimizer", None) is optimizer


def _settings_in_use(settings: Any, accumulation: str, clipping: str) -> Iterator[str]:
    if getattr(settings, accumulation) > 1:
        yield f"the trainer's gradient accumulation has completed it: set {accumulation}=1, or {_STEP_AFTERWARDS}"
    if 0 < (getattr(settings, clipping) or 0) < torch.inf:
        yield f"the trainer has clipped it: set {clipping}=0, or {_STEP_AFTERWARDS}"

"""Steps each parameter during the backward pass, so that the gradients never all exist at once."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from optdsl.runtime.model.arguments import check_call
from optdsl.runtime.model.options import max_grad_norm_of
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.shapes import is_from_fsdp1


class StepInBackward(ExitStack):
    """What `step_in_backward` returns. `remove()`, or leaving its `with` block, restores ordinary steps."""

    remove = ExitStack.close


def step_in_backward(optimizer: torch.optim.Optimizer) -> StepInBackward:
    """Has `backward()` update each parameter as soon as its gradient is complete, and free that gradient.

    The result is that of `backward()` and then `step()`. Each backward pass is one step, and nothing can come
    between the gradient and the update: no clipping, accumulation, loss scaling or averaging over ranks.
    """
    if not hasattr(optimizer, "_optdsl"):
        raise TypeError(f"step_in_backward takes an optimizer that optdsl built, not {type(optimizer).__name__}")
    _check_independent(optimizer)
    # A backward pass inside compiled code would have Dynamo trace the hooks.
    hooks, step = StepInBackward(), torch.compiler.disable(partial(_step, cache(partial(_check_ranks, optimizer))))
    hooks.callback(optimizer._optdsl.plans.clear)
    for number, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            if param.requires_grad:
                hooks.enter_context(param.register_post_accumulate_grad_hook(partial(step, optimizer, number, index)))
    return hooks


def _check_independent(optimizer: Any) -> None:
    rule = optimizer._optdsl.rule
    if max_grad_norm_of(rule, optimizer.param_groups[:1]):
        raise RuntimeError("max_grad_norm needs all the gradients at once, which step_in_backward never has")
    if not rule.steps_each_alone:
        raise RuntimeError(f"{rule.name}'s parameters share state or totals, so step_in_backward can't step them apart")


def _check_ranks(optimizer: Any) -> None:
    """It waits for the first backward pass, by when the model is wrapped. DDP leaves no mark on its parameters."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    averaged = {id(param) for each in wrappers for param in getattr(each, "_module_parameters", ())}
    if any(id(param) in averaged or is_from_fsdp1(param) for param in params):
        raise RuntimeError(
            "step_in_backward would use each gradient before DDP or FSDP1 has averaged it over the ranks: "
            "call optimizer.step() after the backward pass, or use FSDP2 (fully_shard)"
        )


def _step(check_ranks: Callable[[], None], optimizer: Any, number: int, index: int, param: Tensor) -> None:
    """Updates one parameter of one group, as a whole step would."""
    check_ranks()
    _check_independent(optimizer)
    executor, group = optimizer._optdsl, optimizer.param_groups[number]
    if index >= len(group["params"]) or group["params"][index] is not param:
        raise RuntimeError("the optimizer's parameters have changed: remove step_in_backward, and call it again")
    position = sum(map(len, map(itemgetter("params"), optimizer.param_groups[:number]))) + index
    executor.aliases.follow(optimizer.param_groups)
    alone = group | {key: group[key][index : index + 1] for key in ("params", "param_names") if key in group}
    with executor.lock, executor.interrupts:
        check_call(executor.rule, [alone])
        executor.run(executor.rule, Inputs([alone], executor.store(optimizer.state), start=position), position)
    # torch's schedulers look for this, and warn that step() was not called if it is missing.
    optimizer._opt_called = True
    param.grad = None

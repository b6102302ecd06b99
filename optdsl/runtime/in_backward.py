"""Steps each parameter during the backward pass, so that the gradients never all exist at once."""

from __future__ import annotations

from functools import partial
from types import TracebackType

import torch
from torch import Tensor

from optdsl.runtime.optimizer import GeneratedOptimizer


class StepInBackward:
    """What `step_in_backward` returns. `remove()`, or leaving its `with` block, restores ordinary steps."""

    def __init__(self, optimizer: GeneratedOptimizer) -> None:
        self._optimizer = optimizer
        # A backward pass inside compiled code would have Dynamo trace the hooks.
        step = torch.compiler.disable(self._step)
        self._hooks = [
            param.register_post_accumulate_grad_hook(partial(step, number, index))
            for number, group in enumerate(optimizer.param_groups)
            for index, param in enumerate(group["params"])
            if param.requires_grad
        ]

    def _step(self, number: int, index: int, param: Tensor) -> None:
        params = self._optimizer.param_groups[number]["params"]
        if index >= len(params) or params[index] is not param:
            raise RuntimeError("the optimizer's parameters have changed: remove step_in_backward, and call it again")
        self._optimizer._update_one(number, index)
        param.grad = None

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> StepInBackward:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.remove()


def step_in_backward(optimizer: GeneratedOptimizer) -> StepInBackward:
    """Has `backward()` update each parameter as soon as its gradient is complete, and free that gradient.

    The result is that of `backward()` and then `step()`. Each backward pass is one step, and nothing can come
    between the gradient and the update: no clipping, accumulation, loss scaling or averaging over ranks.
    """
    if not isinstance(optimizer, GeneratedOptimizer):
        raise TypeError(f"step_in_backward takes an optimizer that optdsl built, not {type(optimizer).__name__}")
    return StepInBackward(optimizer)

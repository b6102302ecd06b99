"""The parameters and the gradients of a trial."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from optdsl.tools.oracle import make_params, set_grads, set_grads_of_a_loss
from optdsl.tools.runs import Inputs, Trial

SetGrads = Callable[[Sequence[Tensor], int], None]


def params_for(trial: Trial, dtype: torch.dtype = torch.float64, device: torch.device | str = "cpu") -> list[Parameter]:
    return [Parameter(each.detach() * trial.inputs.param_scale) for each in make_params(trial.shapes, dtype, device)]


def groups_for(trial: Trial, dtype: torch.dtype = torch.float64, device: torch.device | str = "cpu") -> list[Any]:
    """An optimizer's first argument."""
    params = params_for(trial, dtype, device)
    half = len(params) // 2
    return [{"params": params[:half]}, {"params": params[half:]}] if trial.inputs.has_two_groups else params


def dense_kinds(trial: Trial, usual_steps: int) -> list[SetGrads]:
    """A loss feeds a rule's results back to it. That would undo a scale, and in a long run it magnifies rounding."""
    takes_loss = trial.inputs.is_ordinary and trial.steps - trial.skipped <= 2 * usual_steps
    return [set_grads, set_grads_of_a_loss] if takes_loss else [set_grads]


def feed(params: Sequence[Tensor], step: int, kind: SetGrads, inputs: Inputs) -> None:
    """Gives the parameters their gradients for a step, which counts from 1."""
    kind(params, step - 1)
    for at, param in enumerate(params):
        assert param.grad is not None
        param.grad = param.grad * inputs.grad_scale
        if inputs.zeroes_lines and param.ndim >= 2 and not param.grad.is_sparse:
            param.grad[..., 0, :] = param.grad[..., 0] = 0
        if inputs.drops_grads and step % 3 == 0 and at % 2 != step % 2:
            param.grad = None

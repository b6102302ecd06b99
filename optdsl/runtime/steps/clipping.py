"""`max_grad_norm`. The gradients are measured, and the update scales them as it reads them."""

import importlib
import math
from functools import cache
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.torch import ops
from optdsl.runtime.distributed import dtensors
from optdsl.runtime.execute import Executor
from optdsl.runtime.model import memory
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.steps.sharing import Sharing

# As in `clip_grad_norm_`.
_ADDED_TO_THE_NORM = 1e-6


@cache
def _norm_rule() -> Rule:
    """That of specs/runtime/grad_norm.opt. Generated code imports the runtime, so this waits until it is needed."""
    rule: Rule = importlib.import_module("optdsl_generated.grad_norm.rule").RULE
    return rule


class Clipping:
    """What an optimizer remembers of it."""

    def __init__(self) -> None:
        self.norm: Tensor | None = None
        self.skipped: Tensor | None = None

    def counter(self, home: torch.device) -> Tensor:
        """A graph must find it in place."""
        with torch.inference_mode(False):
            self.skipped = (
                torch.zeros((), dtype=torch.int64, device=home) if self.skipped is None else self.skipped.to(home)
            )
        return self.skipped

    def record(self, norm: Tensor) -> Tensor:
        """Keeps a step's norm, and tells whether the step was skipped because that is not finite."""
        self.norm = norm.detach()
        self.counter(norm.device).add_(is_skipped := ~self.norm.isfinite())
        return is_skipped


def clip(executor: Executor, inputs: Inputs, limit: float) -> Tensor:
    """Gives `inputs` its scale and its skip, and returns the norm."""
    apart = _unsuited(inputs)
    measured = inputs.again([None if at in apart else grad for at, grad in enumerate(inputs.grads)] if apart else None)
    measured.skip = None
    sharing = Sharing(executor, _norm_rule(), measured)
    sharing.measure()
    with torch.set_grad_enabled(any(group.get("differentiable") for group in inputs.groups)):
        scale = 1.0 if inputs.grad_scale is None else _number(sharing, inputs.grad_scale)
        norm = sharing.results(even_without_gradients=True)[0]["norm"]
        if apart or sharing.ranks is not None:
            nothing = torch.zeros(1, dtype=torch.float64, device=sharing.home)
            squares = sum((_squares(inputs.grads[at], sharing.home) for at in apart), nothing)
            others = sharing.read(sharing.over_ranks(squares, "sum"))
            norm = ops.sqrt(norm * norm + ops.div(others, scale * scale))
        if limit < math.inf:
            inputs.grad_scale = scale * ops.maximum((norm + _ADDED_TO_THE_NORM) / limit, 1.0)
    norm = norm if isinstance(norm, Tensor) else torch.full((), norm, dtype=torch.float64, device=sharing.home)
    overflowed = ~norm.detach().isfinite()
    inputs.skip = overflowed if inputs.skip is None else overflowed | (inputs.skip.to(sharing.home).reshape(()) != 0)
    return norm


def _number(sharing: Sharing, value: float | Tensor) -> Any:
    return sharing.read(value) if isinstance(value, Tensor) else value


def _unsuited(inputs: Inputs) -> set[int]:
    """The gradients that are sparse or complex, which no reduction in a spec takes."""
    positions = inputs.present.nonzero()[0]
    grads = list(map(inputs.grads.__getitem__, positions.tolist()))
    is_complex, layouts = np.array(list(map(Tensor.is_complex, grads)), np.bool_), map(attrgetter("layout"), grads)
    return set(positions[is_complex | np.array(list(map(is_not, layouts, repeat(torch.strided))), np.bool_)].tolist())


def _squares(grad: Any, home: torch.device) -> Tensor:
    grad = grad.full_tensor() if dtensors.is_dtensor(grad) else grad
    values = memory.stored_values(grad).to(home)
    squares: Tensor = (values.to(torch.complex128).abs() if values.is_complex() else values.double()).square().sum()
    return squares

"""`max_grad_norm`. The gradients are measured, and the update scales them as it reads them."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress, count, repeat
from operator import attrgetter, is_not, or_
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.backends.torch import ops
from optdsl.runtime.interrupts import Native
from optdsl.runtime.model import memory, sparse
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.placements import whole
from optdsl.runtime.plan.apply import Apply
from optdsl.runtime.plan.call import Call, Command, autograd_if
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.state import shared
from optdsl.runtime.steps.sharing import Measure, Values
from optdsl.runtime.steps.stalls import Stalls

# `clip_grad_norm_` adds the same, so as never to divide by zero.
_ADDED_TO_THE_NORM = 1e-6


class Clipping:
    """What an optimizer reports of its clipping: the last norm, and how many steps had one that wasn't finite."""

    norm: float | Tensor | None = None
    skipped: Tensor | None = None

    def last_norm(self) -> Tensor | None:
        return shared.tensor_of(self.norm, shared.HOST) if isinstance(self.norm, float) else self.norm

    def counter(self, home: torch.device) -> Tensor:
        """The count of skipped steps. It is updated in place, so that a captured graph can count too."""
        with torch.inference_mode(False):
            old = self.skipped
            self.skipped = torch.zeros((), dtype=torch.int64, device=home) if old is None else old.to(home)
        return self.skipped


class Clip:
    """The stage that measures the gradients, and gives the update their scale and whether to skip."""

    def __init__(
        self, rules: Sequence[Rule], apply: Callable[[Rule], Apply], clipping: Clipping, stalls: Stalls
    ) -> None:
        self._apply, self._clipping, self._stalls = apply, clipping, stalls
        # The measure reads `maximize`, which changes no norm. A spec may have a key of its own by that name.
        self._given = [{"maximize": False}] if any("maximize" in rule.own_keys for rule in rules) else []

    @cached_property
    def _measure(self) -> Measure:
        """The measure of specs/runtime/grad_norm.opt. Generated code imports the runtime, so this imports it late."""
        return Measure(importlib.import_module("optdsl_generated.grad_norm.rule").RULE, self._apply)

    def __call__(self, call: Call) -> list[Command]:
        if not (limit := (given := call.given).resolved.max_grad_norm):
            return []
        apart = _sparse_or_complex(given)
        measured = given.copy([None if at in apart else x for at, x in enumerate(given.grads)] if apart else None)
        measured.skip, measured.shared = None, self._given * len(given.groups)
        self._measure.add_totals(values := Values(self._measure.rule, call, measured, [{}]), measured)
        with autograd_if(values.differentiable):
            scale: Any = 1.0 if given.grad_scale is None else given.grad_scale
            scale = values.read(scale) if isinstance(scale, Tensor) else scale
            norm = values.results(even_without_gradients=True)[0]["norm"]
            if apart or values.ranks is not None:
                nothing = torch.zeros(1, dtype=torch.float64, device=values.home)
                grads = (sparse.checked(whole(given.grads[at]), partial(given.label, at)) for at in apart)
                squares = sum((memory.sum_of_squares(grad, values.home) for grad in grads), nothing)
                norm = ops.sqrt(norm * norm + ops.div(values.read(values.over_ranks(squares, "sum")), scale * scale))
            if limit < math.inf:
                given.grad_scale = scale * ops.maximum((norm + _ADDED_TO_THE_NORM) / limit, 1.0)
        if values.on_host and math.isfinite(norm):
            return [Native(setattr, self._clipping, "norm", norm), *self._stalls.end_skips()]
        norm = norm.detach() if isinstance(norm, Tensor) else shared.tensor_of(norm, values.home)
        overflowed = ~norm.isfinite()
        given.skip = overflowed if given.skip is None else overflowed | (given.skip.to(values.home).reshape(()) != 0)
        return [partial(self._record, norm, overflowed)]

    def _record(self, norm: Tensor, overflowed: Tensor) -> None:
        self._clipping.norm = norm
        self._clipping.counter(norm.device).add_(overflowed)
        self._stalls.watch_skips(overflowed)


def _sparse_or_complex(inputs: Inputs) -> set[int]:
    """The positions of the gradients that are sparse or complex, which no reduction in a spec takes."""
    grads = list(compress(inputs.grads, inputs.mask))
    is_sparse = map(is_not, map(attrgetter("layout"), grads), repeat(torch.strided))
    return set(compress(compress(count(), inputs.mask), map(or_, map(Tensor.is_complex, grads), is_sparse)))

"""Evaluates the closure of a step whose rule needs gradients at more than one point, as SAM does."""

import math
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model import memory
from optdsl.runtime.model.arguments import check_call
from optdsl.runtime.model.options import Group, is_capturing, unread_options
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.steps.nesting import modes_after

Loss = TypeVar("Loss")


def pending_probes(rule: Rule, groups: Sequence[Group]) -> list[str]:
    """The methods that a step with a closure has yet to call. Refuses a step that would be refused after them."""
    pending, later = [], list(map(dict, groups))
    for name in rule.probe:
        method = rule.methods[name]
        after = [group | modes_after(method, unread_options(method, group)) for group in later]
        if not method.modes or any(after[0].get(mode) != later[0].get(mode) for mode in rule.switches):
            pending.append(name)
        later = after
    check_call(rule, later)
    return pending


class Gradients:
    """Tells the gradients that a step or a method has used from those that are still being accumulated."""

    def __init__(self) -> None:
        self._used: list[weakref.ref[Tensor]] = []
        self._versions: list[int] = []

    def mark_used(self, groups: Sequence[Group]) -> None:
        grads = [dtensors.local(param.grad) for param in _with_gradients(groups)]
        self._used, self._versions = list(map(weakref.ref, grads)), list(map(_version, grads))

    def evaluate(self, optimizer: torch.optim.Optimizer, rule: Rule, closure: Callable[[], Loss]) -> Loss:
        """Calls a closure on empty gradients, unless that would drop some that it was meant to add to."""
        waiting = self._unused(optimizer.param_groups)

        def leaves_nan(marked: Sequence[tuple[Tensor, Tensor]]) -> tuple[Loss, bool]:
            optimizer.zero_grad()
            for param, grad in marked:
                param.grad = grad.detach() * math.nan
            with torch.enable_grad():
                return closure(), any(_is_all_nan(param.grad) for param, _ in waiting)

        try:
            # NaN in their place is gone if the closure clears them, and stays however it, DDP or FSDP2 adds to them.
            loss, is_marked = leaves_nan(waiting)
            if is_marked and not leaves_nan([])[1]:
                raise RuntimeError(
                    f"{rule.name} evaluates the closure twice, and can't repeat the earlier backward passes whose "
                    "gradients are in .grad, as under gradient accumulation. Have the closure make all the passes of "
                    f"a step, and make none before it. Or make them all, call {rule.probe[0]}(zero_grad=True), make "
                    "them all again, and call step() without a closure"
                )
        except BaseException:
            self.mark_used(optimizer.param_groups)
            for param, grad in waiting:
                param.grad = grad
            raise
        self.mark_used(optimizer.param_groups)
        return loss

    def _unused(self, groups: Sequence[Group]) -> list[tuple[Tensor, Tensor]]:
        used = {id(each()): version for each, version in zip(self._used, self._versions, strict=True)}
        held = ((param, dtensors.local(param.grad)) for param in ([] if is_capturing() else _with_gradients(groups)))
        new = [
            (param, grad) for param, grad in held if used.get(id(grad)) != _version(grad) and memory.has_values(grad)
        ]
        return [(param, param.grad) for param, _ in new] if any(_values(grad).any() for _, grad in new) else []


def _with_gradients(groups: Sequence[Group]) -> list[Any]:
    return [param for param in chain.from_iterable(map(itemgetter("params"), groups)) if param.grad is not None]


def _version(grad: Tensor) -> int:
    return 0 if grad.is_inference() else grad._version


def _values(grad: Tensor) -> Tensor:
    return grad if grad.layout == torch.strided else grad.to_sparse().coalesce().values()


def _is_all_nan(grad: Tensor | None) -> bool:
    if grad is None or not (values := _values(dtensors.local(grad))).numel():
        return False
    return bool(values.isnan().all() if grad.layout == torch.strided else values.isnan().any())

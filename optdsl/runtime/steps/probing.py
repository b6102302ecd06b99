"""Evaluates the closure of a step whose rule needs gradients at more than one point, as SAM does."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain, compress, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from optdsl.runtime.model import memory
from optdsl.runtime.model.options import Group, is_capturing, unread_options
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.placements import local, local_tensors
from optdsl.runtime.steps.methods import check_call, modes_after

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
    check_call([unread_options(rule, group) for group in later], rule)
    return pending


class Gradients:
    """Tells the gradients that a step or a method has used from those that are still being accumulated."""

    def __init__(self) -> None:
        self._used: list[weakref.ref[Tensor]] = []
        self._versions: list[int] = []

    def mark_used(self, groups: Sequence[Group]) -> None:
        grads = local_tensors(list(map(attrgetter("grad"), _with_gradients(groups))))
        self._used, self._versions = list(map(weakref.ref, grads)), memory.versions(grads)

    def evaluate(self, optimizer: torch.optim.Optimizer, rule: Rule, closure: Callable[[], Loss]) -> Loss:
        """Calls a closure on empty gradients, unless that would drop some that it was meant to add to."""
        waiting = [_Waiting(param) for param in self._unused(optimizer.param_groups)]
        if not waiting:
            optimizer.zero_grad()
        try:
            with ExitStack() as hooks, torch.enable_grad():
                for each in (each for each in waiting if each.param.requires_grad):
                    hooks.enter_context(each.param.register_hook(each.on_gradient))
                loss = closure()
            if not all(each.was_cleared for each in waiting):
                raise accumulation_refusal(rule)
        except BaseException:
            self.mark_used(optimizer.param_groups)
            for each in waiting:
                each.param.grad = each.copy
            raise
        self.mark_used(optimizer.param_groups)
        return loss

    def _unused(self, groups: Sequence[Group]) -> list[Tensor]:
        """All parameters that have gradients, if any gradient is neither used nor zero, and otherwise none."""
        used = {id(each()): version for each, version in zip(self._used, self._versions, strict=True)}
        params = [] if is_capturing() else _with_gradients(groups)
        grads = (local(param.grad) for param in params)
        new = (grad for grad in grads if used.get(id(grad)) != _version(grad) and memory.has_values(grad))
        return params if any(memory.stored_values(grad).any() for grad in new) else []


class _Waiting:
    """Watches whether a closure clears a parameter's gradient before its own arrives."""

    def __init__(self, param: Any) -> None:
        self.param, self.copy = param, param.grad.clone()
        self._grad, self._version = param.grad, _version(param.grad)
        self._was_zeroed: bool | None = None

    def on_gradient(self, _: Tensor) -> None:
        if self._was_zeroed is None and self.param.grad is self._grad:
            self._was_zeroed = _version(self._grad) != self._version

    @property
    def was_cleared(self) -> bool:
        """Whether the closure cleared the gradient. FSDP2 adds to one outside autograd, where no hook sees it."""
        if self._was_zeroed is not None:
            return self._was_zeroed
        return self.param.grad is not self._grad or not memory.stored_values(local(self._grad)).any()


def accumulation_refusal(rule: Rule) -> RuntimeError:
    return RuntimeError(
        f"{rule.name} evaluates the closure twice, and can't repeat the earlier backward passes that it would add to, "
        "as under gradient accumulation. Have the closure make all the passes of a step, and make none before it. Or "
        f"make them all, call {rule.probe[0]}(zero_grad=True), make them all again, and call step() without a closure"
    )


def _with_gradients(groups: Sequence[Group]) -> list[Any]:
    params = list(chain.from_iterable(map(itemgetter("params"), groups)))
    return list(compress(params, map(is_not, map(attrgetter("grad"), params), repeat(None))))


def _version(grad: Tensor) -> int:
    return memory.versions([local(grad)])[0]

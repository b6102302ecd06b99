"""Refuses flat partitions to a rule that needs whole tensors.

FSDP1 and DeepSpeed's ZeRO hand the optimizer slices of concatenated parameters, as plain vectors. The signs are FSDP1's
marks, and that the shapes which the optimizer was given have gone.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import itemgetter

from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from optdsl.runtime.integrations.adapters.fsdp import is_from_fsdp1
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.view import Shape


class GivenShapes:
    """The shape that each parameter had when the optimizer was given it."""

    def __init__(self) -> None:
        self._shapes: dict[int, Shape] = {}

    def add(self, params: Iterable[Tensor]) -> None:
        self._shapes |= {id(each): tuple(each.shape) for each in params if not is_lazy(each)}

    def are_replaced(self, groups: Sequence[Group]) -> bool:
        """Whether a library has taken the parameters out of the groups, to put its own plain tensors there."""
        params = list(chain.from_iterable(map(itemgetter("params"), groups)))
        if all(map(self._shapes.__contains__, map(id, params))):
            return not params and bool(self._shapes)
        return any(id(each) not in self._shapes and not isinstance(each, Parameter) for each in params)

    def check(self, rule: Rule, params: Sequence[Tensor], are_all: bool) -> None:
        """Refuses flat partitions. A copy of a parameter is allowed, and so is a resized one, such as a vocabulary."""
        if not rule.needs_whole_tensors:
            return
        params = [each for each in params if not is_lazy(each)]
        marked = [each for each in params if is_from_fsdp1(each)]
        if marked and all(each.ndim == 1 for each in marked):
            raise _refusal(rule, "FSDP1 has flattened its parameters")
        known = map(self._shapes.get, map(id, params))
        changed = [tuple(each.shape) for each, old in zip(params, known, strict=True) if not _is_same_kind(old, each)]
        if not (changed and are_all):
            return
        given = Counter(self._shapes.values())
        gone = given - Counter(tuple(each.shape) for each in params)
        are_flat, sizes = all(each.ndim <= 1 for each in params), set(map(math.prod, gone))
        for shape in changed if gone else ():
            is_flat = len(shape) == 1 and ((are_flat and shape not in given) or max(map(len, gone)) > 1)
            if is_flat or (shape not in given and math.prod(shape) in sizes):
                raise _refusal(rule, f"one of shape {shape} has taken the place of one of shape {max(gone, key=len)}")


def _is_same_kind(given: Shape | None, param: Tensor) -> bool:
    """Whether a tensor is as it was given, or is a vector that has grown."""
    return given is not None and (given == param.shape or (len(given) == param.ndim == 1 and param.numel() > given[0]))


def _refusal(rule: Rule, cause: str) -> StateError:
    return StateError(
        f"{rule.name} depends on each parameter's shape or totals, but {cause}. For the flat partitions of FSDP1 and "
        "of DeepSpeed's ZeRO, use an elementwise rule. This one works with FSDP2 (fully_shard), with DDP, and on "
        "copies of the same shape. If you changed the shape yourself, make a new optimizer."
    )

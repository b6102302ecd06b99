"""Tries a rule on the inputs that training meets sooner or later, and that papers leave out."""

from collections.abc import Iterator, Sequence

import numpy as np

from optdsl import interpret
from optdsl.interpret import Array, Shape
from optdsl.ir import Program
from optdsl.tools.trials import Options, calls_of

_ORDINARY = "ordinary values"


def hazards(program: Program, options: Options, shapes: Sequence[Shape], steps: int) -> dict[str, str]:
    """For each kind of input on which the rule itself gives NaN or infinity, where that first shows."""
    found: dict[str, str] = {}
    for shape in sorted(shapes, key=np.prod, reverse=True):
        for kind, param, grad in _inputs(shape):
            if kind not in found and (fault := _first_fault(program, options, param, grad, steps)):
                found[kind] = f"{fault} for a parameter of shape {shape}"
    # What fails on any input fails on the special ones too.
    return {_ORDINARY: found[_ORDINARY]} if _ORDINARY in found else found


def _inputs(shape: Shape) -> Iterator[tuple[str, Array, Array]]:
    param, grad = np.random.default_rng(0).normal(size=(2, *shape))
    yield _ORDINARY, param, grad
    yield "a gradient of zeros", param, np.zeros(shape)
    yield "a parameter of zeros", np.zeros(shape), grad
    if len(shape) >= 2:
        idle = grad.copy()
        idle[..., 0, :] = idle[..., 0] = 0
        yield "a gradient with a row and a column of zeros", param, idle


def _first_fault(program: Program, options: Options, param: Array, grad: Array, steps: int) -> str | None:
    groups = [interpret.Group([one := interpret.Parameter(param, grad)], dict(options))]
    for step, method in calls_of(program, steps):
        interpret.run(program, groups, method)
        if not np.isfinite(one.value).all():
            return f"step {step} gives {'NaN' if np.isnan(one.value).any() else 'infinity'}"
    return None

"""The meaning of a spec: its IR, run in float64 with NumPy. Every back end is tested against this."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from optdsl import ir
from optdsl.interpret.arithmetic import Array
from optdsl.interpret.machine import Machine, Shape, seen_as, settings_of
from optdsl.interpret.matrices import Manner
from optdsl.interpret.optimizer import Group, Parameter, Watch, clipping_factor, first_fault, run, run_block
from optdsl.interpret.watching import Fault, Observation, Record

__all__ = [
    "Array",
    "Fault",
    "Group",
    "Manner",
    "Observation",
    "Parameter",
    "Record",
    "Shape",
    "Watch",
    "clipping_factor",
    "evaluate",
    "first_fault",
    "run",
    "seen_as",
    "settings_of",
    "step",
]


def step(
    program: ir.Program,
    param: ArrayLike,
    grad: ArrayLike,
    state: Mapping[str, Any],
    options: Mapping[str, Any],
    *,
    machine_eps: float = 2**-52,
    exact: bool = False,
) -> tuple[Array, dict[str, Any]]:
    """One update of one parameter. It returns the new parameter and state, and changes no argument.

    `state` is `{}` before the first update. `options` is like a parameter group, in which a missing key takes
    its default. Requirements are not checked, as they are not in a real step. With `exact`, a matrix routine
    that asks for bfloat16 stays in float64, which shows what the lower precision costs. Shared state, methods and
    clipping need `run`.
    """
    param, grad = np.array(param, np.float64), np.array(grad, np.float64)
    if grad.shape != param.shape:
        raise ValueError(f"the gradient has the shape {grad.shape}, but the parameter has {param.shape}")
    one = Parameter(param, grad, dict(state), machine_eps)
    run_block(program, [Group([one], dict(options))], Manner(exact))
    return one.value, one.state


def evaluate(
    program: ir.Program,
    formula: ir.Formula,
    options: Mapping[str, Any],
    *,
    state: Mapping[str, Any] | None = None,
    rank: int = 0,
    shape: Shape = (),
) -> float | bool:
    """The value of a requirement for a rank, of a condition for a shape, or of a report for a parameter's state."""
    slots = state or {}
    givens = {"step": slots.get("step", 0), "ndim": rank}
    return Machine(settings_of(program, options), givens, slots, (), shape).result(formula)

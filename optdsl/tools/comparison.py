"""Finds the first place at which an optimizer parts from the interpreter."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from optdsl.interpret import Array
from optdsl.tools.oracle import Oracle, as_array, params_of, scale_of, set_grads


def first_difference(oracle: Oracle, steps: int, tolerance: float, is_peer: bool = False) -> str | None:
    """Steps both on the same random gradients, and describes the first step, and state, in which they differ.

    A back end is held to every state, and each step starts from its values. A peer keeps its own course, and
    is held to the states that it has under the same name.
    """
    params = params_of(oracle.optimizer)
    for step in range(steps):
        set_grads(params, step)
        if not is_peer:
            oracle.resync()
        oracle.step()
        # The largest tensors come first, as they are the most like real ones.
        for param in sorted(params, key=Tensor.numel, reverse=True):
            for key, actual, expected in _pairs(oracle, param, is_peer):
                if how := _difference(actual, expected, tolerance, oracle.slack[param, key]):
                    what = "the parameter itself" if key == "param" else f"state '{key}'"
                    return f"step {step + 1}, {what}, for a parameter of shape {tuple(param.shape)}: {how}"
    return None


def _pairs(oracle: Oracle, param: Tensor, is_peer: bool) -> Iterator[tuple[str, Any, Array]]:
    """The states come before the parameter, because a fault in one of them is the likelier cause."""
    state = oracle.optimizer.state.get(param, {})
    for key, value in oracle.states[param].items():
        actual, expected = state.get(key), np.asarray(value)
        if not is_peer:
            yield key, as_array(actual), expected
        elif key != "step" and isinstance(actual, Tensor | Real):
            # A peer may keep or drop axes of size 1.
            yield key, np.squeeze(as_array(actual)), np.squeeze(expected)
    yield "param", as_array(param), oracle.values[param]


def _difference(actual: Any, expected: Array, tolerance: float, slack: float) -> str | None:
    if actual is None:
        return "it is missing"
    if np.shape(actual) != expected.shape:
        return f"it has shape {np.shape(actual)}, and the spec gives {expected.shape}"
    wrong = ~np.isclose(actual, expected, rtol=tolerance, atol=tolerance * scale_of(expected) + slack, equal_nan=True)
    if not wrong.any():
        return None
    with np.errstate(all="ignore"):
        worst = np.unravel_index(np.argmax(np.where(wrong, abs(actual - expected), -1)), expected.shape)
    values = f"{np.asarray(actual)[worst]:.12g}, and the spec gives {expected[worst]:.12g}"
    if not expected.ndim:
        return f"it is {values}"
    return f"{wrong.sum()} of {wrong.size} values differ; at {list(map(int, worst))} it is {values}"

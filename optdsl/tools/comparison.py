"""Finds the first place at which an optimizer parts from the interpreter."""

from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from optdsl.interpret import Array
from optdsl.tools.feeding import SetGrads, feed
from optdsl.tools.oracle import Oracle, error_allowed, params_of
from optdsl.tools.runs import Trial
from optdsl.tracing.arrays import as_array

# The rounding error of a long sum in float32, as a share of each term.
_FLOAT32_NOISE = 3e-6


def first_difference(
    oracle: Oracle,
    kind: SetGrads,
    trial: Trial,
    tolerance: float,
    is_peer: bool = False,
    excuse: Callable[[str], None] | None = None,
) -> str | None:
    """Steps both on the same gradients, and describes the first step, and state, in which they differ.

    A back end is held to every state, and each step starts from its values. A peer keeps its own course, and
    is held to the states, and the keys of its group, that it has under the same name. With `excuse`, a
    difference that the rule itself could make of float32's rounding is passed to that, and the run goes on.
    """
    params, [group, *_] = params_of(oracle.optimizer), oracle.optimizer.param_groups
    options = {each.name: group[each.name] for each in oracle.program.options if each.name in group}
    if not any(each.method == "train" for each in oracle.program.methods) and hasattr(oracle.optimizer, "train"):
        oracle.optimizer.train()
    previous = 0
    for when, method in trial.calls(oracle.program):
        if when > previous + 1:
            oracle.skip_steps(trial.skipped)
        if trial.inputs.halves_lr and when > previous and when % 3 == 0 and "lr" in options:
            oracle.halve_lr()
            options["lr"] = group["lr"]
        feed(params, previous := when, kind, trial.inputs)
        if not is_peer:
            oracle.resync()
        if method is None or hasattr(oracle.optimizer, method):
            oracle.step() if method is None else oracle.call(method)
        place = f"{method}() at step {when}" if method else f"step {when}"
        # An option stays as it is, so a peer that changes one does something that the spec doesn't.
        for key, value in (options | oracle.shared.get(0, {})).items():
            is_number = isinstance(value, Real) and isinstance(group.get(key), Tensor | Real)
            expected = np.asarray(value if is_number else 0, np.float64)
            if is_number and (how := _difference(as_array(group[key]), expected, error_allowed(expected, tolerance))):
                return f"{place}, the group's '{key}': {how}"
        if (fault := _in_tensors(oracle, tolerance, is_peer)) and excuse:
            oracle.allow_for_noise(_FLOAT32_NOISE)
            if not _in_tensors(oracle, tolerance, is_peer):
                excuse(f"{place}, {fault}")
                continue
        if fault:
            return f"{place}, {fault}"
    return None


def _in_tensors(oracle: Oracle, tolerance: float, is_peer: bool) -> str | None:
    """The largest tensors come first, as they are the most like real ones."""
    for param in sorted(oracle.values, key=Tensor.numel, reverse=True):
        for key, actual, expected in _pairs(oracle, param, is_peer):
            is_weight = key == "param" and not is_peer
            error = oracle.weight_error_allowed(param, tolerance) if is_weight else error_allowed(expected, tolerance)
            if how := _difference(actual, expected, error + oracle.slack[param, key]):
                what = "the parameter itself" if key == "param" else f"state '{key}'"
                return f"{what}, for a parameter of shape {tuple(param.shape)}: {how}"
    return None


def _pairs(oracle: Oracle, param: Tensor, is_peer: bool) -> Iterator[tuple[str, Any, Array]]:
    """The states come before the parameter, because a fault in one of them is the likelier cause."""
    state = oracle.optimizer.state.get(param, {})
    for key, value in oracle.states.get(param, {}).items():
        actual, expected = state.get(key), np.asarray(value)
        if not is_peer:
            yield key, as_array(actual), expected
        elif key != "step" and isinstance(actual, Tensor | Real):
            # A peer may keep it flat, keep or drop axes of size 1, or let one number stand for all.
            found = np.asarray(as_array(actual))
            fits = found.size == expected.size or not found.ndim
            if not fits and oracle.program.strides:
                continue  # It holds only some of the elements.
            yield key, np.resize(found, expected.shape) if fits else found, expected
    yield "param", as_array(param), oracle.values[param]


def _difference(actual: Any, expected: Array, allowed: Array) -> str | None:
    if actual is None:
        return "it is missing"
    if np.shape(actual) != expected.shape:
        return f"it has shape {np.shape(actual)}, and the spec gives {expected.shape}"
    wrong = ~np.isclose(actual, expected, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    with np.errstate(all="ignore"):
        worst = np.unravel_index(np.argmax(np.where(wrong, abs(actual - expected), -1)), expected.shape)
    values = f"{np.asarray(actual)[worst]:.12g}, and the spec gives {expected[worst]:.12g}"
    if not expected.ndim:
        return f"it is {values}"
    return f"{wrong.sum()} of {wrong.size} values differ; at {list(map(int, worst))} it is {values}"

"""Runs a trial in the interpreter alone, to learn which branches it takes and whether the rule stays finite."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from optdsl import interpret
from optdsl.common.interface import IDLE
from optdsl.interpret import Array, Shape
from optdsl.ir import Program
from optdsl.runtime.backends.torch.matrices import prefers_bfloat16
from optdsl.runtime.model.rounding import stream_of
from optdsl.tools.branches import Branch, only_branches, taken_by_views, taken_in
from optdsl.tools.feeding import SetGrads, dense_kinds, feed, params_for
from optdsl.tools.oracle import set_grads, set_grads_of_a_loss
from optdsl.tools.runs import Trial
from optdsl.tracing.arrays import as_array

# What the interpreter raises if the rule has no meaning for some options, or forbids a call.
_REFUSALS = (ValueError, RuntimeError)


@dataclass
class Rehearsal:
    refusal: str | None = None  # Why the rule has no meaning for this trial.
    fault: str | None = None  # Where a parameter or a state first gets a NaN or an infinity.
    climbs: Shape | None = None  # That of a parameter which the rule moves up a real loss.
    taken: set[Branch] = field(default_factory=set)
    # Those that are taken before the last step, so that what they store has had an effect on the parameter.
    taken_in_time: set[Branch] = field(default_factory=set)


class Rehearsals:
    def __init__(self, program: Program, usual_steps: int, device: torch.device) -> None:
        self._program, self._usual_steps, self._device = program, usual_steps, device
        self._for_branches = only_branches(program)
        self._done: dict[str, Rehearsal] = {}

    def of(self, trial: Trial) -> Rehearsal:
        """It is run once, however often it is asked for."""
        if (key := repr(trial)) not in self._done:
            found = self._done[key] = Rehearsal()
            try:
                found.taken_in_time |= taken_by_views(self._program, trial.options, trial.shapes)
                found.fault = self._fault(trial, found)
            except _REFUSALS as refusal:
                found.refusal = str(refusal)
            found.taken |= found.taken_in_time
        return self._done[key]

    def fault(self, trial: Trial) -> str | None:
        """Quicker than `of`, since it doesn't watch the branches."""
        with suppress(*_REFUSALS):
            return self._fault(trial, None)
        return None

    def longest_square(self, trial: Trial) -> int:
        """The side of the largest square that fits into a value of the rule."""
        shapes: set[tuple[int, ...]] = set()

        def note(_: interpret.Parameter, record: interpret.Record) -> None:
            shapes.update(getattr(each.value, "shape", ()) for each in record.observations)

        with suppress(*_REFUSALS):
            for _, method, group in self._calls(trial, set_grads):
                interpret.run(self._program, [group], method, watch=note)
        return max((min(each[-2:]) for each in shapes if len(each) >= 2), default=0)

    def _fault(self, trial: Trial, found: Rehearsal | None) -> str | None:
        def note(_: interpret.Parameter, record: interpret.Record) -> None:
            if found:
                (found.taken if step == trial.steps else found.taken_in_time).update(taken_in(record))

        for kind in dense_kinds(trial, self._usual_steps):
            first_call = None
            for step, method, group in self._calls(trial, kind):
                before = interpret.Group([replace(each) for each in group.params], dict(group.options))
                first_call = first_call or before
                interpret.run(self._for_branches, [group], method, watch=note if found else None)
                if not self._is_finite(group) and (first := interpret.first_fault(self._program, [before], method)):
                    return _described(step, *first)
            if found and first_call and kind is set_grads_of_a_loss and not trial.options.get("maximize"):
                moves = zip(first_call.params, group.params, strict=True)
                found.climbs = next(
                    (x.value.shape for x, end in moves if _is_uphill(end.value - x.value, x.grad)), None
                )
        return None

    def _calls(self, trial: Trial, kind: SetGrads) -> Iterator[tuple[int, str | None, interpret.Group]]:
        """Each call of a trial, with the group made ready for it."""
        tensors, prefers, previous = params_for(trial), prefers_bfloat16(self._device), 0
        params = [
            interpret.Parameter(as_array(tensor), stream=stream_of(0, at), prefers_bfloat16=prefers)
            for at, tensor in enumerate(tensors)
        ]
        group = interpret.Group(params, dict(trial.options))
        for step, method in trial.calls(self._program):
            for param, tensor in zip(params, tensors, strict=True):
                tensor.data = torch.tensor(param.value)
                if step > previous + 1 and param.state:
                    param.state["step"] += trial.skipped
            feed(tensors, previous := step, kind, trial.inputs)
            for param, tensor in zip(params, tensors, strict=True):
                param.grad = as_array(tensor.grad)
            yield step, method, group

    def _is_finite(self, group: interpret.Group) -> bool:
        shared = (group.options.get(each.name, 0) for each in self._program.shared)
        own = (each for param in group.params for each in (param.value, *param.state.values()))
        return all(np.isfinite(each).all() for each in (*shared, *own))


def _is_uphill(move: Array, grad: Array | None) -> bool:
    """Whether a move lies within 60 degrees of the gradient. With few elements, chance could do that."""
    if grad is None or move.size < 30:
        return False
    return bool(np.vdot(move, grad) > 0.5 * np.linalg.norm(move) * np.linalg.norm(grad))


def _described(step: int, param: interpret.Parameter, fault: interpret.Fault) -> str:
    block = "'idle'" if fault.method == IDLE else f"{fault.method}()"
    place = f"{block} at step {step}" if fault.method else f"step {step}"
    spoilt = "the parameter" if "param" in fault.reaches else f"state '{fault.reaches[0]}'"
    return f"{place}, {fault}, which spoils {spoilt}, for a parameter of shape {param.value.shape}"

"""One step that is taken a few parameters at a time, as a backward pass completes their gradients."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.runtime.interrupts import Native
from optdsl.runtime.model.rounding import POSITIONS_KEY
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.call import Call, Command, Plan, Stage
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.state import shared
from optdsl.runtime.state.store import StateStore
from optdsl.runtime.steps.plans import Moment, Plans
from optdsl.runtime.steps.sharing import store_shared


class Place(NamedTuple):
    """Where an optimizer lists a parameter."""

    number: int  # That of its group.
    within: int  # Its index in that group.
    position: int


class PiecemealStep:
    """Gives the result of one ordinary step on all the gradients that it has been handed by the time that it ends.

    The first update computes the shared values and stores the shared states. Later ones are given the same values.
    """

    def __init__(
        self, rule: Rule, plans: Plans, groups: Sequence[Any], store: StateStore, run: Callable[[Call, Plan], None]
    ) -> None:
        self._rule, self._plans, self._groups, self._store, self._run = rule, plans, groups, store, run
        self.updated: set[int] = set()  # The ids of the parameters.
        self._stream: Any = None  # The CUDA stream of the first update.
        self._waits: list[Command] = []  # For offloaded state. One in each update would hold the backward pass up.

    def check(self) -> None:
        """Refuses a step that the options or the modes of any group rule out."""
        self._run(self._whole, self._plans[Moment.CHECK])

    def update(self, param: Tensor, place: Place) -> None:
        """Updates one parameter, and frees its gradient."""
        group, at = self._groups[place.number], place.within
        own = {key: group[key][at : at + 1] for key in ("params", "param_names", POSITIONS_KEY) if key in group}
        inputs = Inputs([group | own], self._store, [param.grad], place.position)
        inputs.are_all = False
        self._update(self._plans[place.position], inputs, [place.number])

    def update_together(self, ids: Iterable[int]) -> None:
        """Updates those of these parameters that have gradients, in the order of an ordinary step."""
        wanted = set(ids)
        inputs = self._selecting(lambda param: param.grad if id(param) in wanted else None)
        if 1 in inputs.mask:
            self._update(self._plans[Moment.REST], inputs, range(len(self._groups)))

    def end(self) -> None:
        """Waits until the host may use the state, and runs the `idle` block on the parameters that were not updated."""
        for wait in self._waits:
            wait()
        if plan := self._plans[Moment.END]:
            call = Call(self._selecting(lambda param: param if id(param) in self.updated else None), self._groups)
            call.new_shared = self._whole.new_shared
            self._follow_stream()
            self._run(call, plan)

    @cached_property
    def _whole(self) -> Call:
        """The call on all groups. Any parameter that trains may yet get a gradient, and stands in for it."""
        return Call(self._selecting(lambda param: param if param.requires_grad else None), self._groups)

    def _selecting(self, gradient_of: Callable[[Any], Tensor | None]) -> Inputs:
        return Inputs(self._groups, self._store, [gradient_of(x) for group in self._groups for x in group["params"]])

    def _update(self, plan: Plan, inputs: Inputs, numbers: Sequence[int]) -> None:
        call, [stages] = Call(inputs, self._groups), plan
        if self._rule.given or self._rule.results:
            stages = [partial(_share, self._whole, numbers), *stages]
            if not self.updated:
                [sharing] = self._plans[Moment.SHARE]
                stages = [partial(_on, self._whole, sharing), *stages, partial(_on, self._whole, [store_shared])]
        inputs.postponed = self._waits
        note = Native(self.updated.update, map(inputs.ids.__getitem__, inputs.positions))
        self._follow_stream()
        self._run(call, [[*stages, lambda _: [note]]])

    def _follow_stream(self) -> None:
        """Has the current stream wait for the shared values. Autograd runs a hook on its own parameter's stream."""
        if not (self._rule.shares_values and torch.cuda.is_initialized()):
            return
        if (home := shared.home_of(self._groups)).type == "cuda":
            stream = torch.cuda.current_stream(home)
            if not self.updated:
                self._stream = stream
            elif stream != self._stream:
                stream.wait_stream(self._stream)


def _on(call: Call, stages: Sequence[Stage], _: Call) -> list[Command]:
    """The stage that runs other stages on a call of their own."""
    return [command for stage in stages for command in stage(call) or ()]


def _share(whole: Call, numbers: Sequence[int], call: Call) -> None:
    """The stage that gives a call the shared values of its groups, which have these numbers in the `whole` one."""
    call.given.shared = [whole.given.shared[number] for number in numbers] if whole.given.shared else ()

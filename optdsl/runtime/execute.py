"""The executor, with the one loop that runs a step, a method, or a step during the backward pass."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.backends.c import libraries
from optdsl.runtime.interrupts import Interrupts
from optdsl.runtime.model.aliases import Aliases
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.placements import Owners
from optdsl.runtime.plan import planner
from optdsl.runtime.plan.call import Call, Partition, Plan
from optdsl.runtime.plan.groups import Groups
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.members import Member, assign
from optdsl.runtime.state.layouts import Layouts
from optdsl.runtime.state.store import StateStore
from optdsl.runtime.steps.plans import Plans
from optdsl.runtime.steps.rehearsal import Rehearsals

# Refuses parameters whose shapes another library has changed. The flag tells that they are all of the optimizer's.
ShapeCheck = Callable[[Rule, Sequence[Tensor], bool], None]


class Executor:
    """Runs an optimizer's plans, and keeps all that it has beside torch's attributes. Its users hold `lock`."""

    def __init__(
        self, rule: Rule, hidden: dict[Tensor, dict[str, Tensor]], check_shapes: ShapeCheck, process_group: Any = None
    ) -> None:
        self.rule, self.hidden, self.lock = rule, hidden, threading.RLock()
        self.interrupts, self.aliases, self.layouts = Interrupts(), Aliases(rule), Layouts(rule)
        self.owners, self.plans = Owners(rule, process_group), Plans(rule, partial(_check, self.layouts, check_shapes))
        self._rehearsals = Rehearsals(rule, self.plans)
        self.partition: Partition | None = None
        self.steps_in_backward = 0  # How many calls of `step_in_backward` are in force.
        self.version = 0  # Rises whenever state is allocated, stepped or loaded.
        libraries.look_in(rule.package)

    def store(self, visible: dict[Tensor, Any]) -> StateStore:
        return StateStore(visible, self.hidden, self.owners)

    def run(self, plan: Plan, call: Call) -> None:
        """Checks everything, and then writes everything. Call it inside `with interrupts`."""
        with torch.set_grad_enabled(False):
            for stages in plan:
                commands = [command for stage in stages for command in stage(call) or ()]
                self.interrupts.run(commands, goes_on=call.goes_on or stages is not plan[-1])

    def step(self, call: Call, piece: Plan = ()) -> None:
        """Runs a whole step, or a `piece` of one during the backward pass."""
        self.plans.consolidated = None
        self.run(piece or self.plans[None], call)
        self.version += not call.is_skipped

    def weights_after(
        self, name: str, called: str, state: dict[Tensor, Any], groups: Sequence[Group]
    ) -> dict[Tensor, Tensor]:
        """Gives the weights that a method would leave, and changes nothing. Messages name the function `called`."""
        groups = self.aliases.followed(groups)
        inputs = Inputs(groups, self.store(state))
        self.require_gradients(name, inputs)
        return self._rehearsals.weights_after(name, called, Call(inputs, groups, self.partition), self.run)

    def require_gradients(self, name: str, inputs: Inputs) -> None:
        """Refuses a method that reads gradients, if the backward pass has used them up."""
        method = self.rule.methods.get(name)
        if method and method.reads_grad and self.steps_in_backward and 1 not in inputs.mask:
            raise RuntimeError(
                f"{name}() needs gradients, but step_in_backward has made a step with them and freed them: "
                f"remove it before the backward pass that is meant for {name}(), and call it again afterwards"
            )

    def members(self, inputs: Inputs) -> list[Member]:
        """Works out how a step would update each parameter that has a gradient, and changes nothing."""
        inputs.resolved = Groups(self.rule)
        inputs.resolved.read(inputs.groups, inputs.has_gradients)
        return list(assign(self.rule, inputs, inputs.positions, self.plans.failures).values())

    def allocate(self, inputs: Inputs) -> None:
        """Creates the state that a step would create, and updates nothing."""
        self.plans.check(self.rule, inputs)
        with torch.no_grad():
            planner.prepare_state(inputs, self.members(inputs))
        inputs.commit()
        self.plans.idle.look_at(inputs.store.visible)
        self.version += 1
        self.plans.clear()

    def start_builds(self, inputs: Inputs) -> None:
        """Starts to compile a step's kernels. What can't be planned is left for the step to refuse."""
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            planner.Arrangement(self.rule, inputs, {member.position: member for member in self.members(inputs)})


def _check(layouts: Layouts, check_shapes: ShapeCheck, rule: Rule, inputs: Inputs) -> None:
    """Refuses parameters that no longer fit their state, or that another library has flattened."""
    layouts.check(inputs.groups, inputs.store.visible, inputs.start)
    if not (inputs.are_partitions and rule.totals):
        check_shapes(rule, inputs.params, inputs.are_all)

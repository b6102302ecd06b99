"""The one executor: it binds every stage of the plan, which may refuse and writes nothing, and then runs them."""

import contextlib
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.runtime.backends.c import libraries
from optdsl.runtime.distributed.owners import Owners
from optdsl.runtime.interrupts import Interrupts
from optdsl.runtime.model import memory
from optdsl.runtime.model.aliases import Aliases
from optdsl.runtime.model.errors import BuildError
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan import routing
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.members import Member, assign, sharing_memory
from optdsl.runtime.plan.planner import Plan, stage_state
from optdsl.runtime.plan.shapes import GivenShapes
from optdsl.runtime.plan.stages import KernelStage, Step
from optdsl.runtime.state.layouts import Layouts
from optdsl.runtime.state.store import StateStore


class Partition(NamedTuple):
    """Tells that an optimizer has only this rank's share of a model, in plain tensors."""

    ranks: Any  # The process group whose optimizers hold the rest, or None if there is no rest.
    is_flat: bool  # Whether the tensors are slices of concatenated parameters, and not whole ones.
    device: torch.device | None = None  # Where the ranks meet, if one of them may have no parameter to show it.


class Executor:
    """All that an optimizer keeps beside torch's attributes. Whoever uses it holds `lock`.

    Call `run` inside `with interrupts`, so that a signal can't stop the call after its first write.
    """

    def __init__(self, rule: Rule, hidden: dict[Tensor, dict[str, Tensor]], process_group: Any = None) -> None:
        self.rule, self.hidden, self.lock = rule, hidden, threading.RLock()
        self.interrupts, self.aliases, self.layouts = Interrupts(), Aliases(rule), Layouts(rule)
        self.partition: Partition | None = None
        # One for each rule, under None, and one for each position that steps during the backward pass.
        self.plans: dict[tuple[Rule, int | None], Plan] = {}
        self.shapes, self.owners = GivenShapes(), Owners(rule, process_group)
        # Whether the state was made at a trainer's request, for a checkpoint to be loaded into, and is still unused.
        self.is_template = False
        self._failures: set[Hashable] = set()
        libraries.look_in(rule.package)

    @property
    def steps_with_other_ranks(self) -> bool:
        """Whether other ranks may wait for this one in a step, so that no step can be cut short to allocate state."""
        return self.partition is not None and (bool(self.rule.measures) or not self.partition.is_flat)

    def store(self, visible: dict[Tensor, Any]) -> StateStore:
        return StateStore(visible, self.hidden, self.owners)

    def run(self, rule: Rule, inputs: Inputs, position: int | None = None) -> Step | None:
        """`rule` is the optimizer's update, or a method or a measure. None if the host has found the step skipped."""
        cached = self.plans.get((rule, position))
        plan = cached or Plan(rule, inputs, {})
        while True:
            try:
                plan, step = plan.prepare(rule, inputs, self._failures)
            except ValueError:  # A flat partition may also have a rank, or a state, that doesn't fit.
                self._check_shapes(rule, inputs, position)
                raise
            if inputs.skip is not None and _must_read(inputs.skip, plan, step) and inputs.skip.item():
                return None
            commands = []
            try:
                for stage in plan.stages:
                    commands.append(stage.bind(step))
                break
            except BuildError as error:
                if not isinstance(stage, KernelStage) or (key := stage.job.bucket.key).settings.backend != "auto":
                    raise
                routing.warn_once(str(error))
                self._failures.add(key.build)
                plan = plan.without(rule, inputs, key.build)
        if plan is not cached:
            self._check_shapes(rule, inputs, position)
            if not plan.lacks_state:
                self.plans[rule, position] = plan
        if not rule.totals:  # A measure writes nothing.
            self.interrupts.defer()
        self.is_template &= not rule.advances
        inputs.commit()
        for bucket, batch in step.batches.items():
            if "param" not in bucket.key.variant.last.writes:
                continue
            # Autograd can't see a kernel's writes, and may have saved either a DTensor or its local tensor.
            if bucket.key.backend.is_kernel:
                torch.autograd.graph.increment_version(batch.tensors["param"])
            if bucket.key.is_dtensor:
                torch.autograd.graph.increment_version(list(map(inputs.params.__getitem__, batch.positions.tolist())))
        with torch.no_grad():
            for command in filter(None, commands):
                command()
        return step

    def _check_shapes(self, rule: Rule, inputs: Inputs, position: int | None) -> None:
        self.layouts.check(inputs.groups, inputs.store.visible, inputs.start)
        if not (inputs.are_partitions and rule.totals):
            self.shapes.check(rule, inputs.params, are_all=position is None)

    def members(self, inputs: Inputs) -> list[Member]:
        """How a step would update the parameters that have a gradient. It changes nothing."""
        positions = inputs.present.nonzero()[0].tolist()
        return list(assign(self.rule, inputs, positions, sharing_memory(inputs, positions), self._failures))

    def allocate(self, inputs: Inputs, as_template: bool = False) -> None:
        self.shapes.check(self.rule, inputs.params, are_all=True)
        self.layouts.check(inputs.groups, inputs.store.visible, inputs.start)
        stage_state(inputs, self.members(inputs), as_template)
        self.is_template = as_template
        inputs.commit()
        self.plans.clear()

    def start_builds(self, inputs: Inputs) -> None:
        """What can't be planned is left for the step to refuse."""
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            Plan(self.rule, inputs, {member.position: member for member in self.members(inputs)})


def _must_read(skip: Tensor, plan: Plan, step: Step) -> bool:
    """Whether the host has to know if the step is skipped. Where that is free, a skipped step creates no state."""
    inputs = step.inputs
    if skip.is_cpu and (inputs.creates_state or plan.communicates):
        return memory.has_values(skip)
    if plan.communicates and not step.batches:
        return not (inputs.waits or all(group.get("capturable") for group in inputs.groups))
    return not all(bucket.key.skips_on_device for bucket in step.batches)

"""The stage that runs one rule on a selection of the parameters."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from optdsl.runtime.model import memory
from optdsl.runtime.model.errors import BuildError
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan import routing
from optdsl.runtime.plan.call import Call, Command
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.planner import Plan
from optdsl.runtime.plan.stages import KernelStage, Step

# It refuses parameters that the rule can't serve as a whole, and is called whenever their buckets change.
Check = Callable[[Rule, Inputs], None]


class Apply:
    """Keeps the buckets of one update, method or measure from call to call. `failures` are the builds to avoid."""

    def __init__(self, rule: Rule, check: Check, failures: set[Hashable]) -> None:
        self.rule, self._check, self._failures = rule, check, failures
        self.plan: Plan | None = None

    def __call__(self, call: Call) -> list[Command]:
        if call.selected is None:
            return []
        if (bound := self.bind(call.selected)) is None:
            call.selected, call.is_skipped = None, True
            return []
        return bound[1]

    def bind(self, inputs: Inputs) -> tuple[Step, list[Command]] | None:
        """The checked tensors, and the commands that run the rule on them. None if the step is found to be skipped."""
        rule, plan = self.rule, self.plan or Plan(self.rule, inputs, {})
        while True:
            try:
                plan, step = plan.prepare(rule, inputs, self._failures)
            except ValueError:  # A flat partition may also have a rank, or a state, that doesn't fit.
                self._check(rule, inputs)
                raise
            if inputs.skip is not None and _must_read(inputs.skip, plan, step) and inputs.skip.item():
                return None
            commands: list[Command] = [partial(_begin, step)]
            try:
                for stage in plan.stages:
                    if command := stage.bind(step):
                        commands.append(command)
                break
            except BuildError as error:
                if not isinstance(stage, KernelStage) or (key := stage.job.bucket.key).settings.backend != "auto":
                    raise
                routing.warn_once(str(error))
                self._failures.add(key.build)
                plan = plan.without(rule, inputs, key.build)
        if plan is not self.plan:
            self._check(rule, inputs)
            if not plan.lacks_state:
                self.plan = plan
        return step, commands


def _begin(step: Step) -> None:
    (inputs := step.inputs).commit()
    for bucket, batch in step.batches.items():
        if "param" not in bucket.key.variant.last.writes:
            continue
        # Autograd can't see a kernel's writes, and may have saved either a DTensor or its local tensor.
        if bucket.key.backend.is_kernel:
            torch.autograd.graph.increment_version(batch.tensors["param"])
        if bucket.key.is_dtensor:
            torch.autograd.graph.increment_version(list(map(inputs.params.__getitem__, batch.positions.tolist())))


def _must_read(skip: Tensor, plan: Plan, step: Step) -> bool:
    """Whether the host has to know if the step is skipped. Where that is free, a skipped step creates no state."""
    inputs = step.inputs
    if skip.is_cpu and (inputs.creates_state or plan.communicates):
        return memory.has_values(skip)
    if plan.communicates and not step.batches:
        return not (inputs.waits or all(group.get("capturable") for group in inputs.groups))
    return not all(bucket.key.skips_on_device for bucket in step.batches)

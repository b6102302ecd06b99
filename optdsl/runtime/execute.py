"""The one executor: it binds every stage of the plan, which may refuse and writes nothing, and then runs them."""

import contextlib
import threading
from collections.abc import Hashable
from functools import cache

import torch
from torch import Tensor

from optdsl.runtime.model.errors import BuildError
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan import routing
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.members import Member, assign, sharing_memory
from optdsl.runtime.plan.planner import Plan, stage_state
from optdsl.runtime.plan.shapes import GivenShapes
from optdsl.runtime.plan.stages import KernelStage, Step


class Executor:
    """All that an optimizer keeps beside torch's attributes. Whoever uses it holds `lock`."""

    def __init__(self, rule: Rule, hidden: dict[Tensor, dict[str, Tensor]]) -> None:
        self.rule, self.hidden, self.lock = rule, hidden, threading.RLock()
        # One for the whole optimizer, under None, and one for each position that steps during the backward pass.
        self.plans: dict[int | None, Plan] = {}
        self.shapes = GivenShapes(rule)
        # Whether the state was made at a trainer's request, for a checkpoint to be loaded into, and is still unused.
        self.is_template = False
        self._failures: set[Hashable] = set()

    def run(self, inputs: Inputs, position: int | None = None) -> None:
        plan = self.plans.get(position) or Plan(self.rule, inputs, {})
        while True:
            try:
                plan, step = plan.prepare(self.rule, inputs, self._failures)
            except ValueError:  # A flat partition may also have a rank, or a state, that doesn't fit.
                self.shapes.check(inputs.params, are_all=position is None)
                raise
            if inputs.skip is not None and not _survives_skip(inputs, inputs.skip, step):
                return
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
                plan = plan.without(self.rule, inputs, key.build)
        if plan is not self.plans.get(position):
            self.shapes.check(inputs.params, are_all=position is None)
        self.plans[position], self.is_template = plan, False
        inputs.commit()
        for bucket, batch in step.batches.items():
            # Autograd can't see a kernel's writes, and may have saved either a DTensor or its local tensor.
            if bucket.key.backend.is_kernel:
                torch.autograd.graph.increment_version(batch.tensors["param"])
            if bucket.key.is_dtensor:
                torch.autograd.graph.increment_version(list(map(inputs.params.__getitem__, batch.positions.tolist())))
        with torch.no_grad():
            for command in filter(None, commands):
                command()

    def members(self, inputs: Inputs) -> list[Member]:
        """How a step would update the parameters that have a gradient. It changes nothing."""
        positions = inputs.present.nonzero()[0].tolist()
        return list(assign(self.rule, inputs, positions, sharing_memory(inputs, positions), self._failures))

    def allocate(self, inputs: Inputs, as_template: bool = False) -> None:
        self.shapes.check(inputs.params, are_all=True)
        stage_state(inputs, self.members(inputs), as_template)
        self.is_template = as_template
        inputs.commit()
        self.plans.clear()

    def start_builds(self, inputs: Inputs) -> None:
        """What can't be planned is left for the step to refuse."""
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            Plan(self.rule, inputs, {member.position: member for member in self.members(inputs)})


def _survives_skip(inputs: Inputs, skip: Tensor, step: Step) -> bool:
    """Drops the batches that must not run. Ranks must make the same collectives, so shards ask on the host too."""
    is_skipped = cache(skip.item)
    for bucket in list(step.batches):
        if (bucket.key.pauses or not bucket.key.backend.reads_on_device) and is_skipped():
            del step.batches[bucket]
    return not (inputs.staged and skip.is_cpu and is_skipped())

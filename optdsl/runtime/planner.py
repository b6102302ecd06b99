"""Turns the parameter groups into the updates of one step, reusing the last plan while it still fits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime import routing
from optdsl.runtime.assignment import Treatment, assign, label_of
from optdsl.runtime.buckets import Bucket, Update
from optdsl.runtime.errors import BuildError
from optdsl.runtime.options import is_capturing
from optdsl.runtime.rule import Rule, Variant
from optdsl.runtime.settings import DEFAULTS
from optdsl.runtime.sharding.bucket import ShardedBucket
from optdsl.runtime.sharding.exchange import run_together
from optdsl.runtime.state import StateStore

Group = Mapping[str, Any]


def with_positions(groups: Sequence[Group], position: int = 0) -> Iterator[tuple[Group, int]]:
    """Each group, with the position of its first parameter among all of the optimizer's."""
    for group in groups:
        yield group, position
        position += len(group["params"])


@dataclass
class Step:
    """A step that has passed every check. Nothing has been written yet."""

    store: StateStore
    staged: list[tuple[Tensor, Variant, dict[str, Tensor]]] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)

    def stage(self, group: Group, first_position: int, treatments: Mapping[Treatment, list[int]]) -> StateStore:
        """Allocates and converts the state that these parameters need, into a store of its own."""
        staging = StateStore({}, {})
        for treatment, indices in treatments.items():
            for index in indices:
                param, label = group["params"][index], label_of(group, index, first_position)
                old = staging.read(param) or self.store.read(param)
                with torch.set_grad_enabled(treatment.settings.differentiable):
                    new = treatment.state_layout(param, label).complete(old, treatment.states)
                if is_capturing() and any(value is not old.get(name) for name, value in new.items()):
                    raise RuntimeError(
                        f"the state of {label} would be created inside a CUDA graph, and reset by every replay: "
                        "call preinitialize(), or take a step, before capture"
                    )
                staging.write(param, treatment.variant, new)
                self.staged.append((param, treatment.variant, new))
        return staging

    def run(self) -> None:
        for param, variant, values in self.staged:
            self.store.write(param, variant, values)
        if self.staged:
            self.store.drop_orphans()
        if paused := [rounds for update in self.updates if (rounds := update()) is not None]:
            run_together(paused)


class Planner:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._plans: dict[tuple[int, int], tuple[object, list[Bucket]]] = {}

    def prepare(
        self,
        groups: Sequence[Group],
        grads: Sequence[Sequence[Tensor | None]],
        store: StateStore,
        grad_scale: Tensor | None = None,
        skip: Tensor | None = None,
        first_position: int = 0,
    ) -> Step:
        step = Step(store)
        for number, (group, position) in enumerate(with_positions(groups, first_position)):
            place = position, len(group["params"])
            key = (
                routing.registered_count(),
                list(map(group.get, DEFAULTS)),
                list(map(id, group["params"])),
                [grad is None for grad in grads[number]],
            )
            known, buckets = self._plans.get(place, (None, []))
            updates = [each.bind(group, grads[number], store, grad_scale, skip) for each in buckets if key == known]
            if key != known or None in updates:
                buckets, updates = self._plan(step, group, grads[number], position, grad_scale, skip)
                self._plans[place] = key, buckets
            if is_capturing() and not all(bucket.treatment.capturable for bucket in buckets):
                raise RuntimeError("a CUDA graph can capture step() only with capturable=True, and on a GPU")
            step.updates += filter(None, updates)
        return step

    def _plan(
        self,
        step: Step,
        group: Group,
        grads: Sequence[Tensor | None],
        position: int,
        grad_scale: Tensor | None,
        skip: Tensor | None,
    ) -> tuple[list[Bucket], list[Update | None]]:
        """Plans one group afresh, and stages its state in `step`."""
        buckets, earlier = buckets_for(self._rule, group, grads, position, grad_scale), len(step.staged)
        staging = step.stage(group, position, {bucket.treatment: bucket.indices for bucket in buckets})
        updates = []
        for bucket in buckets:
            try:
                updates.append(bucket.bind(group, grads, staging, grad_scale, skip))
            except BuildError as error:
                if bucket.treatment.settings.backend != "auto":
                    raise
                # The next plan then takes another route.
                routing.give_up(bucket.treatment.route.backend, error)
                del step.staged[earlier:]
                return self._plan(step, group, grads, position, grad_scale, skip)
        return buckets, updates


def buckets_for(
    rule: Rule, group: Group, grads: Sequence[Tensor | None], position: int, grad_scale: Tensor | None = None
) -> list[Bucket]:
    """Making them changes no tensor, and starts to build any C kernels that they need."""
    return [
        (ShardedBucket if treatment.is_dtensor else Bucket)(treatment, indices, group["params"], position)
        for treatment, indices in assign(rule, group, grads, position, grad_scale).items()
    ]

"""Runs a rule's measures, and computes its shared values from their totals. On a GPU the host reads none of them."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.distributed.exchange import over_all_ranks
from optdsl.runtime.execute import Executor
from optdsl.runtime.model import memory
from optdsl.runtime.model.options import is_capturing, read_options
from optdsl.runtime.model.rule import Rule, Total
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.stages import Step
from optdsl.runtime.state.allocation import is_shared
from optdsl.runtime.state.shared import home_of

# The optimizer's own groups. Those of the inputs may be copies, with the options that compiled code has.
Live = Sequence[dict[str, Any]]

_REDUCERS: dict[str, tuple[Any, float]] = {
    "sum": (torch.sum, 0.0),
    "amax": (torch.amax, -torch.inf),
    "amin": (torch.amin, torch.inf),
}


def run_with_totals(executor: Executor, rule: Rule, measured: Inputs, changed: Inputs, live: Live) -> bool:
    """Measures, runs the rule, and stores its shared states. False if the host has found the step skipped."""
    if not (rule.measures or rule.given or rule.results):
        return executor.run(rule, changed) is not None
    sharing = Sharing(executor, rule, measured)
    if not sharing.measure() or executor.run(rule, sharing.inputs_for(rule, changed)) is None:
        return False
    sharing.store(live)
    return True


class Sharing:
    """The shared values of one call. `known` has each group's options, shared states, and the totals made so far."""

    def __init__(self, executor: Executor, rule: Rule, inputs: Inputs) -> None:
        self._executor, self._rule, self._inputs, groups = executor, rule, inputs, inputs.groups
        self._differentiable = any(group.get("differentiable") for group in groups)
        self.home = home_of(groups)
        # Arithmetic on Python's numbers is many times as fast.
        self._capturable = any(group.get("capturable") for group in groups)
        is_eager = not (self._differentiable or self._capturable)
        self.on_host = self.home.type == "cpu" and is_eager and all(map(memory.has_values, inputs.params[:1]))
        self.known = [read_options(rule, group, lambda _, value: self.read(value)) for group in groups]
        for group, known in zip(groups, self.known, strict=True):
            known.update({each.name: self._old(group[each.name]) for each in rule.shared if each.is_read})
        self._check_equal()
        partition = executor.partition
        is_flat = partition is not None and partition.is_flat
        asked = rule.partitions and (is_flat or any(map(rule.partitions, self.known)))
        inputs.are_partitions = bool(asked) and not any(map(dtensors.is_dtensor, inputs.params))
        # The process group over which totals are completed here. Those of DTensors are complete already.
        self.ranks = None
        if partition is not None and (inputs.are_partitions or not is_flat):
            self.ranks = partition.ranks
        elif inputs.are_partitions and dist.is_available() and dist.is_initialized():
            self.ranks = dist.group.WORLD

    @property
    def has_work(self) -> bool:
        """A rank may hold no part of any gradient."""
        return bool(self._inputs.present.any()) or self.ranks is not None

    def read(self, value: Tensor) -> Any:
        return float(value.detach()) if self.on_host else value.to(self.home).double().reshape(())

    def over_ranks(self, totals: Tensor, operator: str) -> Tensor:
        """Completes the totals of plain tensors, where other ranks hold the rest of the model."""
        if self.ranks is None:
            return totals
        device = self._executor.partition and self._executor.partition.device
        return over_all_ranks(totals.to(device or self.home), operator, self.ranks).to(self.home)

    def _old(self, state: Tensor) -> Any:
        """One result may be another's old value, which the stores must spare."""
        return state.item() if self.on_host else state.clone()

    def _check_equal(self) -> None:
        first, *others = self.known or [{}]
        for name, other in ((name, other) for name in self._rule.equal for other in others):
            values = first[name], other[name]
            if (is_capturing() or self.home.type != "cpu") and any(isinstance(each, Tensor) for each in values):
                continue  # Reading them would make the host wait.
            if values[0] != values[1]:
                raise ValueError(
                    f"{self._rule.name} keeps state for all groups together that depends on {name}, so they need the "
                    f"same one, but have {values[0]!r} and {values[1]!r}"
                )

    def inputs_for(self, rule: Rule, inputs: Inputs) -> Inputs:
        with torch.set_grad_enabled(self._differentiable):
            inputs.shared = list(map(rule.given, self.known)) if rule.given else ()
        return inputs

    def measure(self) -> bool:
        """False if the step has turned out to be skipped."""
        for rule in self._rule.measures:
            inputs = self.inputs_for(rule, self._inputs.again())
            if self.ranks is not None:  # A rank without gradients would not learn of a skip, and would wait alone.
                inputs.skip = None
            if (step := self._executor.run(rule, inputs)) is None:
                return False
            with torch.set_grad_enabled(self._differentiable):
                for total in rule.totals:
                    for known, value in zip(self.known, self._values_of(total, step), strict=True):
                        known[total.name] = value
        return True

    def _values_of(self, total: Total, step: Step) -> list[Any]:
        """For each group."""
        reduce, identity = _REDUCERS[total.operator]
        is_one = total.scope == "optimizer"
        parts: list[list[Tensor]] = [[] for _ in range(1 if is_one else len(self.known))]
        for bucket, batch in step.batches.items():
            if any(slot.name == total.name for slot in bucket.key.terms):
                terms = batch.terms[total.name] if batch.terms else torch.stack(batch.tensors[total.name])
                groups = np.zeros_like(batch.rows) if is_one else bucket.groups[batch.rows]
                numbers, counts = np.unique(groups, return_counts=True)
                for number, run in zip(numbers, terms.to(self.home).split(counts.tolist()), strict=True):
                    parts[number].append(run)
        nothing = torch.full((1,), identity, dtype=torch.float64, device=self.home)
        found = torch.stack([reduce(torch.cat([nothing, *each])) for each in parts])
        found = self.over_ranks(found, total.operator)
        values = found.tolist() if self.on_host else list(found)
        return values * len(self.known) if is_one else values

    def results(self, even_without_gradients: bool = False) -> list[dict[str, Any]]:
        """The new shared states of each group. Those that are the optimizer's stand in the first."""
        rule, inputs = self._rule, self._inputs
        if rule.results is None or not (self.has_work or even_without_gradients):
            return []
        is_common = all(state.scope == "optimizer" for state in rule.shared)
        with torch.set_grad_enabled(self._differentiable):
            found = list(map(rule.results, self.known[:1] if is_common else self.known))
        for number, results in enumerate(found):
            is_idle = self.ranks is None and not inputs.present[slice(*inputs.group_starts[number : number + 2])].any()
            for state in rule.shared:
                if number if state.scope == "optimizer" else is_idle and state.needs_gradients:
                    results.pop(state.name, None)
        return found

    def store(self, live: Live) -> None:
        """Each value gets a new tensor, so that one which the user has logged stays as it was.

        A tensor that a graph or another process may hold is written in place.
        """
        inputs, scopes = self._inputs, {state.name: state.scope for state in self._rule.shared}
        with torch.inference_mode(False), torch.set_grad_enabled(self._differentiable):
            for number, results in enumerate(self.results()):
                for name, value in results.items():
                    old = live[number][name]
                    if inputs.skip is not None:
                        value = torch.where(inputs.skip.to(self.home).reshape(()) != 0, old, value)
                    new = old if self._capturable or inputs.is_traced or is_shared(old) else torch.empty_like(old)
                    new.copy_(value) if isinstance(value, Tensor) else new.fill_(value)
                    holders = slice(None) if scopes[name] == "optimizer" else slice(number, number + 1)
                    for group in (*live[holders], *inputs.groups[holders]):
                        cast(dict[str, Any], group)[name] = new

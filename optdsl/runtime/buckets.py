"""A bucket: parameters that one launcher updates together, and the check that they still are as planned."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime import survey
from optdsl.runtime.assignment import Treatment, has_address, sharing_memory
from optdsl.runtime.launch.c import CLauncher
from optdsl.runtime.launch.foreach import ForeachLauncher
from optdsl.runtime.launch.routines import RoutineLauncher
from optdsl.runtime.launch.single import SingleLauncher
from optdsl.runtime.launch.sparse import SparseLauncher
from optdsl.runtime.launch.work import Batch, EmptyLauncher, Launcher, Work
from optdsl.runtime.rounding import stream_of
from optdsl.runtime.sharding.exchange import Rounds
from optdsl.runtime.state import StateStore

# It updates a bucket. For shards that must exchange totals, it returns the rounds that will.
Update = Callable[[], Rounds | None]

_FACTS = attrgetter("__class__", "shape", "dtype", "device")


class Bucket:
    """Holds no tensor of the user's, so state that is moved or dropped between steps is really freed."""

    def __init__(self, treatment: Treatment, indices: list[int], params: Sequence[Tensor], first_position: int) -> None:
        self.treatment, self.indices = treatment, indices
        settings, precision = treatment.settings, treatment.precision
        pair = (2,) if precision.is_complex else ()
        stochastic = settings.stochastic and precision.stores_bfloat16
        work = Work(
            rule=treatment.rule,
            variant=treatment.variant,
            device=treatment.device,
            precision=precision,
            flags=treatment.flags,
            capturable=treatment.capturable,
            differentiable=settings.differentiable,
            stochastic=stochastic,
            shapes=tuple((*params[index].shape, *pair) for index in indices),
            streams=tuple(
                stream_of(settings.rounding_seed, first_position + index) if stochastic else 0 for index in indices
            ),
        )
        self._launcher = self._launcher_for(work, [params[index] for index in indices])
        self._addressed = all(has_address(params[index]) for index in indices)
        self._has_markers = any(state.marks is not None for state in treatment.states)
        self._signature: list[Any] | None = None
        self._surveyed = False

    @cached_property
    def _surveyor(self) -> survey.Surveyor:
        return survey.surveyor()

    def _launcher_for(self, work: Work, params: list[Tensor]) -> Launcher:
        treatment = self.treatment
        if not work.variant.cuts or treatment.is_empty:
            return _launcher_type(treatment)(work)
        strides = [each.stride() if treatment.route.is_kernel and not each.is_contiguous() else None for each in params]
        one_by_one = bool(sharing_memory(dict(enumerate(params))))
        return RoutineLauncher(work, _launcher_type(treatment), strides, one_by_one)

    def bind(
        self,
        group: Mapping[str, Any],
        grads: Sequence[Any],
        store: StateStore,
        grad_scale: Tensor | None,
        skip: Tensor | None,
    ) -> Update | None:
        """The update for this step, or None if anything that the plan rests on has changed."""
        treatment = self.treatment
        options = treatment.options(group, grad_scale)
        values, flags = treatment.group_values(options)
        if flags != treatment.flags:
            return None
        only_rows = treatment.variant.only_named_rows_change if treatment.is_sparse else None
        params = self._pick(group["params"])
        try:
            steps, states = self._gather(params, store)
            slots, placing = self._unwrap([params, self._pick(grads), *states])
            batch = Batch(values, steps, slots, self._surveyor, skip, bool(only_rows and only_rows(options)))
            signature = self._signature_of(batch) + placing
        except (KeyError, TypeError, AttributeError, RuntimeError):
            # State has gone, or a tensor has become something without strides.
            if self._signature is None:
                raise
            return None
        if self._signature is None:
            self._signature = signature
        elif signature != self._signature:
            return None
        return self._update(batch, params)

    def _pick(self, items: Sequence[Any]) -> list[Any]:
        return list(items if len(items) == len(self.indices) else map(items.__getitem__, self.indices))

    def _unwrap(self, slots: list[Any]) -> tuple[list[Any], list[Any]]:
        """The tensors that hold the values, and what else about `slots` the plan rests on."""
        return slots, []

    def _update(self, batch: Batch, params: list[Tensor]) -> Update:
        treatment, skip = self.treatment, batch.skip
        launch = self._launcher.bind(batch)

        def update() -> None:
            if skip is None or self._launcher.can_skip or not skip.item():
                with torch.set_grad_enabled(treatment.settings.differentiable):
                    launch()
                if treatment.route.is_kernel or treatment.is_dtensor:
                    torch.autograd.graph.increment_version(params)

        return update

    def _gather(self, params: list[Tensor], store: StateStore) -> tuple[list[Tensor], list[list[Tensor] | None]]:
        visible: list[Any] = list(map(store.visible.get, params))
        markers: list[Any] = list(map(store.markers.get, params)) if self._has_markers else []
        states = [
            list(map(itemgetter(state.name), visible if state.marks is None else markers))
            if state in self.treatment.states
            else None
            for state in self.treatment.variant.states
        ]
        return list(map(itemgetter("step"), visible)), states

    def _signature_of(self, batch: Batch) -> list[Any]:
        """Built with `map`, which runs no Python for each tensor: for small tensors this is most of a step."""
        params, grads = batch.slots[0] or [], batch.slots[1] or []
        if self._signature is None:
            self._surveyed = self._can_survey(batch)
        if not self._surveyed:
            addresses = list(map(Tensor.data_ptr, params)) if self._addressed else None
            return [list(map(_FACTS, batch.tensors)), list(map(attrgetter("layout"), grads)), addresses]
        facts, found = batch.survey
        signature = [list(map(type, batch.tensors)), facts, found[len(params) : 2 * len(params)].tobytes()]
        signature.append(list(map(Tensor.is_neg, grads)))
        if self.treatment.precision.is_complex:
            signature.append(list(map(Tensor.is_conj, batch.tensors)))
        return signature

    def _can_survey(self, batch: Batch) -> bool:
        treatment = self.treatment
        if treatment.route.is_kernel:
            return True
        is_ordinary = treatment.device.type in ("cpu", "cuda") and not treatment.settings.differentiable
        return is_ordinary and self._addressed and all(map(has_address, batch.tensors))


def _launcher_type(treatment: Treatment) -> type[Launcher]:
    if treatment.is_empty:
        return EmptyLauncher
    if treatment.is_sparse:
        return SparseLauncher
    if treatment.route.backend == "triton":
        # Imported here because Triton is slow to import, and absent on macOS and Windows.
        from optdsl.runtime.triton.launcher import TritonLauncher

        return TritonLauncher
    launchers: dict[str, type[Launcher]] = {
        "single": SingleLauncher,
        "foreach": ForeachLauncher,
        "c": CLauncher,
    }
    return launchers[treatment.route.backend]

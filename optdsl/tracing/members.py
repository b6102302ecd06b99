"""Reads an optimizer's groups, weights, gradients and state for the interpreter, in any format and placement."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl import interpret
from optdsl.interpret import Array
from optdsl.runtime.formats import format_of
from optdsl.runtime.model import memory, sparse
from optdsl.runtime.model.options import label_of, seen_as
from optdsl.runtime.model.rounding import position_of
from optdsl.runtime.model.rule import State
from optdsl.runtime.model.settings import setting_of
from optdsl.runtime.optimizer import GeneratedOptimizer
from optdsl.runtime.placements import Placements, any_on_a_mesh, local, pinned, whole
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.state import weights
from optdsl.runtime.steps.methods import check_call
from optdsl.tracing.arrays import as_array, facts_of, named_by, on_host


class Part:
    """An optimizer with one rule, as its next step would find it. `loss_scale` is what gradients are divided by."""

    def __init__(self, optimizer: GeneratedOptimizer, loss_scale: float) -> None:
        self.optimizer, self.rule, self.loss_scale = optimizer, optimizer._optdsl.rule, loss_scale
        self.groups = optimizer._optdsl.aliases.followed(optimizer.param_groups)
        self.store = optimizer._optdsl.store(optimizer.state)
        places = ((number, index) for number, group in enumerate(self.groups) for index in range(len(group["params"])))
        found: dict[Tensor, Member] = {}  # A parameter that is listed twice is stepped twice.
        everyone = (Member(self, *place, position) for position, place in enumerate(places))
        self.members = [found.setdefault(each.param, each) for each in everyone]
        self.members = [each for each in self.members if each.can_be_stepped or each.param.grad is not None]

    def check(self) -> None:
        """Refuses what a step would refuse, in the same words."""
        self.optimizer._optdsl_adapters.shapes.check(self.rule, [each.param for each in self.members], are_all=True)
        self.optimizer._optdsl.members(inputs := Inputs(self.groups, self.store))
        check_call([each for each in inputs.resolved.options if each], self.rule)
        pinned.wait_for_graphs(self.store.visible)

    def for_interpreter(self) -> tuple[list[interpret.Group], dict[Member, interpret.Parameter]]:
        """New groups, and the parameter that stands there for each member."""
        copies: dict[Member, interpret.Parameter] = {each: _Unread(each) for each in self.members}
        common = {name: self.groups[0][name] for name in self.rule.common_states if name in self.groups[0]}
        groups = []
        for number, group in enumerate(self.groups):
            own = {key: value for key, value in (group | common).items() if key in self.rule.own_keys}
            options = {key: on_host(value) for key, value in own.items()}
            options.setdefault("maximize", setting_of(self.rule, group, "maximize"))
            groups.append(interpret.Group([copies[each] for each in self.members if each.number == number], options))
        return groups, copies


class Member:
    """One parameter of a part. `number` is its group's, and `index` its place there."""

    def __init__(self, part: Part, number: int, index: int, position: int) -> None:
        self._part, self._group, self.number = part, part.groups[number], number
        self.param: Tensor = self._group["params"][index]
        self.label = label_of(self._group, index, position)
        self._position = position_of(self._group, index, position)
        self._kept: dict[str, Any] = {}

    @property
    def can_be_stepped(self) -> bool:
        is_number = self.param.is_floating_point() or self.param.is_complex()
        return is_number and not torch.nn.parameter.is_lazy(self.param)

    @cached_property
    def facts(self) -> dict[str, Any]:
        return facts_of(self.param, setting_of(self._part.rule, self._group, "rounding_seed"), self._position)

    @cached_property
    def states(self) -> list[State]:
        """Those that the rule declares, and that have been allocated."""
        live = self._part.store.read(self.param)
        return [each for each in self._declared if not each.tracks and live.get(each.name) is not None]

    @cached_property
    def spread_over(self) -> list[Any]:
        """The process groups whose other ranks hold some of its weights or state."""
        is_split = any(self._placements.of(each).gathers for each in self.states)
        is_split |= bool(self._part.store.read(self.param)) and self._placements.states.gathers
        if not (is_split or any_on_a_mesh([self.param])):
            return []
        return [peers.group for peers, _ in self._part.store.owners.sharers(self.param, self._group)]

    def keep(self) -> None:
        """Reads all of it now. Otherwise each array is read whenever it is needed, and is then dropped."""
        self._kept = {name: self.read(name) for name in _READERS}

    def read(self, name: str) -> Any:
        """A field of `interpret.Parameter`."""
        if not memory.has_values(local(self.param)):
            raise RuntimeError(f"{self.label} has no values to trace: it is a meta or a fake tensor")
        return self._kept[name] if name in self._kept else _READERS[name](self)

    def squared_norm(self) -> float:
        if (grad := self._sound_grad()) is None:
            return 0.0
        return float(memory.sum_of_squares(grad, torch.device("cpu"))) / self._part.loss_scale**2

    @cached_property
    def _declared(self) -> list[State]:
        rule = self._part.rule
        variant = rule.variant_for(len(seen_as(rule, self._group, self.param, self.label).shape))
        return [each for each in variant.states if each.is_kept] if variant else []

    @cached_property
    def _placements(self) -> Placements:
        part = self._part
        return part.store.owners.placements_for_states(self.param, self._group, self.states, part.groups, self.label)

    def _sound_grad(self) -> Tensor | None:
        return None if self.param.grad is None else sparse.checked(whole(self.param.grad), lambda: self.label)

    def _value(self) -> Array:
        alone = {**self._group, "params": [self.param]}
        return as_array(whole(weights.in_full(self._part.rule, [alone], self._part.store)[self.param]))  # type: ignore[no-any-return]

    def _grad(self) -> Array | None:
        return None if (grad := self._sound_grad()) is None else np.asarray(as_array(grad) / self._part.loss_scale)

    def _named(self) -> Array | None:
        grad = self.param.grad
        return None if grad is None or grad.layout == torch.strided else named_by(self._sound_grad())

    def _state(self) -> dict[str, Any]:
        """Without the states that are allocated, but still wait for their first values."""
        if not (live := self._part.store.read(self.param)):
            return {}
        step = int(bool(self.states) if live.get("step") is None else live["step"])
        trackers = {each.tracks: live.get(each.name, step == 0) for each in self._declared}
        found: dict[str, Any] = {}
        for state in self.states:
            value = self._whole(state, live[state.name])
            if state.name in trackers:  # Values that someone has put there are a use.
                is_new = bool(trackers[state.name]) and np.allclose(value, state.fill, rtol=2**-7, atol=0)
            else:
                is_new = step == 0 and (state.starts_late or state.asked_if_new)
            found |= {} if is_new else {state.name: value}
        return found | {"step": step}

    def _whole(self, state: State, value: Any) -> Array:
        if not isinstance(value, Tensor):
            return np.asarray(value, np.float64)
        value = value if format_of(state.name, value).is_cast else value * 1  # Any arithmetic decodes it.
        array = as_array(whole(self._placements.of(state).saved_form(self.param, state, value)))
        return np.reshape(array, ()) if state.level == "tensor" else array


_READERS: dict[str, Callable[[Member], Any]] = {
    "value": Member._value,
    "grad": Member._grad,
    "named": Member._named,
    "state": Member._state,
}


class _Field:
    """A field that is read from the optimizer at each use, until the interpreter assigns it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, parameter: _Unread, owner: type) -> Any:
        return parameter.member.read(self._name)


class _Unread(interpret.Parameter):
    """A parameter that takes no memory, so that a whole model is never held in float64."""

    member: Member
    value: Any = _Field()
    grad: Any = _Field()
    named: Any = _Field()
    state: Any = _Field()

    def __init__(self, member: Member) -> None:
        vars(self).update(member.facts, member=member)

    @property
    def has_grad(self) -> bool:
        return self.member.param.grad is not None

"""The optimizer that `combine` returns."""

import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.base import BaseOptimizer, untraced
from optdsl.runtime.combined import checkpoints, momentum, parts
from optdsl.runtime.combined.views import AllGroups, AllStates, cut
from optdsl.runtime.integrations import compiled
from optdsl.runtime.integrations.adapters import grad_scaler
from optdsl.runtime.integrations.adapters.base import params_of
from optdsl.runtime.optimizer import GeneratedOptimizer
from optdsl.runtime.plan.call import Call
from optdsl.runtime.plan.summary import PlanSummary
from optdsl.runtime.state.loading import Import
from optdsl.runtime.steps.joining import JoinedPlans, name_part
from optdsl.runtime.steps.probing import Gradients


def combine(*optimizers: torch.optim.Optimizer, max_grad_norm: float | None = None) -> "Combined":
    """Makes one optimizer of several, which have no parameter in common. Its groups are theirs, in order.

    It has one checkpoint, and one step that is refused or skipped as a whole. `max_grad_norm` limits the norm of all
    gradients together. Methods such as `train()` and `eval()` go to the parts that have them.
    """
    return Combined(*optimizers, max_grad_norm=max_grad_norm)


class Combined(BaseOptimizer):
    """Several optimizers as one. They stay usable as its `parts`, and hold all of its groups and its state."""

    _optdsl_parts: tuple[GeneratedOptimizer, ...]

    def __init__(self, *optimizers: torch.optim.Optimizer, max_grad_norm: float | None = None) -> None:
        untraced(Combined._optdsl_construct)(self, optimizers, max_grad_norm)

    def _optdsl_construct(self, optimizers: Sequence[Any], max_grad_norm: float | None) -> None:
        if not (members := tuple(parts.flattened(optimizers))):
            raise ValueError("combine needs at least one optimizer")
        parts.refuse_shared_parameters(members)
        parts.share_limit(members, max_grad_norm)
        self._optdsl_attach(members, parts.common_defaults(members) | momentum.default_of(members))

    def _optdsl_attach(self, members: tuple[GeneratedOptimizer, ...], defaults: dict[str, Any]) -> None:
        parts.share_lock_and_clipping(members)
        self._optdsl_parts, self._optdsl_methods = members, parts.methods_of(members)
        if "eval" in self._optdsl_methods:  # A spec may have a method of this name already.
            self._optdsl_methods.setdefault("eval_weights", _eval_weights)
        self._optdsl_methods.setdefault("trace", GeneratedOptimizer.trace)
        self._optdsl_lock, self._optdsl_clipping = members[0]._optdsl_lock, members[0]._optdsl_clipping
        rules, check = [each._optdsl.rule for each in members], partial(parts.check_shapes, members)
        self._optdsl_plans, self._optdsl_gradients = JoinedPlans(rules, check, self._optdsl_clipping), Gradients()
        self._optdsl_probes = any(rule.probe for rule in rules)
        self._optdsl_groups, self._optdsl_states = AllGroups(members), AllStates(members)
        self._optdsl_translated = momentum.parts_to_translate(members)
        self._optdsl_sizes: list[int] = []  # How many parameters each group had when none was last in two parts.
        self._optdsl_register()
        torch.optim.Optimizer.__setstate__(self, {"defaults": defaults})  # The constructor would make new groups.

    @property
    def parts(self) -> tuple[GeneratedOptimizer, ...]:
        """The optimizers that were combined. Those of a nested combination are listed in its place."""
        return self._optdsl_parts

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        if not torch.compiler.is_dynamo_compiling():  # A graph's guards read this property, and so have done it.
            self._optdsl_groups.follow()
            momentum.translate(self._optdsl_translated)
        return self._optdsl_groups.shown

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._optdsl_groups.replace(groups)

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, Any]:
        return self._optdsl_states

    @state.setter
    def state(self, states: Mapping[Any, Any]) -> None:
        self._optdsl_states.replace(states)

    def __getattr__(self, name: str) -> Any:
        """Gives the methods of the parts' specs. Trainers look for `train` and `eval`, so no others exist."""
        if method := vars(self).get("_optdsl_methods", {}).get(name):
            return MethodType(method, self)
        raise AttributeError(f"this combined optimizer has no attribute '{name}'")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._optdsl_methods]

    def __repr__(self) -> str:
        names = [rule.name for _, rule in self._optdsl_groups_with_rules()]
        return re.sub(r"(?m)^Parameter Group (\d+)$", lambda x: f"{x[0]} ({names[int(x[1])]})", super().__repr__())

    def add_param_group(self, param_group: dict[str, Any], part: int | torch.optim.Optimizer | None = None) -> None:
        """Adds a group to one part, which is given as itself or by its number. It follows that part's other groups."""
        members = self._optdsl_parts
        chosen: Any = members[part] if isinstance(part, int) else members[0] if len(members) == 1 and not part else part
        if chosen not in members:
            names = ", ".join(parts.name_of(members, number) for number in range(len(members)))
            raise ValueError(f"say which rule the group is to follow, with add_param_group(group, part=...): {names}")
        with self._optdsl_lock:
            chosen.add_param_group(param_group)
            try:
                parts.refuse_shared_parameters(members)
            except ValueError:
                chosen.param_groups.pop()
                raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. A step that any part refuses changes nothing."""
        for part in self._optdsl_parts:
            for hook in part._optimizer_step_pre_hooks.values():
                if (changed := hook(part, (part, closure), {})) is not None:
                    closure = changed[0][1] if len(changed[0]) > 1 else changed[1].get("closure")
        loss = super().step(closure)
        for part in self._optdsl_parts:
            for after in part._optimizer_step_post_hooks.values():
                after(part, (part, closure), {})
        return loss

    def _optdsl_groups_with_rules(self) -> compiled.GroupsWithRules:
        # Traced code reads this. If it wrote a group, Dynamo would put its own `capturable` there too.
        translated = [part._optdsl_handle for part in self._optdsl_translated]
        return [
            ({**group, **momentum.pending(group)} if part._optdsl_handle in translated else group, part._optdsl.rule)
            for part in self._optdsl_parts
            for group in part.param_groups
        ]

    def _optdsl_update(self, copies: Sequence[dict[str, Any]] = (), grads: list[Tensor | None] | None = None) -> None:
        members, calls = self._optdsl_parts, dict[int, Call]()
        with self._optdsl_lock, members[0]._optdsl.interrupts:
            live = self._optdsl_checked_groups()
            own_groups = self._optdsl_groups.by_part(copies) if copies else [each.param_groups for each in members]
            own_grads = [None] * len(members) if grads is None else cut(grads, [len(params_of(x)) for x in members])
            for number, part in enumerate(members):
                part._optdsl_begin_step(own_groups[number], own_grads[number], partial(calls.__setitem__, number))
            if not calls:  # The step was only a request for the state.
                return
            scale_and_skip = grad_scaler.scale_and_skip(self)
            for number, call in calls.items():
                call.given.grad_scale, call.given.skip = scale_and_skip
                members[number]._optdsl.plans.consolidated = None
            plan = self._optdsl_plans.step([each._optdsl.plans[None] for each in members])
            members[0]._optdsl.run(plan, Call(call.given, live, goes_on=self._optdsl_probes, parts=calls))
            if self._optdsl_probes:
                self._optdsl_gradients.mark_used(live)
            for number, call in calls.items():
                members[number]._optdsl.version += not call.is_skipped
                # A scheduler of this part alone would warn that its step() has not been called.
                vars(members[number])["_opt_called"] = True

    def _optdsl_run_method(self, name: str, parts: Sequence[Any], goes_on: bool) -> None:
        members, calls, live = self._optdsl_parts, dict[int, Call](), self._optdsl_checked_groups()
        for part in parts:
            part._optdsl_begin_method(name, goes_on, partial(calls.__setitem__, members.index(part)))
        plan = self._optdsl_plans.method({number: members[number]._optdsl.plans[name] for number in calls})
        # A part's last command may be Python, and a signal there must not keep the next part from running.
        members[0]._optdsl.run(plan, Call(calls[min(calls)].given, live, goes_on=True, parts=calls))

    def _optdsl_checked_groups(self) -> list[dict[str, Any]]:
        """The groups, unless a part has since been given another's parameter, or a library that needs it alone."""
        for part in self._optdsl_parts:
            part._optdsl_adapters.check_as_part(part, self)
        groups = self.param_groups
        if (sizes := [len(group["params"]) for group in groups]) != self._optdsl_sizes:
            parts.refuse_shared_parameters(self._optdsl_parts)
            self._optdsl_sizes[:] = sizes
        return groups

    def preinitialize(self) -> None:
        """Allocates all state now, in place of at the first step. No later result changes."""
        for part in reversed(self._optdsl_parts):  # The count of skipped steps ends up on the first part's device.
            part.preinitialize()

    def share_memory(self) -> None:
        """Allocates all state, and moves it to shared memory, so that several processes can step it."""
        for part in self._optdsl_parts:
            part.share_memory()

    def plan(self) -> PlanSummary:
        """Tells which back end serves which parameters, and why. It changes nothing."""
        summary, groups, params = PlanSummary(), 0, 0
        for part in self._optdsl_parts:
            for each in part.plan():
                names = tuple(name + params if isinstance(name, int) else name for name in each.names)
                summary.append(replace(each, group=each.group + groups, names=names))
            groups, params = groups + len(part.param_groups), params + len(params_of(part))
        return summary

    def float32_weights(self) -> dict[Tensor, Tensor]:
        """A copy of each parameter's full value, which under `exact_weights` has more bits than the parameter."""
        with self._optdsl_lock:
            return {param: full for part in self._optdsl_parts for param, full in part.float32_weights().items()}

    def _optdsl_eval_weights(self) -> dict[Tensor, Tensor]:
        with self._optdsl_lock:
            self._optdsl_checked_groups()
            return {param: x for part in self._optdsl_parts for param, x in part._optdsl_eval_weights().items()}

    def _get_lr(self, group: Mapping[str, Any], state: Mapping[str, Any]) -> Any:
        """The learning rate in use. Schedules that only log, such as those of transformers, call it by this name."""
        return next(x for x in self._optdsl_parts if id(group) in map(id, x.param_groups))._get_lr(group, state)

    def state_dict(self) -> dict[str, Any]:
        def export(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            return checkpoints.joined([part.state_dict() for part in self._optdsl_parts])

        with self._optdsl_lock, self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def _optdsl_imports(self, saved: dict[str, Any]) -> list[Import]:
        members, imports = self._optdsl_parts, []
        for number, (part, own) in enumerate(zip(members, checkpoints.split(members, saved), strict=True)):
            for hook in part._optimizer_load_state_dict_pre_hooks.values():
                own = own if (changed := hook(part, own)) is None else changed
            try:
                imports += part._optdsl_imports(own)
            except ValueError as error:
                name_part(error, number, part._optdsl.rule)
                raise
        checkpoints.check_together(members, imports)
        return imports

    def _optdsl_install(self, imports: Sequence[Import]) -> None:
        for part, loaded in zip(self._optdsl_parts, imports, strict=True):
            part._optdsl_install([loaded])
        self._optdsl_groups.follow()
        for part in self._optdsl_parts:
            for hook in part._optimizer_load_state_dict_post_hooks.values():
                hook(part)

    def __getstate__(self) -> dict[str, Any]:
        momentum.translate(self._optdsl_translated)
        return {"defaults": self.defaults, "parts": self._optdsl_parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle. torch also calls it in `load_state_dict`, to put the loaded groups in place."""
        if "parts" in state:
            self._optdsl_attach(state["parts"], state["defaults"])
            return
        self.state = state["state"]
        for part, groups in zip(self._optdsl_parts, self._optdsl_groups.by_part(state["param_groups"]), strict=True):
            part.__setstate__({"param_groups": list(groups)})


def _eval_weights(optimizer: Combined) -> Any:
    """Maps each parameter to a new tensor with the value that `eval()` would give it. It changes nothing."""
    return untraced(Combined._optdsl_eval_weights)(optimizer)

"""The base class of every generated optimizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optdsl.runtime import checkpoint, compiled, compiled_graph
from optdsl.runtime.assignment import assign
from optdsl.runtime.options import check_requirements, is_capturing, read_options, warn_of_near_misses
from optdsl.runtime.plan import Assignment, Plan
from optdsl.runtime.planner import Group, Planner, Step, with_positions
from optdsl.runtime.rule import Rule
from optdsl.runtime.settings import CHOICE_DEFAULTS, Settings
from optdsl.runtime.sharding import dtensors
from optdsl.runtime.sharding.exchange import on_any_rank
from optdsl.runtime.state import StateStore

Loss = TypeVar("Loss")
Grads = Sequence[Sequence[Tensor | None]]

_GRAD = attrgetter("grad")
# Where torch.compile gives up on a frame, it goes on to trace the functions that the frame calls.
_untraced = cache(torch.compiler.disable)


class GeneratedOptimizer(torch.optim.Optimizer):
    """A subclass supplies `rule`, and a constructor that gathers its arguments into `defaults`."""

    rule: ClassVar[Rule]
    _state_was_traced = False

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        # Compiled code may construct one, and the operator's handle must be to the real object.
        torch.compiler.disable(self._construct)(params, defaults)

    def _construct(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        defaults |= self.rule.pinned
        Settings.of(defaults)
        check_requirements(self.rule, defaults)
        self._markers: dict[Tensor, dict[str, Tensor]] = {}
        self._planner = Planner(self.rule)
        self._register()
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_markers": self._markers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._planner = Planner(self.rule)
        if "_handle" not in self.__dict__:
            self._register()

    def _register(self) -> None:
        # No decorator, since it imports Dynamo, which is slow.
        torch.compiler.assume_constant_result(GeneratedOptimizer._prepare_to_compile)
        self._handle = compiled.register(self)

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """A compiled step hides the state from its graph, so compiled code that uses the state gets eager steps."""
        if torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(self._note_traced_state)()
        state: defaultdict[Tensor, Any] = self.__dict__["state"]
        return state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(self._note_traced_state)()
        self.__dict__["state"] = state

    def _note_traced_state(self) -> None:
        self._state_was_traced = True

    @property
    def _store(self) -> StateStore:
        return StateStore(self.state, self._markers)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Has GradScaler leave unscaling and skipping to the step. Lightning then refuses to clip gradients."""
        return bool(self.defaults.get("fused"))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not param_group.keys().isdisjoint(CHOICE_DEFAULTS):
            for name, default in CHOICE_DEFAULTS.items():
                param_group.setdefault(name, default)
        super().add_param_group(param_group)
        try:
            Settings.of(param_group)
            check_requirements(self.rule, param_group)
            warn_of_near_misses(self.rule, param_group)
            for name, value in self.rule.pinned.items():
                if param_group[name] != value:
                    raise ValueError(f"{self.rule.name} fixes {name} at {value!r}, so a group can't change it")
        except Exception:
            self.param_groups.pop()
            raise

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Updates every parameter that has a gradient. A step that is refused changes nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = self.param_groups
        if not torch.compiler.is_compiling():
            _untraced(GeneratedOptimizer._update)(self, groups)
        elif self._state_was_traced or not compiled.trace_step(
            self._prepare_to_compile(compiled.outline(groups)), self.rule, groups, self._handle
        ):
            torch.compiler.disable(self._update)(groups)
        return loss

    def _prepare_to_compile(self, traced: list[list[Any]]) -> compiled.Form:
        """Dynamo runs this for real, once for each compilation. Its guards on `traced` keep the form right."""
        form = compiled.choose_form(self.param_groups, traced)
        if form != "eager":
            compiled.start_builds(self.rule, self.param_groups)
            compiled_graph.edit_when_traced()
        return form

    def _update(self, groups: Sequence[Group], grads: Grads | None = None) -> None:
        if grads is None:
            grads = [list(map(_GRAD, group["params"])) for group in groups]
        if self._is_request_for_state(groups, grads):
            self._allocate(grads)
            return
        # GradScaler sets these two around its call.
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        skip = found_inf if isinstance(found_inf, Tensor) else None
        step = self._planner.prepare(groups, grads, self._store, grad_scale, skip)
        if step.staged and skip is not None and skip.is_cpu and skip.item():
            return
        step.run()

    def _update_one(self, number: int, index: int) -> None:
        """Updates one parameter of one group, as a whole step would."""
        group = self.param_groups[number]
        position = sum(len(each["params"]) for each in self.param_groups[:number]) + index
        alone = group | {key: group[key][index : index + 1] for key in ("params", "param_names") if key in group}
        self._planner.prepare([alone], [[alone["params"][0].grad]], self._store, first_position=position).run()
        # torch's schedulers look for this, and warn that step() was not called if it is missing.
        self._opt_called = True

    def _is_request_for_state(self, groups: Sequence[Group], grads: Grads) -> bool:
        """torch's distributed checkpoints ask for state by a step with no state, `lr` 0 and zero gradients."""
        if any(self.state.values()) or is_capturing():
            return False
        # A spec need not call its rate `lr`, and then nothing in the step itself shows what it is for.
        if "lr" not in self.defaults:
            return checkpoint.is_for_distributed_checkpoint()
        rates = [group.get("lr") for group in groups]
        present = [grad for each in grads for grad in each if grad is not None]
        if any(isinstance(each, Tensor) and each.is_meta for each in (*rates, *present)):
            return False
        # A learned rate of 0 has a gradient, which only a real step gives.
        if any(isinstance(rate, Tensor) and rate.requires_grad for rate in rates):
            return False
        if not all(isinstance(rate, int | float | Tensor) and not rate for rate in rates):
            return False
        held = map(dtensors.local, present)
        moves = any((grad if grad.layout == torch.strided else grad.to_dense()).any() for grad in held)
        # In a warm-up's first step, one rank's shards may have zero gradients while another's don't.
        return not on_any_rank(moves, present)

    def preinitialize(self) -> None:
        """Allocates all state now, in place of at the first step. No later result changes.

        A frozen `nn.Parameter` gets none.
        """
        self._allocate([[_expected_grad(param) for param in group["params"]] for group in self.param_groups])

    def _allocate(self, grads: Grads) -> None:
        step = Step(self._store)
        for (group, position), each in zip(with_positions(self.param_groups), grads, strict=True):
            step.stage(group, position, assign(self.rule, group, each, position))
        step.run()
        self._planner = Planner(self.rule)

    def plan(self) -> Plan:
        """Tells which back end serves which parameters, and why. It changes nothing.

        A parameter without a gradient is taken to get one like itself, unless it is a frozen `nn.Parameter`.
        """
        plan = Plan()
        for number, (group, position) in enumerate(with_positions(self.param_groups)):
            params = group["params"]
            names = group.get("param_names") or range(position, position + len(params))
            grads = list(map(_expected_grad, params))
            routes: dict[Any, list[int]] = {}
            for treatment, indices in assign(self.rule, group, grads, position).items():
                routes.setdefault(treatment.route, []).extend(indices)
            for route, indices in routes.items():
                labels, members = zip(*((names[index], params[index]) for index in sorted(indices)), strict=True)
                plan.append(Assignment(number, route.backend, route.reason, labels, members))
        return plan

    def report(self, param: Tensor) -> dict[str, float]:
        """The numbers that the spec reports for logging, such as a learning rate that it works out itself."""
        for group in self.param_groups:
            if any(param is member for member in group["params"]):
                return self._reports(group, self.state.get(param, {}))
        raise ValueError("this tensor is not one of the optimizer's parameters")

    def _reports(self, group: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, float]:
        scalars = (each for variant in self.rule.variants for each in variant.states if each.level == "tensor")
        known = {each.name: float(state.get(each.name, each.fill)) for each in scalars}
        options = read_options(self.rule, group) | known | {"step": float(state.get("step", 0))}
        return {report.name: float(report.value(options)) for report in self.rule.reports}

    def _get_lr(self, group: Mapping[str, Any], state: Mapping[str, Any]) -> Any:
        """The rate in use. Schedules that only log, such as those of transformers, call it by this name."""
        return self._reports(group, state).get("lr", group.get("lr"))

    # The work is done in hooks, so that the user's own hooks see and give checkpoints in their final form.

    def state_dict(self) -> dict[str, Any]:
        def export(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            checkpoint.export(self.rule, saved, self.param_groups, self._store)

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint in. One that doesn't fit is refused, and the optimizer stays as it was."""
        imports: list[checkpoint.Import] = []

        def check(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            imports.append(checkpoint.Import(self.rule, saved, self.param_groups))
            # The base class would cast the state to each parameter's dtype, so it gets none.
            return {"state": imports[0].other_state, "param_groups": imports[0].groups}

        def install(_: torch.optim.Optimizer) -> None:
            imports[0].install(self.param_groups, self._store)

        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(install, True),
        ):
            super().load_state_dict(state_dict)


def _expected_grad(param: Tensor) -> Tensor | None:
    if param.grad is not None:
        return param.grad
    return None if isinstance(param, torch.nn.Parameter) and not param.requires_grad else param

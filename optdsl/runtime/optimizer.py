"""The base class of every generated optimizer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial, wraps
from typing import Any, ClassVar, TypeVar, cast, overload

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_map_only

from optdsl.runtime.checkpointing import Checkpointing
from optdsl.runtime.execute import Executor
from optdsl.runtime.integrations import compiled
from optdsl.runtime.integrations.adapters import Adapters, grad_scaler
from optdsl.runtime.model import arguments, memory
from optdsl.runtime.model.options import Group, read_options, unread_options
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import max_grad_norm_of
from optdsl.runtime.plan.call import Call
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.summary import PlanSummary, summarize
from optdsl.runtime.state import shared, weights
from optdsl.runtime.steps.methods import has_work
from optdsl.runtime.steps.probing import accumulation_refusal, pending_probes

Loss = TypeVar("Loss")

_disabled = cache(torch.compiler.disable)


def _untraced(function: Callable[..., Any]) -> Any:
    """Hides a function from torch.compile, which goes on to trace what a frame calls after giving up on the frame."""
    is_watched = torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None
    return _disabled(function) if is_watched else function


class _Reading:
    """A property that a subclass may replace with an attribute. Compiled code breaks its graph to read it."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __get__(self, optimizer: Any, owner: type) -> Any:
        return self if optimizer is None else _untraced(self._read)(optimizer)


class GeneratedOptimizer(Checkpointing):
    """The optimizer that users see. A subclass supplies `rule`, and a constructor that gathers its `defaults`.

    Users' subclasses have names of their own, so every private one here starts with `_optdsl`.
    """

    rule: ClassVar[Rule]
    _optdsl_hooked: ClassVar[type]  # The last class in the line whose `step` runs the hooks.
    _optdsl_handle: int
    _step_supports_amp_scaling = property(grad_scaler.leaves_scaling_to_the_step)
    # Under `max_grad_norm`: the last step's norm before clipping, and how many steps were skipped for theirs.
    grad_norm = _Reading(lambda self: self._optdsl_clipping.last_norm())
    skipped_steps = _Reading(lambda self: self._optdsl_clipping.counter(shared.home_of(self.param_groups)).clone())

    def __init__(self, params: ParamsT, defaults: dict[str, Any], process_group: Any = None) -> None:
        # Compiled code may construct an optimizer, and the operator's handle must lead to the real object.
        _untraced(GeneratedOptimizer._optdsl_construct)(self, params, defaults, process_group)

    def _optdsl_construct(self, params: ParamsT, defaults: dict[str, Any], process_group: Any) -> None:
        self._optdsl_attach({}, process_group)
        arguments.make_plain(self._optdsl.rule, defaults)
        arguments.check(self._optdsl.rule, defaults, is_group=False)
        torch.optim.Optimizer.__init__(self, params, defaults)
        arguments.warn_of_idle_wrappers(self._optdsl.rule, self.param_groups)

    def _optdsl_attach(self, hidden: dict[Tensor, dict[str, Tensor]], process_group: Any = None) -> None:
        """Gives a new or unpickled optimizer its executor and its adapters."""
        rules = (vars(cls).get("rule") for cls in type(self).__mro__)
        rule = next(each for each in rules if isinstance(each, Rule))
        adapters = Adapters(self, rule)
        executor = Executor(rule, hidden, adapters.shapes.check, process_group)
        vars(self).update(
            _optdsl=executor,
            _optdsl_adapters=adapters,
            _optdsl_clipping=executor.plans.clipping,
            _optdsl_handle=compiled.register(self),
        )
        _mark_what_dynamo_runs()

    def __setattr__(self, name: str, value: Any) -> None:
        """Breaks a compiled graph, which would drop the assignment. Only a scheduler's `_opt_called` may be lost."""
        if name != "_opt_called" and torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(setattr)(self, name, value)
        else:
            super().__setattr__(name, value)

    def _patch_step_function(self) -> None:
        """Wraps `step` in the hooks, so that they run once even for a subclass that calls its parent's."""
        cls: Any = type(self)
        if getattr(vars(cls).get("step"), "hooked", None) is not cls:
            bare, hooked = cls.step, self.profile_hook_step(cls.step)

            @wraps(bare)
            def step(self: GeneratedOptimizer, *args: Any, **kwargs: Any) -> Any:
                # torch's wrapper is slow beside a kernel, so it runs only if it has hooks or a profiler to serve.
                is_observed = (
                    torch.compiler.is_dynamo_compiling()
                    or self._optimizer_step_pre_hooks
                    or self._optimizer_step_post_hooks
                    or _global_optimizer_pre_hooks
                    or _global_optimizer_post_hooks
                    or torch.autograd.profiler._is_profiler_enabled
                )
                return (hooked if is_observed and self._optdsl_hooked is cls else bare)(self, *args, **kwargs)

            cls.step = step
            cls.step.hooked = cls._optdsl_hooked = cls
        super()._patch_step_function()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        rule, shapes = self._optdsl.rule, self._optdsl_adapters.shapes
        if isinstance(param_group, dict):
            arguments.complete_group(rule, param_group, self.defaults, self.param_groups)
        super().add_param_group(param_group)
        self.param_groups.pop()  # torch has filled in the defaults. The group joins once it has passed our checks.
        try:
            arguments.check(rule, param_group, is_group=True)
        except ValueError:  # A flat partition may have a rank that the rule refuses.
            shapes.check(rule, param_group["params"], are_all=False)
            raise
        if self.param_groups:
            max_grad_norm_of(rule, [self.param_groups[0], param_group])  # Refuses groups that differ in it.
        shared.settle(rule, [*self.param_groups[:1], param_group])
        arguments.warn_of_near_misses(rule, param_group, self.param_groups)
        shapes.add(param_group["params"])
        self.param_groups.append(param_group)
        self._optdsl.aliases.adopt(self.param_groups, start=len(self.param_groups) - 1)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Updates every parameter that has a gradient. A step that is refused changes nothing."""
        if closure is not None and self._optdsl.rule.probe:
            return cast(Loss, _untraced(_step_with_probes)(self, closure))
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not torch.compiler.is_compiling():
            _untraced(GeneratedOptimizer._optdsl_update)(self, self.param_groups)
        # Dynamo wraps every parameter as soon as `param_groups` is read.
        elif not self.defaults.get("differentiable") and self._optdsl_is_compiled_alone():
            torch.ops.optdsl.lone_step(self._optdsl_handle)
        else:
            groups = self.param_groups
            mode = self._optdsl_prepare_to_compile(compiled.outline(groups, self._optdsl.rule))
            if not compiled.trace_step(mode, self._optdsl.rule, groups, self._optdsl_handle):
                torch.compiler.disable(self._optdsl_update)(groups)
        return loss

    def _optdsl_is_compiled_alone(self) -> bool:
        """Whether the step is all that a graph does. Dynamo runs this for real, once for each compilation."""
        return compiled.prepare_alone(self)

    def _optdsl_prepare_to_compile(self, traced: list[list[Any]]) -> compiled.Mode:
        """Chooses how the step enters a graph. Dynamo runs this for real, and guards the choice on `traced`."""
        return compiled.prepare(self, traced)

    def _optdsl_update(self, groups: Sequence[dict[str, Any]], grads: list[Tensor | None] | None = None) -> None:
        """Takes a step. Compiled code passes copies of the groups, and its own gradients."""
        executor = self._optdsl
        with executor.lock, executor.interrupts:
            if executor.rule.aliases:
                executor.aliases.follow(self.param_groups, groups)
            self._optdsl_adapters.step(self, groups, grads, partial(_run_step, self))

    def _optdsl_call(self, method: str, zero_grad: bool = False) -> None:
        _untraced(_call)(self, method, zero_grad)

    def _optdsl_prepare_to_load(self, loaded: Sequence[Group]) -> None:
        """Puts back training weights that are set aside, if loading these groups would drop the only copy of them."""
        # Ranks that hold partitions run a method together, and might not all decide to run it.
        if self._optdsl.partition is None:
            inputs = Inputs(self.param_groups, self._optdsl.store(self.state))
            if name := self._optdsl.plans.aside.way_back(inputs, loaded):
                _run_method(self, name, goes_on=True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Takes the lock, so that it can't free a gradient that a step is reading."""
        with nullcontext() if torch.compiler.is_compiling() else self._optdsl.lock:
            super().zero_grad(set_to_none)

    def preinitialize(self) -> None:
        """Allocates all state now, in place of at the first step. No later result changes.

        A frozen `nn.Parameter` gets none.
        """
        with self._optdsl.lock:
            self._optdsl.aliases.follow(self.param_groups)
            shared.settle(self._optdsl.rule, self.param_groups)
            self._optdsl_clipping.counter(shared.home_of(self.param_groups))
            self._optdsl.allocate(_expected_inputs(self))

    def share_memory(self) -> None:
        """Allocates all state, and moves it to shared memory, so that several processes can step it."""
        self.preinitialize()
        common = [group[each.name] for group in self.param_groups for each in self._optdsl.rule.shared]
        for state in (*self.state.values(), *self._optdsl.hidden.values(), common):
            tree_map_only(Tensor, Tensor.share_memory_, state)

    def plan(self) -> PlanSummary:
        """Tells which back end serves which parameters, and why. It changes nothing.

        A parameter without a gradient is taken to get one like itself, unless it is a frozen `nn.Parameter`.
        """
        inputs = _expected_inputs(self)
        return summarize(inputs, self._optdsl.members(inputs))

    def float32_weights(self) -> dict[Tensor, Tensor]:
        """A copy of each parameter's full value, which under `exact_weights` has more bits than the parameter."""
        with self._optdsl.lock:
            return weights.in_full(self._optdsl.rule, self.param_groups, self._optdsl.store(self.state))

    def report(self, param: Tensor) -> dict[str, float]:
        """The numbers that the spec reports for logging, such as a learning rate that it works out itself."""
        for group in self.param_groups:
            if any(param is member for member in group["params"]):
                return _reports(self._optdsl.rule, group, self.state.get(param, {}))
        raise ValueError("this tensor is not one of the optimizer's parameters")

    def _get_lr(self, group: Mapping[str, Any], state: Mapping[str, Any]) -> Any:
        """The learning rate in use. Schedules that only log, such as those of transformers, call it by this name."""
        return _reports(self._optdsl.rule, group, state).get("lr", group.get("lr"))


@cache
def _mark_what_dynamo_runs() -> None:
    """Marks the two methods that Dynamo runs for real. Decorators would import Dynamo, slowly, with this module."""
    torch.compiler.assume_constant_result(GeneratedOptimizer._optdsl_prepare_to_compile)
    torch.compiler.assume_constant_result(GeneratedOptimizer._optdsl_is_compiled_alone)


def _run_step(optimizer: GeneratedOptimizer, groups: Sequence[Group], grads: Any, grad_scale: Any, skip: Any) -> None:
    executor = optimizer._optdsl
    inputs = Inputs(groups, executor.store(optimizer.state), grads)
    inputs.grad_scale, inputs.skip = grad_scale, skip
    executor.step(Call(inputs, optimizer.param_groups, executor.partition, is_traced=grads is not None))


def _call(optimizer: GeneratedOptimizer, name: str, zero_grad: bool = False) -> None:
    """Calls one of the spec's methods, and then clears the gradients if asked to."""
    executor, is_probe = optimizer._optdsl, name in optimizer._optdsl.rule.probe
    with executor.lock, executor.interrupts:
        _run_method(optimizer, name, goes_on=zero_grad or is_probe)
        if zero_grad:
            optimizer.zero_grad()
        if is_probe:
            executor.plans.gradients.mark_used(optimizer.param_groups)


def _run_method(optimizer: GeneratedOptimizer, name: str, goes_on: bool) -> None:
    """Runs a method's plan by way of the adapters, which may wrap it in another library's work."""
    executor, rule = optimizer._optdsl, optimizer._optdsl.rule.methods[name]

    def moves_weights() -> bool:
        return rule.writes_weights and has_work([unread_options(rule, each) for each in optimizer.param_groups], rule)

    def run() -> None:
        groups, partition = optimizer.param_groups, executor.partition
        inputs = Inputs(groups, executor.store(optimizer.state), None if rule.reads_grad else [])
        executor.run(name, Call(inputs, groups, partition, goes_on=goes_on or partition is not None))

    if executor.rule.aliases:
        executor.aliases.follow(optimizer.param_groups)
    optimizer._optdsl_adapters.method(optimizer, name, moves_weights, run)


def _step_with_probes(optimizer: GeneratedOptimizer, closure: Callable[[], Loss]) -> Loss:
    """Evaluates a closure before and after each method that is still to be called, and returns the first loss."""
    rule = optimizer._optdsl.rule
    pending = pending_probes(rule, optimizer.param_groups)
    if optimizer._optdsl_adapters.holds_gradients(optimizer):
        raise accumulation_refusal(rule)
    evaluate = partial(optimizer._optdsl.plans.gradients.evaluate, optimizer, rule, closure)
    loss = evaluate()
    try:
        for name in pending:
            _call(optimizer, name, zero_grad=True)
            evaluate()
        optimizer._optdsl_update(optimizer.param_groups)
    except BaseException:
        for name in rule.opening if pending else ():
            _call(optimizer, name)
        raise
    return loss


def _expected_inputs(optimizer: GeneratedOptimizer) -> Inputs:
    """The inputs of a step in which each parameter that trains has a gradient."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    grads = [param if param.grad is None and not memory.is_frozen(param) else param.grad for param in params]
    return Inputs(optimizer.param_groups, optimizer._optdsl.store(optimizer.state), grads)


def _reports(rule: Rule, group: Group, state: Mapping[str, Any]) -> dict[str, float]:
    scalars = (each for variant in rule.variants for each in variant.states if each.level == "tensor")
    known = {each.name: float(state.get(each.name, each.fill)) for each in scalars}
    options = read_options(rule, group) | known | shared.numbers_of(rule, group) | {"step": float(state.get("step", 0))}
    return {name: float(value(options)) for name, value in rule.reports.items()}

"""The base class of every generated optimizer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils._pytree import tree_map_only

from optdsl.runtime.base import untraced
from optdsl.runtime.checkpointing import Checkpointing
from optdsl.runtime.execute import Executor
from optdsl.runtime.integrations.adapters import Adapters, moving_state
from optdsl.runtime.model import arguments, memory, naming
from optdsl.runtime.model.options import Group, unread_options
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import max_grad_norm_of
from optdsl.runtime.placements import pinned
from optdsl.runtime.plan.call import Call
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.summary import PlanSummary, summarize
from optdsl.runtime.state import reports, shared, weights
from optdsl.runtime.steps.methods import has_work

if TYPE_CHECKING:
    from optdsl.tracing import Trace


class GeneratedOptimizer(Checkpointing):
    """An optimizer with one rule. A subclass supplies `rule`, and a constructor that gathers its `defaults`."""

    rule: ClassVar[Rule]

    @property
    def _optdsl_parts(self) -> Sequence[Any]:  # type: ignore[override]
        return (self,)

    def __init__(self, params: ParamsT, defaults: dict[str, Any], process_group: Any = None) -> None:
        # Compiled code may construct an optimizer, and the operator's handle must lead to the real object.
        untraced(GeneratedOptimizer._optdsl_construct)(self, params, defaults, process_group)

    def _optdsl_construct(self, params: ParamsT, defaults: dict[str, Any], process_group: Any) -> None:
        self._optdsl_attach({}, process_group)
        arguments.make_plain(self._optdsl.rule, defaults)
        arguments.check(self._optdsl.rule, defaults, is_group=False)
        torch.optim.Optimizer.__init__(self, params, defaults)
        arguments.check_kept_names(self._optdsl.rule, self.param_groups)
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
            _optdsl_gradients=executor.plans.gradients,
            _optdsl_lock=executor.lock,
        )
        self._optdsl_register()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, or one for each of its parameters if the rule reads their names. A refusal adds none."""
        count = len(self.param_groups)
        try:
            for each in naming.split_by_name(self._optdsl.rule, param_group):
                self._optdsl_add_group(each)
        except BaseException:
            del self.param_groups[count:]
            raise

    def _optdsl_add_group(self, param_group: dict[str, Any]) -> None:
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
        moving_state.prevent(rule, [param_group])
        self.param_groups.append(param_group)
        self._optdsl.aliases.adopt(self.param_groups, start=len(self.param_groups) - 1)

    def _optdsl_update(self, copies: Sequence[dict[str, Any]] = (), grads: list[Tensor | None] | None = None) -> None:
        executor = self._optdsl
        with executor.lock, executor.interrupts:
            self._optdsl_begin_step(copies or self.param_groups, grads, executor.step)

    def _optdsl_begin_step(self, groups: Sequence[dict[str, Any]], grads: Any, run: Callable[[Call], object]) -> None:
        """Hands a step's call to `run`, by way of the adapters, which may wrap it in another library's work."""
        if self._optdsl.rule.aliases:
            self._optdsl.aliases.follow(self.param_groups, groups)
        self._optdsl_adapters.step(self, groups, grads, partial(_run_step, self, run))

    def _optdsl_run_method(self, name: str, parts: Sequence[Any], goes_on: bool) -> None:
        self._optdsl_begin_method(name, goes_on, partial(self._optdsl.run, self._optdsl.plans[name]))

    def _optdsl_begin_method(self, name: str, goes_on: bool, run: Callable[[Call], object]) -> None:
        """Hands a method's call to `run`, by way of the adapters."""
        executor, rule = self._optdsl, self._optdsl.rule.methods[name]

        def moves_weights() -> bool:
            return rule.writes_weights and has_work([unread_options(rule, each) for each in self.param_groups], rule)

        def gather_and_run() -> None:
            groups, partition = self.param_groups, executor.partition
            inputs = Inputs(groups, executor.store(self.state), None if rule.reads_grad else [])
            executor.require_gradients(name, inputs)
            run(Call(inputs, groups, partition, goes_on=goes_on or partition is not None))

        if executor.rule.aliases:
            executor.aliases.follow(self.param_groups)
        self._optdsl_adapters.method(self, name, moves_weights, gather_and_run)

    def _optdsl_prepare_to_load(self, loaded: Sequence[Group]) -> None:
        """Puts back training weights that are set aside, if loading these groups would drop the only copy of them."""
        self._optdsl.plans.consolidated = None
        # Ranks that hold partitions run a method together, and might not all decide to run it.
        if self._optdsl.partition is None:
            inputs = Inputs(self.param_groups, self._optdsl.store(self.state))
            if name := self._optdsl.plans.aside.way_back(inputs, loaded):
                self._optdsl_run_method(name, [self], goes_on=True)

    def preinitialize(self) -> None:
        """Allocates all state now, in place of at the first step. No later result changes.

        A frozen `nn.Parameter` gets none.
        """
        with self._optdsl.lock:
            self._optdsl.aliases.follow(self.param_groups)
            shared.settle(self._optdsl.rule, self.param_groups)
            self._optdsl_clipping.counter(shared.home_of(self.param_groups))
            self._optdsl_adapters.before_placing(self)
            self._optdsl.allocate(_expected_inputs(self))

    def share_memory(self) -> None:
        """Allocates all state, and moves it to shared memory, so that several processes can step it."""
        owners = self._optdsl.owners
        if any(owners.placements_of(x, group).offloaded for group in self.param_groups for x in group["params"]):
            raise RuntimeError("offloaded state is pinned for one process, and can't be shared: drop offload=True")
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

    def trace(self, param: Tensor) -> "Trace":
        """Maps each name in the spec to its value in the next step of this parameter. It changes nothing.

        Printed, it is a table in which the first value that is not finite is marked.
        """
        from optdsl import tracing  # It needs the compiler, which a step never imports.

        return untraced(tracing.trace)(self, param)  # type: ignore[no-any-return]

    def float32_weights(self) -> dict[Tensor, Tensor]:
        """A copy of each parameter's full value, which under `exact_weights` has more bits than the parameter."""
        with self._optdsl.lock:
            pinned.wait_for_graphs(self.state)
            return weights.in_full(self._optdsl.rule, self.param_groups, self._optdsl.store(self.state))

    def eval_weights(self) -> dict[Tensor, Tensor]:
        """Maps each parameter to a new tensor with the value that `eval()` would give it. It changes nothing."""
        if "eval" not in (rule := self._optdsl.rule).methods:
            raise RuntimeError(f"{rule.name} has no eval(), and so no eval_weights(): for an average, wrap it in EMA")
        return untraced(GeneratedOptimizer._optdsl_eval_weights)(self)  # type: ignore[no-any-return]

    def _optdsl_eval_weights(self) -> dict[Tensor, Tensor]:
        """`eval_weights()`, which a spec's own method may hide. A rule without `eval()` gives copies of the weights."""
        with self._optdsl.lock:
            rehearse = partial(self._optdsl.weights_after, "eval", "eval_weights", self.state)
            return self._optdsl_adapters.eval_weights(self, rehearse)

    def _get_lr(self, group: Mapping[str, Any], state: Mapping[str, Any]) -> Any:
        """The learning rate in use. Schedules that only log, such as those of transformers, call it by this name."""
        [numbers] = reports.numbers_of([reports.Subject(self._optdsl.rule, group, state)])
        return numbers.get("lr", group.get("lr"))


def _run_step(
    optimizer: GeneratedOptimizer, run: Callable[[Call], object], groups: Any, grads: Any, grad_scale: Any, skip: Any
) -> None:
    executor = optimizer._optdsl
    inputs = Inputs(groups, executor.store(optimizer.state), grads)
    inputs.grad_scale, inputs.skip = grad_scale, skip
    run(Call(inputs, optimizer.param_groups, executor.partition, is_traced=grads is not None))


def _expected_inputs(optimizer: GeneratedOptimizer) -> Inputs:
    """The inputs of a step in which each parameter that trains has a gradient."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    grads = [param if param.grad is None and not memory.is_frozen(param) else param.grad for param in params]
    return Inputs(optimizer.param_groups, optimizer._optdsl.store(optimizer.state), grads)

"""What runs in a step, in order. Nothing is written until all that may refuse has been measured."""

from typing import Any

from optdsl.common.interface import IDLE
from optdsl.runtime.execute import Executor
from optdsl.runtime.model.arguments import check_call
from optdsl.runtime.model.options import max_grad_norm_of
from optdsl.runtime.model.slots import REMAINDER
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.steps.clipping import Clipping, clip
from optdsl.runtime.steps.methods import Methods, count_call, run_block
from optdsl.runtime.steps.sharing import Live, run_with_totals
from optdsl.runtime.steps.stalls import Stalls


class Steps:
    """Takes one optimizer's steps, and remembers what it needs from one to the next."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._stalls, self.methods = executor, Stalls(executor.rule), Methods(executor)

    def take(self, clipping: Clipping, inputs: Inputs, live: Live) -> None:
        executor, rule = self._executor, self._executor.rule
        limit = max_grad_norm_of(rule, inputs.groups)
        check_call(rule, inputs.groups)
        inputs.waits = bool(limit) or rule.shares_values
        if rule.steps_each_alone and not limit:
            executor.run(rule, inputs)
            return
        for name in rule.opening:
            (unskipped := inputs.again()).skip = None
            self.methods.call(name, unskipped, live)
        norm = clip(executor, inputs, limit) if limit else None
        if run_with_totals(executor, rule, inputs, inputs, live) and IDLE in rule.methods:
            self._run_idle_block(inputs, live)
        if norm is not None:
            executor.interrupts.defer()
            self._stalls.watch_skips(clipping.record(norm))
        if rule.measures:
            self._stalls.watch_shared(live)

    def _run_idle_block(self, inputs: Inputs, live: Live) -> None:
        if (inputs.present.any() or self._executor.partition) and not inputs.present.all():
            states = zip(inputs.present, inputs.again().visible, strict=True)
            idle = (not present and _has_begun(state) for present, state in states)
            grads = [param if is_idle else None for param, is_idle in zip(inputs.params, idle, strict=True)]
            run_block(self._executor, rule := self._executor.rule.methods[IDLE], inputs.again(grads), live)
            count_call(rule, live)


def _has_begun(state: dict[str, Any]) -> bool:
    """Whether the rule has state for a parameter. The low bits that a method leaves of an exact weight don't count."""
    return bool(state["step"] > 0 if state.keys() == {"step", REMAINDER} else state)

"""Lists the stages of each kind of call, in order."""

from collections.abc import Hashable
from functools import partial

from optdsl.common.interface import IDLE
from optdsl.runtime.interrupts import Native
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.apply import Apply, Check
from optdsl.runtime.plan.call import Call, Command, Plan, Stage
from optdsl.runtime.plan.groups import Groups
from optdsl.runtime.steps import methods, selections
from optdsl.runtime.steps.aside import SetAside
from optdsl.runtime.steps.clipping import Clip, Clipping
from optdsl.runtime.steps.sharing import Measure, store_shared
from optdsl.runtime.steps.stalls import Stalls


class Plans:
    """One optimizer's plans, each made when it is first needed, and what their stages remember together."""

    def __init__(self, rule: Rule, check: Check) -> None:
        self._rule, self.check, self.failures = rule, check, set[Hashable]()
        self._apply = partial(Apply, check=check, failures=self.failures)
        self._made: dict[int | str | None, list[list[Stage]]] = {}
        self.clipping, self.aside, self._stalls = Clipping(), SetAside(rule), Stalls(rule)

    def clear(self) -> None:
        self._made.clear()

    def of_step(self, position: int | None = None) -> Plan:
        """The plan of a whole step, or of one parameter's during the backward pass."""
        if position not in self._made:
            self._made[position] = [*map(self._opening, self._rule.opening), self._step()]
            self._made[position][-1] += [_free_gradients] * (position is not None)
        return self._made[position]

    def of_method(self, name: str) -> Plan:
        if name not in self._made:
            self._made[name] = [self._method(name)]
        return self._made[name]

    def _step(self) -> list[Stage]:
        rule = self._rule
        stages = [self._read(), *_require(rule) * (not rule.opening), Clip(rule, self._apply)]
        stages += [selections.with_gradients, *self._block(rule)]
        if idle := rule.methods.get(IDLE):
            stages += [partial(selections.idle, rule), *self._block(idle), partial(methods.count_if_run, idle)]
        return [
            *stages,
            partial(self.clipping.record, self._stalls),
            *[self._stalls.watch_shared] * bool(rule.measures),
        ]

    def _opening(self, name: str) -> list[Stage]:
        """A method that a step starts with. The step's own requirements come before the first."""
        read, *rest = self._method(name)
        return [read, *_require(self._rule) * (name == self._rule.opening[0]), *rest]

    def _method(self, name: str) -> list[Stage]:
        rule = self._rule.methods[name]
        # Rounding to nearest keeps repeated calls from making the weights drift.
        stages = [
            self._read(rounds_to_nearest=not rule.reads_grad),
            *_require(rule),
            partial(selections.of_method, rule),
            partial(self.aside.guard, name),
        ]
        return [*stages, *self._block(rule), partial(methods.finish, self._rule, rule), partial(self.aside.watch, name)]

    def _block(self, rule: Rule) -> list[Stage]:
        """An update, a method or the `idle` block: its measures, its work on each parameter, and its shared states."""
        stages: list[Stage] = [Measure(rule, self._apply)] if rule.measures or rule.given or rule.results else []
        stages += [self._apply(rule)] if rule.advances else [partial(selections.changed_by, rule), self._apply(rule)]
        return stages + [store_shared] * bool(rule.results)

    def _read(self, rounds_to_nearest: bool = False) -> Stage:
        return partial(_read_groups, self._rule, Groups(self._rule, rounds_to_nearest))


def _read_groups(rule: Rule, groups: Groups, call: Call) -> list[Command]:
    given = call.given
    groups.read(given.groups, given.has_gradients if rule.reads_groups_apart else _always)
    given.resolved, given.waits = groups, rule.shares_values or groups.max_grad_norm > 0
    return []


def _free_gradients(call: Call) -> list[Command]:
    return [Native(setattr, param, "grad", None) for param in call.given.params]


def _always(number: int) -> bool:
    return True


def _require(rule: Rule) -> list[Stage]:
    """The stage that checks the requirements which open an update or a method, if it has any."""

    def require(call: Call) -> list[Command]:
        call.given.resolved.remembered(methods.check_call, rule)
        return []

    return [require] if rule.checks else []

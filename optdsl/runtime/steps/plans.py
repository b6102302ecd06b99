"""Lists the stages of each kind of call, in order."""

from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from functools import partial
from itertools import compress

from optdsl.common.interface import IDLE
from optdsl.runtime.interrupts import Native
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.apply import Apply, Check
from optdsl.runtime.plan.call import Call, Command, Plan, Stage
from optdsl.runtime.plan.groups import Groups
from optdsl.runtime.steps import methods, selections
from optdsl.runtime.steps.aside import SetAside
from optdsl.runtime.steps.clipping import Clip, Clipping
from optdsl.runtime.steps.consolidation import Consolidated
from optdsl.runtime.steps.probing import Gradients
from optdsl.runtime.steps.replicas import Replicas
from optdsl.runtime.steps.sharing import Measure, store_shared
from optdsl.runtime.steps.stalls import Stalls


class Moment(Enum):
    """The pieces of a step during the backward pass, beside the updates of single parameters."""

    CHECK = auto()  # Checks all groups, at the first gradient.
    SHARE = auto()  # Computes the shared values, with the first update.
    REST = auto()  # Updates the parameters that had to wait for the end of the pass.
    END = auto()  # Runs the `idle` block.


class Plans(dict[int | str | tuple[str, str] | Moment | None, Plan]):
    """One optimizer's plans, each made when it is first needed, and what their stages remember together.

    The key is None for a step, or a method's name. During the backward pass it is a parameter's position, or a moment.
    A pair of names is the key of a `rehearsal`.
    """

    def __init__(self, rule: Rule, check: Check) -> None:
        self._rule, self.check, self.failures = rule, check, set[Hashable]()
        self._apply = partial(Apply, check=check, failures=self.failures)
        self.clipping, self.aside, self.gradients, self._stalls = Clipping(), SetAside(rule), Gradients(), Stalls(rule)
        self.idle = selections.Idle(rule)
        self.consolidated: Consolidated | None = None

    def __missing__(self, key: int | str | Moment | None) -> Plan:
        if isinstance(key, str):
            plan: Plan = [self._method(key)]
        elif key is not None:
            plan = self._piece(key)
        else:
            # The step's own requirements are checked first, before any method that it opens with.
            openings = [self._method(name, [] if at else [self._rule]) for at, name in enumerate(self._rule.opening)]
            plan = [*openings, self._step()]
        return self.setdefault(key, plan)

    def _step(self) -> list[Stage]:
        rule, clip = self._rule, Clip([self._rule], self._apply, self.clipping, self._stalls)
        stages: list[Stage] = [self._start([] if rule.opening else [rule]), Replicas(rule), clip, *self._block(rule)]
        stages += self._idle()
        if rule.probe:
            stages.append(partial(_afterwards, self.gradients.mark_used))
        if rule.measures:
            stages.append(partial(_afterwards, self._stalls.watch_shared))
        return stages

    def _idle(self) -> list[Stage]:
        if (idle := self._rule.methods.get(IDLE)) is None:
            return []
        return [self.idle, *self._block(idle), partial(methods.count_if_run, idle)]

    def _piece(self, key: int | Moment) -> Plan:
        """Some of a step's stages, for a backward pass. Its rule has no totals, and opens with no method."""
        match key:
            case Moment.CHECK:
                return [[self._start([self._rule]), Replicas(self._rule)]]
            case Moment.SHARE:
                return [[Measure(self._rule, self._apply)]]
            case Moment.END:
                return [[self._start([]), *stages]] if (stages := self._idle()) else []
        return [[self._start([self._rule]), self._apply(self._rule), _free_gradients]]

    def rehearsal(self, name: str, called: str) -> Plan:
        """The plan that runs a method on copies, for the function `called`.

        What planning decides about the state is lost with the copies. So the plan is kept only if that is nothing: no
        owner has to be chosen, and a step has found which states are still new.
        """
        plan = self.get((name, called)) or [self._work_of(name, called, [])]
        has_owners = any(form.has_owner for each in self._rule.methods[name].family for form in each.variants)
        if (None in self or Moment.CHECK in self) and not has_owners:
            self[name, called] = plan
        return plan

    def _method(self, name: str, also_required: Sequence[Rule] = ()) -> list[Stage]:
        notes = partial(self.aside.watch, name), partial(self._keep_consolidated, name)
        return [*self._work_of(name, name, also_required), *notes]

    def _work_of(self, name: str, called: str, also_required: Sequence[Rule]) -> list[Stage]:
        """The stages of a method that write nothing but the call's parameters, state and groups."""
        rule, replicas = self._rule.methods[name], Replicas(self._rule)
        # Ranks compare their gradients in a method that reads them, and take a step's own methods together anyway.
        may_be_alone = not (rule.reads_grad or name in (*self._rule.opening, *self._rule.probe))
        return [
            # Rounding to nearest keeps repeated calls from making the weights drift.
            self._start([*also_required, rule], rounds_to_nearest=not rule.reads_grad),
            replicas,
            partial(selections.of_method, rule),
            partial(self.aside.guard, name),
            *[partial(replicas.require_ranks, name, called)] * may_be_alone,
            *self._block(rule),
            partial(methods.finish, self._rule, rule),
        ]

    def _keep_consolidated(self, name: str, call: Call) -> list[Command]:
        """The stage that keeps a consolidated copy current. A method that begins a step, as SAM's does, ends it."""
        if self.consolidated is None:
            return []
        if name in self._rule.probe:
            return [Native(setattr, self, "consolidated", None)]
        return self.consolidated.follow(self._rule.methods[name], call)

    def _block(self, rule: Rule) -> list[Stage]:
        """The stages of an update, a method or the `idle` block: its measures, its buckets and its shared states."""
        stages: list[Stage] = [Measure(rule, self._apply)] if rule.measures or rule.given or rule.results else []
        stages += [self._apply(rule)] if rule.advances else [partial(selections.changed_by, rule), self._apply(rule)]
        return [*stages, store_shared] if rule.results else stages

    def _start(self, required: list[Rule], rounds_to_nearest: bool = False) -> Stage:
        return partial(
            _read_groups, self._rule, Groups(self._rule, rounds_to_nearest), [x for x in required if x.checks]
        )


def _read_groups(rule: Rule, groups: Groups, required: list[Rule], call: Call) -> None:
    """The first stage: it resolves the groups, checks the rules' requirements, and selects all that has a gradient."""
    call.selected = given = call.given
    groups.read(given.groups, given.has_gradients if rule.reads_groups_apart else None)
    given.resolved, given.known_kinds, given.waits = groups, None, rule.shares_values or groups.max_grad_norm > 0
    for each in required:
        groups.remembered(methods.check_call, each)


def _afterwards(action: Callable[[Sequence[Group]], None], call: Call) -> list[Command]:
    """A stage that checks nothing, and calls `action` on the groups once the earlier commands have run."""
    return [partial(action, call.live)]


def _free_gradients(call: Call) -> list[Command]:
    return [Native(setattr, param, "grad", None) for param in compress(call.given.params, call.given.mask)]

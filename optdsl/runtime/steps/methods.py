"""What a method, such as `eval()`, does beside its work on the parameters: it sets modes and counts its calls."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, repeat
from operator import contains, methodcaller
from typing import Any, cast

from optdsl.common.interface import OWN_SHAPE, PREFERS_BFLOAT16, SHAPE
from optdsl.common.views import Seen
from optdsl.runtime.formats.slots import FLOAT32_EPS, FLOAT64_EPS
from optdsl.runtime.interrupts import Native, for_each
from optdsl.runtime.model.arguments import broken
from optdsl.runtime.model.options import given_names
from optdsl.runtime.model.rule import Options, Rule, Variant
from optdsl.runtime.plan.call import Call, Command
from optdsl.runtime.state.allocation import states_in_force


def check_call(options: Sequence[Options], rule: Rule) -> None:
    """Refuses a call if a group breaks a requirement that opens the update or the method."""
    for each in options:
        for requirement in rule.checks:
            if requirement.holds(each) is False:  # One that depends on a tensor is not read, and passes.
                raise RuntimeError(*broken(rule, requirement, each).args)


def has_work(options: Sequence[Options], rule: Rule) -> bool:
    """Whether a method may change a parameter or its state, of any rank, under some group's options."""
    try:
        return not all(changes_nothing(rule, variant, True, each) for each in options for variant in rule.variants)
    except KeyError:  # The answer depends on the shape.
        return True


def changes_nothing(rule: Rule, variant: Variant, has_state: bool, options: Options, seen: Seen | None = None) -> bool:
    """Whether a method leaves a parameter and its state as they are, whatever their dtype and device."""
    facts = given_names(rule, 0.0, seen or Seen(((),)))
    known = {**options, **{name: x for name, x in facts.items() if seen or name not in (SHAPE, OWN_SHAPE, "ndim")}}
    test = variant.changes_nothing[has_state]
    machines = ({"machine_eps": eps, PREFERS_BFLOAT16: x} for eps in (FLOAT32_EPS, FLOAT64_EPS) for x in (False, True))
    return all(test(known | each) is True for each in machines)


def modes_after(method: Rule, options: Options) -> dict[str, bool]:
    """The values that a call gives the modes which it assigns."""
    return {name: bool(value) for name, value in method.modes(options).items()} if method.modes else {}


def finish(root: Rule, rule: Rule, call: Call) -> list[Command]:
    """The stage that counts a method's call, sets its modes, and drops the states that only the old modes had."""
    commands: list[Command] = [partial(_count, rule.calls_key, call)] if rule.calls_key else []
    given = call.given
    changes = given.resolved.remembered(_mode_changes, rule)
    for number, modes in changes.items():
        commands.append(Native(call.live[number].update, modes))
        if call.is_traced:  # The rest of a compiled step reads copies of the groups.
            commands.append(Native(cast(Any, given.groups[number]).update, modes))
    if not (changes and root.mode_states):
        return commands

    def dropped(position: int) -> frozenset[str]:
        if (number := given.group_of(position)) in changes:
            with suppress(RuntimeError, ValueError):  # A parameter that the rule can't serve has no state.
                group = {**given.groups[number], **changes[number]}
                return root.mode_states.difference(states_in_force(root, group, given.params[position]))
        return frozenset()

    names = given.by_kind((finish, rule), dropped)
    for name in frozenset().union(*set(names)):
        holders = filter(None, compress(given.stored, map(contains, names, repeat(name))))
        commands.append(for_each(methodcaller("pop", name, None), holders))
    return commands


def count_if_run(rule: Rule, call: Call) -> list[Command]:
    """The stage that counts a call of the `idle` block."""
    return [partial(_count, rule.calls_key, call)] if rule.calls_key and call.selected else []


def _count(key: str, call: Call) -> None:
    """Advances the count of calls, from which a method's next call draws its noise."""
    for group in call.live:
        group[key] += 1


def _mode_changes(options: Sequence[Options], rule: Rule) -> dict[int, dict[str, bool]]:
    """The new modes of each group in which a call changes any, by the group's number."""
    after = enumerate(modes_after(rule, each) for each in options)
    return {number: modes for number, modes in after if not modes.items() <= options[number].items()}

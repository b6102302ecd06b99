"""What a method, such as `eval()`, does beside its work on the parameters: it sets modes and counts its calls."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from optdsl.common.interface import OWN_SHAPE, SHAPE
from optdsl.common.views import Seen
from optdsl.runtime.formats.slots import FLOAT32_EPS, FLOAT64_EPS
from optdsl.runtime.model.arguments import broken
from optdsl.runtime.model.options import given_names
from optdsl.runtime.model.rule import Options, Rule, Variant
from optdsl.runtime.plan.call import Call, Command
from optdsl.runtime.state.allocation import states_in_force


def check_call(options: Sequence[Options], rule: Rule) -> None:
    """Refuses a call if a group breaks a requirement that opens the update or the method."""
    for each in options:
        for requirement in rule.checks:
            if requirement.holds(each) is False:  # A tensor is not read.
                raise RuntimeError(*broken(rule, requirement, each).args)


def has_work(options: Sequence[Options], rule: Rule) -> bool:
    """Whether a method may change a parameter or its state, of any rank, under some group's options."""
    try:
        return not all(changes_nothing(rule, variant, True, each) for each in options for variant in rule.variants)
    except KeyError:  # The answer depends on the shape.
        return True


def changes_nothing(rule: Rule, variant: Variant, has_state: bool, options: Options, seen: Seen | None = None) -> bool:
    """Whether a method leaves a parameter and its state as they are, whatever their dtype."""
    facts = given_names(rule, 0.0, seen or Seen(((),)))
    known = {**options, **{name: x for name, x in facts.items() if seen or name not in (SHAPE, OWN_SHAPE, "ndim")}}
    test = variant.changes_nothing[has_state]
    return all(test(known | {"machine_eps": eps}) is True for eps in (FLOAT32_EPS, FLOAT64_EPS))


def modes_after(method: Rule, options: Options) -> dict[str, bool]:
    """The values that a call gives the modes which it assigns."""
    return {name: bool(value) for name, value in method.modes(options).items()} if method.modes else {}


def finish(root: Rule, rule: Rule, call: Call) -> list[Command]:
    """The stage that sets a method's modes, and counts the call."""
    commands: list[Command] = [partial(_count, rule.calls_key, call)] if rule.calls_key else []
    if changes := call.given.resolved.remembered(_mode_changes, rule):
        commands.append(partial(_set_modes, root, rule, changes, call))
    return commands


def count_if_run(rule: Rule, call: Call) -> list[Command]:
    """The stage that counts a call of the `idle` block."""
    return [partial(_count, rule.calls_key, call)] if rule.calls_key and call.selected else []


def _count(key: str, call: Call) -> None:
    """Advances the count of calls, from which a method's next call draws its noise."""
    for group in call.live:
        group[key] += 1


def _mode_changes(options: Sequence[Options], rule: Rule) -> dict[int, dict[str, bool]]:
    """The new modes of the groups in which a call changes any, by their numbers."""
    after = enumerate(modes_after(rule, each) for each in options)
    return {number: modes for number, modes in after if not modes.items() <= options[number].items()}


def _set_modes(root: Rule, rule: Rule, changes: dict[int, dict[str, bool]], call: Call) -> None:
    """Sets the new modes, and drops the states that exist only under the old ones."""
    for number, modes in changes.items():
        call.live[number].update(modes)
        cast(dict[str, Any], call.given.groups[number]).update(modes)
    if root.mode_states:
        inputs = call.given.again()

        def dropped(position: int) -> frozenset[str]:
            if (number := inputs.group_of(position)) not in changes or not inputs.visible[position]:
                return frozenset()
            return root.mode_states.difference(states_in_force(root, call.live[number], inputs.params[position]))

        inputs.drop(inputs.by_kind((_set_modes, rule), dropped), root.trackers)

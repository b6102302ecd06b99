"""Tells which rule made a checkpoint, and refuses one that another rule made.

Each group of our checkpoints names its rule. Those of other libraries and of earlier releases are told by their keys.
"""

from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any, NamedTuple

from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Layer, Rule
from optdsl.runtime.released import is_bundled_since, keys_by_rule, wrappers_lost_by
from optdsl.runtime.state import peers

RULE_KEY = "optdsl_rule"
PART_KEY = "optdsl_part"  # In the checkpoint of a combined optimizer, the number of the part that a group belongs to.


class Origin(NamedTuple):
    """What is known of a checkpoint that the loading rule can continue."""

    is_ours: bool  # Whether optdsl wrote it.
    is_named: bool  # Whether it names its rule.
    new_wrappers: tuple[Layer, ...]  # The loading rule's wrappers that the saved run did not have.
    counts_steps: bool = True  # False for a class of torch's that keeps no `step`.
    is_torchs: bool = False  # Whether a class of torch's wrote it.


def name_of(rule: Rule) -> str:
    """The name that a checkpoint gives the rule, such as "EMA[Adam]". A derived spec goes by its base's name."""
    return "[".join(layer.name for layer in reversed(rule.layers)) + "]" * (len(rule.layers) - 1)


def origin_of(rule: Rule, groups: Sequence[Group], state_keys: Collection[str]) -> Origin:
    """Where a checkpoint with these groups and keys of state comes from. Another rule's is refused."""
    wrappers, is_ours = rule.layers[1:], all(map(_is_ours, groups))
    if names := {str(group[RULE_KEY]) for group in groups if RULE_KEY in group}:
        present = {wrapper for name in sorted(names) for wrapper in _wrappers_in(rule, name)}
        if rule.common_states and len({group.get(PART_KEY) for group in groups}) > 1:
            states = _listed(rule.common_states)
            raise refusal(rule, f"its groups come from several parts of a combined one, each with its own {states}")
        return Origin(is_ours, True, tuple(each for each in wrappers if each.name not in present))
    for group in groups:
        if _is_ours(group) and (lost := wrappers_lost_by(rule, group)):
            raise refusal(rule, f"it was saved under the wrapper {lost[0]}")
        _refuse_other_options(rule, group, state_keys, is_ours)
    if not is_ours:
        _refuse_more_states(rule, state_keys)
    keys = {*state_keys, *(key for group in groups for key in group)}
    new = tuple(each for each in wrappers if keys.isdisjoint((*each.keys, *each.states)))
    classes = peers.classes_that_saved(groups[0]) if groups else []
    return Origin(is_ours, False, new, all("step" in peers.STATES[name] for name in classes), bool(classes))


def _is_ours(group: Group) -> bool:
    """Whether optdsl wrote a group. A spec may hide `rounding_seed` with a key of its own, which need not be an int."""
    return isinstance(group.get("rounding_seed"), int) or group.keys() >= {RULE_KEY, "rounding_seed"}


def _wrappers_in(rule: Rule, name: str) -> list[str]:
    """The wrappers in a saved rule's name. They must be some of the loading rule's, in the same order."""
    *wrappers, inner = name.rstrip("]").split("[")
    remaining = (layer.name for layer in reversed(rule.layers[1:]))
    if inner != rule.layers[0].name or not all(each in remaining for each in wrappers):
        raise refusal(
            rule,
            f"{name} saved it. If a spec was only renamed, delete '{RULE_KEY}' from the checkpoint's 'param_groups'",
        )
    return wrappers


def _refuse_other_options(rule: Rule, group: Group, state_keys: Collection[str], is_ours: bool) -> None:
    """Refuses a group that fits another rule better. It may lack newer options, and hold keys of the user's own."""
    inner, keys, released = rule.layers[0], group.keys(), keys_by_rule("options")
    options = {option.name for option in rule.options if option.name in inner.keys}
    known = options | {alias.key for alias in rule.aliases}
    # The options that this rule used to save. A user's spec may have been edited in any way, so it has none.
    before = found if (found := released.get(inner.name)) and found <= known else None
    if before and is_ours and not options <= keys:
        known = set(before)
    explained = len(known & keys)
    rivals = {name: each for name, each in released.items() if each <= keys and name != inner.name}
    for name, rival in sorted(rivals.items(), key=lambda each: -len(each[1])):
        others = rival - known if len(rival) > explained else frozenset()
        if len(rival) >= explained:
            others |= keys_by_rule("states")[name].intersection(state_keys) - rule.state_names
        if others:
            raise refusal(rule, f"it has {_listed(others)}, as {name}'s does. If those keys are your own, delete them")
    is_newer = is_bundled_since(inner.name)
    if (before or is_newer) and (classes := peers.classes_that_saved(group)) and inner.name not in classes:
        raise refusal(rule, f"torch's {classes[0]} saved it")
    if is_newer and is_ours and not options <= keys:
        raise refusal(rule, f"it lacks {_listed(options - keys)}")
    # The release that brought exact weights saved all of these options. An older one may lack a few.
    must_have_all = "exact_weights" in keys or any(len(each) >= explained for each in rivals.values())
    if not (before and is_ours):
        _refuse_replaced_options(rule, group, known)
    elif must_have_all and not (before <= keys or options <= keys):
        raise refusal(rule, f"it lacks {_listed(before - keys)}")


def _refuse_more_states(rule: Rule, state_keys: Collection[str]) -> None:
    """Refuses another library's rule that has this one's states and more, whatever it calls its options."""
    common = rule.state_names.intersection(state_keys)
    for name, states in sorted(keys_by_rule("states").items(), key=lambda each: -len(each[1])):
        if common and common < states and states.issubset(state_keys):
            raise refusal(rule, f"it has {_listed(states - common)}, as {name}'s does")


def _refuse_replaced_options(rule: Rule, group: Group, known: Collection[str]) -> None:
    """Refuses a group that lacks a numeric option, if torch's class needs that or another stands in its place."""
    inner = (each for each in rule.options if each.name in rule.layers[0].keys)
    aliased = {alias.option for alias in rule.aliases if alias.key in group}
    lacking = [each.name for each in inner if each.name not in {*group, *aliased} and _is_numeric(each.default)]
    needed = peers.defaults_of(rule.peer) if rule.peer else {}
    unknown = group.keys() - {*known, *rule.own_keys} if lacking else ()
    others = [key for key in unknown if any(_is_numeric(peers.defaults_of(name).get(key)) for name in peers.STATES)]
    others += [key for key in unknown if f"{key}s" in lacking]
    if others or any(needed.get(name) for name in lacking):
        raise refusal(rule, f"it lacks {_listed(lacking)}" + f", and has {_listed(others)}" * bool(others))


def refusal(rule: Rule, sign: str) -> StateError:
    return StateError(
        f"{rule.name} can't continue this checkpoint, which is another optimizer's: {sign}. "
        "Load it into the optimizer that saved it, or start without the optimizer's state"
    )


def _listed(keys: Collection[str]) -> str:
    return ", ".join(f"'{key}'" for key in sorted(keys))


def _is_numeric(default: Any) -> bool:
    return isinstance(default, Real | tuple) and not isinstance(default, bool)

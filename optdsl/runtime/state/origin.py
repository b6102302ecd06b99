"""Tells which rule made a checkpoint, and refuses one that another rule made.

Each group of a checkpoint names its rule. Those of other libraries and of earlier releases are told by their keys.
"""

from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from optdsl.common.interface import EXACT_WEIGHTS
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Layer, Rule
from optdsl.runtime.state import peers
from optdsl.runtime.state.released import released

RULE_KEY = "optdsl_rule"


class Origin(NamedTuple):
    """What is known of a checkpoint that the loading rule can continue."""

    is_ours: bool  # Whether optdsl wrote it.
    is_named: bool  # Whether it names its rule.
    new_wrappers: tuple[Layer, ...]  # The loading rule's wrappers that the saved run did not have.
    counts_steps: bool = True  # False for a class of torch's that keeps no `step`.
    is_torchs: bool = False


def name_of(rule: Rule) -> str:
    """Such as "EMA[Adam]". A derived spec goes by the name of its base, whose update it has."""
    return "[".join(layer.name for layer in reversed(rule.layers)) + "]" * (len(rule.layers) - 1)


def is_ours(groups: Sequence[Group]) -> bool:
    return all(isinstance(group.get("rounding_seed"), int) for group in groups)


def origin_of(rule: Rule, groups: Sequence[Group], state_keys: Collection[str]) -> Origin:
    """`state_keys` are those of all the parameters' states."""
    wrappers = rule.layers[1:]
    if names := {str(group[RULE_KEY]) for group in groups if RULE_KEY in group}:
        present = {wrapper for name in sorted(names) for wrapper in _wrappers_in(rule, name)}
        return Origin(is_ours(groups), True, tuple(each for each in wrappers if each.name not in present))
    for group in groups:
        _refuse_other_wrappers(rule, group)
        _refuse_other_options(rule, group, state_keys, is_ours(groups))
    if not is_ours(groups):
        _refuse_more_states(rule, state_keys)
    keys = {*state_keys, *(key for group in groups for key in group)}
    new = tuple(each for each in wrappers if keys.isdisjoint((*each.keys, *each.states)))
    classes = peers.classes_that_saved(groups[0]) if groups else []
    counts_steps = all("step" in peers.keys_of(name).state for name in classes)
    return Origin(is_ours(groups), False, new, counts_steps, bool(classes))


def _wrappers_in(rule: Rule, name: str) -> list[str]:
    """The saved rule's wrappers. They must be some of the loading rule's, in the same order."""
    *wrappers, inner = name.rstrip("]").split("[")
    remaining = (layer.name for layer in reversed(rule.layers[1:]))
    if inner != rule.layers[0].name or not all(each in remaining for each in wrappers):
        raise _refusal(
            rule,
            f"{name} saved it. If a spec was only renamed, delete '{RULE_KEY}' from the checkpoint's 'param_groups'",
        )
    return wrappers


def _refuse_other_wrappers(rule: Rule, group: Group) -> None:
    for name, option in released().wrappers.items():
        if option in group and option not in rule.own_keys and is_ours([group]):
            raise _refusal(rule, f"it was saved under the wrapper {name}")


def _refuse_other_options(rule: Rule, group: Group, state_keys: Collection[str], is_ours: bool) -> None:
    """A group may lack options that its spec gained later, and may hold keys of the user's own."""
    inner, keys = rule.layers[0], group.keys()
    options = {option.name for option in rule.options if option.name in inner.keys}
    known = options | {alias.key for alias in rule.aliases}
    # None for a user's spec, which may have been edited in any way.
    before = found.options if (found := released().rules.get(inner.name)) and found.options <= known else None
    if before and is_ours and not options <= keys:
        known = set(before)
    explained = len(known & keys)
    rivals = {name: each for name, each in released().rules.items() if each.options <= keys and name != inner.name}
    for name, rival in sorted(rivals.items(), key=lambda each: -len(each[1].options)):
        others = rival.options - known if len(rival.options) > explained else frozenset()
        if len(rival.options) >= explained:
            others |= rival.states.intersection(state_keys) - rule.state_names
        if others:
            raise _refusal(rule, f"it has {_listed(others)}, as {name}'s does. If those keys are your own, delete them")
    if before and (classes := peers.classes_that_saved(group)) and inner.name not in classes:
        raise _refusal(rule, f"torch's {classes[0]} saved it")
    # The release that brought exact weights saved all of these options. An older one may lack a few.
    must_have_all = EXACT_WEIGHTS in keys or any(len(each.options) >= explained for each in rivals.values())
    if before and is_ours and must_have_all and not (before <= keys or options <= keys):
        raise _refusal(rule, f"it lacks {_listed(before - keys)}")
    if not (before and is_ours):
        _refuse_replaced_options(rule, group, known)


def _refuse_more_states(rule: Rule, state_keys: Collection[str]) -> None:
    """Other libraries name their options in their own ways, but a rule that extends this one shows in its states."""
    common = rule.state_names.intersection(state_keys)
    for name, rival in sorted(released().rules.items(), key=lambda each: -len(each[1].states)):
        if common and common < rival.states and rival.states.issubset(state_keys):
            raise _refusal(rule, f"it has {_listed(rival.states - common)}, as {name}'s does")


def _refuse_replaced_options(rule: Rule, group: Group, known: Collection[str]) -> None:
    """A number may be newer than the checkpoint, unless the peer needs it, or the group has one of torch's instead."""
    inner = (each for each in rule.options if each.name in rule.layers[0].keys)
    aliased = {alias.option for alias in rule.aliases if alias.key in group}
    lacking = [each.name for each in inner if each.name not in {*group, *aliased} and _is_numeric(each.default)]
    needed: Mapping[str, Any] = peers.keys_of(rule.peer).group if rule.peer else {}
    unknown = group.keys() - {*known, *rule.own_keys} if lacking else ()
    others = [key for key in unknown if _is_numeric(peers.keys_of_all().group.get(key))]
    others += [key for key in unknown if f"{key}s" in lacking]
    if others or any(needed.get(name) for name in lacking):
        raise _refusal(rule, f"it lacks {_listed(lacking)}" + f", and has {_listed(others)}" * bool(others))


def _refusal(rule: Rule, sign: str) -> StateError:
    return StateError(
        f"{rule.name} can't continue this checkpoint, which is another optimizer's: {sign}. "
        "Load it into the optimizer that saved it, or start without the optimizer's state"
    )


def _listed(keys: Collection[str]) -> str:
    return ", ".join(f"'{key}'" for key in sorted(keys))


def _is_numeric(default: Any) -> bool:
    return isinstance(default, Real | tuple) and not isinstance(default, bool)

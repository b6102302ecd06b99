"""The adapter for the checkpoints of pytorch_optimizer, timm, madgrad and adabelief_pytorch. None is imported."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.rule import Rule

# Keys of a group that change the update of many of these libraries' classes, when they are true or not empty.
_SWITCHES = (
    "adam_debias",
    "adanorm",
    "ams_bound",
    "caution",
    "cautious",
    "corrected_weight_decay",
    "fixed_decay",
    "norm_kwargs",
    "stable_adamw",
    "use_gc",
)
# pytorch_optimizer's Muons list the coefficients of each round, and repeat the last.
_USUAL_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_DECOUPLE = "weight_decouple"
# What is a constant in pytorch_optimizer's code, and an option of the specs that follow it.
_CONSTANTS = {"clip_delay": 0, "eps_root": 1e-15}


def read(rule: Rule, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint with its state in the form that `rule` keeps. `saved` is left as it is."""
    states, groups = dict(saved["state"]), [dict(group) for group in saved["param_groups"]]
    # madgrad keeps one count beside the parameters' states.
    common_count = int(states.pop("k")) if isinstance(states.get("k"), Tensor) else None
    for group in groups:
        if "rounding_seed" not in group:  # In a group of optdsl's, an unknown key is the user's own.
            _refuse_another_update(rule, group)
            if _DECOUPLE in group:
                group |= {key: group.get(key, value) for key, value in _CONSTANTS.items() if key in rule.own_keys}
        is_stepped = any(states.get(key) or states.get(str(key)) for key in group["params"])
        if "buffer" in group and "rectify" in rule.own_keys - group.keys() and is_stepped:
            # adabelief_pytorch doesn't save this argument, but only rectified steps fill its buffer.
            group["rectify"] = any(each[0] is not None for each in group["buffer"])
        count = group.pop("step") if _counts_in_groups(rule) and "step" in group else common_count
        keys = (key if key in states else str(key) for key in group["params"])
        members = {key: _renamed(rule, states[key]) for key in keys if isinstance(states.get(key), Mapping)}
        if isinstance(count, int):
            _catch_up([state for state in members.values() if state], count)
        states |= members
    return {**saved, "state": states, "param_groups": groups}


def write(rule: Rule, saved: dict[str, Any]) -> None:
    """Gives each group the count of steps, without which pytorch_optimizer would correct for bias from step 1 again."""
    for group in saved["param_groups"] if _counts_in_groups(rule) else ():
        group["step"] = _longest_count(saved["state"].get(key, {}) for key in group["params"])


def _longest_count(states: Iterable[Mapping[str, Any]]) -> int:
    counts = (state.get("step") for state in states)
    return max((int(each) for each in counts if type(each) is Tensor and each.is_cpu and each.isfinite()), default=0)


def _catch_up(states: list[dict[str, Any]], count: int) -> None:
    """Brings each state's `step` up to the common count, which is all that these libraries advance."""
    behind = count - _longest_count(states)  # A state has its own if their run began from one of ours.
    for state in states:
        if state.get("step") is None:
            state["step"] = count
        elif behind > 0 and type(state["step"]) is Tensor:
            state["step"] = state["step"] + behind


def _counts_in_groups(rule: Rule) -> bool:
    """Whether the rule has the option that marks pytorch_optimizer's classes."""
    return _DECOUPLE in rule.own_keys


def _refuse_another_update(rule: Rule, group: Mapping[str, Any]) -> None:
    keys = [key for key in _SWITCHES if group.get(key)]
    if any(tuple(each) != _USUAL_COEFFICIENTS for each in group.get("ns_coeffs", ())):
        keys.append("ns_coeffs")
    if _DECOUPLE in group:  # A rule that follows one of that library's classes has this key too.
        keys.append(_DECOUPLE)
    known = {*rule.own_keys, *(alias.key for alias in rule.aliases)}
    if unknown := [f"{key}={group[key]!r}" for key in keys if key not in known]:
        raise StateError(
            f"the checkpoint was made with {' and '.join(unknown)}, which {rule.name} does not have, so its updates "
            "would differ. Resume with the class that saved it, or delete that from its 'param_groups' to go on without"
        )


def _renamed(rule: Rule, state: Mapping[str, Any]) -> dict[str, Any]:
    """A state with pytorch_optimizer's negated last gradient in our form."""
    renamed = dict(state)
    if "prev_grad" in rule.state_names and isinstance(state.get("previous_grad"), Tensor):
        renamed["prev_grad"] = -renamed.pop("previous_grad")
    return renamed

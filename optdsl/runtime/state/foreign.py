"""The adapter for other libraries' checkpoints. None of them is imported.

pytorch_optimizer, timm, madgrad, prodigyplus and others have keys, counts and shapes of their own. bitsandbytes and
torchao compress their moments, which are decoded for one parameter at a time.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.state import bnb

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
    "ns_coeffs",
    "stable_adamw",
    "use_gc",
)
# Keys that tell timm's RMSpropTF and adamp's AdamP from torch's classes, whose states and other keys they share.
_MARKS = ("lr_in_momentum", "wd_ratio")
# pytorch_optimizer's name for its Muons' table of coefficients, and torch's.
_THEIR_TABLE, _TABLE = "ns_coeffs", "ns_coefficients"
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
            if _THEIR_TABLE in group and _TABLE in rule.own_keys:
                group[_TABLE] = group.pop(_THEIR_TABLE)
            _refuse_another_update(rule, group)
            if "betas" in rule.own_keys - group.keys() and group.keys() >= {"beta1", "beta2"}:  # As in adam_mini.
                group["betas"] = group.pop("beta1"), group.pop("beta2")
            if _DECOUPLE in group:
                group |= {key: group.get(key, value) for key, value in _CONSTANTS.items() if key in rule.own_keys}
        is_stepped = any(states.get(key) or states.get(str(key)) for key in group["params"])
        if "buffer" in group and "rectify" in rule.own_keys - group.keys() and is_stepped:
            # adabelief_pytorch doesn't save this argument, but only rectified steps fill its buffer.
            group["rectify"] = any(each[0] is not None for each in group["buffer"])
        count = group.pop("step") if _counts_in_groups(rule) and "step" in group else common_count
        keys = (key if key in states else str(key) for key in group["params"])
        members = {key: dict(states[key]) for key in keys if isinstance(states.get(key), Mapping)}
        # pytorch_optimizer keeps the last gradient negated, and under another name.
        for state in members.values() if rule.state_names & {"prev_grad", "previous_grad"} == {"prev_grad"} else ():
            if isinstance(state.get("previous_grad"), Tensor):
                state["prev_grad"] = -state.pop("previous_grad")
        for state in members.values():
            _read_prodigyplus(group, state)
        if isinstance(count, int | Tensor):  # optimi's is a tensor.
            _catch_up([state for state in members.values() if state], int(count))
        states |= members
    bnb.unpack(rule, groups, states)
    return {**saved, "state": states, "param_groups": groups}


def write(rule: Rule, saved: dict[str, Any]) -> None:
    """Gives each group the count of steps, without which pytorch_optimizer would correct for bias from step 1 again."""
    for group in saved["param_groups"] if _counts_in_groups(rule) else ():
        group["step"] = _longest_count(saved["state"].get(key, {}) for key in group["params"])


def _read_prodigyplus(group: Mapping[str, Any], state: dict[str, Any]) -> None:
    """Puts back what prodigyplus frees once d is fixed, and makes rows and columns of its averages along two axes."""
    if state and "optimiser_version" in group and 0 < group.get("prodigy_steps", 0) < group.get("k", 0):
        state |= {name: state.get(name, torch.zeros(())) for name in ("p0", "s")}
    names = "exp_avg_sq_row", "exp_avg_sq_col"
    if not state.keys() >= {*names, "exp_avg_sq_metadata"}:
        return
    longest, second = state.pop("exp_avg_sq_metadata")
    factors = [state[name] for name in (names if longest > second else names[::-1])]
    are_filters = max(longest, second) == 1 and factors[0].ndim > 2
    state |= {name: x.flatten(2).movedim(2, 0) if are_filters else x for name, x in zip(names, factors, strict=True)}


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
    if _DECOUPLE in group:  # A rule that follows one of that library's classes has this key too.
        keys.append(_DECOUPLE)
    keys += [key for key in _MARKS if key in group]
    if lacking := [key for key in _MARKS if key in rule.own_keys - group.keys()]:
        raise StateError(f"the checkpoint lacks '{lacking[0]}', so it is another optimizer's, and not {rule.name}'s")
    known = {*rule.own_keys, *(alias.key for alias in rule.aliases)}
    if unknown := [f"{key}={group[key]!r}" for key in keys if key not in known]:
        raise StateError(
            f"the checkpoint was made with {' and '.join(unknown)}, which {rule.name} does not have, so its updates "
            "would differ. Resume with the class that saved it, or delete that from its 'param_groups' to go on without"
        )


def floats_of(value: Any) -> Any:
    """A tensor of the dtype that a saved state's values have: itself, or the scales of bitsandbytes' codes."""
    return value.scales if isinstance(value, bnb.Codes) else value


def decoded(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of one parameter's saved state, with bitsandbytes' moments decoded."""
    return {key: value.decoded() if isinstance(value, bnb.Codes) else value for key, value in saved.items()}


def readable(value: Any, what: str) -> Any:
    """A saved state as a plain tensor. torchao's moments are of classes that know how to decode them."""
    held = dtensors.local(value)
    if not isinstance(held, Tensor) or type(held).dequantize is Tensor.dequantize:
        return value
    try:
        values = held.dequantize()
    except (AttributeError, IndexError, RuntimeError) as error:
        raise StateError(f"{what} is a {type(held).__name__} that can't be decoded: {error}") from error
    return dtensors.placed_like(value, values, value.shape)

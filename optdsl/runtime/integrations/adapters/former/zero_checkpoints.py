"""Gives the checkpoints of torch's `ZeroRedundancyOptimizer` the checks and conversions that all others get.

On its own it puts each saved state straight in the local optimizer, whatever rule made it.
"""

import weakref
from typing import Any

from optdsl.runtime.state import origin


def install(outer: Any) -> None:
    """torch runs its loading hooks only after it has replaced the state, so the method itself is stood in for."""
    held = weakref.ref(outer)
    outer.load_state_dict = lambda state_dict: _load(held(), state_dict)
    outer.register_state_dict_post_hook(_name_the_rule)


def _name_the_rule(outer: Any, saved: dict[str, Any]) -> None:
    for group in saved["param_groups"]:
        group[origin.RULE_KEY] = origin.name_of(outer.optim._optdsl.rule)


def _load(outer: Any, saved: dict[str, Any]) -> None:
    """Loads this rank's share into the local optimizer, and then its groups into the outer one."""
    local, groups = outer.optim, saved["param_groups"]
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (outer.param_groups, groups))
    if sizes != saved_sizes:
        raise ValueError(f"the checkpoint's groups hold {saved_sizes} parameters, and this optimizer's {sizes}")
    keys = [key for group in groups for key in group["params"]]
    shares = [[keys[outer._param_to_index[param]] for param in group["params"]] for group in local.param_groups]
    elsewhere = set(keys).difference(*shares)
    outer._sync_param_groups(outer.param_groups, local.param_groups)
    local.load_state_dict(
        {
            "state": {key: state for key, state in saved["state"].items() if key not in elsewhere},
            "param_groups": [group | {"params": share} for group, share in zip(groups, shares, strict=True)],
        }
    )
    loaded = [own | {"params": group["params"]} for own, group in zip(local.param_groups, groups, strict=True)]
    type(outer).load_state_dict(outer, {**saved, "state": {}, "param_groups": loaded})

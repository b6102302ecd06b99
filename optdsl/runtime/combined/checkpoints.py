"""Joins the parts' checkpoints into one of torch's usual form, and takes that apart again."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from optdsl.runtime.combined.parts import Parts
from optdsl.runtime.combined.views import cut
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.settings import defaults_for, limit_of, one_limit
from optdsl.runtime.state import origin
from optdsl.runtime.state.loading import Import, check_form


def joined(checkpoints: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One checkpoint, in which the parameters are numbered through all parts. Keys that hooks have added are kept."""
    others, state, groups = dict[str, Any](), dict[Any, Any](), list[dict[str, Any]]()
    for number, saved in enumerate(checkpoints):
        start = sum(len(group["params"]) for group in groups)
        new = {key: key + start for group in saved["param_groups"] for key in group["params"] if isinstance(key, int)}
        state |= {new.get(key, key): value for key, value in saved["state"].items()}
        for group in saved["param_groups"]:
            groups.append(group | {"params": [new.get(key, key) for key in group["params"]], origin.PART_KEY: number})
        others |= saved
    return others | {"state": state, "param_groups": groups}


def split(parts: Parts, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each part's checkpoint. State that belongs to no group is left for the first part to keep or refuse."""
    check_form(saved)
    _check_outline(parts, saved["param_groups"])
    unclaimed, shares = dict(saved["state"]), []
    for groups in cut(saved["param_groups"], [len(part.param_groups) for part in parts]):
        # JSON makes strings of the state's keys.
        keys = (form for group in groups for key in group["params"] for form in (key, str(key)))
        state = {key: unclaimed.pop(key) for key in keys if key in unclaimed}
        shares.append({**saved, "state": state, "param_groups": list(groups)})
    shares[0]["state"] |= unclaimed
    return shares


def _check_outline(parts: Parts, groups: Sequence[Mapping[str, Any]]) -> None:
    """Refuses groups of other sizes, and says which rules both sides have."""
    live = [(origin.name_of(part._optdsl.rule), len(group["params"])) for part in parts for group in part.param_groups]
    saved = [(str(group.get(origin.RULE_KEY, "an unnamed rule")), len(group["params"])) for group in groups]
    if [size for _, size in saved] != [size for _, size in live]:
        raise StateError(
            f"the checkpoint has {_described(saved)}, and this combined optimizer has {_described(live)}. "
            "Combine the optimizers that saved it, in the same order"
        )


def _described(groups: Sequence[tuple[str, int]]) -> str:
    runs = ((name, [size for _, size in run]) for name, run in groupby(groups, lambda each: each[0]))
    return " then ".join(f"{name} with groups of {sizes} parameters" for name, sizes in runs) or "no groups"


def check_together(parts: Parts, imports: Sequence[Import]) -> None:
    """Refuses what no part can see by itself: groups that would differ in their limit."""
    having = (x for part, x in zip(parts, imports, strict=True) if "max_grad_norm" in defaults_for(part._optdsl.rule))
    one_limit(limit_of(group.get("max_grad_norm")) for each in having for group in each.groups)

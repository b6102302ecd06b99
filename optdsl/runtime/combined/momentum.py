"""Lets torch's cycling schedulers serve parts of which some have `betas` and others `momentum`.

Those schedulers write one key in all groups: `betas` if the optimizer's defaults have it, and otherwise `momentum`.
So such a combined optimizer shows only `momentum`, and moves what they write to the first of a group's `betas`.
"""

from typing import Any

from optdsl.runtime.combined.parts import Parts


def parts_to_translate(parts: Parts) -> list[Any]:
    """The parts that have `betas` in place of `momentum`, unless all parts have `betas`."""
    having = [each for each in parts if "betas" in each.defaults]
    return [each for each in having if "momentum" not in each.defaults] if len(having) < len(parts) else []


def default_of(parts: Parts) -> dict[str, Any]:
    """The entry of the defaults that has a scheduler write `momentum`, if all parts that it would cycle follow that."""
    cycled = [each.defaults for each in parts if each.defaults.keys() & {"betas", "momentum"}]
    has_both = any(each.keys() >= {"betas", "momentum"} for each in cycled)
    if not cycled or has_both or all("betas" in each.defaults for each in parts):
        return {}
    return {"momentum": cycled[0]["momentum"] if "momentum" in cycled[0] else cycled[0]["betas"][0]}


def pending(group: dict[str, Any]) -> dict[str, Any]:
    """The `betas` that a scheduler has asked for since the last `translate`, if any."""
    is_cycled = "momentum" in group and "max_momentum" in group  # Only the schedulers write the second.
    return {"betas": (group["momentum"], *group["betas"][1:])} if is_cycled else {}


def translate(parts: Parts) -> None:
    for part in parts:
        for group in part.param_groups:
            if betas := pending(group):
                group |= betas
                del group["momentum"]

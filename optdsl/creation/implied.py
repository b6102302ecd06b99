"""The options that go without saying for someone who chooses a rule by name. The classes keep their peers' defaults."""

from collections.abc import Mapping
from typing import Any

from optdsl.creation.layouts import to_adamw
from optdsl.runtime.model.rule import Rule

USUAL_RANK = 128  # What transformers gives GaLore and APOLLO.
# The mode that a Schedule-Free rule has, under the name that the schedulefree package gave it.
SCHEDULE_FREE_MODE = "train_mode"


def is_schedule_free(rule: Rule) -> bool:
    return SCHEDULE_FREE_MODE in rule.switches


def implied_by(rule: Rule, given: Mapping[str, Any]) -> dict[str, Any]:
    """Options that make a given `lr` the rate of every parameter, and a low-rank rule project."""
    defaults = {option.name: option.default for option in rule.options if option.name not in rule.pinned}
    implied: dict[str, Any] = {}
    if given.get("lr") is not None:
        if defaults.get("relative_step") and "relative_step" not in given:  # HFAdafactor would refuse the rate.
            implied |= {"relative_step": False, "scale_parameter": False}
        if "lr_1d" not in given:  # MARS would keep its own rate for vectors.
            implied["lr_1d_factor"] = 1
    if defaults.get("rank") is None and to_adamw(rule):
        implied["rank"] = USUAL_RANK
    return {name: value for name, value in implied.items() if name in defaults and name not in given}

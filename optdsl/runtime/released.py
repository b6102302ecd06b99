"""Opens the checkpoints, pickles and generated folders that earlier versions of optdsl stored."""

import sys
import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from optdsl.common import resources
from optdsl.common.interface import INTERFACE
from optdsl.runtime.formats.blocks.tensor import Quantized
from optdsl.runtime.model.arguments import follow_aliases
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Layer, Rule
from optdsl.runtime.model.settings import defaults_for

# The modules that stored pickles name and that are gone, with their classes. A package that is gone needs a line too.
MOVED: dict[str, dict[str, type]] = {"optdsl.runtime.model.quantized": {"Quantized": Quantized}}

for _module, _classes in MOVED.items():
    vars(sys.modules.setdefault(_module, ModuleType(_module))).update(_classes)
    torch.serialization.add_safe_globals([(cls, f"{_module}.{name}") for name, cls in _classes.items()])


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads((resources.folder("specs") / "released_keys.toml").read_text(encoding="utf-8"))


@cache
def keys_by_rule(kind: str) -> dict[str, frozenset[str]]:
    """The "options" or the "states" that each bundled rule saved before checkpoints named their rule."""
    return {name: frozenset(keys[kind]) for name, keys in _table()["rules"].items()}


@cache
def is_bundled_since(name: str) -> bool:
    """Whether a rule was first bundled after checkpoints began to name their rule. A spec's file has its name."""
    stems = {path.stem.replace("_", "") for path in resources.folder("specs").glob("*.opt")}
    return name.lower() in stems and name not in _table()["rules"]


def wrappers_lost_by(rule: Rule, group: Group) -> list[str]:
    """The bundled wrappers that a group without a rule's name was saved under, and that `rule` lacks."""
    return [name for name, key in _table()["wrappers"].items() if key in group and key not in rule.own_keys]


def is_left_out(value: Any) -> bool:
    """Whether this is the empty dict that stood for a key if `torch.distributed.checkpoint` asked before any step."""
    return isinstance(value, dict) and not value


def without_left_out(rule: Rule, saved: Group) -> dict[str, Any]:
    ours = {*rule.own_keys, *defaults_for(rule)}
    return {key: value for key, value in saved.items() if not (key in ours and is_left_out(value))}


def add_former_values(rule: Rule, group: dict[str, Any], new_wrappers: Iterable[Layer] = ()) -> None:
    """Gives a group that is older than some options the values under which the rule acts as it did then.

    A wrapper that the saved run did not have has no past, so its options are left to the new run.
    """
    new = {key for layer in new_wrappers for key in layer.keys}
    for values in rule.formerly:
        if not values.keys() <= group.keys() and new.isdisjoint(values):
            group |= values  # Any keys of these names were the user's own, and had no effect.


def upgraded(pickled: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled optimizer, under the names and in the forms that `__getstate__` gives now."""
    state = {"_optdsl_clipping": {}, **pickled}
    state.setdefault("_optdsl_hidden", state.pop("_markers", {}))
    if not isinstance(state["_optdsl_clipping"], dict):
        state["_optdsl_clipping"] = vars(state["_optdsl_clipping"])
    return state


def upgrade_group(rule: Rule, group: dict[str, Any]) -> None:
    """Gives a pickled group, or the defaults, the options and settings that have been added since."""
    defaults = {option.name: option.default for option in rule.options}
    add_former_values(rule, group)
    follow_aliases(rule, group, defaults)
    group |= {key: value for key, value in {**defaults_for(rule), **defaults}.items() if key not in group}


def check_interface(interface: int, file: str) -> None:
    """Has a folder from an earlier release compiled again, and refuses one from a later release."""
    if 1 <= interface < INTERFACE:
        from optdsl.loading import released  # The runtime needs the compiler for nothing else.

        released.redirect(file)
    elif interface != INTERFACE:
        folder = Path(file).parent
        raise ImportError(
            f"{folder} was generated for optdsl's runtime interface {interface}, and this optdsl has interface "
            f"{INTERFACE}. Rebuild it: optdsl build {folder / 'spec' / folder.name}.opt -o {folder.parent}"
        )

"""Opens the pickles of earlier versions, which may name modules that are gone and lack newer options."""

import sys
from types import ModuleType
from typing import Any

import torch

from optdsl.runtime.formats.blocks.tensor import Quantized
from optdsl.runtime.model.arguments import follow_aliases
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import defaults_for
from optdsl.runtime.released.checkpoints import add_former_values

# The modules that stored pickles name and that are gone, with their classes. A package that is gone needs a line too.
MOVED: dict[str, dict[str, type]] = {"optdsl.runtime.model.quantized": {"Quantized": Quantized}}

for _module, _classes in MOVED.items():
    vars(sys.modules.setdefault(_module, ModuleType(_module))).update(_classes)
    torch.serialization.add_safe_globals([(cls, f"{_module}.{name}") for name, cls in _classes.items()])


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

"""Opens the pickles of earlier versions, which may name modules that are gone and lack newer options."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from optdsl.runtime.formats.blocks.tensor import Quantized
from optdsl.runtime.model.arguments import follow_aliases
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import defaults_for
from optdsl.runtime.released.checkpoints import add_former_values

# Each class that stored pickles name in a module that is gone, by that name.
MOVED: dict[str, type] = {"optdsl.runtime.model.quantized.Quantized": Quantized}


class _FormerModules(MetaPathFinder, Loader):
    """Answers for the modules in `MOVED`, if no file does."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_former = name.startswith("optdsl.") and any(each.startswith(f"{name}.") for each in MOVED)
        return ModuleSpec(name, self, is_package=True) if is_former else None

    def exec_module(self, module: ModuleType) -> None:
        for name, cls in MOVED.items():
            if name.rpartition(".")[0] == module.__name__:
                setattr(module, name.rpartition(".")[2], cls)


sys.meta_path.append(_FormerModules())
torch.serialization.add_safe_globals([(cls, name) for name, cls in MOVED.items() if issubclass(cls, torch.Tensor)])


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

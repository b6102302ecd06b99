"""timm's optimizers, without the rest of timm, which needs torchvision."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def from_timm(module):
    """A module of timm, such as "optim.rmsprop_tf". No `__init__.py` runs, and the name `timm` stays free."""
    root = Path(importlib.util.find_spec("timm").origin).parent
    for name, folder in (("timm_alone", root), *((f"timm_alone.{each}", root / each) for each in ("optim", "utils"))):
        sys.modules.setdefault(name, ModuleType(name)).__path__ = [str(folder)]
    return importlib.import_module(f"timm_alone.{module}")

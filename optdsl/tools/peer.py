"""The class that `--against` names: another implementation of the same rule."""

import importlib
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from optdsl.diagnostics import listing
from optdsl.ir import Program
from optdsl.tools.console import CommandError, UsageError
from optdsl.tools.trials import Options


@dataclass(frozen=True)
class Peer:
    name: str
    cls: Any
    # The spec's default for each option that the class takes under the same name.
    defaults: Options

    def build(self, params: Sequence[Any], options: Options) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self.cls(params, **self.defaults | options)
        return optimizer

    def objection(self, params: Sequence[Any], options: Options) -> str | None:
        try:
            self.build(params, options)
        except ValueError as refusal:
            return str(refusal)
        except Exception:  # The trial reports it.
            return None
        return None


def find_peer(name: str, program: Program, options: Options) -> Peer:
    """`name` is `module:Class` or `file.py:Class`. The class must take each of `options`."""
    cls = _imported(name)
    parameters = inspect.signature(cls).parameters.values()
    named = {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    # Beside named options, **kwargs tends to swallow the rest. Alone, it passes them on.
    takes_any = len(named) <= 1 and any(each.kind is each.VAR_KEYWORD for each in parameters)
    defaults = {each.name: each.default for each in program.options if each in program.arguments or each.name in named}
    peer = Peer(name, cls, {key: value for key, value in defaults.items() if takes_any or key in named})
    if missing := [key for key in options if key not in peer.defaults]:
        raise UsageError(f"{name} has no argument named {listing(missing, 'or')}")
    return peer


def _imported(name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    folder, module = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    sys.path.insert(0, str(folder.resolve()))
    try:
        cls = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise CommandError(f"can't import {name}: {type(error).__name__}: {error}") from None
    if not callable(cls):
        raise CommandError(f"{name} is not a class")
    return cls

"""optdsl: a compiler for PyTorch optimizers. The bundled optimizers are in `optdsl.optim`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optdsl.creation import create
    from optdsl.diagnostics import SpecError
    from optdsl.groups import muon_groups
    from optdsl.loading import load, loads, program_of
    from optdsl.runtime import register_tensor_type
    from optdsl.runtime.combined import combine
    from optdsl.runtime.integrations.in_backward import step_in_backward

__all__ = [
    "SpecError",
    "combine",
    "create",
    "load",
    "loads",
    "muon_groups",
    "program_of",
    "register_tensor_type",
    "step_in_backward",
]

# Imported on first use: the compiler must start without torch, and the runtime without the compiler.
_HOMES = {
    "SpecError": "optdsl.diagnostics",
    "combine": "optdsl.runtime.combined",
    "create": "optdsl.creation",
    "load": "optdsl.loading",
    "loads": "optdsl.loading",
    "muon_groups": "optdsl.groups",
    "program_of": "optdsl.loading",
    "register_tensor_type": "optdsl.runtime",
    "step_in_backward": "optdsl.runtime.integrations.in_backward",
}
_MODULES = ("checkpoint", "frameworks", "interpret", "optim", "tracing", "wrappers")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in _MODULES:
        return importlib.import_module(f"optdsl.{name}")
    raise AttributeError(f"module 'optdsl' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES]

"""What generated code needs. Nothing here imports the compiler, or knows an optimizer by name."""

from optdsl.runtime.optimizer import GeneratedOptimizer
from optdsl.runtime.routing import register_tensor_type
from optdsl.runtime.rule import (
    Field,
    Fold,
    Option,
    Options,
    Report,
    Requirement,
    Round,
    Rule,
    State,
    Variant,
    check_interface,
    read_beside,
)

__all__ = [
    "Field",
    "Fold",
    "GeneratedOptimizer",
    "Option",
    "Options",
    "Report",
    "Requirement",
    "Round",
    "Rule",
    "State",
    "Variant",
    "check_interface",
    "read_beside",
    "register_tensor_type",
]

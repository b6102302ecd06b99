"""What generated code needs. Nothing here imports the compiler, or knows an optimizer by name."""

from optdsl.runtime.interface import check_interface
from optdsl.runtime.optimizer import GeneratedOptimizer
from optdsl.runtime.routing import register_tensor_type
from optdsl.runtime.rule import (
    Cut,
    Field,
    Fold,
    Option,
    Options,
    Part,
    Report,
    Requirement,
    Round,
    Rule,
    State,
    Variant,
    read_beside,
)

__all__ = [
    "Cut",
    "Field",
    "Fold",
    "GeneratedOptimizer",
    "Option",
    "Options",
    "Part",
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

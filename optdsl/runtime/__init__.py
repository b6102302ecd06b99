"""What generated code needs. Nothing here imports the compiler, or knows an optimizer by name."""

from optdsl.runtime.interface import check_interface
from optdsl.runtime.optimizer import GeneratedOptimizer
from optdsl.runtime.routing import register_tensor_type
from optdsl.runtime.rule import (
    Cut,
    Field,
    Option,
    Options,
    Part,
    Reduction,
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
    "GeneratedOptimizer",
    "Option",
    "Options",
    "Part",
    "Reduction",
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

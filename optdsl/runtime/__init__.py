"""What generated code needs. Nothing here knows an optimizer by name."""

from optdsl.runtime.backends.torch import decompositions, each, matrices, ops
from optdsl.runtime.model.memory import register_tensor_type
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.optimizer import GeneratedOptimizer
from optdsl.runtime.released import check_interface

__all__ = [
    "GeneratedOptimizer",
    "Rule",
    "check_interface",
    "decompositions",
    "each",
    "matrices",
    "ops",
    "register_tensor_type",
]

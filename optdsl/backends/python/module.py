"""What the generated Python modules share: the names that a spec's values must avoid."""

from optdsl.backends.names import PYTHON_WORDS, Namespace
from optdsl.ir import Program
from optdsl.ir.routines import Routine

RESERVED = PYTHON_WORDS | {"abs", "each", "group", "like", "math", "ops", "options", "step", "torch"}


def routine_namespace() -> Namespace:
    return Namespace({*RESERVED, "bool", "float", "int", "matrices", "range"})


def routine_names(program: Program) -> dict[Routine, str]:
    """The function of each routine in `routines.py`."""
    namespace = routine_namespace()
    return {routine: namespace.fresh(routine.name) for routine in program.routines}

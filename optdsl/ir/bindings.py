"""The record of what the author wrote: each name that a block binds, and the value that it gets there.

Tools read it to speak in the author's terms. No pass or back end does, so it describes only the checked IR.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from optdsl.diagnostics.source import Span
from optdsl.ir.expressions import Expr, Var
from optdsl.ir.levels import Level

# input       `param`, `grad` or a state, as the block finds it
# assignment  also an unpacked result, and a loop's counter
# condition   each use of one that a declaration has named
# argument    of a function
# result      of a function, under a name such as `f()`, or `f()[1]` for one of several
# merged      a name's value after an `if` whose condition varies within the parameter
# read        a use of a name, which is recorded only for an editor
# branch      the test of an `if`, of a conditional expression or of a `where`. It has no name, and is kept apart.
Kind = Literal["input", "assignment", "condition", "argument", "result", "merged", "read", "branch"]


class Call(NamedTuple):
    function: str
    span: Span


@dataclass(frozen=True, eq=False)
class Binding:
    """One name getting one value. A state is named by its key in the optimizer, with any prefix."""

    name: str
    kind: Kind
    value: Expr | str | None  # An argument may be a string or None.
    span: Span  # Of the name. A result has that of its expression, and `param` and `grad` that of the optimizer's name.
    value_span: Span  # Of the code that computes the value. For an argument it is in the caller.
    rule: str  # The optimizer or the wrapper whose code this is.
    calls: tuple[Call, ...]  # Those that lead here from that rule's block, outermost first.
    is_slot: bool = False  # Whether the name is the optimizer's `param`, `grad`, state or mode, and not a local one.
    guard: tuple[tuple[Expr, bool], ...] = ()  # Each condition around it, outermost first, and the side that it is on.
    loops: tuple[Var, ...] = ()  # The counter of each loop around it, outermost first.

    @property
    def level(self) -> Level:
        return self.value.level if isinstance(self.value, Expr) else Level.GROUP

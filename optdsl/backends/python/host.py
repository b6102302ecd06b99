"""Prints the functions that the host evaluates: group values, requirements, reports and static conditions."""

from collections.abc import Sequence

from optdsl.backends.names import Namespace
from optdsl.backends.python.infix import ATOM, COMPARISON, Infix, Spelling
from optdsl.backends.python.module import RESERVED
from optdsl.backends.text import literal, python_comment
from optdsl.common.interface import GRAD_SCALE, OWN_SHAPE, SHAPE
from optdsl.ir import Assign, Expr, Given, Load, Op, OptionIs, OptionValue, Program, Rows, Shared, Type, Var, walk


def may_be_tensors(program: Program, body: Sequence[Assign]) -> set[Expr]:
    """The float options and shared values, which may be tensors, and the variables of `body` that depend on them."""
    options = (OptionValue(field.name, field.type) for field in program.fields if field.may_hold_tensors)
    found: set[Expr] = {*options, OptionValue(GRAD_SCALE)}
    for statement in body:
        found.update(node for node in walk(statement.value) if isinstance(node, Shared))
        if not found.isdisjoint(walk(statement.value)):
            found.add(statement.var)
    return found


class HostCode:
    """The lines that compute `body` from a mapping named `options`. No guard is needed, as nothing raises."""

    def __init__(self, program: Program, body: Sequence[Assign], namespace: Namespace | None = None) -> None:
        self._optional = {GRAD_SCALE, *(field.name for field in program.fields if field.optional)}
        namespace = namespace or Namespace(RESERVED)
        self.names = {statement.var: namespace.fresh(statement.var.name) for statement in body}
        tensors = may_be_tensors(program, body)
        self.spell = Infix(self._leaf, lambda expr: tensors.isdisjoint(walk(expr)))
        self.lines = [
            line
            for each in body
            for line in (*python_comment(each.comment), f"{self.names[each.var]} = {self.spell(each.value)}")
        ]

    def _leaf(self, expr: Expr) -> Spelling:
        match expr:
            case Var():
                return self.names[expr], ATOM
            case Rows(values):
                return literal(values), ATOM
            case Op("not", (OptionIs(name, value),)):
                return f"options[{literal(name)}] {'is not' if value is None else '!='} {literal(value)}", COMPARISON
            case OptionIs(name, value):
                return (
                    f"options[{literal(name)}] {'is' if value is None else '=='} {literal(value)}",
                    COMPARISON,
                )
            case OptionValue(name, Type.BOOL) if name in self._optional:
                return f"options[{literal(name)}] is True", COMPARISON
            case OptionValue(name) if name in self._optional:
                return f"ops.or_nan(options[{literal(name)}])", ATOM
            case Given(name, axis, is_static=True):
                shape = OWN_SHAPE if expr.is_before_views else SHAPE
                return f"ops.size_of(options[{literal(shape)}], {literal(name if axis is None else axis)})", ATOM
            case OptionValue(name) | Given(name) | Load(name) | Shared(name):
                return f"options[{literal(name)}]", ATOM
        raise AssertionError(f"the host can't compute {expr}")

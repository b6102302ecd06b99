"""Prints the functions that the host evaluates: group values, requirements, reports and static conditions."""

from collections.abc import Mapping, Sequence

from optdsl.backends.names import Namespace
from optdsl.backends.python.infix import ATOM, COMPARISON, Infix, Spelling
from optdsl.backends.python.module import RESERVED
from optdsl.backends.text import literal, python_comment
from optdsl.common.interface import GRAD_SCALE, OWN_SHAPE, PREFERS_BFLOAT16, SHAPE
from optdsl.ir import (
    Assign,
    Expr,
    Given,
    Load,
    Op,
    OptionIs,
    OptionValue,
    Program,
    Rows,
    Select,
    Shared,
    Type,
    Var,
    map_children,
    walk,
)


def may_be_tensors(program: Program, body: Sequence[Assign]) -> set[Expr]:
    """The float options and shared values, which may be tensors, and the variables of `body` that depend on them."""
    options = (OptionValue(field.name, field.type) for field in program.fields if field.may_hold_tensors)
    found: set[Expr] = {*options, OptionValue(GRAD_SCALE)}
    for statement in body:
        found.update(node for node in walk(statement.value) if isinstance(node, Shared))
        if not found.isdisjoint(walk(statement.value)):
            found.add(statement.var)
    return found


def _reusing(choices: Mapping[Expr, Var], expr: Expr) -> Expr:
    """`expr` with each select that a variable already holds replaced by that variable."""
    if isinstance(expr, Select) and expr in choices:
        return choices[expr]
    return map_children(expr, lambda child: _reusing(choices, child))


class HostCode:
    """The lines that compute `body` from a mapping named `options`. No guard is needed, as nothing raises."""

    def __init__(self, program: Program, body: Sequence[Assign], namespace: Namespace | None = None) -> None:
        self._optional = {GRAD_SCALE, *(field.name for field in program.fields if field.optional)}
        namespace = namespace or Namespace(RESERVED)
        tensors = may_be_tensors(program, body)
        self.spell = Infix(self._leaf, lambda expr: tensors.isdisjoint(walk(expr)))
        self.names: dict[Var, str] = {}
        self.lines: list[str] = []
        # Each call of a function has its own variables, which often repeat those of another call.
        known: dict[tuple[str, str], str] = {}
        choices: dict[Expr, Var] = {}
        for each in body:
            text = self.spell(_reusing(choices, each.value))
            if isinstance(each.value, Select):
                choices.setdefault(each.value, each.var)
            if name := text if isinstance(each.value, Var) else known.get((each.var.name, text)):
                self.names[each.var] = name
            else:
                self.names[each.var] = known[each.var.name, text] = namespace.fresh(each.var.name)
                self.lines += [*python_comment(each.comment), f"{self.names[each.var]} = {text}"]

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
            case Given("prefers_bfloat16"):
                return f"options[{literal(PREFERS_BFLOAT16)}]", ATOM
            case OptionValue(name) | Given(name) | Load(name) | Shared(name):
                return f"options[{literal(name)}]", ATOM
        raise AssertionError(f"the host can't compute {expr}")

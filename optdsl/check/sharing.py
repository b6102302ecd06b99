"""Elaborates what parameters share: totals over many of them, shared states, and modes."""

from collections.abc import Sequence

from optdsl.check.context import IDLE, METHOD
from optdsl.check.expressions import ExpressionElaborator
from optdsl.diagnostics import error
from optdsl.diagnostics.source import Span
from optdsl.ir import Broadcast, Const, Expr, Level, Reduce, Scope, Shared, Store, Total, Type, op, size_at
from optdsl.ir.sharing import scope_of
from optdsl.syntax import tree

_SCOPES = {"optimizer": Scope.OPTIMIZER, "group": Scope.GROUP}


def declared_scope(state: tree.State) -> Scope:
    words: Sequence[tree.Name] = state.words
    if len(words) != 2 or words[0].text != "per" or words[1].text not in _SCOPES:
        advice = "it is one float64 number, so no word on storage applies"
        raise error(
            words[-1].span, "a shared state ends with 'per group' or 'per optimizer'", advice * (len(words) > 2)
        )
    return _SCOPES[words[1].text]


def total(elaborator: ExpressionElaborator, call: tree.Call, name: str, arguments: dict[str, tree.Expression]) -> Expr:
    """A reduction with `per=`."""
    per = arguments["per"]
    if not isinstance(per, tree.Name) or per.text not in _SCOPES:
        advice = "per=neuron keeps the first axis, per=tensor none, and the other two reduce over many parameters"
        raise error(per.span, "'per' takes 'neuron', 'tensor', 'group' or 'optimizer'", advice)
    if "axis" in arguments:
        advice = f"reduce along the axis first: {name}({name}(x, axis=-1), per={per.text})"
        raise error(arguments["axis"].span, "a total over many parameters has no axis", advice)
    elaborator.allow("per", call.span, "a total over many parameters")
    if not (condition := elaborator.frame.branch_level).is_scalar:
        message = f"this gives one value per {per.text}, but is under a condition that varies per {condition}"
        raise error(call.span, message, "reduce before the 'if'; to count some elements, reduce where(c, x, 0)")
    operand, builder, totals = elaborator.real(arguments["x"]), elaborator.builder, elaborator.context.totals
    if (operand := elaborator.narrowed(operand, call.span)).level is Level.SHAPED:
        advice = f"reduce it first: {name}({name}(x), per={per.text})"
        raise error(arguments["x"].span, "a total can't take a matrix of other sizes than the parameter's", advice)

    def combined(operator: str, term: Expr, what: str) -> Expr:
        new = Total(f"<total {len(totals) + 1}>", operator, _SCOPES[per.text])
        found = totals.setdefault((elaborator.frame.calls, call, what), new)
        value = Reduce(operator, term, None) if not term.level.is_scalar else Broadcast(term, Level.TENSOR)
        builder.terms.append(Store(found.name, builder.assign(f"own_{what}", value, call.span), builder.side.guard))
        return builder.assign(f"total_{what}", Shared(found.name, found.scope), call.span)

    if name in ("amax", "amin"):
        return combined(name, operand, name)
    result = combined("sum", op("square", operand) if name in ("rms", "norm") else operand, "sum")
    if name in ("mean", "rms"):
        result = op("div", result, combined("sum", size_at(operand.level), "count"))
    return builder.bind(f"total_{name}", op("sqrt", result) if name in ("rms", "norm") else result, call.span)


def check_assignment(elaborator: ExpressionElaborator, target: tree.Name, value: Expr, span: Span) -> None:
    """Of a shared state or a mode."""
    name, builder = target.text, elaborator.builder
    tests = [test.var for test in builder.side.guard]
    if elaborator.place is IDLE:
        raise error(target.span, f"the 'idle' block can't assign '{name}'", "all parameters share it: use the update")
    if name not in elaborator.context.outline.shared:
        if elaborator.place is not METHOD:
            raise error(target.span, f"only a method can change the mode '{name}'", "write 'method name:'")
        if not (isinstance(value, Const) and value.type is Type.BOOL):
            raise error(span, "a mode is assigned only True or False", "put the assignment under an 'if' on options")
        if any(test.level is not Level.GROUP or builder.scopes[test] is Scope.PARAMETER for test in tests):
            raise error(target.span, "a mode can change only under a condition on options or modes", "move it out")
        return
    scope = declared_scope(elaborator.context.outline.shared[name])
    if (found := scope_of(value, builder.scopes)) > scope:
        advice = f"reduce it, as in mean(x, per={scope}); for a count, keep a state per {scope} in place of 'step'"
        raise error(span, f"this has a value for each {found}, but state '{name}' has one per {scope}", advice)
    if (found := max(map(builder.scopes.__getitem__, tests), default=scope)) > scope:
        message = f"state '{name}' has one value per {scope}, but this condition may differ for each {found}"
        raise error(target.span, message, f"assign it outside the 'if', or test a total, such as amax(x, per={scope})")

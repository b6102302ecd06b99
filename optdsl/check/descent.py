"""Follows a descent's changes of `param`, so that a wrapper can take its result apart as `param * keep - move`."""

from collections.abc import Collection, Mapping, Sequence

from optdsl.check.context import Context, Place, Scope
from optdsl.check.layers import Layer
from optdsl.check.names import assigned
from optdsl.check.signs import with_same_sign
from optdsl.check.statements import Elaborator
from optdsl.check.values import ARITHMETIC, Value
from optdsl.diagnostics import AlreadyReported, Log, error
from optdsl.diagnostics.source import Span
from optdsl.ir import Assign, Broadcast, Const, Expr, Level, Op, Select, Store, Var, needed, op, shared_in
from optdsl.syntax import tree

# A scope holds these beside `param` while a wrapper is taking the step. No author can spell them.
KEEP, MOVE = "inner keep", "inner move"
_ONE, _ZERO = Const(1.0), Const(0.0)
NO_STEP: Scope = {KEEP: _ONE, MOVE: _ZERO}


class DescentElaborator(Elaborator):
    def __init__(self, context: Context, rank: int | None, place: Place) -> None:
        super().__init__(context, rank, place)
        self.taker = ""  # The name of the wrapper that is taking the step.
        self._moved: set[Var] = set()  # The values that `param` gets once it has moved.
        self._moves: set[Expr] = set()  # Those that wrappers have been given as `move`.

    def call(self, node: tree.Call | tree.Subscript, name: str | None) -> Value:
        match value := super().call(node, name):
            case Op("sign", (Var() as operand,)) if self._is_move(operand):
                return op("sign", with_same_sign(operand, self.builder.statements))
        return value

    def _is_move(self, value: Expr) -> bool:
        while value not in self._moves and isinstance(value, Var) and value in self.builder.statements:
            value = self.builder.statements[value].value
        return value in self._moves

    def _assign(self, target: tree.Name, statement: tree.Assign | tree.Unpack, value: Expr | None = None) -> None:
        scope = self.frame.scope
        if target.text != "param" or KEEP not in scope:
            return super()._assign(target, statement, value)
        match statement:
            case tree.Assign(operator="*" | "-" | "+" as operator, value=tree.Binary(left=old, right=node)):
                param = self.real(old)
                operand = self._fitted(self.real(node, "factor" if operator == "*" else "term"), None, node.span)
                operand = self._follow(operator, operand, statement.span)
                super()._assign(target, statement, op(ARITHMETIC[operator], param, operand))
            case _:
                super()._assign(target, statement, value)  # The parts that it calls must still declare their states.
                message = f"{self.taker} takes the step of a descent, but this line assigns 'param'"
                raise error(statement.span, message, "a descent changes it only with '*=', '-=' and '+='")
        if scope[MOVE] != _ZERO and isinstance(changed := scope["param"], Var):
            self._moved.add(changed)

    def _follow(self, operator: str, operand: Expr, span: Span) -> Expr:
        """Changes `keep` and `move` as `param` is about to change, and returns a name for the operand."""
        scope, (keep, move) = self.frame.scope, _step_in(self.frame.scope)
        if operator == "*":
            operand = self._named(KEEP if keep == _ONE else "factor", operand, span)
            scope[KEEP] = operand if keep == _ONE else self._named(KEEP, op("mul", keep, operand), span)
            scope[MOVE] = move if move == _ZERO else self._named(MOVE, op("mul", move, operand), span)
        elif move == _ZERO:
            operand = self._named(MOVE if operator == "-" else "term", operand, span)
            scope[MOVE] = operand if operator == "-" else self._named(MOVE, op("neg", operand), span)
        else:
            operand = self._named("term", operand, span)
            scope[MOVE] = self._named(MOVE, op("add" if operator == "-" else "sub", move, operand), span)
        return operand

    def taken(self, scope: Scope, span: Span) -> tuple[Expr, Expr]:
        """`keep` as coarse as it is, which is usually one number, and `move` in the parameter's shape."""
        keep, move = _step_in(scope)
        if move.level is not Level.ELEMENT:
            move = self._named(MOVE, Broadcast(move, Level.ELEMENT), span)
        self._moves.add(move)
        return self.builder.bind(KEEP, keep, span), move

    def moved_results(self, param: Expr) -> set[Var]:
        """The values that `param` may be, under some condition or other, and that have moved."""
        pending, seen = [param], set[Var]()
        while pending:
            if isinstance(var := pending.pop(), Var) and var not in seen:
                seen.add(var)
                value = self.builder.statements[var].value
                pending += (value.then, value.otherwise) if isinstance(value, Select) else ()
        return seen & self._moved


def _step_in(scope: Scope) -> tuple[Expr, Expr]:
    keep, move = scope[KEEP], scope[MOVE]
    if not (isinstance(keep, Expr) and isinstance(move, Expr)):
        raise AlreadyReported
    return keep, move


def split_at_last_change(layer: Layer, body: tree.Block) -> tuple[tree.Block, tree.Block]:
    """The lines up to the last that changes `param`, and those after it, which wait for the wrapper's weights."""

    def changes_param(statement: tree.Statement) -> bool:
        runs_inner = isinstance(statement, tree.Invoke) and layer.is_inner(statement)
        return runs_inner or any(name.text == "param" for name in assigned((statement,)))

    end = max((at + 1 for at, statement in enumerate(body) if changes_param(statement)), default=len(body))
    return body[:end], body[end:]


def recorded_results(
    states: Mapping[str, Var], results: Collection[Var], weights: Var, body: Sequence[Assign], terms: Sequence[Store]
) -> list[str]:
    """The states that are made from one of `results`, other than by way of `weights`, which the wrapper has left."""

    def reads_a_result(var: Var) -> bool:
        wanted = [var]
        for term in reversed(terms):
            wanted += [term.var] if term.slot in shared_in(needed(body, wanted, [weights]), wanted) else []
        return any(each.var in results for each in needed(body, wanted, [weights]))

    return [name for name, var in states.items() if reads_a_result(var)] if results else []


def refuse_shared_methods(wrapper: Layer, inner: Sequence[Layer], span: Span, log: Log) -> None:
    """Two methods of one name that both set the weights would each undo a step that the other has not seen."""

    def sets_weights(layer: Layer, name: str) -> bool:
        return name in layer.methods and any(each.text == "param" for each in assigned(layer.methods[name].body))

    for layer in inner:
        for name in (each for each in wrapper.methods if sets_weights(wrapper, each) and sets_weights(layer, each)):
            outer, other = wrapper.optimizer.name.text, layer.optimizer.name.text
            message, note = f"both {outer} and {other} set the weights in {name}()", f"{other} does so here"
            with log.catching():
                raise error(span, message, f"put {other} outside {outer}", (layer.methods[name].span, note))

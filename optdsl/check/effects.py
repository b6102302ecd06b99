"""Finds the conditions on options under which a wrapper does nothing useful, so that a constructor can warn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from optdsl.check.layers import Layer
from optdsl.check.values import connect, negation
from optdsl.ir import (
    Assign,
    Const,
    Expr,
    Formula,
    Level,
    Load,
    Notice,
    Op,
    Select,
    State,
    Type,
    Var,
    needed,
    op,
    rewrite,
    variables,
)
from optdsl.syntax import tree

_ONE = Const(1.0)
_TRUE: Expr = Const(True)
_FALSE: Expr = Const(False)
_all, _any = partial(connect, "and"), partial(connect, "or")


@dataclass(frozen=True)
class Passage:
    """What went into a wrapper and came out. The inner rule gave back the new `param`, or `keep` and `move`."""

    wrapper: Layer
    param: Expr
    passes_as_given: bool  # Whether the inner rule got the wrapper's own `param` and `grad`.
    inner: tuple[Expr, ...]
    result: Expr


def notices_of(passage: Passage, rule: str, body: Sequence[Assign], states: Mapping[str, State]) -> Iterator[Notice]:
    """`rule` is the name of the innermost optimizer."""
    wrapper, name = passage.wrapper, passage.wrapper.optimizer.name.text
    does_more = wrapper.methods or wrapper.reports or wrapper.names & states.keys() or not passage.passes_as_given
    if not does_more and _repeats_inner(passage, body, {}):
        nodes = tree.walk(wrapper.update)
        if any(isinstance(node, tree.Attribute) and node.name.text in ("ndim", "own_ndim") for node in nodes):
            yield Notice(f"{name} has no effect on parameters of these ranks", Formula((), _TRUE))
        return
    if len(passage.inner) == 1:
        return
    keep, move = passage.inner
    if not does_more and _repeats_inner(passage, body, {keep: _ONE}):
        text = f"{name} has no effect: it changes decoupled weight decay, and {rule} has none with these options"
        yield Notice(text, _when_one(keep, body))
    if _skips_steps(passage, body):
        text = f"{name} drops the gradients of the steps that it skips: {rule} has no momentum with these options"
        yield Notice(text, _formula(body, negation(_remembers(move, body, states))))


def _repeats_inner(passage: Passage, body: Sequence[Assign], assumed: Mapping[Expr, Expr]) -> bool:
    """Whether the wrapper's result is the inner rule's, if some values are assumed."""
    same, values = dict(assumed), dict[Expr, Expr]()

    def simpler(node: Expr) -> Expr:
        match node:
            case Var():
                return same.get(node, node)
            case Select(_, first, second) | Op("lerp", (first, second, _)) if first == second:
                return first
            case Op("mul", (first, second)) if second == _ONE:
                return first
        return node

    for statement in body:
        values[statement.var] = value = rewrite(statement.value, simpler)
        if isinstance(value, Var | Const) and statement.var not in passage.inner:
            same[statement.var] = value
    param, result, *inner = map(simpler, (passage.param, passage.result, *passage.inner))
    match inner, values.get(result):
        case [keep, move], Op("sub", (kept, taken)) if taken == move:
            return kept == param if keep == _ONE else values.get(kept) == op("mul", param, keep)
    return inner == [result]


def _when_one(keep: Expr, body: Sequence[Assign]) -> Formula:
    """A static condition under which `keep` is surely 1."""
    known: dict[Expr, Expr] = {}
    tests: list[Assign] = []

    def is_one(expr: Expr) -> Expr:
        match expr:
            case Const():
                return Const(expr == _ONE)
            case _ if expr.level is Level.GROUP and expr.type is Type.REAL:
                return op("eq", expr, _ONE)
            case Select(test, then, otherwise) if test.level is Level.GROUP:
                return _any(_all(test, is_one(then)), _all(negation(test), is_one(otherwise)))
            case Select(_, first, second) | Op("mul" | "lerp", (first, second, *_)):
                return _all(is_one(first), is_one(second))
        return known.get(expr, _FALSE)

    for statement in needed(body, variables(keep)):
        if not isinstance(test := is_one(statement.value), Const | Var):
            tests.append(Assign(Var("keeps all", len(tests), Level.GROUP, Type.BOOL), test))
            test = tests[-1].var
        known[statement.var] = test
    return _formula([*body, *tests], is_one(keep))


def _skips_steps(passage: Passage, body: Sequence[Assign]) -> bool:
    """Whether the wrapper leaves `param` as it is in some steps."""
    last = next((each.value for each in body if each.var == passage.result), None)
    return isinstance(last, Select) and last.test.level is Level.TENSOR and passage.param in (last.then, last.otherwise)


def _remembers(move: Expr, body: Sequence[Assign], states: Mapping[str, State]) -> Expr:
    """Whether `move` is made from a state of the parameter's size, or from a matrix."""
    loads = (each.value for each in needed(body, variables(move)) if isinstance(each.value, Load))
    arrays = (states[each.slot] for each in loads if each.slot in states and not each.level.is_scalar)
    guards = ([test.var if test.holds else negation(test.var) for test in each.guard] for each in arrays)
    return reduce(_any, (reduce(_all, each, _TRUE) for each in guards), _FALSE)


def _formula(body: Sequence[Assign], result: Expr) -> Formula:
    static = [replace(each, guard=(), comment="") for each in body if each.var.level is Level.GROUP]
    return Formula(needed(static, variables(result)), result)

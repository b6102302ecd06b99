"""Warns of a condition on `step` that always has one result, as it does in code that counts its steps from 0."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from optdsl.check import ranges
from optdsl.check.names import assigned
from optdsl.check.ranges import ANY, COUNT, Range
from optdsl.check.values import ARITHMETIC, COMPARISONS
from optdsl.diagnostics import Log
from optdsl.syntax import tree

# The range of `step`, and of each name that is made from it.
_Counts = Mapping[str, Range]
_IN_UPDATE: _Counts = {"step": COUNT}
_BETWEEN_UPDATES: _Counts = {"step": Range(0, math.inf, is_whole=True)}
# A function is read with this many kinds of arguments at most, and then with unknown ones.
_READINGS = 8


def warn_of_settled_conditions(file: tree.Block, log: Log) -> None:
    for test, (verdict, *others) in _Reader(file).verdicts.items():
        if verdict is not None and not others:
            advice = "'step' counts from 1: the first update has 'step == 1', and the later ones 'step > 1'"
            # `step / n == 0` is a slip for `step % n == 0`.
            periodic = ("%", "/") if isinstance(test, tree.Comparison) and "==" in test.operators else ("%",)
            if any(isinstance(each, tree.Binary) and each.operator in periodic for each in tree.walk(test)):
                advice = "'step % n' runs from 0 to n - 1: updates 1, n + 1, ... have '(step - 1) % n == 0'"
            log.warn(test.span, f"this is {'always' if verdict else 'never'} true", advice)


class _Reader:
    """Reads a file's blocks, and each function with the arguments that they pass it.

    `verdicts` has the results that each condition has had, where None is either.
    """

    def __init__(self, file: tree.Block) -> None:
        self.verdicts: dict[tree.Expression, set[bool | None]] = defaultdict(set)
        self._functions = {each.name.text: each for each in file if isinstance(each, tree.Function)}
        self._readings: dict[tree.Function, list[_Counts]] = defaultdict(list)
        self._pending: list[tuple[tree.Block, _Counts]] = []
        for each in file:
            if isinstance(each, tree.Optimizer | tree.Function):
                self._declarations(each.body if isinstance(each, tree.Optimizer) else each.declarations)
        self._drain()
        for function in reversed(self._functions.values()):
            if function not in self._readings:
                self._call(function, _IN_UPDATE)
                self._drain()

    def _declarations(self, block: tree.Block) -> None:
        for each in block:
            if isinstance(each, tree.Update | tree.Method):
                self._pending.append((each.body, _IN_UPDATE if isinstance(each, tree.Update) else _BETWEEN_UPDATES))
            elif isinstance(each, tree.Report):
                self._pending.append(((each,), _BETWEEN_UPDATES))

    def _drain(self) -> None:
        while self._pending:
            self._block(*self._pending.pop())

    def _call(self, function: tree.Function, counts: _Counts) -> None:
        readings = self._readings[function]
        counts = counts if len(readings) < _READINGS else _BETWEEN_UPDATES
        if counts not in readings:
            readings.append(counts)
            self._pending.append((function.body, counts))

    def _block(self, block: tree.Block, counts: _Counts) -> None:
        counts = dict(counts)
        for statement in block:
            changed = counts.keys() & {name.text for name in assigned((statement,))}
            match statement:
                case tree.If():
                    self._conditions(statement.test, counts, tests=(statement.test,))
                    self._block(statement.then, counts)
                    self._block(statement.otherwise, counts)
                case tree.For():
                    self._block(statement.body, {name: counts[name] for name in counts.keys() - changed})
                case _:
                    self._conditions(statement, counts)
            if isinstance(statement, tree.Assign) and _reads(statement.value, counts):
                counts[statement.name.text] = _range(statement.value, counts)
            else:
                for name in changed:
                    del counts[name]

    def _conditions(self, code: object, counts: _Counts, tests: tuple[tree.Expression, ...] = ()) -> None:
        for node in tree.walk(code):
            match node:
                case tree.Conditional(test=test) | tree.Unary(operator="not", operand=test):
                    tests += (test,)
                case tree.Comparison():
                    for part, verdict in _verdicts(node, counts):
                        self.verdicts[part].add(verdict if _reads(node, counts) else None)
                case tree.Call(callee=tree.Name(text=name)) if function := self._functions.get(name):
                    by_position = zip(function.parameters, node.arguments, strict=False)
                    given = {(keyword or parameter).text: value for parameter, (keyword, value) in by_position}
                    passed = {name: _range(value, counts) for name, value in given.items() if _reads(value, counts)}
                    self._call(function, {"step": counts["step"], **passed})
        for test in (each for each in tests if not isinstance(each, tree.Comparison)):
            self.verdicts[test].add(_range(test, counts).truth if _reads(test, counts) else None)


def _reads(node: tree.Expression, counts: _Counts) -> bool:
    return any(isinstance(each, tree.Name) and each.text in counts for each in tree.walk(node))


def _verdicts(node: tree.Comparison, counts: _Counts) -> list[tuple[tree.Expression, bool | None]]:
    """That of a comparison, or that of each item after an `in`."""
    if isinstance(items := node.operands[-1], tree.Tuple):
        return [(each, _link(node.operands[0], each, "==", counts)) for each in items.items]
    verdicts = {_link(*pair, word, counts) for word, pair in zip(node.operators, pairwise(node.operands), strict=True)}
    return [(node, False if False in verdicts else None if None in verdicts else True)]


def _link(left: tree.Expression, right: tree.Expression, word: str, counts: _Counts) -> bool | None:
    match left, right:
        case _ if word not in COMPARISONS:
            return None
        case tree.Binary(operator="%", right=tree.Name(text=divisor)), tree.Name(text=bound) if divisor == bound:
            return COMPARISONS[word][1](0, 1)
    return ranges.apply(COMPARISONS[word][0], _range(left, counts), _range(right, counts)).truth


def _range(node: tree.Expression, counts: _Counts) -> Range:
    match node:
        case tree.Name(text=name):
            return counts.get(name, ANY)
        case tree.Literal(value=int(number) | float(number)):
            return ranges.exactly(number)
        case tree.Unary(operator="-"):
            return ranges.apply("neg", _range(node.operand, counts))
        case tree.Binary(operator=word) if word in (*ARITHMETIC, "%", "//"):
            name = {**ARITHMETIC, "%": "mod", "//": "div"}[word]
            result = ranges.apply(name, _range(node.left, counts), _range(node.right, counts))
            return ranges.apply("floor", result) if word == "//" else result
    return ANY

"""Writes a value in terms of the optimizer's options alone, so that a declaration can read it outside the update."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from optdsl.check.vocabulary import CONSTANTS
from optdsl.syntax import tree

# What each name stands for, written in the optimizer's names. None is a value that only the update computes.
Meanings = Mapping[str, tree.Expression | None]

_BINDING = ("if", "or", "and", "not", "<", "+", "*", "neg", "**", ".")
_LIKE = {"-": "+", **dict.fromkeys(("/", "//", "%", "@"), "*")}


@dataclass(frozen=True, eq=False, repr=False)
class Passed(tree.Expression):
    """A value from elsewhere in the spec. It reads the options as the group has them, and may be tested for None."""

    value: tree.Expression
    name: str = ""  # That of a named condition.


class Placed(tree.Expression):
    """A meaning that is written nowhere, and so takes the span of each name that it replaces."""


class Declared(tree.Name, Placed):
    """The optimizer's name for something that a function declares."""


class Claim(NamedTuple):
    """One side of a condition, in the optimizer's names."""

    test: tree.Expression
    holds: bool

    @property
    def clauses(self) -> list[Claim]:
        """The smaller claims that follow from it, such as each side of an `and` that holds."""
        match self.test:
            case Passed(value=value):
                return [Claim(passed(each.test), each.holds) for each in Claim(value, self.holds).clauses]
            case tree.Unary(operator="not", operand=operand):
                return [Claim(operand, not self.holds)]
            case tree.Binary(left=left, operator="and" | "or" as word, right=right) if self.holds == (word == "and"):
                return [Claim(left, self.holds), Claim(right, self.holds)]
        return []


class NotStatic(Exception):
    """A value is wanted outside the update, and reads `name`, which only the update computes."""

    def __init__(self, name: tree.Name) -> None:
        self.name = name


def substituted(node: tree.Node, meanings: Meanings) -> tree.Node:
    """A node with each name replaced by its meaning. Raises NotStatic for one that only the update computes."""

    def change(part: Any) -> Any:
        match part:
            case tree.Name(text=name) if name in meanings:
                if (meaning := meanings[name]) is None:
                    raise NotStatic(part)
                return replace(meaning, span=part.span) if isinstance(meaning, Placed) else meaning
            case tree.Name(text=name) if name in CONSTANTS:
                return tree.Literal(part.span, CONSTANTS[name])
            case Passed():
                return part
            case tree.Comparison() if any(isinstance(x, tree.Literal) and x.value is None for x in part.operands):
                return tree.mapped(part, lambda operand: passed(change(operand)))
            case _ if fact_of(part):
                return part
        new = tree.mapped(part, change)
        if isinstance(new, tree.Require | tree.If):
            return replace(new, text=text_of(part, new.test))
        return replace(new, text=text_of(part, new.value)) if isinstance(new, tree.View) else new

    return cast(tree.Node, change(node))


def text_of(statement: tree.Require | tree.If | tree.View, shown: tree.Expression) -> str:
    """What messages show for a statement whose expression has become `shown`: the author's text, if it fits."""
    written = statement.value if isinstance(statement, tree.View) else statement.test
    return statement.text if spelled(written) == (text := spelled(shown)) else text


def passed(value: tree.Expression) -> tree.Expression:
    return value if isinstance(value, Passed | tree.Tuple) else Passed(value.span, value)


def fact_of(node: object) -> str | None:
    """Which fact about the parameter a node is, if any: "ndim", a "size", or "change" for one about its device."""
    match node.owner if isinstance(node, tree.Subscript) else node:
        case tree.Attribute(owner=tree.Name(text="param"), name=tree.Name(text=name)) if name != "T":
            return {"ndim": "ndim", "prefers_bfloat16": "change"}.get(name, "size")
    return None


def negation(test: tree.Expression) -> tree.Expression:
    return (
        test.operand if isinstance(test, tree.Unary) and test.operator == "not" else tree.Unary(test.span, "not", test)
    )


def connected(left: tree.Expression | bool, word: str, right: tree.Expression | bool) -> tree.Expression | bool:
    """`and` or `or`. A side that is known either decides the result or drops out."""
    if isinstance(left, bool):
        return left if left == (word == "or") else right
    if isinstance(right, bool):
        return right if right == (word == "or") else left
    return tree.Binary(left.span, left, word, right, left.span)


def spelled(node: tree.Expression, least: str = "if") -> str:
    """An expression as a spec would write it, in brackets if it binds less tightly than the operator `least`."""
    kind = "."
    match node:
        case Passed(value=value):
            return spelled(value, least)
        case tree.Name(text=text):
            pass
        case tree.Literal(value=value):
            text = f'"{value}"' if isinstance(value, str) else repr(value)
            kind = "neg" if text.startswith("-") else kind
        case tree.Tuple(items=items):
            text = f"({', '.join(map(spelled, items))}{',' * (len(items) == 1)})"
        case tree.Unary(operator=operator, operand=operand):
            kind = "not" if operator == "not" else "neg"
            text = f"{operator}{' ' * (kind == 'not')}{spelled(operand, kind)}"
        case tree.Binary(left=left, operator=operator, right=right):
            kind = operator if operator in _BINDING else _LIKE.get(operator, "*")
            sides = (".", "neg") if kind == "**" else (kind, _BINDING[_BINDING.index(kind) + 1])
            text = f"{spelled(left, sides[0])} {operator} {spelled(right, sides[1])}"
        case tree.Comparison(operands=(first, *rest), operators=operators):
            links = (f" {sign} {spelled(each, '+')}" for sign, each in zip(operators, rest, strict=True))
            kind, text = "<", spelled(first, "+") + "".join(links)
        case tree.Conditional(then=then, test=test, otherwise=otherwise):
            kind, text = "if", f"{spelled(then, 'or')} if {spelled(test, 'or')} else {spelled(otherwise)}"
        case tree.Attribute(owner=owner, name=name):
            text = f"{spelled(owner, '.')}.{name.text}"
        case tree.Subscript(owner=owner, index=index):
            text = f"{spelled(owner, '.')}[{spelled(index)}]"
        case tree.Call(callee=callee, arguments=arguments):
            given = (f"{key.text}={spelled(value)}" if key else spelled(value) for key, value in arguments)
            text = f"{spelled(callee, '.')}({', '.join(given)})"
    return f"({text})" if _BINDING.index(kind) < _BINDING.index(least) else text

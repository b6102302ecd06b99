"""The syntax tree: a spec as it was written. Nodes compare by identity, so they can key tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypeVar

from optdsl.diagnostics.source import Span


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    span: Span


@dataclass(frozen=True, eq=False, repr=False)
class Name(Expression):
    text: str


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Expression):
    """A number, which may be negative, or a string, True, False or None."""

    value: float | int | bool | str | None


@dataclass(frozen=True, eq=False, repr=False)
class Tuple(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Unary(Expression):
    operator: str
    operand: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Expression):
    """Arithmetic, `and` or `or`."""

    left: Expression
    operator: str
    right: Expression
    operator_span: Span


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Expression):
    """A chain such as `0 <= x < 1`, which has one operand more than it has operators."""

    operands: tuple[Expression, ...]
    operators: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Conditional(Expression):
    then: Expression
    test: Expression
    otherwise: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Attribute(Expression):
    owner: Expression
    name: Name


@dataclass(frozen=True, eq=False, repr=False)
class Subscript(Expression):
    owner: Expression
    index: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Call(Expression):
    """Each argument comes with its keyword, if it has one."""

    callee: Expression
    arguments: tuple[tuple[Name | None, Expression], ...]


@dataclass(frozen=True, eq=False, repr=False)
class Statement:
    """The span of a statement that opens a block covers its header alone."""

    span: Span
    comment: str


Block = tuple[Statement, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Import(Statement):
    """`aliases` has what the importing file calls each of the names."""

    module: Name
    names: tuple[Name, ...]
    aliases: tuple[Name, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Function(Statement):
    """`defaults` are those of its last parameters. `declarations` open it, and `body` is the rest."""

    name: Name
    parameters: tuple[Name, ...]
    defaults: tuple[Expression, ...]
    declarations: Block
    body: Block
    doc: str = field(default="", kw_only=True)

    @property
    def default_of(self) -> dict[str, Expression]:
        return {name.text: value for name, value in zip(self.parameters[::-1], self.defaults[::-1], strict=False)}


@dataclass(frozen=True, eq=False, repr=False)
class Base(Name):
    """`Name`, or `Wrapper[Inner]`."""

    inner: Base | None


@dataclass(frozen=True, eq=False, repr=False)
class Optimizer(Statement):
    name: Name
    inner: Name | None  # What a wrapper calls the rule that it wraps.
    base: Base | None
    doc: str
    body: Block


@dataclass(frozen=True, eq=False, repr=False)
class Member:
    """A name with its type, which is a list of alternatives. A table's type names its `columns` too."""

    name: Name
    alternatives: tuple[Name | Literal, ...]
    columns: tuple[Name, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Option(Statement):
    """A plain option is its own only member, and one written without a type has none.

    `presets` are the strings that may stand in place of a tuple.
    """

    name: Name
    members: tuple[Member, ...]
    is_tuple: bool
    default: Expression | None
    presets: tuple[Literal, ...] = ()
    is_pinned: bool = False  # For a `pin` of a function's option, which keeps that option's type.


@dataclass(frozen=True, eq=False, repr=False)
class Definition(Statement):
    """The statements that have the form `name = value`."""

    name: Name
    value: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Assign(Definition):
    """`x += y` is held as `x = x + y`, with the `operator` "+"."""

    operator: str = ""


class Condition(Definition):
    """`name = value` among declarations, which names a static condition."""


class Alias(Definition):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Default(Definition):
    """With `words`, it applies only to a parameter whose name holds one of them."""

    words: tuple[Literal, ...] = ()


class Pin(Definition):
    pass


class Report(Definition):
    pass


class Mode(Definition):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class State(Definition):
    words: tuple[Name, ...]  # Those that close it, such as `per group`.
    condition: Expression | None = None  # Under which the last of them applies.

    @property
    def is_shared(self) -> bool:
        return any(word.text == "per" for word in self.words)


@dataclass(frozen=True, eq=False, repr=False)
class Order(Statement):
    """`state a, b`, which gives states that functions declare a place among the optimizer's own."""

    names: tuple[Name, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Require(Statement):
    """`text` is the test as written, on one line. An `expect` does not bind groups."""

    test: Expression
    text: str
    binds_groups: bool = True
    advice: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Formerly(Statement):
    names: tuple[Name, ...]
    value: Expression


@dataclass(frozen=True, eq=False, repr=False)
class View(Statement):
    value: Expression
    text: str


@dataclass(frozen=True, eq=False, repr=False)
class Replaces(Statement):
    value: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Unpack(Statement):
    """`a, b = f(x)` or `a, b = table[i]`. Where the values are written out, it is held as plain assignments."""

    names: tuple[Name, ...]
    value: Call | Subscript


@dataclass(frozen=True, eq=False, repr=False)
class Accept(Statement):
    what: Name


@dataclass(frozen=True, eq=False, repr=False)
class Prefer(Statement):
    what: Name


@dataclass(frozen=True, eq=False, repr=False)
class Update(Statement):
    body: Block


@dataclass(frozen=True, eq=False, repr=False)
class Method(Statement):
    """The `idle` block is one too, with the name "<idle>"."""

    name: Name
    doc: str
    body: Block


@dataclass(frozen=True, eq=False, repr=False)
class Probe(Statement):
    method: Name


@dataclass(frozen=True, eq=False, repr=False)
class Invoke(Statement):
    """`name()` on a line of its own: a wrapper's inner rule, or a method. `keep, move = Inner()` has `names`."""

    name: Name
    names: tuple[Name, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class If(Statement):
    """An `elif` is an `If` that is the whole of `otherwise`."""

    test: Expression
    text: str
    then: Block
    otherwise: Block

    @cached_property
    def returns(self) -> bool:
        """Whether some path through it does."""
        return contains(self.then + self.otherwise, Return)


@dataclass(frozen=True, eq=False, repr=False)
class For(Statement):
    names: tuple[Name, ...]
    over: Expression
    body: Block


@dataclass(frozen=True, eq=False, repr=False)
class Return(Statement):
    value: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Bare(Statement):
    """An expression on a line of its own."""

    value: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Use(Statement):
    """A call on a line of its own among declarations."""

    value: Call


def flatten(block: Block) -> Iterator[Statement]:
    """The statements of a block, of both sides of its `if`s and of its loops, in order."""
    for statement in block:
        yield statement
        if isinstance(statement, If):
            yield from flatten(statement.then + statement.otherwise)
        elif isinstance(statement, For):
            yield from flatten(statement.body)


def contains(block: Block, kind: type[Statement]) -> bool:
    return any(isinstance(statement, kind) for statement in flatten(block))


Node = TypeVar("Node", bound=Expression | Statement)


def mapped(node: Node, change: Callable[[Any], Any]) -> Node:
    """A node with `change` applied to the values and blocks' statements in it. It is the same node if none changes.

    Names that stand for no value stay: a call's function and keywords, the word after `per=`, and an attribute.
    """

    def changed(part: Any) -> Any:
        match part:
            case (Name(text="per"), Name(text="neuron" | "tensor" | "group" | "optimizer")) if isinstance(node, Call):
                return part
            case (Name() | None as keyword, Expression() as value) if isinstance(node, Call):
                return part if (new := change(value)) is value else (keyword, new)
            case tuple():
                return part if (items := tuple(map(changed, part))) == part else items
        return change(part) if isinstance(part, Expression | Statement) else part

    kept = {Call: "callee", Attribute: "name", State: "words", Method: "name", Invoke: "name"}.get(type(node))
    old = {each.name: getattr(node, each.name) for each in fields(node) if each.name != kept}
    new = {name: changed(part) for name, part in old.items()}
    return node if all(new[name] is part for name, part in old.items()) else replace(node, **new)


def walk(part: object) -> Iterator[Expression | Statement]:
    """Every node of a block, a statement or an expression, parents first."""
    pending = [part]
    while pending:
        if isinstance(part := pending.pop(), tuple):
            pending += reversed(part)
        elif isinstance(part, (Expression, Statement)):
            yield part
            pending += [getattr(part, name) for name in reversed(part.__dataclass_fields__)]

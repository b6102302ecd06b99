"""Expressions: immutable trees in which every node knows its level and type."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from optdsl.ir.levels import Level, Scope, join
from optdsl.ir.operators import OPERATORS, Type

if TYPE_CHECKING:
    from optdsl.ir.program import Assign


@dataclass(frozen=True, eq=False)
class Const:
    value: float | bool
    level = Level.GROUP

    @property
    def type(self) -> Type:
        return Type.BOOL if isinstance(self.value, bool) else Type.REAL

    # Compared by spelling, because Python holds that 0.0 == -0.0, that 1.0 == True and that nan != nan.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Rows:
    """A table that the spec writes out. `name` is what the spec calls it."""

    values: tuple[tuple[float, ...], ...]
    name: str = field(default="table", compare=False)
    level = Level.GROUP
    type = Type.TABLE


@dataclass(frozen=True)
class Var:
    """A value that is assigned once. `name` is the author's, and `version` tells its assignments apart."""

    name: str
    version: int
    level: Level
    type: Type = Type.REAL

    def __hash__(self) -> int:
        """Without the enums, whose hashes are slow."""
        return hash((self.name, self.version))


@dataclass(frozen=True)
class OptionValue:
    """The value of a float, int, bool or table option, or of a member of a tuple option."""

    name: str
    type: Type = Type.REAL
    level = Level.GROUP


@dataclass(frozen=True)
class OptionIs:
    """Whether an option holds None, or one of its choices."""

    name: str
    value: str | None
    level = Level.GROUP
    type = Type.BOOL


@dataclass(frozen=True)
class Given:
    """A fact about the parameter.

    Specs name `machine_eps`, `prefers_bfloat16`, `ndim`, `own_ndim`, `step`, `numel`, and `shape` and `own_shape`,
    which have an `axis`.
    The passes add `batch`, `rows` and `columns`, the sizes of the parameter as a batch of matrices, and `neurons`.

    A kernel reads a size from its table. A static one is the host's, which then keeps parameters of each shape apart.
    """

    name: str
    axis: int | None = None
    is_static: bool = False

    @property
    def type(self) -> Type:
        return Type.BOOL if self.name == "prefers_bfloat16" else Type.REAL

    @property
    def level(self) -> Level:
        return Level.GROUP if self.is_static or not (self.is_size or self.name == "step") else Level.TENSOR

    @property
    def is_before_views(self) -> bool:
        return self.name in ("own_shape", "own_ndim", "neurons")

    @property
    def is_size(self) -> bool:
        return self.name not in ("machine_eps", "prefers_bfloat16", "ndim", "step")


@dataclass(frozen=True)
class Load:
    """What a slot (`param`, `grad` or a state) held before this update. It is always a whole statement."""

    slot: str
    level: Level
    type = Type.REAL


@dataclass(frozen=True)
class IsNew:
    """Whether this is the first update that uses a state."""

    state: str
    level = Level.TENSOR
    type = Type.BOOL


@dataclass(frozen=True)
class Shared:
    """What a shared state held before this step, or a total over many parameters. To a kernel it is a scalar."""

    name: str
    scope: Scope
    level = Level.TENSOR
    type = Type.REAL


@dataclass(frozen=True)
class Indexed:
    """A function of each element's row-major index in the whole tensor.

    "uniform" is noise in (0, 1), from stream `number`. "high" and "low" are the two parts of the index itself.
    "named" is 0 where a sparse gradient lacks the element, and otherwise 1.
    """

    kind: Literal["uniform", "high", "low", "named"]
    number: int = 0
    level = Level.ELEMENT
    type = Type.REAL


@dataclass(frozen=True)
class Op:
    """An elementwise operator. Its operands broadcast."""

    name: str
    operands: tuple[Expr, ...]

    @cached_property
    def level(self) -> Level:
        return join(*(operand.level for operand in self.operands))

    @property
    def type(self) -> Type:
        return OPERATORS[self.name].result


@dataclass(frozen=True)
class Select:
    """`then` where `test` holds and `otherwise` elsewhere. The side not taken has no effect."""

    test: Expr
    then: Expr
    otherwise: Expr

    @cached_property
    def level(self) -> Level:
        return join(self.test.level, self.then.level, self.otherwise.level)

    @property
    def type(self) -> Type:
        return self.then.type


@dataclass(frozen=True)
class Broadcast:
    """A value repeated to fill the shape of a finer level."""

    operand: Expr
    level: Level

    @property
    def type(self) -> Type:
        return self.operand.type


@dataclass(frozen=True)
class Reduce:
    """A reduction over the operand's own shape. The operand varies along what is reduced."""

    name: str
    operand: Expr
    axis: int | None
    type = Type.REAL

    @cached_property
    def level(self) -> Level:
        return self.operand.level.reduced(self.axis)


@dataclass(frozen=True)
class Matrix:
    """An operation on each whole matrix of the batch. Sizes are group values.

    - `at_level(x)` is `x` at `level`, whose shape it has. Below the shaped level it has the working precision.
    - `expand(x, rows, columns)`, `eye(size)`, `transpose(x)`, `upper(x)` and `first_columns(x, count)`.
    - `product(x, y)`, and `add_product(beta, base, alpha, x, y)`, which rounds `beta * base + alpha * (x @ y)` once.
    - `solve_upper(x, b)` and `solve_lower(x, b)` give the `y` for which that triangle of `x`, times `y`, is `b`.
    - `randn(step, rows, columns)` is normal noise, from the uniform streams `number` and `number + 1`.
    - One of `PRECISIONS` rounds its operand. An operation whose matrices all have one of them rounds its result to it.
    - One of `REDUCTIONS`, along axis `number`, or along both.
    - One of `DECOMPOSITIONS`, and a `Loop`, have several results, of which `item(results)` takes the `number`th.
    - `order(row)` has the indices that sort it, largest first, and `take(x, order)` applies them to axis `number`.
    """

    name: str
    operands: tuple[Expr, ...]
    number: int | None = None
    level: Level = Level.SHAPED
    type: Type = Type.REAL
    is_symmetric: bool = False  # Whether a pass has shown the result of a product to be.


@dataclass(frozen=True)
class Carry:
    """`var` is `first` in a loop's first round, and in each later one what `next` was in the round before."""

    var: Var
    first: Var
    next: Var


@dataclass(frozen=True)
class Loop:
    """Runs `body` for each `counter` from `start` up to `stop`. Its results are the last values of `carried`.

    It is always a whole statement. The body has no leaves but constants and variables, and its guards start afresh.
    """

    counter: Var
    start: Var
    stop: Var
    carried: tuple[Carry, ...]
    body: tuple[Assign, ...]
    name = "loop"
    level = Level.SHAPED
    type = Type.REAL

    @cached_property
    def operands(self) -> tuple[Var, ...]:
        """All that it reads from outside."""
        own = {self.counter, *(each.var for each in self.carried), *(each.var for each in self.body)}
        reads = [self.start, self.stop, *(var for each in self.carried for var in (each.first, each.next))]
        reads += (var for statement in self.body for var in statement.reads)
        return tuple(var for var in dict.fromkeys(reads) if var not in own)


Leaf = Const | Rows | Var | OptionValue | OptionIs | Given | Load | IsNew | Shared | Indexed
Expr = Leaf | Op | Select | Broadcast | Reduce | Matrix | Loop

# The rows and the columns of a value: trees of static sizes and of options.
Sides = tuple[Expr, Expr]


def op(name: str, *operands: Expr) -> Op:
    return Op(name, operands)


def size_at(level: Level) -> Expr:
    """How many values of a level one parameter has."""
    if level.is_scalar or level is Level.ELEMENT:
        return Const(1.0) if level.is_scalar else Given("numel")
    if level is Level.NEURON:
        return Given("neurons")
    side = {Level.ROW: "rows", Level.COLUMN: "columns"}.get(level)
    return op("mul", Given("batch"), Given(side)) if side else Given("batch")


def count_of(reduction: Reduce) -> Expr:
    """How many terms each result of a reduction has."""
    if reduction.axis in (-1, -2):
        return Given("columns" if reduction.axis == -1 else "rows")
    terms = size_at(reduction.operand.level)
    return terms if reduction.axis is None else op("div", terms, Given("neurons"))


def is_random_matrix(expr: Expr) -> bool:
    return isinstance(expr, Matrix) and expr.name == "randn"


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Op() | Matrix() | Loop():
            return expr.operands
        case Select():
            return (expr.test, expr.then, expr.otherwise)
        case Broadcast() | Reduce():
            return (expr.operand,)
    return ()


def map_children(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """The operands of a `Loop` are variables, and stay as they are."""
    match expr:
        case Op():
            return Op(expr.name, tuple(map(change, expr.operands)))
        case Matrix():
            return replace(expr, operands=tuple(map(change, expr.operands)))
        case Select():
            return Select(change(expr.test), change(expr.then), change(expr.otherwise))
        case Broadcast() | Reduce():
            return replace(expr, operand=change(expr.operand))
    return expr


def rewrite(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` to every node, leaves first."""
    return rule(map_children(expr, lambda child: rewrite(child, rule)))


def walk(expr: Expr) -> Iterator[Expr]:
    """Every node, parents first."""
    pending = [expr]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(reversed(children(node)))


def variables(expr: Expr) -> list[Var]:
    return [node for node in walk(expr) if isinstance(node, Var)]

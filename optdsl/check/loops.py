"""Elaborates loops. One over a table is written out, and one over a range stays a loop."""

from collections.abc import Callable
from dataclasses import replace

from optdsl.check.builder import name_for
from optdsl.check.context import Unset
from optdsl.check.expressions import ExpressionElaborator
from optdsl.check.names import assigned
from optdsl.check.values import Table, real
from optdsl.diagnostics import error, limits
from optdsl.ir import Assign, Binding, Carry, Const, Expr, Level, Loop, Matrix, Type, Var, children, rewrite
from optdsl.syntax import tree

Block = Callable[[tree.Block], None]


def repeat(elaborator: ExpressionElaborator, loop: tree.For, block: Block) -> None:
    for statement in tree.flatten(loop.body):
        if isinstance(statement, tree.Return):
            advice = "assign the result to a name, and return that at the end"
            raise error(statement.span, "a loop can't return", advice)
    match loop.over:
        case tree.Tuple(items=rows):
            _check_turns(loop)
            for row in rows:
                block((*_cells(loop, row), *loop.body))
        case tree.Call(callee=tree.Name(text="range"), arguments=((None, _),) | ((None, _), (None, _)) as bounds):
            if len(loop.names) > 1:
                raise error(loop.names[1].span, "a range gives one number in each round", "name only its counter")
            elaborator.need_matrices("a loop", loop.span)
            start, stop = (Const(0.0), *(_bound(elaborator, node) for _, node in bounds))[-2:]
            _check_turns(loop)
            _Repeater(elaborator, loop, block).run(start, stop)
        case tree.Name(text=name) if isinstance(elaborator.frame.scope.get(name), Table):
            advice = f"write 'for i in range(count):', and take each row with {name}[i]"
            raise error(loop.over.span, "a loop can run over a table only where that is written out", advice)
        case _:
            advice = "write 'for _ in range(count):'"
            raise error(loop.over.span, "a loop can only repeat, or run over a table of numbers", advice)


def _cells(loop: tree.For, row: tree.Expression) -> list[tree.Statement]:
    cells = row.items if isinstance(row, tree.Tuple) else (row,)
    if len(cells) != len(loop.names):
        raise error(row.span, f"this row has {len(cells)} numbers, and the loop {len(loop.names)} names")
    for cell in cells:
        if not isinstance(cell, tree.Literal):
            raise error(cell.span, "a table holds numbers, written out")
    return [tree.Assign(cell.span, "", name, cell) for name, cell in zip(loop.names, cells, strict=True)]


def _bound(elaborator: ExpressionElaborator, node: tree.Expression) -> Expr:
    known = elaborator.builder.known(bound := elaborator.real(node))
    if elaborator.counted(bound) is None:
        raise error(node.span, "a loop's count is a whole number", "make it of whole numbers, int options and sizes")
    if isinstance(known, Const) and not 0 <= known.value <= limits.LOOP_COUNT:
        raise error(node.span, f"a loop's count must be between 0 and {limits.LOOP_COUNT:,}")
    return bound


def _check_turns(loop: tree.For) -> None:
    if _turns(loop) > limits.LOOP_COUNT:
        raise error(loop.over.span, f"this repeats more than {limits.LOOP_COUNT:,} times")


def _turns(statement: tree.Statement) -> int:
    """How often the innermost statement runs, by the counts that are written out."""
    match statement:
        case tree.If():
            return max(map(_turns, (*statement.then, *statement.otherwise)), default=1)
        case tree.For(over=tree.Tuple(items=rows)):
            return len(rows) * max(map(_turns, statement.body), default=1)
        case tree.For(over=tree.Call(arguments=((None, count),))):
            times = count.value if isinstance(count, tree.Literal) and isinstance(count.value, int) else 1
            return times * max(map(_turns, statement.body), default=1)
    return 1


class _Repeater:
    """A name that the body assigns is carried from round to round if it has a value already, and keeps its shape."""

    def __init__(self, elaborator: ExpressionElaborator, loop: tree.For, block: Block) -> None:
        self._elaborator, self._loop, self._block = elaborator, loop, block
        self._builder, self._shapes, self._span = elaborator.builder, elaborator.shapes, loop.span
        scope, names = elaborator.frame.scope, [name.text for name in assigned((loop,))]
        self._unset = dict.fromkeys(names, Unset(loop.span, "is left without a value, or with another shape, by"))
        values = {name: scope.get(name) for name in names if name != loop.names[0].text}
        self._firsts = {name: self._first(name, value) for name, value in values.items() if isinstance(value, Expr)}

    def run(self, start: Expr, stop: Expr) -> None:
        builder, widened = self._builder, set[str]()
        while True:
            counter, carried, body, bindings = self._round()
            if not (changed := {name: each for name, each in carried.items() if not self._keeps_its_shape(each)}):
                break
            for name, each in changed.items():
                del self._firsts[name]
                sides = self._shapes.of(each.next, self._span)
                if each.first.type is Type.BOOL and each.next.type is Type.REAL:  # A truth value counts as 0 or 1.
                    self._firsts[name] = self._first(name, real(each.first))
                elif name not in widened and each.first.level.is_scalar:  # A sum may start as a number.
                    self._firsts[name] = self._first(name, self._shapes.fitted(each.first, sides, name, self._span))
                    widened.add(name)
        bounds = builder.bind("start", start, self._span), builder.bind("stop", stop, self._span)
        loop = Loop(counter, *bounds, tuple(carried.values()), self._closed(body))
        results = builder.assign("loop", loop, self._span, self._loop.comment)
        builder.side.bindings += (replace(each, loops=(counter, *each.loops)) for each in bindings)
        self._elaborator.frame.scope |= self._unset
        for number, (name, each) in enumerate(carried.items()):
            last = builder.assign(name, Matrix("item", (results,), number, each.var.level, each.var.type), self._span)
            self._elaborator.frame.scope[name] = self._like(last, each.first)

    def _first(self, name: str, value: Expr) -> Var:
        return self._builder.bind(name, self._elaborator.whole(value), self._span)

    def _like(self, var: Var, first: Var) -> Var:
        if var.level is Level.SHAPED:
            self._shapes.known[var] = self._shapes.of(first, self._span)
        self._shapes.gaps[var] = self._shapes.gaps.get(first, 0)
        return var

    def _round(self) -> tuple[Var, dict[str, Carry], list[Assign], list[Binding]]:
        elaborator, builder, name = self._elaborator, self._builder, self._loop.names[0].text
        counter, starts = builder.variable(name, Level.GROUP), {}
        builder.counters.append(counter)
        for each, first in self._firsts.items():
            level = Level.TENSOR if first.level.is_scalar else Level.SHAPED
            starts[each] = self._like(builder.variable(each, level, first.type), first)
        reads = tuple(each for each in elaborator.place.reads if each not in ("per", "index"))
        place = replace(elaborator.place, what="a loop", reads=reads, advice="do this before the loop")
        frame = replace(elaborator.frame, scope={**elaborator.frame.scope, **self._unset, **starts, name: counter})
        with builder.inside(side := builder.aside()), elaborator.reading_as(place), elaborator.within(frame):
            elaborator.record("assignment", name, counter, self._loop.names[0].span)
            self._block(self._loop.body)
            # After an error, a name has no value.
            ends = {
                each: value if isinstance(value := frame.scope[each], Expr) else var for each, var in starts.items()
            }
            ends |= {each: real(ends[each]) for each, var in starts.items() if var.type is Type.REAL}
            nexts = {each: self._first(each, value) for each, value in ends.items()}
        carried = {each: Carry(var, self._firsts[each], nexts[each]) for each, var in starts.items()}
        body = [replace(each, guard=each.guard[len(side.guard) :]) for each in side.body]
        return counter, carried, body, side.bindings

    def _keeps_its_shape(self, carry: Carry) -> bool:
        var, end, shapes = carry.var, carry.next, self._shapes
        is_alike = (var.type, var.level.is_scalar) == (end.type, end.level.is_scalar)
        return is_alike and shapes.are_equal(shapes.of(var, self._span), shapes.of(end, self._span))

    def _closed(self, body: list[Assign]) -> tuple[Assign, ...]:
        """Options and sizes get names outside the loop, where the passes can reach them."""
        named: dict[Expr, Var] = {}

        def outside(node: Expr) -> Expr:
            if children(node) or isinstance(node, Var | Const):
                return node
            if node not in named:
                name = name_for(node) or getattr(node, "name", "given")
                named[node] = self._builder.assign(name, node, self._span)
            return named[node]

        return tuple(replace(each, value=rewrite(each.value, outside)) for each in body)

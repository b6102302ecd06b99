"""Elaborates the state and the update once for each rank, and merges the ranks that come out alike."""

from collections.abc import Sequence

from optdsl.check import context as places
from optdsl.check.builtins import filled
from optdsl.check.context import Context, Unset
from optdsl.check.formulas import rules_out
from optdsl.check.outline import Rule
from optdsl.check.statements import Elaborator
from optdsl.check.vocabulary import GIVEN, TENSORS
from optdsl.diagnostics import AlreadyReported, error
from optdsl.ir import Assign, Broadcast, Const, Expr, Guard, Level, Load, State, Store, Variant, join
from optdsl.syntax import tree

_Code = tuple[tuple[State, ...], tuple[Assign, ...], tuple[Store, ...]]


def variants_of(context: Context, rules_on_rank: Sequence[Rule]) -> tuple[Variant, ...]:
    ranks_of: dict[_Code, list[int]] = {}
    for_any_rank = None
    rank = 0
    while rank <= context.top_rank:  # Elaborating one rank can show that higher ones differ.
        if not any(rules_out(context, rule, rank) for rule in rules_on_rank):
            elaborator = _RankElaborator(context, rank)
            code: _Code = for_any_rank or elaborator.run()
            for_any_rank = None if elaborator.depends_on_rank else code
            ranks_of.setdefault(code, []).append(rank)
        rank += 1
    return tuple(_variant(code, ranks, context.top_rank) for code, ranks in ranks_of.items())


def _variant(code: _Code, ranks: list[int], top_rank: int) -> Variant:
    and_above = ranks[-1] == top_rank
    while and_above and len(ranks) > 1 and ranks[-2] == ranks[-1] - 1:
        ranks.pop()
    label = "_".join(map(str, ranks)) + "_up" * and_above
    names = {"0_up": "any", "0": "scalar", "0_1": "vector", "2_up": "matrix"}
    return Variant(names.get(label, f"rank{label}"), tuple(ranks), and_above, *code)


class _RankElaborator(Elaborator):
    def __init__(self, context: Context, rank: int) -> None:
        super().__init__(context, rank, places.UPDATE)

    def run(self) -> _Code:
        for name in TENSORS:
            self.frame.scope[name] = self.builder.assign(name, Load(name, Level.ELEMENT), None)
        outline = self.context.outline
        self._declare(outline.declarations)
        if outline.update:
            self.block(outline.update.body)
        slots = [("param", Level.ELEMENT, ()), *((s.name, s.level, s.guard) for s in self.states.values())]
        stores = []
        for slot in slots:
            with self.context.log.catching():
                stores.append(self._store(*slot))
        return tuple(self.states.values()), tuple(self.builder.side.body), tuple(stores)

    def _declare(self, block: tree.Block) -> None:
        for statement in block:
            with self.context.log.catching():
                if isinstance(statement, tree.State):
                    self._declare_state(statement)
                elif isinstance(statement, tree.If) and tree.contains((statement,), tree.State):
                    self._declare_guarded(statement)
                continue
            for failed in tree.flatten((statement,)):
                if isinstance(failed, tree.State) and failed.name.text not in GIVEN:
                    self.states.pop(failed.name.text, None)
                    self.frame.scope[failed.name.text] = Unset()

    def _declare_guarded(self, statement: tree.If) -> None:
        with self.reading_as(places.STATE_GUARD):
            test = self.test(statement.test)
        decided = self.builder.decided(test)
        if decided is not None:
            self._declare(statement.then if decided else statement.otherwise)
            return
        branch = self.builder.open(test, statement.span, statement.comment)
        with self.builder.inside(branch.then):
            self._declare(statement.then)
        with self.builder.inside(branch.otherwise):
            self._declare(statement.otherwise)
        self.builder.close(branch)

    def _declare_state(self, statement: tree.State) -> None:
        name = statement.name.text
        if name in self.states:
            advice = "declare it once; only conditions on param.ndim can give one name two forms"
            raise error(statement.name.span, f"state '{name}' is already declared", advice)
        if name in GIVEN or name in self.frame.scope:
            raise AlreadyReported
        squeezed = self._arguments("squeeze", statement.value)
        level, first = self._first_value(squeezed["x"] if squeezed else statement.value, f"initial_{name}")
        if squeezed and level not in (Level.ROW, Level.COLUMN):
            message = f"'squeeze' needs one value per row or per column, but this has one per {level}"
            raise error(statement.value.span, message, "leave out 'squeeze'")
        if not isinstance(first, Const):
            first = self.builder.bind(f"initial_{name}", first, statement.span)
        self.states[name] = State(name, level, first, self.builder.side.guard, bool(squeezed), statement.comment)
        self.frame.scope[name] = self.builder.assign(name, Load(name, level), statement.span, statement.comment)

    def _first_value(self, node: tree.Expression, name: str) -> tuple[Level, Expr]:
        filling = self._arguments("zeros", node) or self._arguments("full", node)
        with self.reading_as(places.FIRST_VALUE):
            if filling:
                first, level = filled(self, filling, name)
            else:
                first = self.real(node, name)
                level = first.level
        return join(level, Level.TENSOR), first

    def _arguments(self, builtin: str, node: tree.Expression) -> dict[str, tree.Expression] | None:
        """The arguments of `node`, if it is a call of that built-in."""
        callee = self.context.resolution.calls.get(node) if isinstance(node, tree.Call) else None
        return callee.arguments if callee and callee.function == builtin else None

    def _store(self, slot: str, level: Level, guard: Guard) -> Store:
        value = self.frame.scope[slot]
        if not isinstance(value, Expr):
            raise AlreadyReported
        if not level.covers(value.level):
            message = f"this has one value per {value.level}, but state '{slot}' has one per {level}"
            raise error(self.widened[slot], message, _reduce_to(level))
        if value.level is not level:
            return Store(slot, self.builder.assign(slot, Broadcast(value, level), None, "", guard), guard)
        return Store(slot, self.builder.bind(slot, value, None), guard)


def _reduce_to(level: Level) -> str:
    reduction = {
        Level.TENSOR: "mean(x)",
        Level.MATRIX: "mean(mean(x, axis=-1), axis=-2)",
        Level.ROW: "mean(x, axis=-1)",
        Level.COLUMN: "mean(x, axis=-2)",
    }[level]
    return f"reduce it, as in {reduction}, or declare the state with zeros(param)"

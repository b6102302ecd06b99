"""Elaborates the state and the update once for each rank, and merges the ranks that come out alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from optdsl.check import context as places
from optdsl.check import neurons
from optdsl.check.builder import Side
from optdsl.check.builtins import filled
from optdsl.check.context import Context, Frame, Scope, Unset
from optdsl.check.formulas import rules_out
from optdsl.check.layers import Layer, in_order
from optdsl.check.outline import Rule
from optdsl.check.sharing import declared_scope
from optdsl.check.statements import Elaborator
from optdsl.check.values import Value
from optdsl.check.views import declared_views, ranks_after
from optdsl.check.vocabulary import GIVEN, TENSORS
from optdsl.common.interface import IDLE
from optdsl.diagnostics import AlreadyReported, Log, did_you_mean, error
from optdsl.diagnostics.source import Span
from optdsl.ir import (
    SQUEEZABLE,
    Assign,
    Broadcast,
    Const,
    Expr,
    Guard,
    IsNew,
    Level,
    Load,
    Shared,
    Sides,
    State,
    Store,
    Variant,
    join,
    needed,
)
from optdsl.ir.sharing import SharedValues
from optdsl.syntax import tree

_Code = tuple[tuple[State, ...], tuple[Assign, ...], tuple[Store, ...], tuple[Store, ...], tuple[Store, ...]]
_STORAGE = ("precise", "wide", "flat")


def variants_of(context: Context, rules_on_rank: Sequence[Rule], method: str | None = None) -> tuple[Variant, ...]:
    """Those of the update, or of a method."""
    ranks_of: dict[_Code, list[int]] = {}
    assigned: dict[str, Span] = {}
    for_any_rank = None
    rank = 0
    while rank <= context.top_rank:  # Elaborating one rank can show that higher ones differ.
        if _can_be_seen(context, rules_on_rank, rank):
            elaborator = _RankElaborator(context, rank, method)
            code: _Code = for_any_rank or elaborator.run()
            for_any_rank = None if elaborator.depends_on_rank else code
            ranks_of.setdefault(code, []).append(rank)
            assigned |= elaborator.last_assigned
        rank += 1
    variants = tuple(_variant(code, ranks, context.top_rank) for code, ranks in ranks_of.items())
    _check_shared_alike(variants, assigned, context.log)
    if context.has_views:
        neurons.refuse_beside_rows(variants, context.log)
    return variants


def _can_be_seen(context: Context, rules: Sequence[Rule], rank: int) -> bool:
    """Whether the requirements and the views let the rule see a parameter as one of this rank."""

    def allows(rank: int, before_views: bool) -> bool:
        return not any(rules_out(context, rule, rank) for rule in rules if rule.before_views is before_views)

    views, seen, own = declared_views(context), set() if declared_views(context) else {rank}, 0
    made = [
        len(x.value.items) for x in tree.flatten(views) if isinstance(x, tree.View) and isinstance(x.value, tree.Tuple)
    ]
    context.top_rank = max([context.top_rank, *(each + 1 for each in made)])
    while views and own <= context.top_rank:
        seen |= ranks_after(context, views, own) if allows(own, before_views=True) else set()
        own += 1
    return rank in seen and allows(rank, before_views=False)


def _check_shared_alike(variants: Sequence[Variant], assigned: dict[str, Span], log: Log) -> None:
    values, results = SharedValues(), []
    for variant in variants if assigned else ():
        merged = values.add(variant)
        results.append({store.slot: merged.get(store.var) for store in variant.shared})
    for name, span in assigned.items():
        if len({each.get(name) for each in results}) > 1:
            message = f"all parameters share '{name}', but here it depends on a condition on rank"
            log.error(
                span, message, "put the condition inside a total, as in sum(x if param.ndim > 1 else 0, per=group)"
            )


def _variant(code: _Code, ranks: list[int], top_rank: int) -> Variant:
    and_above = ranks[-1] == top_rank
    while and_above and len(ranks) > 1 and ranks[-2] == ranks[-1] - 1:
        ranks.pop()
    label = "_".join(map(str, ranks)) + "_up" * and_above
    names = {"0_up": "any", "0": "scalar", "0_1": "vector", "2_up": "matrix"}
    return Variant(names.get(label, f"rank{label}"), tuple(ranks), and_above, *code)


class _RankElaborator(Elaborator):
    """Each layer has a scope of its own. `param` passes from one to the next."""

    def __init__(self, context: Context, rank: int, method: str | None) -> None:
        super().__init__(context, rank, {None: places.UPDATE, IDLE: places.IDLE}.get(method, places.METHOD))
        self._method, self._layers = method, context.outline.layers
        self._scopes: dict[Layer, Scope] = {}
        self._layer = self._layers[0]
        self._follows_mode = False
        # For each state whose first value is made from `param`: that expression, and the side that declares it.
        self._from_param: dict[str, tuple[tree.Expression, Side]] = {}

    def run(self) -> _Code:
        tensors: Scope = {name: self.builder.assign(name, Load(name, Level.ELEMENT), None) for name in TENSORS}
        self._stored_param = tensors["param"]
        for layer in self._layers:
            self._scopes[layer] = {name: each for name, each in self.frame.scope.items() if name in layer.names}
        self.frame.scope = tensors
        for layer in self._layers:
            with self._inside(layer):
                self._declare(layer.optimizer.body)
        for layer in self._layers[-1:] if self._method is None else in_order(self._layers, self._method):
            self._run_block(layer)
        for layer, scope in self._scopes.items():
            self.frame.scope |= {name: scope[name] for name in layer.names.difference(GIVEN) & scope.keys()}
        slots = [("param", Level.ELEMENT, ()), *((s.name, s.level, s.guard) for s in self.states.values())]
        stores, shared = [], []
        for slot in slots:
            with self.context.log.catching():
                stores.append(self._store(*slot))
        for name in sorted(self.last_assigned):
            if isinstance(value := self.frame.scope[name], Expr):
                shared.append(Store(name, self.builder.bind(name, value, None)))
        body = tuple(self.builder.side.body)
        kept = {statement.var for statement in body}
        terms = (term for term in self.builder.terms if term.var in kept)
        return tuple(self.states.values()), body, tuple(stores), tuple(shared), tuple(terms)

    def invoke(self, statement: tree.Invoke) -> None:
        if self._method is None and self._layer.is_inner(statement) and (at := self._layers.index(self._layer)):
            self._run_block(self._layers[at - 1])

    def _run_block(self, layer: Layer) -> None:
        if block := layer.update if self._method is None else layer.methods[self._method]:
            with self._inside(layer):
                scope, stored = self.frame.scope, dict(self.frame.scope)
                started = {state.name: self._start_from_passed(state) for state in self._states_to_start(layer)}
                self.block(block.body)
                if self._method:  # It creates no state that it only reads.
                    scope |= {name: stored[name] for name, value in started.items() if scope[name] is value}

    def _states_to_start(self, layer: Layer) -> list[State]:
        """Those whose first values a wrapper has changed, by changing `param`. It runs last in `eval` and `idle`."""
        if self._method in ("eval", IDLE) or self.frame.scope["param"] is self._stored_param:
            return []
        return [state for name, state in self.states.items() if name in layer.names and name in self._from_param]

    def _start_from_passed(self, state: State) -> Value | Unset:
        """Elaborates `if is_new(state): state = <its first value>`, with `param` as it is now."""
        (node, declared), param, builder = self._from_param[state.name], self.frame.scope["param"], self.builder
        if not isinstance(param, Expr):
            return Unset()
        with builder.inside(guarded := Side(declared.guard, dict(declared.conditions))):
            branch = builder.open(IsNew(state.name), node.span)
            with self._side(branch.then, Level.TENSOR) as scope:
                if param.level is not Level.ELEMENT:
                    scope["param"] = builder.assign("param", Broadcast(param, Level.ELEMENT), node.span)
                first = self._fitted(self._first_value(node, f"initial_{state.name}")[2], state, node.span)
                started = self._named(state.name, first, node.span)
            self._merge(branch, {state.name: started}, {state.name: self.frame.scope[state.name]})
        builder.side.body += guarded.body
        return self.frame.scope[state.name]

    @contextmanager
    def _inside(self, layer: Layer) -> Iterator[None]:
        outer, scope = (self.frame, self._layer, self.declared), self._scopes[layer]
        scope |= {name: self.frame.scope[name] for name in TENSORS}
        self.frame, self._layer, self.declared = Frame(scope), layer, layer.names
        try:
            yield
        finally:
            self.frame, self._layer, self.declared = outer
            self.frame.scope["param"] = scope["param"]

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
        names = {node.text for node in tree.walk(statement.test) if isinstance(node, tree.Name)}
        outer, self._follows_mode = self._follows_mode, self._follows_mode or bool(names & self.context.outline.modes)
        try:
            if self._follows_mode and self._method:  # A method may be what changes the mode.
                self._declare(statement.then + statement.otherwise)
            else:
                self._declare_sides(statement)
        finally:
            self._follows_mode = outer

    def _declare_sides(self, statement: tree.If) -> None:
        with self.reading_as(places.STATE_GUARD):
            test = self.test(statement.test)
        if test.level is not Level.GROUP:
            raise error(statement.test.span, "a state can't depend on this", places.STATE_GUARD.advice)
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
        if statement.is_shared:
            self.frame.scope[name] = self.builder.assign(name, Shared(name, declared_scope(statement)), statement.span)
            return
        for word in (each for each in statement.words if each.text not in _STORAGE):
            advice = did_you_mean(word.text, [*_STORAGE, "per"], "to multiply, write '*'")
            raise error(word.span, f"'{word.text}' can't close the declaration of a state", advice)
        if name in self.states and name in self.frame.scope:
            advice = "declare it once; only conditions on param.ndim can give one name two forms"
            raise error(statement.name.span, f"state '{name}' is already declared", advice)
        if name in GIVEN or name in self.frame.scope or name in self.states:
            raise AlreadyReported
        squeezed = self._arguments("squeeze", statement.value)
        node = squeezed["x"] if squeezed else statement.value
        level, sides, first = self._first_value(node, f"initial_{name}")
        if squeezed and level not in SQUEEZABLE:
            found = "another shape" if level is Level.SHAPED else f"one per {level}"
            message = f"'squeeze' needs one value per row or per column, but this has {found}"
            raise error(statement.value.span, message, "leave out 'squeeze'")
        if not isinstance(first, Const):
            first = self.builder.bind(f"initial_{name}", first, statement.span)
            if any(each.var == self._stored_param for each in needed(list(self.builder.statements.values()), [first])):
                self._from_param[name] = node, self.builder.side
        words, guard = (
            frozenset(word.text for word in statement.words[: -1 if statement.condition else None]),
            self.builder.side.guard,
        )
        self.states[name] = State(
            name,
            level,
            first,
            guard,
            bool(squeezed),
            statement.comment,
            words,
            self._follows_mode,
            sides if level is Level.SHAPED else None,
        )
        self.frame.scope[name] = var = self.builder.assign(name, Load(name, level), statement.span, statement.comment)
        self.shapes.known[var] = sides

    def _first_value(self, node: tree.Expression, name: str) -> tuple[Level, Sides, Expr]:
        filling = self._arguments("zeros", node) or self._arguments("full", node)
        with self.reading_as(places.FIRST_VALUE):
            if filling:
                first, level, sides = filled(self, filling, name)
            else:
                first = self.real(node, name)
                level, sides = first.level, self.shapes.of(first, node.span)
        return join(level, Level.TENSOR), sides, first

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
        Level.NEURON: "mean(x, per=neuron)",
        Level.MATRIX: "mean(mean(x, axis=-1), axis=-2)",
        Level.ROW: "mean(x, axis=-1)",
        Level.COLUMN: "mean(x, axis=-2)",
    }[level]
    return f"reduce it, as in {reduction}, or declare the state with zeros(param)"

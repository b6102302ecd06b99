"""Elaborates the layers of a rule once for each rank, and merges the ranks that come out alike."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from optdsl.check import descent, effects, lazy, neurons
from optdsl.check.context import Context, Frame, Reached, Scope, Unset
from optdsl.check.formulas import rules_out
from optdsl.check.layers import Layer, in_order
from optdsl.check.outline import Rule
from optdsl.check.parts import Called
from optdsl.check.states import NewCall, StateElaborator
from optdsl.check.values import COMPARISONS, Value
from optdsl.check.views import declared_views, ranks_after
from optdsl.check.vocabulary import GIVEN, OWN_RANK, TENSORS
from optdsl.common.interface import IDLE
from optdsl.diagnostics import Log
from optdsl.diagnostics.source import Span
from optdsl.ir import (
    Assign,
    Binding,
    Const,
    Expr,
    Given,
    Level,
    Notice,
    State,
    Store,
    Var,
    Variant,
)
from optdsl.ir.sharing import SharedValues
from optdsl.syntax import tree

_Stores = tuple[Store, ...]
_Code = tuple[tuple[State, ...], tuple[Assign, ...], _Stores, _Stores, _Stores, tuple[Notice, ...]]


def variants_of(context: Context, rules_on_rank: Sequence[Rule], method: str | None = None) -> tuple[Variant, ...]:
    """Those of the update, or of a method."""
    ranks_of: dict[_Code, list[int]] = {}
    assigned: dict[str, Span] = {}
    records: dict[int, list[Binding]] = {}
    for_any_rank = None
    rank = 0
    while rank <= context.top_rank:  # Elaborating one rank can show that higher ones differ.
        if _can_be_seen(context, rules_on_rank, rank):
            if for_any_rank is None:
                elaborator, code = _elaborated(context, rank, method)
            if names := elaborator.in_lazy_rule:
                lazy.refuse_work_across_rows(context, _variant(code, [rank], context.top_rank), rank, names)
            for_any_rank = None if elaborator.depends_on_rank else code
            ranks_of.setdefault(code, []).append(rank)
            records[rank] = elaborator.builder.side.bindings
            assigned |= elaborator.last_assigned
        rank += 1
    variants = tuple(
        replace(
            _variant(code, [*ranks], context.top_rank),
            bindings={each: tuple(x for x in records[each] if x.kind != "branch") for each in ranks},
            branches={each: tuple(x for x in records[each] if x.kind == "branch") for each in ranks},
        )
        for code, ranks in ranks_of.items()
    )
    _check_shared_alike(variants, assigned, context.log)
    if context.has_views:
        neurons.refuse_beside_rows(variants, context.log)
    return variants


def _elaborated(context: Context, rank: int, method: str | None) -> tuple[_RankElaborator, _Code]:
    """States are declared first, but only the update shows which parts it calls, and with what shapes.

    So it starts again whenever it meets another, and a method takes over what the update has found.
    """
    reached: Reached = {}
    depends_on_rank = False
    if method and any(tree.contains(layer.optimizer.body, Called) for layer in context.outline.layers):
        if rank not in context.found_by_update:
            _elaborated(context, rank, None)
        found, depends_on_rank = context.found_by_update[rank]
        reached = dict(found)
    while True:
        with context.log.retracted_on(NewCall):
            elaborator = _RankElaborator(context, rank, method, reached)
            elaborator.depends_on_rank = depends_on_rank
            code = elaborator.run()
            if method is None:
                context.found_by_update[rank] = elaborator.reached, elaborator.depends_on_rank
            return elaborator, code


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


class _RankElaborator(StateElaborator):
    """Each layer has a scope of its own. `param` passes from one to the next."""

    def __init__(self, context: Context, rank: int, method: str | None, reached: Reached) -> None:
        super().__init__(context, rank, method, reached)
        self._layers = context.outline.layers
        self._scopes: dict[Layer, Scope] = {}
        self.in_lazy_rule: set[Var | str] = set()  # The variables and the declared names of the lazy layers.
        # While a wrapper takes the step: the lines that wait for its weights, and the results that it has passed over.
        self._waiting: list[tuple[Layer, tree.Block]] = []
        self._passed_over: set[Var] = set()
        self._calls: dict[Layer, tuple[Scope, tuple[Value | Unset, ...]]] = {}  # What each `Inner()` got and gave.
        self._passages: list[effects.Passage] = []

    def run(self) -> _Code:
        for layer in self._layers:
            self._scopes[layer] = {name: each for name, each in self.frame.scope.items() if name in layer.names}
        self.frame.scope = dict(self._tensors)
        for layer in self._layers:
            with self._inside(layer):
                self._declare(layer.optimizer.body)
        self.states = {name: self.states[name] for name in self._state_order if name in self.states}
        loaded = {name: value for scope in self._scopes.values() for name, value in scope.items()}
        for layer in self._layers[-1:] if self._method is None else in_order(self._layers, self._method):
            self._run_block(layer)
        for layer, scope in self._scopes.items():
            self.frame.scope |= {name: scope[name] for name in layer.names.difference(GIVEN) & scope.keys()}
        if self._is_wrapped_and_lazy(self.context.outline.lazy_layer):
            for state in (each for each in self.states.values() if each.name in self.in_lazy_rule):
                name, scope = state.name, self.frame.scope
                scope[name] = lazy.in_named_rows(self.builder, name, scope[name], loaded[name], state)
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
        rule = self._layers[0].optimizer.name.text
        notices = (x for each in self._passages for x in effects.notices_of(each, rule, body, self.states))
        return tuple(self.states.values()), body, tuple(stores), tuple(shared), tuple(terms), tuple(notices)

    def invoke(self, statement: tree.Invoke) -> None:
        if self._method is not None or not self._layer.is_inner(statement):
            return
        scope, inner = self.frame.scope, self._layers[: self._layers.index(self._layer)]
        passed: Scope = {name: scope[name] for name in TENSORS}
        if statement.names:
            self._calls[self._layer] = passed, self._take_step(statement, inner)
        elif inner:
            self._run_block(inner[-1])
            self._calls[self._layer] = passed, (scope["param"],)

    def _take_step(self, statement: tree.Invoke, inner: Sequence[Layer]) -> tuple[Expr, Expr]:
        """Elaborates `keep, move = Inner()`. A wrapper that is checked alone has no `inner`."""
        descent.refuse_shared_methods(self._layer, inner, statement.span, self.context.log)
        outer, self.taker = self.taker, self._layer.optimizer.name.text
        with self.within(Frame(self.frame.scope | descent.NO_STEP)):
            for layer in inner[-1:]:
                self._run_block(layer)
            self.taker, scope = outer, self.frame.scope
        if isinstance(result := scope["param"], Expr):
            self._passed_over |= self.moved_results(result)
        step = self.taken(scope, statement.span)
        line = tree.Unpack(statement.span, "", statement.names, tree.Call(statement.span, statement.name, ()))
        for name, value in zip(statement.names, step, strict=True):
            self._assign(name, line, value)
        return step

    def _fact(self, node: tree.Expression) -> Given:
        """A wrapper that reduces per neuron asks for the rank to learn whether there are any, so it gets the own."""
        fact, wrapper = super()._fact(node), self._layer.optimizer
        asks_for_own = fact.name == "ndim" and wrapper.inner and self.context.has_views
        return OWN_RANK if asks_for_own and neurons.are_reduced(wrapper.body, self.context.resolution) else fact

    def _order(self, operator: str, left: Expr, right: Expr, span: Span) -> Expr:
        """Settles a condition on the own rank, if it is the same for all that the views take to this one."""
        bound = self.builder.known(right if left == OWN_RANK else left)
        if OWN_RANK in (left, right) and isinstance(bound, Const):
            self._note_rank(bound.value, span)
            views, holds = declared_views(self.context), COMPARISONS[operator][1]
            ranks = (x for x in range(self.context.top_rank + 1) if self.rank in ranks_after(self.context, views, x))
            results = {holds(x, bound.value) if left == OWN_RANK else holds(bound.value, x) for x in ranks}
            if len(results) == 1:
                return Const(results.pop())
        return super()._order(operator, left, right, span)

    def _run_block(self, layer: Layer) -> None:
        if block := layer.update if self._method is None else layer.methods[self._method]:
            with self._inside(layer):
                scope, stored = self.frame.scope, dict(self.frame.scope)
                is_taken = descent.KEEP in scope
                now, later = descent.split_at_last_change(layer, block.body) if is_taken else (block.body, ())
                started = {state.name: self._start_from_passed(state) for state in self._states_to_start(layer)}
                self.block(now)
                if self._is_wrapped_and_lazy(layer):
                    for name in ("param", *(descent.NO_STEP if is_taken else ())):
                        scope[name] = lazy.in_named_rows(self.builder, name, scope[name], stored[name])
                self._note_passage(layer, stored, scope["param"])
                if is_taken:
                    self._waiting.append((layer, later))
                elif self._waiting:
                    self._finish_waiting()
                if self._method:  # It creates no state that it only reads.
                    scope |= {name: stored[name] for name, value in started.items() if scope[name] is value}

    def _is_wrapped_and_lazy(self, layer: Layer | None) -> bool:
        """Whether this is the lazy rule, inside wrappers that see every row. It then skips the absent ones."""
        return self._method is None and layer in self._layers[:-1] and layer is self.context.outline.lazy_layer

    def _note_passage(self, layer: Layer, given: Scope, result: Value | Unset) -> None:
        passed, gave = self._calls.get(layer, ({}, ()))
        inner = tuple(each for each in gave if isinstance(each, Expr))
        if inner and isinstance(param := given["param"], Expr) and isinstance(result, Expr):
            as_given = all(given[name] is value for name, value in passed.items())
            self._passages.append(effects.Passage(layer, param, as_given, inner, result))

    def _finish_waiting(self) -> None:
        """Runs the inner rules' last lines on the wrapper's weights, and refuses states that have recorded others."""
        states, declared = dict[str, Var](), self.context.outline.states | self.context.outline.shared
        for layer, lines in self._waiting:
            with self._inside(layer, ("param",)):
                self.block(lines)
                held = self.frame.scope.items()
                states |= {name: x for name, x in held if self.is_declared(name, declared) and isinstance(x, Var)}
        if isinstance(weights := self.frame.scope["param"], Var):
            body, wrapper = list(self.builder.statements.values()), self._layer.optimizer.name.text
            for name in descent.recorded_results(states, self._passed_over, weights, body, self.builder.terms):
                message = f"state '{name}' records new weights that {wrapper} goes on to replace"
                advice = "assign it below the last line or 'if' that changes 'param'"
                self.context.log.error(declared[name].name.span, message, advice)
        self._waiting = []

    def _states_to_start(self, layer: Layer) -> list[State]:
        """Those whose first values a wrapper has changed, by changing `param`. It runs last in `eval` and `idle`."""
        if self._method in ("eval", IDLE) or self.frame.scope["param"] is self._tensors["param"]:
            return []
        own = layer.names & self.frame.scope.keys()  # It lacks a name that another layer declares too.
        return [state for name, state in self.states.items() if name in own and name in self._from_param]

    @contextmanager
    def _inside(self, layer: Layer, passed: Collection[str] = (*TENSORS, *descent.NO_STEP)) -> Iterator[None]:
        outer, scope = (self.frame, self._layer, self.declared), self._scopes[layer]
        scope |= (given := {name: self.frame.scope[name] for name in passed if name in self.frame.scope})
        self.frame, self._layer, self.declared = Frame(scope), layer, layer.names
        earlier = len(self.builder.statements)
        try:
            yield
        finally:
            if self._method is None and any(each.is_lazy for each in self._layers[self._layers.index(layer) :]):
                self.in_lazy_rule |= {*layer.names, *list(self.builder.statements)[earlier:]}
            self.frame, self._layer, self.declared = outer
            self.frame.scope |= {name: scope[name] for name in given if name != "grad"}

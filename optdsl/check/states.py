"""Elaborates the declarations of states, with their guards and first values, and the stores at the end of a block."""

from __future__ import annotations

from optdsl.check import context as places
from optdsl.check import descent
from optdsl.check.builder import Side
from optdsl.check.builtins import filled
from optdsl.check.context import Context, Reached, Scope, Unset
from optdsl.check.parts import Around, Called, StandIn, declared_again
from optdsl.check.sharing import declared_scope
from optdsl.check.values import Value
from optdsl.check.vocabulary import GIVEN, TENSORS
from optdsl.common.interface import IDLE
from optdsl.diagnostics import AlreadyReported, did_you_mean, error
from optdsl.diagnostics.source import Span
from optdsl.ir import (
    SQUEEZABLE,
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
    Var,
    join,
    needed,
)
from optdsl.syntax import tree

_STORAGE = ("precise", "wide", "flat")
_REDUCED = {
    Level.TENSOR: "mean({})",
    Level.NEURON: "mean({}, per=neuron)",
    Level.MATRIX: "mean({}, axis=(-2, -1))",
    Level.ROW: "mean({}, axis=-1)",
    Level.COLUMN: "mean({}, axis=-2)",
}


class NewCall(Exception):
    """The update has reached a part whose states are not declared yet."""


class StateElaborator(descent.DescentElaborator):
    """`method` is None for the update. `reached` has the calls of parts that are known so far."""

    def __init__(self, context: Context, rank: int, method: str | None, reached: Reached) -> None:
        super().__init__(context, rank, {None: places.UPDATE, IDLE: places.IDLE}.get(method, places.METHOD))
        self._method, self._layer = method, context.outline.layers[0]
        self._tensors = {name: self.builder.assign(name, Load(name, Level.ELEMENT), None) for name in TENSORS}
        self.reached = reached
        self._declarers: dict[str, Called] = {}  # The call behind each state of a part.
        self._state_order: list[str] = []  # Of the states, which decides the random bits that each is rounded with.
        # The conditions that declarations have bound under each guard. The states of one call then share theirs.
        self._conditions_under: dict[Guard, dict[Expr, Var]] = {}
        self._stand_ins: dict[tree.Expression, tuple[Level, Sides]] = {}
        self._follows_mode = False
        # For each state whose first value is made from `param`: that expression, and the side that declares it.
        self._from_param: dict[str, tuple[tree.Expression, Side]] = {}
        for name, var in self._tensors.items():
            self.record("input", name, var, self._layer.optimizer.name.span)

    @property
    def rule_name(self) -> str:
        return self._layer.optimizer.name.text

    def reach(self, call: Called, arguments: Scope) -> None:
        if call not in self.reached:
            self.reached[call] = {name: self._shape_of(value, call.span) for name, value in arguments.items()}
            raise NewCall

    def absent_state(self, node: tree.Name) -> Exception:
        """A part's argument may be made from the part's own state, if that needs no argument and no condition."""
        for call in (each for each in self._layer.optimizer.body if isinstance(each, Called)):
            is_plain = not any(isinstance(each, Around | StandIn) for each in tree.walk(call))
            names = {each.name.text for each in tree.flatten(call.then) if isinstance(each, tree.State)}
            if is_plain and node.text in names and self.place is places.UPDATE:
                self.reach(call, {})
            if node.text in names and self.place in places.BLOCKS:
                message = f"state '{node.text}' does not exist here, for a parameter of rank {self.rank}"
                advice = "read it below the call that declares it, and under that call's conditions"
                return error(node.span, message, advice, (call.span, "that call is here"))
        return super().absent_state(node)

    def _shape_of(self, value: Value | Unset, span: Span) -> tuple[Level, Sides]:
        value = self.narrowed(value, span) if isinstance(value, Expr) else Const(0.0)
        return join(value.level, Level.TENSOR), self.shapes.of(value, span)

    def _value(self, node: tree.Expression, name: str | None) -> Value:
        match node:
            case tree.Subscript(owner=tree.Attribute(owner=StandIn())) if self.place is places.FIRST_VALUE:
                with self.reading_as(places.STATE_SHAPE):
                    return super()._value(node, name)
            case StandIn(argument=argument):
                if self.place is not places.STATE_SHAPE:
                    message = f"a first value can take only its shape from '{argument}', which the update computes"
                    raise error(node.span, message, "start from zeros, and assign the state under 'if is_new(name):'")
                level, sides = self._stand_ins[node]
                self.shapes.known[var := self.builder.variable(argument, level)] = sides
                return var
        return super()._value(node, name)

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
                self.record("assignment", state.name, started, node.span)
            self.merge(branch, {state.name: started}, {state.name: self.frame.scope[state.name]})
        builder.side.body += guarded.body
        builder.side.bindings += guarded.bindings
        return self.frame.scope[state.name]

    def _declare(self, block: tree.Block) -> None:
        for statement in block:
            with self.context.log.catching():
                if isinstance(statement, tree.State):
                    self._declare_state(statement)
                elif isinstance(statement, tree.Order):
                    self._state_order += (name.text for name in statement.names)
                elif isinstance(statement, Called):
                    self._declare_called(statement)
                elif isinstance(statement, tree.If) and tree.contains((statement,), tree.State):
                    self._declare_guarded(statement)
                continue
            for failed in tree.flatten((statement,)):
                if isinstance(failed, tree.State) and failed.name.text not in GIVEN:
                    self.states.pop(failed.name.text, None)
                    self.frame.scope[failed.name.text] = Unset()

    def _declare_called(self, call: Called) -> None:
        if call not in self.reached:
            return
        for name in (each.name.text for each in tree.flatten(call.then) if isinstance(each, tree.State)):
            if (first := self._declarers.setdefault(name, call)) is not call:
                raise declared_again(f"the state '{name}'", first.calls, call.calls)
        self._stand_ins |= {x: self.reached[call][x.argument] for x in tree.walk(call) if isinstance(x, StandIn)}
        self._declare(call.then)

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
        if test.level is not Level.GROUP and isinstance(statement, Around):
            self._declare(statement.then + statement.otherwise)
            return
        if test.level is not Level.GROUP:
            raise error(statement.test.span, "a state can't depend on this", places.STATE_GUARD.advice)
        if not isinstance(statement, Around):
            self.record("branch", "", test, statement.span, statement.test.span)
        decided = self.builder.decided(test)
        if decided is not None:
            self._declare(statement.then if decided else statement.otherwise)
            return
        branch = self.open(statement, test)
        for side in (branch.then, branch.otherwise):
            known = self._conditions_under.setdefault(side.guard, side.conditions)
            known |= {each: var for each, var in side.conditions.items() if each not in known}
            side.conditions = known
        with self.builder.inside(branch.then):
            self._declare(statement.then)
        with self.builder.inside(branch.otherwise):
            self._declare(statement.otherwise)
        self.builder.close(branch)

    def _declare_state(self, statement: tree.State) -> None:
        name = statement.name.text
        if statement.is_shared:
            self.frame.scope[name] = var = self.builder.assign(
                name, Shared(name, declared_scope(statement)), statement.span
            )
            self.record("input", name, var, statement.name.span, statement.span)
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
            if any(
                each.var == self._tensors["param"] for each in needed(list(self.builder.statements.values()), [first])
            ):
                self._from_param[name] = node, self.builder.side
        words, guard = (
            frozenset(word.text for word in statement.words[: -1 if statement.condition else None]),
            self.builder.side.guard,
        )
        self._state_order.append(name)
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
        self.record("input", name, var, statement.name.span, statement.span)

    def _first_value(self, node: tree.Expression, name: str) -> tuple[Level, Sides, Expr]:
        filling = self._arguments("zeros", node) or self._arguments("full", node)
        self.first_value = name
        with self.reading_as(places.FIRST_VALUE):
            if filling:
                first, level, sides = filled(self, filling, name)
            else:
                first = self.real(node, name)
                level, sides = first.level, self.shapes.of(first, node.span)
        self.first_value = ""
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
            model = _REDUCED.get(join(level, value.level), "{}").format("param")
            advice = f"reduce it, as in {_REDUCED[level].format('x')}, or declare the state with zeros({model})"
            raise error(self.widened[slot], message, advice)
        if value.level is not level:
            return Store(slot, self.builder.assign(slot, Broadcast(value, level), None, "", guard), guard)
        return Store(slot, self.builder.bind(slot, value, None), guard)

"""Warns of a value that no later line reads, and of a state that carries nothing from one step to the next."""

from collections.abc import Collection

from optdsl.check.names import assigned
from optdsl.check.vocabulary import TENSORS
from optdsl.diagnostics import Log
from optdsl.syntax import tree


def warn_of_lost_values(
    owner: tree.Optimizer | tree.Function, reads: Collection[str], options: Collection[str], log: Log
) -> None:
    """`owner` is as it was written. A name that is not among its `reads` has a warning of its own."""
    declarations = owner.body if isinstance(owner, tree.Optimizer) else owner.declarations
    declared = list(tree.flatten(declarations))
    stored = {each.name.text for each in declared if isinstance(each, tree.State | tree.Mode)}
    options = {*options, *(each.name.text for each in declared if isinstance(each, tree.Option))} - stored
    blocks = [each.body for each in declarations if isinstance(each, tree.Update | tree.Method)]
    flows = [_Flow(block, {"param", *stored}) for block in blocks]
    arguments: set[str] = set()
    if isinstance(owner, tree.Function):
        flows.append(_Flow(owner.body, stored))
        arguments = {each.text for each in owner.parameters}
    for flow in flows:
        for name, is_replaced in flow.lost.items():
            if name.text.isidentifier() and name.text[0] != "_" and (name.text in reads or name.text in flow.stored):
                advice = _advice(name.text, is_replaced, arguments, options)
                log.warn(name.span, f"this value of '{name.text}' is never used", advice)
    if isinstance(owner, tree.Optimizer):
        _warn_of_idle_states(declarations, flows, log)


def _advice(name: str, is_replaced: bool, arguments: Collection[str], options: Collection[str]) -> str:
    if is_replaced:
        return f"a later line assigns '{name}' without reading it; is a name misspelt, or an 'else' missing?"
    if name in arguments:
        return "the caller doesn't see a change to an argument: return the value, and assign it there"
    if name in options:
        return "an option's new value lasts only until this block ends: keep it in a 'state'"
    lasts = "'.grad' is never changed" if name == "grad" else "only a 'state' lasts until the next step"
    return f"move it above the line that should use it; {lasts}"


def _warn_of_idle_states(declarations: tree.Block, flows: list["_Flow"], log: Log) -> None:
    """A state that is made from `param` may be an average for the user, which the rule need not read."""
    reported = _names_in(tuple(each for each in declarations if isinstance(each, tree.Report)))
    lines = [each for flow in flows for each in tree.flatten(flow.block)]
    read_by = {each: _names_in(_value_of(each)) for each in lines}
    for state in (each for each in tree.flatten(declarations) if isinstance(each, tree.State) and not each.is_shared):
        name = state.name.text
        readers = [each for each in lines if name in read_by[each]]
        if name in reported or name.startswith("_") or not readers:
            continue
        if not any(name in flow.read_first for flow in flows):
            message = f"state '{name}' is always assigned before it is read, so its last step's value is never used"
            log.warn(state.name.span, message, "read it before you assign it; its first value belongs only here")
        elif isinstance(state.value, tree.Name) and state.value.text == "param":
            continue
        elif all(isinstance(x, tree.Assign) and x.name.text == name and "param" not in read_by[x] for x in readers):
            advice = f"use it, or remove it; if it is only there to be read from Python, call it '_{name}'"
            log.warn(state.name.span, f"state '{name}' is kept up to date, but never used", advice)


def _names_in(code: object) -> set[str]:
    return {each.text for each in tree.walk(code) if isinstance(each, tree.Name)}


class _Flow:
    """Reads a block from its end. `stored` are the names whose last values count.

    `read_first` has those that some path reads before it assigns them. `lost` has the target of each assignment whose
    value no path reads, and whether a later line assigns that name again.
    """

    def __init__(self, block: tree.Block, stored: set[str]) -> None:
        self.block, self.stored = block, stored
        self.lost: dict[tree.Name, bool] = {}
        self._assigned_later: set[str] = set()
        self._at_end: set[str] = set()
        self.read_first = self._live_before(block, self._at_end)
        self.lost, self._assigned_later, self._at_end = {}, set(), stored
        self._live_before(block, stored)

    def _live_before(self, block: tree.Block, live: set[str]) -> set[str]:
        for statement in reversed(block):
            match statement:
                case tree.If():
                    later, self._assigned_later = self._assigned_later, set(self._assigned_later)
                    otherwise = self._live_before(statement.otherwise, live)
                    later, self._assigned_later = self._assigned_later, later
                    live = self._live_before(statement.then, live) | otherwise | _names_in(statement.test)
                    self._assigned_later |= later
                case tree.For():  # Any line may be read by the next round, and there may be no round.
                    live = live | _names_in((statement.over, *(_value_of(x) for x in tree.flatten(statement.body))))
                    self._live_before(statement.body, live)
                case tree.Return():
                    live = self._at_end | _names_in(statement.value)
                case tree.Invoke():
                    live = live - {each.text for each in statement.names} | set(TENSORS)
                case _:
                    targets = assigned((statement,))
                    if len(targets) == 1 and (name := targets[0]).text not in live:
                        self.lost[name] = name.text in self._assigned_later
                    self._assigned_later.update(each.text for each in targets)
                    live = live - {each.text for each in targets} | _names_in(_value_of(statement))
        return live


def _value_of(statement: tree.Statement) -> object:
    """The expression that a statement reads, without the blocks below it."""
    match statement:
        case tree.If() | tree.Require():
            return statement.test
        case tree.For():
            return statement.over
    return getattr(statement, "value", ())

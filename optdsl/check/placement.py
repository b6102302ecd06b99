"""Which statements may stand in which blocks. Later steps pass over those that are out of place."""

from optdsl.check.advice import for_unused_value
from optdsl.diagnostics import Log
from optdsl.syntax import tree

_Kinds = tuple[type[tree.Statement], ...]

_IN_FILE: _Kinds = (tree.Import, tree.Function, tree.Optimizer)
_IN_GUARD: _Kinds = (tree.View, tree.State, tree.Require, tree.Alias, tree.Default, tree.Accept, tree.Use, tree.If)
_IN_OPTIMIZER: _Kinds = (
    *_IN_GUARD,
    tree.Condition,
    tree.Order,
    tree.Option,
    tree.Pin,
    tree.Formerly,
    tree.Mode,
    tree.Report,
    tree.Replaces,
    tree.Prefer,
    tree.Probe,
    tree.Update,
    tree.Method,
)
# These speak for a whole optimizer, so no function can declare them.
_OF_THE_WHOLE: _Kinds = (tree.Order, tree.Accept, tree.Replaces, tree.Probe, tree.Update)
_IN_DERIVED: _Kinds = (tree.Option, tree.Pin, tree.Require, tree.Replaces, tree.Prefer)
_IN_UPDATE: _Kinds = (tree.Assign, tree.Unpack, tree.If)
_IN_BLOCK: _Kinds = (*_IN_UPDATE, tree.Require, tree.Invoke)
_IN_FUNCTION: _Kinds = (*_IN_UPDATE, tree.For, tree.Return)

_AT_TOP = "move it to the top level of the file"
_DECLARED = "move it directly under 'optimizer Name:'"
_OPENS = "move it to the start of the function"
_HOMES: dict[type[tree.Statement], tuple[str, str]] = {
    tree.Import: ("an import", _AT_TOP),
    tree.Function: ("a function", _AT_TOP),
    tree.Optimizer: ("an optimizer", _AT_TOP),
    tree.Option: ("'option'", _DECLARED),
    tree.Require: ("'require'", _DECLARED),
    tree.State: ("'state'", _DECLARED),
    tree.Order: ("a state without a first value", _DECLARED),
    tree.View: ("'view'", _DECLARED),
    tree.Report: ("'report'", _DECLARED),
    tree.Accept: ("'accept'", _DECLARED),
    tree.Update: ("'update'", _DECLARED),
    tree.Method: ("a method", _DECLARED),
    tree.Mode: ("'mode'", _DECLARED),
    tree.Prefer: ("'prefer'", _DECLARED),
    tree.Probe: ("'probe'", _DECLARED),
    tree.Invoke: ("a call on a line of its own", "it stands directly under 'update:', under no condition"),
    tree.Use: ("a call on a line of its own", _DECLARED),
    tree.Condition: ("an assignment", _DECLARED),
    tree.Pin: ("'pin'", _DECLARED),
    tree.Default: ("'default'", _DECLARED),
    tree.Formerly: ("'formerly'", _DECLARED),
    tree.Assign: ("an assignment", "move it under 'update:', or declare an 'option' or a 'state'"),
    tree.Unpack: ("an assignment", "move it under 'update:'"),
    tree.Alias: ("'alias'", _DECLARED),
    tree.Replaces: ("'replaces'", _DECLARED),
    tree.If: ("'if'", "it belongs in an optimizer or a function"),
    tree.For: ("a loop", "the update runs once for each parameter; to iterate on a matrix, put the loop in a 'def'"),
    tree.Return: ("'return'", "only a function returns; an update assigns to 'param'"),
}


def check_placement(file: tree.Block, log: Log) -> None:
    imported = {name.text for each in file if isinstance(each, tree.Import) for name in each.aliases}

    def check(block: tree.Block, allowed: _Kinds, place: str) -> None:
        for statement in block:
            match statement:
                case tree.Bare():
                    log.error(statement.span, *for_unused_value(statement.value))
                case _ if not isinstance(statement, allowed):
                    what, advice = _HOMES[type(statement)]
                    if isinstance(statement, tree.Invoke) and statement.names:
                        what = "the call of the inner rule"
                    if isinstance(statement, tree.Function) and "self" in (x.text for x in statement.parameters):
                        advice = "declare an 'option' for each argument, and write the step under 'update:'"
                    elif isinstance(statement, tree.Assign) and allowed is _IN_FILE:
                        advice = "move it into the function or the update that uses it, or declare an 'option'"
                    if allowed is _IN_DERIVED:
                        advice = "a derived optimizer can only set defaults, pin options and add requirements"
                        advice += "; to add to a rule's update, write a wrapper" * isinstance(statement, tree.Update)
                    elif allowed is _IN_FUNCTION and advice is _DECLARED and not isinstance(statement, _OF_THE_WHOLE):
                        log.error(statement.span, f"{what} can't follow a function's code", _OPENS)
                        continue
                    log.error(statement.span, f"{what} can't be {place}", advice)
                case tree.Function():
                    for each in (x for x in tree.flatten(statement.declarations) if isinstance(x, _OF_THE_WHOLE)):
                        log.error(each.span, f"{_HOMES[type(each)][0]} can't be in a function", _DECLARED)
                    check(statement.declarations, _IN_OPTIMIZER, "among the declarations")
                    check(statement.body, _IN_FUNCTION, "in a function")
                case tree.For():
                    check(statement.body, _IN_FUNCTION, "in a function")
                case tree.Optimizer(base=base) if base is None or base.text not in imported:
                    check(statement.body, _IN_OPTIMIZER, "among the declarations")
                case tree.Optimizer():
                    check(statement.body, _IN_DERIVED, "in a derived optimizer")
                case tree.Update() | tree.Method():
                    check(
                        statement.body,
                        _IN_BLOCK,
                        "in the update" if isinstance(statement, tree.Update) else "in a method",
                    )
                case tree.If() if allowed is _IN_BLOCK:
                    check(statement.then + statement.otherwise, _IN_UPDATE, f"under an 'if' {place}")
                case tree.If() if allowed is _IN_OPTIMIZER:
                    check(statement.then + statement.otherwise, _IN_GUARD, "under an 'if' among declarations")
                case tree.If():
                    check(statement.then + statement.otherwise, allowed, place)

    check(file, _IN_FILE, "at the top level of a file")

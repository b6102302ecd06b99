"""Sorts an optimizer's declarations, and applies a derived optimizer's changes to those of its base."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from optdsl.check import options
from optdsl.check.modules import Module
from optdsl.check.vocabulary import PROVIDED, check_declarable
from optdsl.diagnostics import AlreadyReported, Log, did_you_mean, error
from optdsl.diagnostics.source import Span
from optdsl.ir import Option, Peer
from optdsl.syntax import tree

# The constructor and the parameter groups of every torch optimizer already use these.
_TAKEN_BY_TORCH = ("self", "params", "param_names", "initial_lr")
# The generated constructor calls `super`, and the runtime keeps the rank among the options.
_TAKEN_BESIDE_OPTIONS = ("super", "ndim")
# A generated package has modules of these names beside its class.
_TAKEN_BESIDE_THE_CLASS = ("super", "optimizer", "rule", "single", "general", "sharded", "routines", "triton_kernels")


@dataclass(frozen=True)
class Rule:
    """A `require`, with the `if`s around it folded into its test."""

    test: tree.Expression
    text: str
    span: Span
    binds_groups: bool = True


@dataclass
class Outline:
    """`lineage` has the optimizer that holds the update first, and the spec's own last.

    `option_names` has every declared option and member, even one that a fault keeps out of `options`.
    """

    lineage: list[tuple[tree.Optimizer, Module]]
    options: dict[str, Option] = field(default_factory=dict)
    option_names: dict[str, tree.Name] = field(default_factory=dict)
    states: dict[str, tree.State] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    reports: dict[str, tree.Report] = field(default_factory=dict)
    update: tree.Update | None = None
    sparse: tree.Accept | None = None
    # Each with a rule that holds where the alias does not apply.
    aliases: dict[tree.Alias, Rule] = field(default_factory=dict)
    peer: Peer | None = None

    @property
    def declarations(self) -> tree.Block:
        return self.lineage[0][0].body


def outline_of(optimizer: tree.Optimizer, module: Module, log: Log) -> Outline:
    with log.catching():
        check_declarable(optimizer.name)
        _check_not_generated(optimizer.name, _TAKEN_BESIDE_THE_CLASS)
    outline = Outline(_lineage(optimizer, module))
    (root, _), *derived = outline.lineage
    for statement in root.body:
        with log.catching():
            _declare(outline, statement)
    for statement in tree.flatten(root.body):
        if isinstance(statement, tree.State):
            outline.states.setdefault(statement.name.text, statement)
            with log.catching():
                _check_new_name(outline, statement.name)
    if outline.update is None:
        log.error(root.name.span, f"'{root.name.text}' has no update", "add 'update:' and the rule below it")
    for each, _ in derived:
        changed: set[str] = set()
        for statement in each.body:
            if isinstance(statement, tree.Option | tree.Pin):
                with log.catching():
                    _change(outline, statement, changed)
    for ancestor, _ in outline.lineage:
        for statement, around in _guarded(ancestor.body):
            with log.catching():
                _add_rule(outline, statement, around)
    for statement in optimizer.body:
        if isinstance(statement, tree.Replaces):
            with log.catching():
                outline.peer = _peer(statement, is_second=outline.peer is not None)
    return outline


def _lineage(optimizer: tree.Optimizer, module: Module) -> list[tuple[tree.Optimizer, Module]]:
    if optimizer.base is None:
        return [(optimizer, module)]
    name = optimizer.base.text
    base, home = module.definition(name), module.homes.get(name, module)
    if home is None:
        raise AlreadyReported
    if not isinstance(base, tree.Optimizer) or base is optimizer:
        advice = f"to start from another spec, add 'from {name.lower()} import {name}'; else leave out the base"
        raise error(optimizer.base.span, f"'{name}' is not an imported optimizer", advice)
    return [*_lineage(base, home), (optimizer, module)]


def _declare(outline: Outline, statement: tree.Statement) -> None:
    match statement:
        case tree.Option():
            _declare_option(outline, statement)
        case tree.Report(name=name):
            if name.text in outline.reports:
                raise error(name.span, f"'{name.text}' is already reported", "use another name")
            outline.reports[name.text] = statement
            check_declarable(name)
        case tree.Accept(what=what):
            if what.text != "sparse":
                raise error(what.span, f"a spec can't accept '{what.text}'", "there is only 'accept sparse'")
            outline.sparse = statement
        case tree.Update():
            if outline.update:
                raise error(statement.span, "an optimizer has one update", "join this to the one above")
            outline.update = statement


def _declare_option(outline: Outline, statement: tree.Option) -> None:
    members = [member.name for member in statement.members] if statement.is_tuple else []
    for name in (statement.name, *members):
        outline.option_names.setdefault(name.text, name)
    for name in (statement.name, *members):
        _check_new_name(outline, name)
        _check_not_generated(name, _TAKEN_BESIDE_OPTIONS)
    if statement.name.text in _TAKEN_BY_TORCH:
        raise error(statement.name.span, f"torch's optimizers already use '{statement.name.text}'", "rename it")
    outline.options[statement.name.text] = options.declare(statement)


def _check_not_generated(name: tree.Name, taken: tuple[str, ...]) -> None:
    if name.text in taken:
        raise error(name.span, f"the generated code already uses '{name.text}'", "rename it")


def _check_new_name(outline: Outline, name: tree.Name) -> None:
    check_declarable(name)
    earlier = outline.option_names.get(name.text, name)
    if earlier is not name:
        message = f"'{name.text}' is already an option, on line {earlier.span.line}"
        raise error(name.span, message, "use another name")


def _change(outline: Outline, statement: tree.Option | tree.Pin, changed: set[str]) -> None:
    name = statement.name
    option = outline.options.get(name.text)
    if option is None:
        advice = did_you_mean(name.text, outline.options, "a derived optimizer can only change the options of its base")
        raise error(name.span, f"the base has no option '{name.text}'", advice)
    if name.text in changed:
        raise error(name.span, f"this optimizer already sets '{name.text}'", "remove one of the two")
    if option.pinned:
        raise error(name.span, f"the base pins '{name.text}'", "start from the optimizer that leaves it free")
    if isinstance(statement, tree.Option) and statement.members:
        raise error(name.span, "a derived optimizer can't change an option's type", f"write 'option {name.text} = ...'")
    changed.add(name.text)
    outline.options[name.text] = replace(
        option,
        default=options.default_of(statement, option.fields, option.is_tuple),
        pinned=isinstance(statement, tree.Pin),
        doc=statement.comment or option.doc,
    )


def _peer(statement: tree.Replaces, is_second: bool) -> Peer:
    if is_second:
        raise error(statement.span, "an optimizer replaces one class", "remove one of the two")
    call = statement.value if isinstance(statement.value, tree.Call) else None
    positional = [each.text if isinstance(each, tree.Name) else "" for _, each in call.arguments] if call else []
    if not set(positional) <= set(PROVIDED) or len(set(positional)) < len(positional):
        advice = "list those that torch's class takes by position, each once: replaces torch.optim.Adagrad(foreach)"
        raise error(statement.value.span, "only arguments that every optimizer has can stand here", advice)
    match call.callee if call else statement.value:
        case tree.Attribute(owner=tree.Attribute(owner=tree.Name(text="torch"), name=tree.Name(text="optim"))) as path:
            return Peer(path.name.text, tuple(positional))
    raise error(statement.value.span, "a spec can replace only a class of torch", "write 'replaces torch.optim.Name'")


_Around = tuple[tuple[tree.If, bool], ...]


def _guarded(block: tree.Block, around: _Around = ()) -> Iterator[tuple[tree.Require | tree.Alias, _Around]]:
    for statement in block:
        if isinstance(statement, tree.If):
            yield from _guarded(statement.then, (*around, (statement, True)))
            yield from _guarded(statement.otherwise, (*around, (statement, False)))
        elif isinstance(statement, tree.Require | tree.Alias):
            yield statement, around


def _add_rule(outline: Outline, statement: tree.Require | tree.Alias, around: _Around) -> None:
    if isinstance(statement, tree.Require):
        rule = _under(around, Rule(statement.test, statement.text, statement.test.span, statement.binds_groups))
        outline.rules.append(rule)
    elif isinstance(statement.value, tree.Name) and statement.value.text in outline.options:
        outline.aliases[statement] = _under(around, Rule(tree.Literal(statement.span, False), "", statement.span))
    else:
        raise error(statement.value.span, "an alias stands for an option", "write 'alias key = option'")


def _under(around: _Around, rule: Rule) -> Rule:
    test = rule.test
    for branch, holds in reversed(around):
        span = branch.test.span
        test = tree.Binary(span, tree.Unary(span, "not", branch.test) if holds else branch.test, "or", test, span)
    conditions = [branch.text if holds else f"not ({branch.text})" for branch, holds in around]
    return replace(rule, test=test, text=", when ".join([rule.text, *conditions]))

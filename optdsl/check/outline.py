"""Sorts an optimizer's declarations, and applies a derived optimizer's changes to those of its base."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from optdsl.check import options
from optdsl.check.advice import to_import
from optdsl.check.layers import Layer
from optdsl.check.modules import Module
from optdsl.check.parts import members_of
from optdsl.check.vocabulary import check_declarable
from optdsl.common.settings import SETTINGS, settings_beside
from optdsl.diagnostics import AlreadyReported, Log, did_you_mean, error
from optdsl.diagnostics.source import Span
from optdsl.ir import Option, Peer, Settings
from optdsl.syntax import tree

# The constructor and the parameter groups of every torch optimizer already use these.
_TAKEN_BY_TORCH = ("self", "params", "param_names", "initial_lr")
# The generated constructor calls `super`, and the runtime keeps the rank among the options.
_TAKEN_BESIDE_OPTIONS = ("super", "ndim")
# A generated package has modules of these names beside its class.
_TAKEN_BESIDE_THE_CLASS = (
    "super",
    "optimizer",
    "rule",
    "single",
    "foreach",
    "general",
    "sharded",
    "routines",
    "triton_kernels",
)


@dataclass(frozen=True)
class Rule:
    """A `require`, with the `if`s around it folded into its test."""

    test: tree.Expression
    text: str
    span: Span
    binds_groups: bool = True
    advice: str = ""
    before_views: bool = False


class Ancestor(NamedTuple):
    """An optimizer that the spec is made of, and the options, modes and states that it can name."""

    optimizer: tree.Optimizer
    module: Module
    names: Collection[str]


@dataclass
class Outline:
    """`lineage` and `layers` have the innermost rule first, and the spec's own optimizer last.

    `option_names` has every declared option, member and mode, even one that a fault keeps out of `options`.
    """

    lineage: list[Ancestor] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    options: dict[str, Option] = field(default_factory=dict)
    option_names: dict[str, tree.Name] = field(default_factory=dict)
    states: dict[str, tree.State] = field(default_factory=dict)
    shared: dict[str, tree.State] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    reports: dict[str, tree.Report] = field(default_factory=dict)
    # Each of these has a rule that holds where it does not apply.
    aliases: dict[tree.Alias, Rule] = field(default_factory=dict)
    defaults: dict[tree.Default, Rule] = field(default_factory=dict)
    partitions: Rule | None = None
    formerly: list[Settings] = field(default_factory=list)
    probe: list[str] = field(default_factory=list)
    peer: Peer | None = None
    prefers_exact_weights: bool = False

    @property
    def modes(self) -> set[str]:
        return {name for name, option in self.options.items() if option.is_mode}

    def kind_of(self, name: str) -> str | None:
        """The word for what a name is declared as, if it is."""
        is_state = name in self.states or name in self.shared
        return (
            "state" if is_state else "mode" if name in self.modes else "option" if name in self.option_names else None
        )

    @property
    def lazy_layer(self) -> Layer | None:
        """The outermost layer that is lazy, which makes all those inside it so too."""
        return next((each for each in reversed(self.layers) if each.is_lazy), None)


def outline_of(optimizer: tree.Optimizer, module: Module, log: Log) -> Outline:
    with log.catching():
        check_declarable(optimizer.name)
        _check_not_generated(optimizer.name, _TAKEN_BESIDE_THE_CLASS)
    outline = Outline()
    _add(outline, optimizer, module, log)
    for statement in optimizer.body:
        if isinstance(statement, tree.Replaces):
            with log.catching():
                outline.peer = _peer(statement, is_second=outline.peer is not None)
    return outline


def _add(outline: Outline, optimizer: tree.Optimizer, module: Module, log: Log) -> None:
    if optimizer.base is None:
        names = _add_layer(outline, optimizer, module, log).names
    elif optimizer.inner:
        advice = "write its update, and call the inner rule there"
        raise error(optimizer.base.span, "a wrapper can't be derived from another optimizer", advice)
    else:
        _add_base(outline, optimizer.base, module, log)
        names, changed = {name for layer in outline.layers for name in layer.names}, set[str]()
        for statement in optimizer.body:
            if isinstance(statement, tree.Option | tree.Pin):
                with log.catching():
                    _change(outline, statement, changed)
    outline.lineage.append(Ancestor(optimizer, module, names))
    for what in (each.what for each in optimizer.body if isinstance(each, tree.Prefer)):
        if what.text != "exact_weights":
            log.error(what.span, f"a spec can't prefer '{what.text}'", "it can prefer 'exact_weights'")
        outline.prefers_exact_weights = True
    statements = list(tree.flatten(optimizer.body))
    first_view = next((at for at, each in enumerate(statements) if isinstance(each, tree.View)), 0)
    for statement, around in _guarded(optimizer.body):
        with log.catching():
            _add_rule(outline, statement, around, before_views=statement in statements[:first_view])


def _add_base(outline: Outline, base: tree.Base, module: Module, log: Log) -> None:
    name = base.text
    optimizer, home = module.definition(name), module.homes.get(name, module)
    if home is None:
        raise AlreadyReported
    if not isinstance(optimizer, tree.Optimizer) or home is module:
        advice = f"to start from another spec, add 'from {name.lower()} import {name}'; else leave out the base"
        if optimizer is None:
            advice = to_import(name) or advice
        if name in ("Optimizer", "Inner"):
            advice = "for a wrapper, write [Inner]" if name == "Inner" else "leave it out: every optimizer is one"
        raise error(base.span, f"'{name}' is not an imported optimizer", advice)
    if optimizer.inner and not base.inner:
        raise error(base.span, f"'{name}' is a wrapper", f"say what it wraps, as in {name}[AdamW]")
    if base.inner and not optimizer.inner:
        advice = f"the wrapper comes first, as in {base.inner.text}[{name}], and is declared with [Inner]"
        raise error(base.span, f"'{name}' is not a wrapper", advice)
    if base.inner:
        _add_base(outline, base.inner, module, log)
    if any(optimizer is layer.optimizer for layer in outline.layers):
        advice = "apply it once, since its options and states would have one name twice"
        raise error(
            base.span, f"'{name}' already wraps this rule", advice, (optimizer.name.span, "it is declared here")
        )
    _add(outline, optimizer, home, log)


def _add_layer(outline: Outline, optimizer: tree.Optimizer, module: Module, log: Log) -> Layer:
    outline.layers.append(layer := Layer(optimizer, module.added_by))
    for statement in optimizer.body:
        with log.catching():
            _declare(outline, layer, statement)
    for statement in tree.flatten(optimizer.body):
        with log.catching():
            if isinstance(statement, tree.State):
                _declare_state(outline, layer, statement)
            elif isinstance(statement, tree.Probe):
                outline.probe.insert(0, layer.method_named(statement.method))
            elif isinstance(statement, tree.Formerly):
                outline.formerly.append(_former_values(outline, layer, statement))
    if layer.update is None:
        log.error(optimizer.name.span, f"'{optimizer.name.text}' has no update", "add 'update:' and the rule below it")
    layer.check_blocks(log)
    return layer


def _declare(outline: Outline, layer: Layer, statement: tree.Statement) -> None:
    match statement:
        case tree.Option() | tree.Mode() | tree.Pin():
            _declare_option(outline, layer, statement)
        case tree.Report(name=name):
            if name.text in outline.reports:
                note = outline.reports[name.text].name.span, "it is also reported here"
                raise error(name.span, f"'{name.text}' is already reported", "use another name", note)
            outline.reports[name.text] = statement
            check_declarable(name)
        case tree.Accept(what=what):
            layer.accepts_sparse |= what.text == "sparse"
            layer.is_lazy |= what.text == "lazy"
            if layer.accepts_sparse and layer.is_lazy:
                advice = "keep one: 'sparse' gives the dense gradient's result, and 'lazy' skips the absent rows"
                raise error(statement.span, "a rule can't accept both 'sparse' and 'lazy'", advice)
        case tree.Update():
            if layer.update:
                raise error(statement.span, "an optimizer has one update", "join this to the one above")
            layer.update = statement
        case tree.Method():
            layer.add_method(statement)


def _declare_state(outline: Outline, layer: Layer, statement: tree.State) -> None:
    name = statement.name
    _claim(outline, layer, name)
    if (
        statement.is_shared and (name.text in outline.shared or name.text in outline.states)
    ) or name.text in outline.shared:
        raise error(name.span, f"state '{name.text}' is already declared", "use another name")
    (outline.shared if statement.is_shared else outline.states).setdefault(name.text, statement)
    _check_new_name(outline, name, is_key=statement.is_shared)
    if statement.is_shared:
        _check_key(name)
        if statement not in layer.optimizer.body:
            raise error(name.span, "a shared state can't be under an 'if'", "it is one number, so always declare it")


def _claim(outline: Outline, layer: Layer, name: tree.Name) -> None:
    layer.names.add(name.text)
    for other in outline.layers[:-1]:
        if name.text in other.names:
            message = f"both {other.optimizer.name.text} and {layer.optimizer.name.text} declare '{name.text}'"
            call = layer.added_by.get(name.text)
            remedy = "import this function 'as' a prefix" if call else "rename one"
            advice = f"a wrapper and its inner rule need different names: {remedy}"
            state = outline.states.get(name.text) or outline.shared.get(name.text)
            first = state.name if state else outline.option_names[name.text]
            note = other.added_by.get(name.text, first.span), "it is also declared here"
            raise error(call or name.span, message, advice, note)


def _check_key(name: tree.Name) -> None:
    if name.text in _TAKEN_BY_TORCH:
        raise error(name.span, f"torch's optimizers already use '{name.text}'", "rename it")


def _declare_option(outline: Outline, layer: Layer, statement: tree.Option | tree.Mode | tree.Pin) -> None:
    members = statement.members if isinstance(statement, tree.Option) and statement.is_tuple else ()
    names = [statement.name, *(each.name for each in members)]
    for name in names:
        outline.option_names.setdefault(name.text, name)
        layer.names.add(name.text)
    for name in names:
        _claim(outline, layer, name)
        _check_new_name(outline, name, is_key=name is statement.name)
        _check_not_generated(name, _TAKEN_BESIDE_OPTIONS)
    _check_key(statement.name)
    match statement:
        case tree.Mode():
            option = options.declare_mode(statement)
        case tree.Pin():
            option = options.declare_pinned(statement)
        case tree.Option():
            option = options.declare(statement)
    outline.options[option.name] = option


def _option_named(outline: Outline, name: tree.Name, visible: Collection[str]) -> Option:
    known = {each: option for each, option in outline.options.items() if each in visible and not option.is_mode}
    if name.text not in known:
        raise error(name.span, f"'{name.text}' is not an option", did_you_mean(name.text, known, "declare it as one"))
    return known[name.text]


def _former_values(outline: Outline, layer: Layer, statement: tree.Formerly) -> Settings:
    names, value = statement.names, statement.value
    values = value.items if isinstance(value, tree.Tuple) and len(names) > 1 else (value,)
    if len(values) != len(names):
        message = f"there are {len(names)} on the left of '=', and {len(values)} on the right"
        raise error(value.span, message, "give each name one value")
    named = (_option_named(outline, name, layer.names) for name in names)
    return tuple((option.name, options.literal_for(option, each)) for option, each in zip(named, values, strict=True))


def _check_not_generated(name: tree.Name, taken: tuple[str, ...]) -> None:
    if name.text in taken:
        raise error(name.span, f"the generated code already uses '{name.text}'", "rename it")


def _check_new_name(outline: Outline, name: tree.Name, is_key: bool) -> None:
    check_declarable(name, is_key)
    earlier = outline.option_names.get(name.text, name)
    if earlier is not name:
        message = f"'{name.text}' is already an option, on line {earlier.span.line}"
        raise error(name.span, message, "use another name")


def _change(outline: Outline, statement: tree.Option | tree.Pin, changed: set[str]) -> None:
    # An alias that always applies is another name for its option.
    aliases = {each.name.text: each.value for each, elsewhere in outline.aliases.items() if not elsewhere.text}
    name = statement.name
    if name.text not in outline.options and isinstance(meant := aliases.get(name.text), tree.Name):
        name = replace(name, text=meant.text)
    option = outline.options.get(name.text)
    # A name that is close to an option's is more likely a slip than a new key.
    if option is None and isinstance(statement, tree.Pin) and not did_you_mean(name.text, outline.options, ""):
        if name.text in outline.states or name.text in outline.shared:
            raise error(name.span, f"'{name.text}' is a state of the base", "only an option can be pinned")
        _declare_option(outline, outline.layers[-1], statement)
        changed.add(name.text)
        return
    if whole := next((x for x in outline.options.values() if option is None and name.text in members_of(x)), None):
        advice = f"set the whole tuple: {whole.name} = ({', '.join(members_of(whole))})"
        raise error(name.span, f"'{name.text}' is a member of '{whole.name}'", advice)
    if option is None or option.is_mode:
        advice = did_you_mean(
            name.text,
            outline.options.keys() - outline.modes,
            "a derived optimizer can only change the options of its base",
        )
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
        default=options.default_of(statement, option),
        pinned=isinstance(statement, tree.Pin),
        doc=statement.comment or option.doc,
    )


def _peer(statement: tree.Replaces, is_second: bool) -> Peer:
    if is_second:
        raise error(statement.span, "an optimizer replaces one class", "remove one of the two")
    call = statement.value if isinstance(statement.value, tree.Call) else None
    positional = [each.text if isinstance(each, tree.Name) else "" for _, each in call.arguments] if call else []
    if not set(positional) <= SETTINGS.keys() or len(set(positional)) < len(positional):
        advice = "list those that torch's class takes by position, each once: replaces torch.optim.Adagrad(foreach)"
        raise error(statement.value.span, "only arguments that every optimizer has can stand here", advice)
    match call.callee if call else statement.value:
        case tree.Attribute(owner=tree.Attribute(owner=tree.Name(text="torch"), name=tree.Name(text="optim"))) as path:
            return Peer(path.name.text, tuple(positional))
    raise error(statement.value.span, "a spec can replace only a class of torch", "write 'replaces torch.optim.Name'")


_Around = tuple[tuple[tree.If, bool], ...]
_Guarded = tree.Require | tree.Alias | tree.Default | tree.Accept


def _guarded(block: tree.Block, around: _Around = ()) -> Iterator[tuple[_Guarded, _Around]]:
    for statement in block:
        if isinstance(statement, tree.If):
            yield from _guarded(statement.then, (*around, (statement, True)))
            yield from _guarded(statement.otherwise, (*around, (statement, False)))
        elif isinstance(statement, _Guarded):
            yield statement, around


def rule_of(statement: tree.Require) -> Rule:
    return Rule(statement.test, statement.text, statement.test.span, statement.binds_groups, statement.advice)


def _add_rule(outline: Outline, statement: _Guarded, around: _Around, before_views: bool) -> None:
    elsewhere = _under(around, Rule(tree.Literal(statement.span, False), "", statement.span))
    match statement:
        case tree.Require():
            outline.rules.append(replace(_under(around, rule_of(statement)), before_views=before_views))
        case tree.Accept(what=tree.Name(text="partitions")):
            outline.partitions = elsewhere
        case tree.Accept(what=what) if what.text not in ("sparse", "lazy"):
            advice = "it can accept 'sparse', 'lazy' or 'partitions'"
            raise error(what.span, f"a spec can't accept '{what.text}'", advice)
        case tree.Accept(what=what) if around:
            raise error(statement.span, f"'accept {what.text}' can't be under an 'if'", "move it out")
        case tree.Default(name=name):
            target = _option_named(outline, name, outline.lineage[-1].names)
            if target.is_tuple or target.fields[0].kind == "table":
                raise error(
                    name.span, f"'{name.text}' is not a number, a bool or a choice", "'default' gives only those"
                )
            outline.defaults[statement] = elsewhere
        case tree.Alias(name=name) if name.text in _settings_in_groups(outline):
            raise error(
                name.span, f"'{name.text}' is a setting, which an alias can't hide", "give the option this name"
            )
        case tree.Alias(value=tree.Name(text=option)) if option in outline.options:
            outline.aliases[statement] = elsewhere
        case tree.Alias():
            raise error(statement.value.span, "an alias stands for an option", "write 'alias key = option'")


def _settings_in_groups(outline: Outline) -> list[str]:
    return [each.name for each in settings_beside({*outline.options, *outline.shared}) if each.kept != "argument"]


def _under(around: _Around, rule: Rule) -> Rule:
    test = rule.test
    for branch, holds in reversed(around):
        span = branch.test.span
        test = tree.Binary(span, tree.Unary(span, "not", branch.test) if holds else branch.test, "or", test, span)
    conditions = [branch.text if holds else f"not ({branch.text})" for branch, holds in around]
    return replace(rule, test=test, text=", when ".join([rule.text, *conditions]))

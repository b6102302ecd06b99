"""Elaborates requirements and reports, which are computed on the host and serve every rank."""

from collections.abc import Sequence

from optdsl.check.context import ALIAS, CHECK, DEFAULT, REPORT, REQUIREMENT, SHARED_FIRST_VALUE, Context, Place
from optdsl.check.outline import Rule, rule_of
from optdsl.check.sharing import declared_scope
from optdsl.check.statements import Elaborator
from optdsl.check.values import negation
from optdsl.diagnostics import error, listing
from optdsl.ir import (
    Alias,
    Const,
    Default,
    Expr,
    Formula,
    Given,
    Level,
    Load,
    Option,
    OptionIs,
    OptionValue,
    Report,
    Requirement,
    Shared,
    SharedState,
    State,
    Variant,
    needed,
    variables,
    walk,
)
from optdsl.syntax import tree


def requirements_of(context: Context) -> dict[Rule, Requirement]:
    """Leaves out the rules that always hold, as those on a pinned option do."""
    requirements = {}
    for rule in context.outline.rules:
        with context.log.catching():
            requirement = _requirement(context, rule)
            if requirement.holds.result != Const(True):
                requirements[rule] = requirement
    return requirements


def aliases_of(context: Context) -> tuple[Alias, ...]:
    aliases = []
    for statement, rule in context.outline.aliases.items():
        with context.log.catching():
            assert isinstance(statement.value, tree.Name)
            aliases.append(Alias(statement.name.text, statement.value.text, unless(context, rule)))
    return tuple(aliases)


def defaults_of(context: Context) -> tuple[Default, ...]:
    """Leaves out those of pinned options."""
    defaults = []
    for statement, rule in context.outline.defaults.items():
        with context.log.catching():
            option = context.outline.options[statement.name.text]
            value, words = _default_value(context, option, statement.value), tuple(map(_word, statement.words))
            if not option.pinned:
                defaults.append(Default(option.name, value, unless(context, rule), words))
    return tuple(defaults)


def _default_value(context: Context, option: Option, node: tree.Expression) -> Formula | str:
    kind, elaborator = option.fields[0].kind, Elaborator(context, None, DEFAULT)
    if kind != "choice":
        return _formula(elaborator, elaborator.test(node) if kind == "bool" else elaborator.real(node, option.name))
    if not (isinstance(node, tree.Literal) and node.value in option.fields[0].choices):
        choices = listing([f'"{each}"' for each in option.fields[0].choices], "or")
        raise error(node.span, f"'{option.name}' must be {choices}", "to choose among them, write an 'if'")
    return str(node.value)


def _word(node: tree.Literal) -> str:
    if (word := str(node.value)) != word.lower():
        raise error(node.span, "this matches no parameter, since names are compared in lower case", "write it so too")
    return word


def unless(context: Context, rule: Rule) -> Formula:
    elaborator = Elaborator(context, None, ALIAS)
    return _formula(elaborator, negation(elaborator.test(rule.test)))


def precise_if(context: Context) -> tuple[tuple[str, Formula], ...]:
    found = []
    for name, state in (*context.outline.states.items(), *context.outline.shared.items()):
        with context.log.catching():
            if state.condition and state.words[-1].text != "precise":
                raise error(state.words[-1].span, "only 'precise' can depend on a condition", "remove the 'if'")
            if state.condition:
                elaborator = Elaborator(context, None, ALIAS)
                found.append((name, _formula(elaborator, elaborator.test(state.condition))))
    return tuple(found)


def checks_of(context: Context, openings: Sequence[tree.Statement]) -> tuple[Requirement, ...]:
    checks = []
    for statement in openings:
        if isinstance(statement, tree.Require):
            with context.log.catching():
                checks.append(_requirement(context, rule_of(statement), CHECK))
    return tuple(checks)


def shared_states_of(context: Context) -> tuple[SharedState, ...]:
    states = []
    for name, state in context.outline.shared.items():
        with context.log.catching():
            elaborator = Elaborator(context, None, SHARED_FIRST_VALUE)
            first = _formula(elaborator, elaborator.real(state.value, name))
            states.append(SharedState(name, declared_scope(state), first, state.comment))
    return tuple(states)


def rules_out(context: Context, rule: Rule, rank: int) -> bool:
    """Whether a rule refuses this rank whatever the options are."""
    with context.log.catching():
        return Elaborator(context, rank, REQUIREMENT).test(rule.test) == Const(False)
    return False


def reports_of(context: Context, variants: Sequence[Variant]) -> tuple[Report, ...]:
    # A state that some rank lacks, or that has more than one value there, can't be logged.
    scalars = [
        name
        for name in context.outline.states
        if all(any(_is_plain_scalar(state, name) for state in variant.states) for variant in variants)
    ]
    reports = []
    for report in context.outline.reports.values():
        with context.log.catching():
            reports.append(_report(context, report, scalars))
    return tuple(reports)


def _requirement(context: Context, rule: Rule, place: Place = REQUIREMENT) -> Requirement:
    elaborator = Elaborator(context, None, place)
    holds = _formula(elaborator, elaborator.test(rule.test))
    if holds.result == Const(False):
        raise error(rule.span, "this requirement can never hold", "it is false whatever the caller passes")
    nodes = [node for root in (*(line.value for line in holds.body), holds.result) for node in walk(root)]
    fields = dict.fromkeys(node.name for node in nodes if isinstance(node, OptionValue | OptionIs))
    if Given("ndim") in nodes and not rule.binds_groups:
        raise error(rule.span, "the constructor's arguments say nothing of rank", "write 'require'")
    on_rank = Given("ndim") in nodes
    return Requirement(holds, rule.text, tuple(fields), on_rank, rule.binds_groups, rule.advice, rule.before_views)


def _report(context: Context, report: tree.Report, scalars: list[str]) -> Report:
    elaborator = Elaborator(context, None, REPORT)
    for name in scalars:
        elaborator.states[name] = State(name, Level.TENSOR, Const(0.0))
        elaborator.frame.scope[name] = elaborator.builder.assign(name, Load(name, Level.TENSOR), None)
    for name, state in context.outline.shared.items():
        elaborator.frame.scope[name] = Shared(name, declared_scope(state))
    result = elaborator.real(report.value, report.name.text)
    return Report(report.name.text, _formula(elaborator, result), report.comment)


def _formula(elaborator: Elaborator, result: Expr) -> Formula:
    return Formula(needed(elaborator.builder.side.body, variables(result)), result)


def _is_plain_scalar(state: State, name: str) -> bool:
    return state.name == name and state.level is Level.TENSOR and not state.guard

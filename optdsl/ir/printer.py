"""The IR as text, for people and for golden files."""

from collections.abc import Iterable, Iterator
from typing import assert_never

from optdsl.common.views import Reshape, View, When
from optdsl.ir.expressions import (
    Broadcast,
    Const,
    Expr,
    Given,
    Indexed,
    IsNew,
    Load,
    Loop,
    Matrix,
    Op,
    OptionIs,
    OptionValue,
    Reduce,
    Rows,
    Select,
    Shared,
    Var,
)
from optdsl.ir.levels import PER_NEURON
from optdsl.ir.operators import Type
from optdsl.ir.program import Assign, Field, Formula, Guard, Option, Program, Variant

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "pow": "**",
    "and": "and",
    "or": "or",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}


def format_expr(expr: Expr) -> str:
    """Nested operators are in brackets, so that the order of evaluation shows. `$x` is an option or a static size."""
    match expr:
        case Const():
            return repr(expr.value)
        case Rows():
            return repr(expr.values)
        case Var():
            return f"{expr.name}.{expr.version}"
        case OptionValue():
            return f"${expr.name}"
        case OptionIs():
            return f"is(${expr.name}, {expr.value!r})"
        case Given():
            return "$" * expr.is_static + (expr.name if expr.axis is None else f"{expr.name}[{expr.axis}]")
        case Load():
            return f"load({expr.slot})"
        case IsNew():
            return f"is_new({expr.state})"
        case Shared():
            return f"shared({expr.name}, {expr.scope})"
        case Indexed():
            return f"indexed({expr.kind}, {expr.number})"
        case Op() if expr.name in _INFIX:
            return f" {_INFIX[expr.name]} ".join(map(_operand, expr.operands))
        case Op():
            return _call(expr.name, expr.operands)
        case Matrix():
            return _call(expr.name if expr.number is None else f"{expr.name}[{expr.number}]", expr.operands)
        case Loop():
            carried = (", ".join(map(format_expr, (each.var, each.first, each.next))) for each in expr.carried)
            rounds = f"{format_expr(expr.counter)} in {_call('range', (expr.start, expr.stop))}"
            return f"loop({', '.join([rounds, *map('carry({})'.format, carried)])})"
        case Select():
            return _call("select", (expr.test, expr.then, expr.otherwise))
        case Broadcast():
            return f"broadcast({format_expr(expr.operand)}, {expr.level})"
        case Reduce():
            axis = {None: "", PER_NEURON: ", per=neuron"}.get(expr.axis, f", axis={expr.axis}")
            return f"{expr.name}({format_expr(expr.operand)}{axis})"
    assert_never(expr)


def format_guard(guard: Guard) -> str:
    return " and ".join(("" if test.holds else "not ") + format_expr(test.var) for test in guard)


def format_assign(statement: Assign) -> str:
    """One line, without the statement's comment."""
    var = statement.var
    kind = f"{var.level} bool" if var.type is Type.BOOL else str(var.level)
    return f"{format_expr(var)}: {kind} = {format_expr(statement.value)}{_when(statement.guard)}"


def format_program(program: Program) -> str:
    lines = [f"optimizer {program.name}", *_indented(map(_option, program.options))]
    if program.accepts_sparse:
        lines.append("  accept lazy" if program.is_lazy else "  accept sparse")
    if program.prefers_exact_weights:
        lines.append("  prefer exact_weights")
    lines += _indented(_views(program.views))
    for requirement in program.requirements:
        lines += _indented(_formula("require" if requirement.binds_groups else "expect", requirement.holds))
    for alias in program.aliases:
        lines += _indented(_formula(f"alias {alias.key} = {alias.option} when", alias.applies))
    for default in program.defaults:
        head, value = f"default {default.option}{f' for {default.words}' * bool(default.words)} =", default.value
        given = [f"{head} {value!r}"] if isinstance(value, str) else _formula(head, value)
        lines += _indented(given + _formula("when", default.applies))
    lines += _indented(f"formerly {dict(each)}" for each in program.formerly)
    for report in program.reports:
        lines += _indented(_formula(f"report {report.name} =", report.value))
    for state in program.shared:
        lines += _indented(_formula(f"state {state.name}: {state.scope} =", state.first))
    lines += _indented(f"total {each.name}: {each.scope} = {each.operator} of terms" for each in program.totals)
    for block in (program, *program.methods):
        lines += [*["", f"method {block.method}"] * bool(block.method), *_block(block)]
    return "\n".join(lines) + "\n"


def _block(program: Program) -> list[str]:
    lines = [line for check in program.checks for line in _indented(_formula("check", check.holds))]
    lines += _indented(f"call {name}" for name in program.opening)
    for variant in program.variants:
        ranks = ", ".join(map(str, variant.ranks)) + "+" * variant.and_above
        lines += ["", f"variant {variant.name} (rank {ranks})", *_indented(_variant(variant))]
    return lines


def _operand(expr: Expr) -> str:
    text = format_expr(expr)
    return f"({text})" if (isinstance(expr, Op) and expr.name in _INFIX) or text.startswith("-") else text


def _call(name: str, operands: Iterable[Expr]) -> str:
    return f"{name}({', '.join(map(format_expr, operands))})"


def _when(guard: Guard) -> str:
    return f"  when {format_guard(guard)}" if guard else ""


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _type(field: Field) -> str:
    kinds = {"choice": [], "table": [f"table({', '.join(field.columns)})"]}.get(field.kind, [field.kind])
    return " | ".join([*kinds, *map(repr, field.choices), *["None"] * field.optional])


def _option(option: Option) -> str:
    members = ", ".join(f"{field.name}: {_type(field)}" for field in option.fields)
    kind = f"({members})" if option.is_tuple else _type(option.fields[0])
    kind += "".join(f" | {each!r}" for each in option.preset.choices) if option.preset else ""
    word = "pin" if option.pinned else "mode" if option.is_mode else "option"
    return f"{word} {option.name}: {kind} = {option.default!r}"


def _formula(opening: str, formula: Formula) -> list[str]:
    header = f"{opening} {format_expr(formula.result)}" + ", where" * bool(formula.body)
    return [header, *_indented(map(format_assign, formula.body))]


def _views(views: Iterable[View[Formula]]) -> Iterator[str]:
    for view in views:
        if isinstance(view, When):
            yield from (*_formula("if", view.test), *_indented(_views(view.then)))
            yield from ("else", *_indented(_views(view.otherwise))) if view.otherwise else ()
        else:
            yield f"view {view.text if isinstance(view, Reshape) else 'param.T'}"


def _body(body: Iterable[Assign]) -> Iterator[str]:
    for statement in body:
        yield from (f"# {line}".rstrip() for line in statement.comment.splitlines())
        yield format_assign(statement)
        if isinstance(statement.value, Loop):
            yield from _indented(_body(statement.value.body))


def _variant(variant: Variant) -> Iterator[str]:
    lists = {"term": variant.terms, "store": variant.stores, "share": variant.shared}
    for state in variant.states:
        kind = f"squeezed {state.level}" if state.squeezed else str(state.level)
        kind += _call("", state.sides) if state.sides else ""
        yield f"state {state.name}: {kind} = {format_expr(state.first)}{_when(state.guard)}"
    yield from _body(variant.body)
    for word, store in ((word, store) for word, stores in lists.items() for store in stores):
        yield f"{word} {store.slot} = {format_expr(store.var)}{_when(store.guard)}"

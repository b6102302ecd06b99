"""A symbol is what a name stands for. This makes one from each kind of declaration."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from optdsl.check import options
from optdsl.check.parts import Functions
from optdsl.diagnostics import SpecError
from optdsl.diagnostics.source import Span
from optdsl.ir import Field, Option
from optdsl.syntax import tree

Kind = Literal["module", "optimizer", "function", "method", "option", "state", "value", "constant", "keyword"]
Symbols = dict[str, "Symbol"]


@dataclass(frozen=True)
class Symbol:
    """`code` is its declaration, `doc` its text, and `places` say where it is declared, the nearest first."""

    kind: Kind
    code: str
    doc: str = ""
    places: tuple[Span, ...] = ()


def of_definition(definition: tree.Function | tree.Optimizer, functions: Functions) -> Symbol:
    places, doc = (definition.name.span,), definition.doc or definition.comment
    if isinstance(definition, tree.Optimizer):
        return Symbol("optimizer", _written(definition.span).partition(":")[0], doc, places)
    signature, defaults = functions.signature(definition), definition.default_of
    arguments = [*signature.required, *(f"{name}={_written(defaults[name].span)}" for name in signature.optional)]
    arguments += (f"{name}=..." for name in signature.by_name)
    return Symbol("function", f"def {definition.name.text}({', '.join(arguments)})", doc, places)


def of_argument(name: tree.Name, function: tree.Function) -> Symbol:
    default = function.default_of.get(name.text)
    code = f"{name.text}={_written(default.span)}" if default else name.text
    return Symbol("value", code, f"An argument of `{function.name.text}`.", (name.span,))


def of_declaration(statement: tree.Statement, option: Option | None = None) -> Symbols:
    """One for each name that it declares. `option` is the option as the optimizer has it, after any change."""
    match statement:
        case tree.Option(name=name) | tree.Pin(name=name) | tree.Mode(name=name):
            with suppress(SpecError):
                option = option or (options.declare(statement) if isinstance(statement, tree.Option) else None)
            code = _spelled(option) if option else _written(statement.span)
            doc = option.doc if option else statement.comment
            members = statement.members if isinstance(statement, tree.Option) and statement.is_tuple else ()
            # If the optimizer has given a part's option a place, the name is the optimizer's and the line the part's.
            places = (name.span,) if _holds(statement.span, name.span) else (name.span, statement.span)
            found = {each.name.text: Symbol("option", code, doc, (each.name.span,)) for each in members}
            return {name.text: Symbol("option", code, doc, places), **found}
        case tree.State(name=name):
            code = f"state {name.text} = {_written(statement.span).partition('=')[2].strip()}"
            return {name.text: Symbol("state", code, statement.comment, (name.span,))}
        case tree.Condition(name=name):
            return {name.text: Symbol("value", _written(statement.span), statement.comment, (name.span,))}
    return {}


def of_method(method: tree.Method) -> Symbol:
    return Symbol("method", f"method {method.name.text}", method.doc, (method.name.span,))


def _spelled(option: Option) -> str:
    value = _literal(option.default)
    if option.pinned or option.is_mode:
        return f"{'mode' if option.is_mode else 'pin'} {option.name} = {value}"
    kind = _type(option.fields[0])
    if option.is_tuple:
        members = ", ".join(f"{each.name}: {_type(each)}" for each in option.fields)
        kind = " | ".join([f"({members})", *map(_literal, option.preset.choices if option.preset else ())])
    return f"option {option.name}: {kind} = {value}"


def _type(field: Field) -> str:
    kinds = {"choice": [], "table": [f"table({', '.join(field.columns)})"]}.get(field.kind, [field.kind])
    return " | ".join([*kinds, *map(_literal, field.choices), *["None"] * field.optional])


def _literal(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)


def _written(span: Span) -> str:
    lines = span.source.text.split("\n")[span.line - 1 : span.end_line]
    lines[-1] = lines[-1][: span.end_column - 1]
    indent = len(lines[0]) - len(lines[0].lstrip())
    return "\n".join([lines[0][span.column - 1 :], *(line.removeprefix(lines[0][:indent]) for line in lines[1:])])


def _holds(outer: Span, inner: Span) -> bool:
    return outer.source == inner.source and outer.line <= inner.line <= outer.end_line

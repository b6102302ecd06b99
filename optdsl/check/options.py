"""The types and defaults of options."""

from dataclasses import replace

from optdsl.check.values import written_out
from optdsl.check.vocabulary import CONSTANTS
from optdsl.diagnostics import did_you_mean, error, listing
from optdsl.ir import Field, Option, Rows, Setting
from optdsl.syntax import tree

_TYPES = 'the types are float, int, bool, choices such as "a" | "b", and any of them with \'| None\''


def declare(declaration: tree.Option) -> Option:
    name = declaration.name
    if not declaration.members:
        advice = f"write 'option {name.text}: {_type_for(name.text, declaration.default)} = ...'"
        raise error(name.span, f"option '{name.text}' needs a type", advice)
    fields = tuple(map(_field, declaration.members))
    preset = replace(_field(tree.Member(name, declaration.presets)), optional=True) if declaration.presets else None
    option = Option(name.text, fields, declaration.is_tuple, None, doc=declaration.comment, preset=preset)
    return replace(option, default=default_of(declaration, option), pinned=declaration.is_pinned)


def _type_for(name: str, default: tree.Expression | None) -> str:
    """A type that such a default would fit."""
    match default:
        case tree.Tuple(items=items):
            stem = name.removesuffix("s")
            return f"({', '.join(f'{stem}{at + 1}: float' for at in range(len(items)))})"
        case tree.Literal(value=bool()):
            return "bool"
        case tree.Literal(value=str(choice)):
            return f'"{choice}" | "other"'
        case tree.Literal(value=None):
            return "float | None"
    return "float"


def declare_mode(mode: tree.Mode) -> Option:
    field = Field(mode.name.text, "bool")
    return Option(field.name, (field,), False, _setting(mode.value, field), doc=mode.comment, is_mode=True)


def declare_pinned(pin: tree.Pin) -> Option:
    """An option that has only one value, from which it takes its type."""
    name, value = pin.name.text, pin.value.value if isinstance(pin.value, tree.Literal) else 0.0
    if isinstance(value, str):
        field = Field(name, "choice", choices=(value,))
    else:
        field = Field(name, "bool" if isinstance(value, bool) else "float", optional=value is None)
    return Option(name, (field,), False, _setting(pin.value, field), pinned=True, doc=pin.comment)


def default_of(declaration: tree.Option | tree.Pin, option: Option) -> Setting | tuple[Setting, ...]:
    name = declaration.name
    value = declaration.value if isinstance(declaration, tree.Pin) else declaration.default
    if value is None:
        raise error(name.span, f"option '{name.text}' needs a default", "add '= value'")
    return literal_for(option, value)


def literal_for(option: Option, value: tree.Expression) -> Setting | tuple[Setting, ...]:
    fields = option.fields
    if not option.is_tuple:
        return _setting(value, fields[0])
    if option.preset and isinstance(value, tree.Literal) and value.value in option.preset.choices:
        return value.value
    if not isinstance(value, tree.Tuple) or len(value.items) != len(fields):
        form = ", ".join(field.name for field in fields) + "," * (len(fields) == 1)
        raise error(value.span, f"'{option.name}' is a tuple of {len(fields)}", f"give ({form})")
    return tuple(map(_setting, value.items, fields))


def _field(member: tree.Member) -> Field:
    name, first = member.name.text, member.alternatives[0]
    spellings = [a.text if isinstance(a, tree.Name) else repr(a.value) for a in member.alternatives]
    for index, alternative in enumerate(member.alternatives):
        if spellings[index] in spellings[:index]:
            raise error(alternative.span, f"{spellings[index]} is listed twice", "remove one")
    kinds = [a for a in member.alternatives if isinstance(a, tree.Name)]
    choices = tuple(a.value for a in member.alternatives if isinstance(a, tree.Literal) and isinstance(a.value, str))
    optional = "None" in spellings
    if member.columns or spellings == ["table"]:
        if spellings[0] != "table" or not member.columns:
            raise error(first.span, "a table's type names the numbers in a row", "write 'table(a, b)'")
        return Field(name, "table", choices=choices, columns=tuple(each.text for each in member.columns))
    if choices and not kinds:
        return Field(name, "choice", optional, choices)
    if len(kinds) != 1 or choices:
        raise error(first.span, f"'{name}' needs exactly one type", _TYPES)
    match kinds[0].text:
        case "float" | "int" | "bool" as kind:
            return Field(name, kind, optional)
    advice = did_you_mean(kinds[0].text, ("float", "int", "bool"), _TYPES)
    if kinds[0].text.lower() in ("tuple", "list"):
        advice = f"name its members: 'option {name}: (a: float, b: float)'"
    raise error(kinds[0].span, f"unknown type '{kinds[0].text}'", advice)


def _table(node: tree.Expression, field: Field) -> Setting:
    if isinstance(node, tree.Literal) and node.value in field.choices:
        return node.value
    table, width = written_out(node, None) if isinstance(node, tree.Tuple) else None, len(field.columns)
    if table is None or not (table.width == width or (table.is_flat and width == 1)):
        forms = [f"a row ({', '.join(field.columns)})", "a tuple of such rows", *(f'"{x}"' for x in field.choices)]
        raise error(node.span, f"'{field.name}' is a table", f"give {listing(forms, 'or')}")
    assert isinstance(table.rows, Rows)
    return table.rows.values[0] if table.is_flat else table.rows.values


def _setting(node: tree.Expression, field: Field) -> Setting:
    if field.kind == "table":
        return _table(node, field)
    if isinstance(node, tree.Tuple):
        advice = f"to declare a tuple, write 'option {field.name}: (a: float, b: float)'"
        raise error(node.span, f"'{field.name}' holds one value", advice)
    match node:
        case tree.Name(text="inf" | "pi") | tree.Unary(operator="-", operand=tree.Name(text="inf" | "pi")):
            name = node.operand if isinstance(node, tree.Unary) else node
            assert isinstance(name, tree.Name)
            node = tree.Literal(node.span, CONSTANTS[name.text] * (1 if name is node else -1))
    if not isinstance(node, tree.Literal):
        advice = "write a number, True, False, None or a choice in quotes"
        if isinstance(node, tree.Name) and node.text.lower() in ("true", "false", "none"):
            advice = f"write {node.text.capitalize()}"
        elif isinstance(node, tree.Name) and node.text.islower():
            advice += f"; to follow another option, add 'default {field.name} = {node.text}'"
        raise error(node.span, f"the value of '{field.name}' must be written out", advice)
    value = node.value
    fits = {
        "float": type(value) in (float, int),
        "int": type(value) is int,
        "bool": type(value) is bool,
        "choice": value in field.choices,
    }
    if fits[field.kind] or (value is None and field.optional):
        return value
    wanted = {"float": ["a number"], "int": ["a whole number"], "bool": ["True", "False"]}.get(field.kind)
    allowed = (wanted or [f'"{choice}"' for choice in field.choices]) + ["None"] * field.optional
    advice = "to allow None, add '| None' to its type" if value is None else ""
    if field.kind == "int" and isinstance(value, float) and value.is_integer():
        advice = f"write {int(value)}"
    raise error(node.span, f"'{field.name}' must be {listing(allowed, 'or')}", advice)

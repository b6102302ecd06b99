"""Prints `optimizer.py`: the class that users import."""

from itertools import takewhile

from optdsl.backends.names import names_read
from optdsl.backends.render import render
from optdsl.backends.text import literal, wrapped
from optdsl.backends.wrap import wrap
from optdsl.common.interface import IDLE
from optdsl.common.settings import settings_beside
from optdsl.ir import Field, Option, Program, reads_grad

_ANNOTATIONS = {"float": "float | torch.Tensor", "int": "int", "bool": "bool", "table": "tuple | list | torch.Tensor"}


def print_optimizer(program: Program) -> str:
    options, methods = program.arguments, [each for each in program.methods if each.method != IDLE]
    settings = settings_beside(program.own_keys)
    spelled = {each.name: f"{each.annotation} = {literal(each.default)}" for each in settings}
    provided = [each.name for each in settings if each.kept != "argument"]
    apart = [each.name for each in settings if each.kept == "argument"]
    own = {each.name: f"{_annotation(each)} = {literal(each.default)}" for each in program.options if not each.is_mode}
    declared = own | spelled
    # The peer's positions are not kept past a setting that the spec hides.
    as_in_peer = takewhile(provided.__contains__, program.peer.positional if program.peer else ())
    positional = [*(option.name for option in options), *as_in_peer]
    # A pinned option is taken too, so that one optimizer's `defaults` can make another.
    named = [name for name in (*provided, *own) if name not in positional]
    first, last = ([f"{name}: {declared[name]}," for name in dict.fromkeys(names)] for names in (positional, named))
    other_names = {key: each for key, each in program.other_names.items() if key not in declared}
    last += [f"{key}: {_annotation(each).removesuffix(' | None')} | None = None," for key, each in other_names.items()]
    values = {key: key for key in [*(option.name for option in options), *provided, *own]}
    option_docs = {option.name: _option_doc(option) for option in options}
    for key, option in other_names.items():
        values[option.name] = f"{values[option.name]} if {key} is None else {key}"
        option_docs[key] = f"Another name for `{option.name}`."
    if reads_names := any(each.words for each in program.defaults) and "named_parameters" not in values | other_names:
        last.append("named_parameters: ParamsT | None = None,")
        option_docs["named_parameters"] = "Another name for `params`. Each named parameter gets a group of its own."
    last += [f"{name}: {declared[name]}," for name in apart]
    option_docs |= {each.name: each.doc for each in settings}
    states = {state.name: state.doc for variant in program.variants for state in variant.states}
    return render(
        "package/optimizer.py",
        name=program.name,
        peer=program.peer and program.peer.name,
        doc=program.doc or f"The {program.name} optimizer.",
        values=values,
        arguments=wrap([*first, *["*,"] * bool(last), *last], indent=8),
        option_docs=[line for name, doc in option_docs.items() for line in _entry(name, doc)],
        state_docs=[line for name, doc in states.items() for line in _entry(name, doc)],
        apart=apart,
        reads_names=reads_names,
        methods=[{"name": each.method, "doc": each.doc, "reads_grad": reads_grad(each)} for each in methods],
        uses=names_read(literal(option.default) for option in program.options),
    )


def _annotation(option: Option) -> str:
    members = ", ".join(map(_field_annotation, option.fields))
    preset = f" | Literal[{', '.join(map(literal, option.preset.choices))}]" if option.preset else ""
    return f"tuple[{members}]{preset}" if option.is_tuple else members


def _field_annotation(field: Field) -> str:
    choices = field.choices and f"Literal[{', '.join(map(literal, field.choices))}]"
    return " | ".join(each for each in (_ANNOTATIONS.get(field.kind), choices, field.optional and "None") if each)


def _option_doc(option: Option) -> str:
    members = f"({', '.join(field.name for field in option.fields)}). " if option.is_tuple else ""
    if columns := option.fields[0].columns:
        members = f"Rows of ({', '.join(columns)}). "
    return f"{members}{option.doc} Default: {literal(option.default)}."


def _entry(name: str, doc: str) -> list[str]:
    first, *rest = wrapped(" ".join(f"{name}: {doc}".split()).removesuffix(":"), width=88)
    return [first, *(f"    {line}" for line in rest)]

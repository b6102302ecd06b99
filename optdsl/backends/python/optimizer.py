"""Prints `optimizer.py`: the class that users import."""

from optdsl.backends.names import names_read
from optdsl.backends.render import render
from optdsl.backends.text import literal, wrapped
from optdsl.backends.wrap import wrap
from optdsl.common.interface import EXACT_WEIGHTS, IDLE, MAX_GRAD_NORM, PROCESS_GROUP
from optdsl.ir import Field, Option, Program, reads_grad

_ANNOTATIONS = {"float": "float | torch.Tensor", "int": "int", "bool": "bool"}


# The arguments that every optimizer has, with their types and defaults.
_PROVIDED = {
    "maximize": "bool = False",
    "foreach": "bool | None = None",
    "fused": "bool | None = None",
    "capturable": "bool = False",
    "differentiable": "bool = False",
    "backend": 'Literal["auto", "single", "foreach", "c", "triton"] = "auto"',
    "state_dtype": "torch.dtype | str | None = None",
    "rounding": 'Literal["auto", "stochastic", "nearest"] = "auto"',
    "rounding_seed": "int = 0",
    MAX_GRAD_NORM: "float | None = None",
    EXACT_WEIGHTS: "bool | None = None",
}


def print_optimizer(program: Program) -> str:
    options, methods = program.arguments, [each for each in program.methods if each.method != IDLE]
    own = {each.name for each in program.options} | {each.name for each in program.shared}
    provided = {name: declaration for name, declaration in _PROVIDED.items() if name not in own}
    declared = {
        each.name: f"{_annotation(each)} = {literal(each.default)}" for each in program.options if not each.is_mode
    } | provided
    positional = [*(option.name for option in options), *(program.peer.positional if program.peer else ())]
    # A pinned option is taken too, so that one optimizer's `defaults` can make another.
    named = [name for name in (*provided, *declared) if name not in positional]
    first, last = ([f"{name}: {declared[name]}," for name in dict.fromkeys(names)] for names in (positional, named))
    other_names = {key: each for key, each in program.other_names.items() if key not in (*declared, PROCESS_GROUP)}
    last += [f"{key}: {_annotation(each).removesuffix(' | None')} | None = None," for key, each in other_names.items()]
    values = {key: key for key in [*(option.name for option in options), *provided, *declared]}
    option_docs = {option.name: _option_doc(option) for option in options}
    for key, option in other_names.items():
        values[option.name] = f"{values[option.name]} if {key} is None else {key}"
        option_docs[key] = f"Another name for `{option.name}`."
    last += [f'{PROCESS_GROUP}: "torch.distributed.ProcessGroup | None" = None,'] * (PROCESS_GROUP not in own)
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
        provided=provided,
        takes_process_group=PROCESS_GROUP not in own,
        methods=[{"name": each.method, "doc": each.doc, "reads_grad": reads_grad(each)} for each in methods],
        uses=names_read(literal(option.default) for option in program.options),
    )


def _annotation(option: Option) -> str:
    members = ", ".join(map(_field_annotation, option.fields))
    preset = f" | Literal[{', '.join(map(literal, option.preset.choices))}]" if option.preset else ""
    return f"tuple[{members}]{preset}" if option.is_tuple else members


def _field_annotation(field: Field) -> str:
    kind = _ANNOTATIONS.get(field.kind) or f"Literal[{', '.join(map(literal, field.choices))}]"
    return f"{kind} | None" if field.optional else kind


def _option_doc(option: Option) -> str:
    members = f"({', '.join(field.name for field in option.fields)}). " if option.is_tuple else ""
    return f"{members}{option.doc} Default: {literal(option.default)}."


def _entry(name: str, doc: str) -> list[str]:
    first, *rest = wrapped(" ".join(f"{name}: {doc}".split()).removesuffix(":"), width=88)
    return [first, *(f"    {line}" for line in rest)]

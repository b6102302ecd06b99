"""Reads an option's value from text, as a command line or a configuration file gives it, by its declared type."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from optdsl.common.settings import Setting
from optdsl.runtime.model.options import OptionTypeError
from optdsl.runtime.model.rule import Field, Option

_NONE = ("none", "null", "~")
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}
_EXPECTED = {"float": "a number", "int": "a whole number", "bool": "true or false", "table": "rows of numbers"}


def split_options(text: str | None) -> dict[str, str]:
    """The options in text such as "rank=64, betas=0.9,0.95", which is the form of transformers' `optim_args`."""
    options = {}
    for each in re.split(r",(?=\s*\w+\s*=)", text.strip(", ")) if text and text.strip(", ") else ():
        name, _, value = map(str.strip, each.partition("="))
        if not (name.isidentifier() and value) or "=" in value or name in options:
            raise ValueError(f"options must be name=value, each once and with commas between them, not {text!r}")
        options[name] = value
    return options


def single(field: Field) -> Option:
    """The declaration of an option that holds just this field."""
    return Option(field.name, (field,), None)


def declared(setting: Setting) -> Option:
    """A setting, declared as a spec's options are."""
    name, optional = setting.name, setting.default is None
    match setting.kind:
        case "flag":
            return single(Field(name, "bool", optional))
        case "int":
            return single(Field(name, "int", optional))
        case "limit":
            return single(Field(name, "float", optional))
        case _:
            return single(Field(name, "choice", optional, setting.choices))


def read(option: Option, value: Any) -> Any:
    """An option's value, with any text in it read. What is not text is left for the optimizer to check."""
    if not option.is_tuple:
        return read_field(option.fields[0], value)
    if isinstance(value, str) and (preset := _choice(value, option.presets)):
        return preset
    members = _items(value) if isinstance(value, str) else value
    if not isinstance(members, Sequence):
        return value
    if len(members) != len(option.fields):
        forms = [f"({', '.join(field.name for field in option.fields)})", *map(repr, option.presets)]
        raise OptionTypeError(f"{option.name} must be {' or '.join(forms)}, not {value!r}")
    if isinstance(value, str):  # A list within the list is then refused as any other bad text is.
        members = list(map(str, members))
    return tuple(map(read_field, option.fields, members))


def read_field(field: Field, value: Any) -> Any:
    """As `read`, for an option that holds one value, or for a member of a tuple."""
    try:
        if isinstance(value, str):
            return _from_text(field, value)
        if field.kind == "int" and isinstance(value, float) and value.is_integer():
            return int(value)
        return _table(value) if field.kind == "table" else value
    except (ValueError, ArithmeticError):
        forms = [_EXPECTED.get(field.kind), *map(repr, field.choices), "None" * field.optional]
        raise OptionTypeError(f"{field.name} must be {' or '.join(filter(None, forms))}, not {value!r}") from None


def read_names(value: Any) -> Any:
    """A list of names, which may be text such as "wte.weight, wpe.weight"."""
    return tuple(_bare(str(each)) for each in _items(value)) if isinstance(value, str) else value


def _from_text(field: Field, text: str) -> Any:
    word = _bare(text).lower()
    if choice := _choice(text, field.choices):
        return choice
    if field.optional and word in _NONE:
        return None
    match field.kind:
        case "float":
            return _number(word)
        case "int" if math.isfinite(_number(word)) and (number := Decimal(word)) == int(number):
            return int(number)
        case "bool" if word in _TRUE + _FALSE:
            return word in _TRUE
        case "table":
            return _table(text)
    raise ValueError(text)


def _bare(text: str) -> str:
    """Text without the spaces and quotes that a shell or a file has left around it."""
    return text.strip().strip("'\"").strip()


def _choice(text: str, choices: Sequence[str]) -> str | None:
    """The choice that the text names, in any case. A dtype may be written as "torch.bfloat16" or "bf16"."""
    word = _bare(text).lower().removeprefix("torch.")
    by_word = {each.lower(): each for each in choices}
    return text if text in choices else by_word.get(word) or by_word.get(_SHORT_DTYPES.get(word, word))


def _number(text: str) -> float:
    if math.isnan(number := float(_bare(text).lower().replace(".inf", "inf"))):  # YAML's spelling.
        raise ValueError(text)
    return number


def _table(value: Any) -> Any:
    if isinstance(value, str):
        return _table(_items(value)) if re.search(r"[\s,()\[\]]", _bare(value)) else _number(value)
    return tuple(map(_table, value)) if isinstance(value, Sequence) else value


def _items(text: str) -> list[Any]:
    """The words of text such as "0.9,0.95", "[0.9 0.95]" or "(1, 2), (3, 4)", in lists as its brackets nest them."""
    open_lists: list[list[Any]] = [[]]
    is_sound = not re.search(r"(^|[,(\[])\s*,", text)
    for token in re.findall(r"[()\[\]]|[^\s,()\[\]]+", _bare(text)):
        if token in ("(", "["):
            open_lists.append([])
            open_lists[-2].append(open_lists[-1])
        elif token not in (")", "]"):
            open_lists[-1].append(token)
        elif len(open_lists) > 1:
            open_lists.pop()
        else:
            is_sound = False
    if not is_sound or len(open_lists) > 1:
        raise OptionTypeError(f"{text!r} is not a list: check its commas and brackets")
    [items] = open_lists
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items

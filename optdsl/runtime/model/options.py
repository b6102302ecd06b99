"""Reads a spec's options from a parameter group, and checks them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.common.interface import GRAD_SCALE, OWN_SHAPE, PREFERS_BFLOAT16, SHAPE
from optdsl.common.views import Seen, see
from optdsl.runtime.model.rule import Divisor, Field, Flags, Option, Options, Rule, Variant

Group = Mapping[str, Any]
# Turns an option that holds a tensor into the value that generated code gets. It takes the option's name too.
TensorReader = Callable[[str, Tensor], Any]
# A divisor that is zero in both of these steps is taken to be zero in all.
_SOME_STEPS = (1.0, 2.0**20 + 1)
_OWN_TYPES = {"float": float, "bool": bool}
_EXPECTED = {"float": "a number or a one-element tensor", "int": "a whole number", "bool": "True or False"}


class ZeroDivisorError(ZeroDivisionError, ValueError, RuntimeError):
    """Options with which the update would divide by zero. Code that catches torch's error, or ours, catches it."""


class OptionTypeError(TypeError, ValueError):
    """An argument with a value that it doesn't take. torch's optimizers raise either type, so this is both."""


def read_options(
    rule: Rule, group: Group, read_tensor: TensorReader = lambda _, x: float(x.detach())
) -> dict[str, Any]:
    """A group's options as generated code takes them: checked, numbers as floats, and tuples taken apart."""
    options: dict[str, Any] = {}
    for option in rule.options_in_groups:
        if option.name not in group and option.name in rule.own_keys:
            raise ValueError(f"{rule.name} needs the option '{option.name}', which this parameter group lacks")
        read_option(rule, option, group.get(option.name), options, read_tensor)
    return options


def read_option(rule: Rule, option: Option, value: Any, options: dict[str, Any], read_tensor: TensorReader) -> None:
    """Checks one option's value and puts it in `options`, member by member if it is a tuple."""
    if not option.is_tuple:
        options[option.name] = _converted(rule, option.fields[0], value, read_tensor)
    elif isinstance(value, str) and value in option.presets:
        options |= {option.name: value, **dict.fromkeys((field.name for field in option.fields), math.nan)}
    elif _is_sequence(value) and len(value) == len(option.fields):
        options |= dict.fromkeys([option.name] if option.presets else ())
        for field, member in zip(option.fields, value, strict=True):
            options[field.name] = _converted(rule, field, member, read_tensor)
    else:
        names = ", ".join(field.name for field in option.fields)
        presets = "".join(f" or {each!r}" for each in option.presets)
        raise OptionTypeError(f"{rule.name}: {option.name} must be a tuple ({names}){presets}, not {value!r}")


def computed_defaults(rule: Rule, group: Group, arguments: Group) -> dict[str, Any]:
    """What the spec's `default` statements give a new group. For each option, the first that applies counts."""
    found: dict[str, Any] = {}
    known, names = {**rule.first_modes, **arguments}, group.get("param_names", ())
    for default in rule.defaults:
        if default.words and not (len(names) == 1 and any(word in names[0].lower() for word in default.words)):
            continue
        if default.option not in {**group, **found} and default.applies(read_options(rule, {**known, **group})):
            # An argument that is passed on as it is stays the same tensor, which a scheduler may write.
            value = default.value(
                unread := unread_options(rule, _seen_by(rule, default.option, {**group, **found}, arguments))
            )
            if isinstance(value, Tensor) and not any(value is each for each in unread.values()):
                value = value.item()
            is_int = any(each.name == default.option and each.fields[0].kind == "int" for each in rule.options)
            found[default.option] = int(value) if is_int and float(value).is_integer() else value
    return found


def _seen_by(rule: Rule, option: str, group: Group, arguments: Group) -> Group:
    """What an option's default reads: the constructor's arguments, but the group's own options for `Inner.lr`."""
    inner = (key for layer in takewhile(lambda each: option not in each.keys, rule.layers) for key in layer.keys)
    return {**arguments, **{key: group[key] for key in inner if key in group}}


def refuse_zero_divisors(rule: Rule, divisors: Iterable[Divisor], options: Options) -> None:
    """Refuses options that make a divisor zero in every step. One that rests on an unread tensor is let through."""
    for divisor in divisors:
        if all(divisor.is_zero({**options, "step": step}) is True for step in _SOME_STEPS):
            facts = " and ".join(rule.spelled(name, options) for name in divisor.names)
            raise ZeroDivisorError(f"{rule.name}'s update would divide by zero, because {facts}")


def given_names(rule: Rule, machine_eps: float, seen: Seen, prefers_bfloat16: bool = False) -> dict[str, Any]:
    """What group values may depend on beside the options. A step fills in the scale and the shared values."""
    facts = {GRAD_SCALE: None, "machine_eps": machine_eps, "ndim": float(len(seen.shape))}
    facts[PREFERS_BFLOAT16] = prefers_bfloat16
    return facts | {SHAPE: seen.shape, OWN_SHAPE: seen.shapes[0]} | dict.fromkeys(rule.given_names, math.nan)


def unread_options(rule: Rule, group: Group) -> dict[str, Any]:
    """`read_options` that leaves tensors as they are, and so never waits for a device."""
    return read_options(rule, {**rule.first_modes, **group}, lambda _, value: value)


def seen_as(rule: Rule, group: Group, param: Tensor, label: str) -> Seen:
    """The shapes that the spec's views give a parameter. `label` names it in the error if they don't fit."""
    if not rule.views:
        return Seen((tuple(param.shape),))
    options = unread_options(rule, group)
    try:
        return see(rule.views, tuple(param.shape), lambda size, seen: size(options | given_names(rule, 0.0, seen)))
    except ValueError as misfit:
        raise ValueError(f"{rule.name}: {label} {misfit}") from None


def options_for(rule: Rule, group: Group, seen: Seen) -> dict[str, Any]:
    """All that a formula may read outside a step, for a parameter of `group` that the rule sees as `seen`."""
    return unread_options(rule, group) | given_names(rule, 0.0, seen)


def flags_of(rule: Rule, variant: Variant, group: Group, seen: Seen) -> Flags:
    """A variant's flags for a group, without a plan. One that depends on a tensor is None."""
    values = variant.group_values(options_for(rule, group, seen))
    return {name: None if isinstance(x, Tensor) else x for name, x in zip(variant.flags, values, strict=False)}


def label_of(group: Group, index: int, position: int) -> str:
    """How messages name a parameter, given its place in its group and in the optimizer."""
    names = group.get("param_names")
    return f"parameter '{names[index]}'" if names and index < len(names) else f"parameter {position}"


def _is_sequence(value: Any) -> bool:
    if isinstance(value, (tuple, Sequence)):  # The common type comes first, as testing for an abstract one is slow.
        return not isinstance(value, str)
    return isinstance(value, Tensor | np.ndarray) and value.ndim == 1


def has_parts(value: Any) -> bool:
    """Whether an option's value, or a part of it, is a sequence. An array of one element is a number."""
    return math.prod(value.shape) != 1 if isinstance(value, Tensor | np.ndarray) else _is_sequence(value)


def _rows(rule: Rule, field: Field, table: Any, read_tensor: TensorReader) -> tuple[tuple[Any, ...], ...]:
    """A table's rows of numbers. It may be given as a single row, or if it has one column, as a flat sequence."""

    def refusal(fault: str) -> OptionTypeError:
        forms = [f"a row ({', '.join(field.columns)})", "a table of such rows", *map(repr, field.choices)]
        return OptionTypeError(f"{rule.name}: {field.name} must be {' or '.join(forms)}, {fault}")

    def converted(at: int, row: Any) -> Iterator[Any]:
        if len(cells := row if has_parts(row) else [row]) != width:
            raise refusal(f"but its row {at} is {row!r}" if is_table else f"not {table!r}")
        for column, cell in zip(field.columns, cells, strict=True):
            name = f"{column} in row {at} of {field.name}"
            number = _converted(rule, Field(name, "float"), cell, read_tensor)
            if isinstance(number, float) and not math.isfinite(number):
                raise refusal(f"but {column} in its row {at} is {number}")
            yield number

    width = len(field.columns)
    if isinstance(table, str) or (has_parts(table) and not len(table)):
        raise refusal(f"not {table!r}")
    is_table = has_parts(table) and (width == 1 or any(map(has_parts, table)))
    return tuple(tuple(converted(at, row)) for at, row in enumerate(table if is_table else [table]))


def _converted(rule: Rule, field: Field, value: Any, read_tensor: TensorReader) -> Any:
    """A field's value as generated code takes it. One of another type raises an error."""
    if type(value) is _OWN_TYPES.get(field.kind) or (value is None and field.optional):
        return value
    if field.kind == "table":
        return value if isinstance(value, str) and value in field.choices else _rows(rule, field, value, read_tensor)
    if field.kind == "choice":
        if isinstance(value, str) and value in field.choices:
            return value
    elif field.kind == "bool":
        # To torch's classes, None is false.
        if value is None or (isinstance(value, Real | np.bool_) and value in (0, 1)):
            return bool(value)
    elif isinstance(value, Tensor):
        if field.kind == "float" and value.numel() == 1 and not value.is_complex():
            return read_tensor(field.name, value)
    elif isinstance(value, np.ndarray) and value.size == 1:
        return _converted(rule, field, value.item(), read_tensor)
    elif isinstance(value, (int, float, Real)) and (field.kind == "float" or float(value).is_integer()):
        return float(value)
    found = f"a {value.dtype} tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
    expected = (_EXPECTED.get(field.kind) or " or ".join(map(repr, field.choices))) + ", or None" * field.optional
    raise OptionTypeError(f"{rule.name}: {field.name} must be {expected}, not {found}")


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured on the current stream."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

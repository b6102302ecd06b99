"""Reads a spec's options from a parameter group, and checks them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.common.interface import GRAD_SCALE
from optdsl.runtime.model.rule import Field, Option, Requirement, Rule

Group = Mapping[str, Any]
# What becomes of an option that holds a tensor, given its name.
TensorReader = Callable[[str, Tensor], Any]


class OptionTypeError(TypeError, ValueError):
    """torch raises either type for such a mistake, depending on the optimizer, so handlers of both work."""


def read_options(
    rule: Rule, group: Group, read_tensor: TensorReader = lambda _, x: float(x.detach())
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for option in rule.options_in_groups:
        if option.name not in group and option.name != "maximize":
            raise ValueError(f"{rule.name} needs the option '{option.name}', which this parameter group lacks")
        read_option(rule, option, group.get(option.name), options, read_tensor)
    return options


def read_option(rule: Rule, option: Option, value: Any, options: dict[str, Any], read_tensor: TensorReader) -> None:
    """Adds it to `options`, or each of its members if it is a tuple."""
    if not option.is_tuple:
        options[option.name] = _converted(rule, option.fields[0], value, read_tensor)
        return
    if not _is_sequence(value) or len(value) != len(option.fields):
        names = ", ".join(field.name for field in option.fields)
        raise OptionTypeError(f"{rule.name}: {option.name} must be a tuple ({names}), not {value!r}")
    for field, member in zip(option.fields, value, strict=True):
        options[field.name] = _converted(rule, field, member, read_tensor)


def given_names(machine_eps: float, ndim: int | None, grad_scale: float | Tensor | None = None) -> dict[str, Any]:
    """What group values may depend on beside the options."""
    return {GRAD_SCALE: grad_scale, "machine_eps": machine_eps, "ndim": None if ndim is None else float(ndim)}


def label_of(group: Group, index: int, position: int) -> str:
    """How messages name a parameter, given its place in its group and in the optimizer."""
    names = group.get("param_names")
    return f"parameter '{names[index]}'" if names and index < len(names) else f"parameter {position}"


def _is_sequence(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim == 1
    return isinstance(value, Sequence) and not isinstance(value, str)


def _converted(rule: Rule, field: Field, value: Any, read_tensor: TensorReader) -> Any:
    if (type(value) is float and field.kind == "float") or (value is None and field.optional):
        return value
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
    elif isinstance(value, Real) and (field.kind == "float" or float(value).is_integer()):
        return float(value)
    found = f"a {value.dtype} tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
    raise OptionTypeError(f"{rule.name}: {field.name} must be {_expected(field)}, not {found}")


def _expected(field: Field) -> str:
    kinds = {"float": "a number or a one-element tensor", "int": "a whole number", "bool": "True or False"}
    expected = kinds.get(field.kind) or " or ".join(map(repr, field.choices))
    return f"{expected}, or None" if field.optional else expected


def check_requirements(rule: Rule, group: Group) -> None:
    """Raises a ValueError that names the option, the rule and the value."""
    options = read_options(rule, group)
    # A lazy module's parameters have no shape yet. A step refuses a rank that has no rule.
    params = enumerate(group.get("params", ()))
    ranks = {param.ndim: index for index, param in params if not torch.nn.parameter.is_lazy(param)}
    for requirement in rule.requirements:
        if not requirement.on_rank and not requirement.holds(options):
            raise _broken(rule, requirement, options)
        for rank, index in ranks.items() if requirement.on_rank else ():
            if not requirement.holds({**options, "ndim": float(rank)}):
                which = f"parameter '{group['param_names'][index]}'" if "param_names" in group else "a parameter"
                raise _broken(rule, requirement, options, f"{which} has shape {tuple(group['params'][index].shape)}")


def warn_of_near_misses(rule: Rule, group: Group) -> None:
    """A group may hold keys of the user's own, but one that is the end of an option's name is likely a slip."""
    names = [option.name for option in rule.options]
    for key in group.keys() - {*names, "params"}:
        for meant in (name for name in names if name.endswith(f"_{key}")):
            warnings.warn(f"{rule.name} has no option '{key}', and ignores it: did you mean '{meant}'?", stacklevel=3)


def _broken(rule: Rule, requirement: Requirement, options: dict[str, Any], *more: str) -> ValueError:
    tuples = {field.name: option.name for option in rule.options if option.is_tuple for field in option.fields}
    facts = [
        f"{name}{f' (in {tuples[name]})' if name in tuples else ''} is {options[name]!r}" for name in requirement.fields
    ]
    return ValueError(f"{rule.name} requires {requirement.text}, but {' and '.join([*facts, *more]) or 'it fails'}")


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured on the current stream."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

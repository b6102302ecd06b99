"""Computes the numbers that a spec reports. All the tensors that they need are read from a device together."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.runtime.model import memory
from optdsl.runtime.model.grouping import grouped
from optdsl.runtime.model.options import Group, read_options
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.placements import local


class Subject(NamedTuple):
    """What one parameter's reports are made from."""

    rule: Rule
    group: Group
    state: Mapping[str, Any]


def numbers_of(subjects: Sequence[Subject]) -> list[dict[str, float]]:
    """Each subject's reports, by name."""
    groups = {id(group): (rule, group) for rule, group, _ in subjects if rule.reports}
    of_groups = {key: _values_of(*each) for key, each in groups.items()}
    of_states = [{key: state.get(key, fill) for key, fill in _scalars_of(rule).items()} for rule, _, state in subjects]
    _read_in_place([*of_groups.values(), *of_states])
    known = (of_groups.get(id(each.group), {}) | own for each, own in zip(subjects, of_states, strict=True))
    return [
        {name: float(formula(values)) for name, formula in each.rule.reports.items()}
        for each, values in zip(subjects, known, strict=True)
    ]


def _values_of(rule: Rule, group: Group) -> dict[str, Any]:
    """A group's options and shared states. Tensors are left unread."""
    shared = {each.name: group[each.name] for each in rule.shared if each.name in group}
    return read_options(rule, group, lambda _, tensor: tensor) | shared


@cache
def _scalars_of(rule: Rule) -> dict[str, float]:
    """The keys of a parameter's state that a report may read, with their values before the first step."""
    states = [each for variant in rule.variants for each in variant.states]
    arrays = {each.name for each in states if each.level != "tensor"}  # A key may be a scalar only for some ranks.
    return {each.name: each.fill for each in states if each.name not in arrays} | {"step": 0.0} if rule.reports else {}


def _read_in_place(tables: Iterable[dict[str, Any]]) -> None:
    """Replaces each one-element tensor with its number, or with NaN if it has no values."""
    places = ((table, name, local(x)) for table in tables for name, x in table.items() if isinstance(x, Tensor))
    with torch.no_grad():
        for alike in grouped((each[2].device, each) for each in places).values():
            stacked = torch.stack([tensor.reshape(()) if tensor.ndim else tensor for *_, tensor in alike])
            numbers = stacked.tolist() if memory.has_values(stacked) else [torch.nan] * len(alike)
            for (table, name, _), number in zip(alike, numbers, strict=True):
                table[name] = float(number)

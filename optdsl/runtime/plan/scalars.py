"""Keeps a bucket's table of scalars up to date. Python runs only for the options that have changed."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, compress, count, cycle, repeat
from numbers import Real
from operator import is_, is_not, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.base import Ints, Scalars
from optdsl.runtime.model.options import read_option, read_options, refuse_zero_divisors
from optdsl.runtime.model.settings import DEFAULTS, Settings, defaults_for
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.members import BucketKey

_UNREAD = object()
_IMMUTABLE = (float, int, str, type(None), torch.dtype, Real)


class ScalarTable:
    """A row for each of `groups`. A cell is what a group holds under one key: a setting, or then an option."""

    def __init__(self, key: BucketKey, groups: Sequence[int]) -> None:
        self._key, self._groups = key, groups
        settings = defaults_for(key.rule)
        self._options = [*repeat(None, len(settings)), *key.rule.options_in_groups]
        self._get_cells = itemgetter(*settings, *(option.name for option in key.rule.options_in_groups))
        self._cells: list[Any] = [_UNREAD] * (len(groups) * len(self._options))
        self._dirty: set[int] = set()
        self._was_scaled = False
        fields = {name for each in key.variant.divisors for name in each.fields}
        self._divides = {each.name for each in key.rule.options if any(f.name in fields for f in each.fields)}
        names = ((each.name, {each.name, *(field.name for field in each.fields)}) for each in key.rule.options)
        self._fixes = {name for name, own in names if not own.isdisjoint(key.rule.fixed)}
        self._suspect: set[int] = set()  # Rows in which a divisor may have become zero.
        numbers = np.zeros((len(groups), key.variant.number_count))
        self.scalars = Scalars([dict(key.facts) for _ in groups], [()] * len(groups), numbers, set())

    def refresh(self, inputs: Inputs, rows: Ints) -> bool:
        """Brings `rows` up to date, unless a group's settings or flags are no longer the bucket's."""
        key, options, wanted = self._key, self.scalars.options, set(rows.tolist()) if len(self._groups) > 1 else {0}
        groups = list(map(inputs.groups.__getitem__, self._groups))
        try:
            cells = list(chain.from_iterable(map(self._get_cells, groups)))
        except KeyError:  # A setting may be left out, and `read_options` names an option that is.
            for row in wanted:
                read_options(key.rule, groups[row], key.read_tensor)
            cells = list(chain(*(self._get_cells(defaultdict(bool, DEFAULTS | dict(each))) for each in groups)))
        checked, width = None, len(self._options)
        for at in list(compress(count(), map(is_not, cells, self._cells))):
            if (row := at // width) not in wanted:
                continue
            cell, self._cells[at] = cells[at], _UNREAD
            if option := self._options[at % width]:
                self._dirty.add(row)
                if option.name in self._divides:
                    self._suspect.add(row)
                read_option(key.rule, option, cell, options[row], key.read_tensor)
            is_setting = option is None or option.name in self._fixes
            if is_setting and row != checked and Settings.of(key.rule, groups[checked := row]) != key.settings:
                return False
            self._cells[at] = cell if type(cell) is float or _is_immutable(cell) else _UNREAD
        if inputs.grad_scale is not None or self._was_scaled or inputs.shared:
            self._was_scaled = inputs.grad_scale is not None
            common = None if inputs.shared else key.read_givens(inputs.givens(0))
            for number, each in zip(self._groups, options, strict=True):
                each.update(common or key.read_givens(inputs.givens(number)))
            self._dirty.update(range(len(groups)))
        for row in self._suspect & wanted:
            refuse_zero_divisors(key.rule, key.variant.divisors, options[row])
            self._suspect.remove(row)
        return not self._dirty or self._compute(list(self._dirty & wanted))

    def _compute(self, rows: list[int]) -> bool:
        key, scalars, flag_count = self._key, self.scalars, len(self._key.flag_values)
        values = list(map(key.variant.group_values, map(scalars.options.__getitem__, rows)))
        flags = chain(*map(itemgetter(slice(flag_count)), values))
        is_plain = not key.variant.none_misuses and all(map(is_, flags, cycle(key.flag_values)))
        for row, each in zip(rows, values, strict=True):
            scalars.values[row], settled = (each, None) if is_plain else key.group_values(scalars.options[row])
            if not is_plain and settled != key.flag_values:
                return False
        if key.route.backend.is_kernel:
            numbers = list(chain(*map(itemgetter(slice(flag_count, None)), values)))
            width, reads_on_device = key.variant.number_count, key.route.backend.reads_on_device
            scalars.on_device.difference_update(rows)
            for at in compress(count(), map(isinstance, numbers, repeat(Tensor))) if reads_on_device else ():
                scalars.on_device.add(rows[at // width])
                numbers[at] = 0.0
            scalars.numbers[rows] = np.array(numbers, np.float64).reshape(len(rows), width)
        self._dirty.difference_update(rows)
        return True


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, _IMMUTABLE)

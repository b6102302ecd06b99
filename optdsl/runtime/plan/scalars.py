"""Keeps a bucket's table of scalars up to date. Python runs only for the options that have changed."""

from collections.abc import Sequence
from itertools import chain, compress, count, repeat
from numbers import Real
from operator import is_not, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.base import Ints, Scalars
from optdsl.runtime.model.options import read_option, read_options
from optdsl.runtime.model.settings import DEFAULTS, Settings
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.members import BucketKey

_UNREAD = object()
_IMMUTABLE = (float, int, str, type(None), torch.dtype, Real)


class ScalarTable:
    """A row for each of `groups`. A cell is what a group holds under one key: a setting, or then an option."""

    def __init__(self, key: BucketKey, groups: Sequence[int]) -> None:
        self._key, self._groups = key, groups
        self._options = [*repeat(None, len(DEFAULTS)), *key.rule.options_in_groups]
        self._get_cells = itemgetter(*DEFAULTS, *(option.name for option in key.rule.options_in_groups))
        self._cells: list[Any] = [_UNREAD] * (len(groups) * len(self._options))
        self._dirty: set[int] = set()
        self._was_scaled = False
        numbers = np.zeros((len(groups), key.variant.number_count))
        self.scalars = Scalars([key.givens(None) for _ in groups], [()] * len(groups), numbers, set())

    def refresh(self, inputs: Inputs, rows: Ints) -> bool:
        """Brings `rows` up to date, unless a group's settings or flags are no longer the bucket's."""
        key, options, wanted = self._key, self.scalars.options, set(rows.tolist()) if len(self._groups) > 1 else {0}
        groups = list(map(inputs.groups.__getitem__, self._groups))
        try:
            cells = list(chain.from_iterable(map(self._get_cells, groups)))
        except KeyError:  # A setting may be left out, and `read_options` names an option that is.
            groups = [{"maximize": False, **DEFAULTS, **group} for group in groups]
            for group in groups:
                read_options(key.rule, group, key.read_tensor)
            cells = list(chain.from_iterable(map(self._get_cells, groups)))
        checked = None
        for at in list(compress(count(), map(is_not, cells, self._cells))):
            row, column = divmod(at, len(self._options))
            if row not in wanted:
                continue
            if option := self._options[column]:
                self._dirty.add(row)
                read_option(key.rule, option, cells[at], options[row], key.read_tensor)
            elif row != checked:
                if Settings.of(groups[row]) != key.settings:
                    return False
                checked = row
            self._cells[at] = cells[at] if _is_immutable(cells[at]) else _UNREAD
        if inputs.grad_scale is not None or self._was_scaled:
            givens, self._was_scaled = key.givens(inputs.grad_scale), inputs.grad_scale is not None
            for each in options:
                each.update(givens)
            self._dirty.update(range(len(groups)))
        return all(map(self._compute, self._dirty & wanted))

    def _compute(self, row: int) -> bool:
        key, scalars = self._key, self.scalars
        scalars.values[row], flags = key.group_values(scalars.options[row])
        if flags != key.flag_values:
            return False
        if key.route.backend.is_kernel:
            numbers = scalars.values[row][len(flags) :]
            scalars.on_device.discard(row)
            if key.route.backend.reads_on_device and any(map(isinstance, numbers, repeat(Tensor))):
                scalars.on_device.add(row)
                numbers = tuple(0.0 if isinstance(each, Tensor) else each for each in numbers)
            scalars.numbers[row] = numbers
        self._dirty.discard(row)
        return True


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, _IMMUTABLE)

"""Keeps a bucket's table of scalars up to date. Python runs only for the groups that have changed."""

from collections.abc import Sequence
from itertools import chain, compress, count, cycle, repeat
from operator import is_, itemgetter, ne
from typing import Any

import numpy as np
from torch import Tensor

from optdsl.runtime.backends.base import Scalars
from optdsl.runtime.model.options import refuse_zero_divisors
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.keys import BucketKey


class ScalarTable:
    """The values that depend on options alone, in a row for each of the groups with these `numbers`."""

    def __init__(self, key: BucketKey, numbers: Sequence[int]) -> None:
        self._key, self._numbers = key, numbers
        # The version of its group that each row was computed from, or None if the row holds for one call only.
        self._versions: list[int | None] = [None] * len(numbers)
        self._settings = key.settings  # The last object that was found equal to the key's.
        divisors = {name for each in key.variant.divisors for name in each.fields}
        self._get_divisors, self._sound_divisors = itemgetter(*divisors) if divisors else None, set[Any]()
        table = np.zeros((len(numbers), key.variant.number_count))
        self.scalars = Scalars([{}] * len(numbers), [()] * len(numbers), table, set())

    def refresh(self, inputs: Inputs, wanted: set[int]) -> bool:
        """Brings the `wanted` rows up to date. False if a group's settings or flags are no longer the bucket's."""
        key, groups = self._key, inputs.resolved
        versions = list(map(groups.versions.__getitem__, self._numbers))
        if is_given := inputs.grad_scale is not None or bool(inputs.shared):
            rows = list(wanted)
        elif versions == self._versions:
            return True
        else:
            rows = list(wanted.intersection(compress(count(), map(ne, versions, self._versions))))
        givens = None if inputs.shared else key.facts | key.with_tensors_read(inputs.givens(0))
        for row in rows:
            number, self._versions[row] = self._numbers[row], None
            if (settings := groups.settings[number]) is not self._settings and settings != key.settings:
                return False
            self._settings, options = settings, groups.options[number]
            if number in groups.with_tensors:
                options, versions[row] = key.with_tensors_read(options), -1
            self.scalars.options[row] = options | (givens or key.facts | key.with_tensors_read(inputs.givens(number)))
        if not self._compute(rows):
            return False
        for row in () if is_given else rows:
            self._versions[row] = versions[row]
        return True

    def _compute(self, rows: list[int]) -> bool:
        key, scalars, flag_count = self._key, self.scalars, len(self._key.flag_values)
        options = list(map(scalars.options.__getitem__, rows))
        if self._get_divisors and not self._sound_divisors.issuperset(map(self._get_divisors, options)):
            distinct = dict(zip(map(self._get_divisors, options), options, strict=True))
            for each in distinct.values():
                refuse_zero_divisors(key.rule, key.variant.divisors, each)
            self._sound_divisors = set(distinct)
        values = list(map(key.variant.group_values, options))
        flags = chain(*map(itemgetter(slice(flag_count)), values))
        is_plain = not key.variant.none_misuses and all(map(is_, flags, cycle(key.flag_values)))
        for row, each in zip(rows, values, strict=True):
            scalars.values[row], settled = (each, None) if is_plain else key.group_values(scalars.options[row])
            if not is_plain and settled != key.flag_values:
                return False
        if key.route.backend.is_kernel and rows:
            numbers = list(chain(*map(itemgetter(slice(flag_count, None)), values)))
            width, reads_on_device = key.variant.number_count, key.route.backend.reads_on_device
            scalars.on_device.difference_update(rows)
            for at in compress(count(), map(isinstance, numbers, repeat(Tensor))) if reads_on_device else ():
                scalars.on_device.add(rows[at // width])
                numbers[at] = 0.0
            scalars.numbers[rows] = np.array(numbers, np.float64).reshape(len(rows), width)
        return True

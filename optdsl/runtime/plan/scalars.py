"""Keeps a bucket's table of scalars up to date. Python runs only for the groups that have changed."""

from collections.abc import Sequence
from itertools import compress, count, repeat
from operator import is_, ne
from struct import Struct
from typing import Any

import numpy as np
from torch import Tensor

from optdsl.runtime.backends.base import Scalars
from optdsl.runtime.model.options import refuse_zero_divisors
from optdsl.runtime.plan.call import autograd_if
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.keys import BucketKey


class ScalarTable:
    """The values that depend on options alone, in a row for each of the groups with these `numbers`."""

    def __init__(self, key: BucketKey, numbers: Sequence[int]) -> None:
        self._key, self._numbers = key, numbers
        # The version of its group that each row was computed from, or None if the row holds for one call only.
        self._versions: list[int | None] = [None] * len(numbers)
        self._settings = key.settings  # The last object that was found equal to the key's.
        # The options that divisors are made of, and for each row the last values with which no divisor was zero.
        self._divisors = [name for each in key.variant.divisors for name in each.fields]
        self._checked: list[list[Any]] = [[]] * len(numbers)
        self._row = Struct(f"{key.variant.number_count}d")
        table = np.zeros((len(numbers), key.variant.number_count))
        self.scalars = Scalars([{}] * len(numbers), [()] * len(numbers), table, set())

    def refresh(self, inputs: Inputs, wanted: set[int]) -> bool:
        """Brings the `wanted` rows up to date, and tells whether their groups' settings and flags still fit the key."""
        key, groups = self._key, inputs.resolved
        versions = list(map(groups.versions.__getitem__, self._numbers))
        if is_given := inputs.grad_scale is not None or bool(inputs.shared):
            rows = list(wanted)
        elif versions == self._versions:
            return True
        else:
            rows = list(wanted.intersection(compress(count(), map(ne, versions, self._versions))))
        with autograd_if(key.settings.differentiable):
            givens = None if inputs.shared else key.facts | key.with_tensors_read(inputs.given_values(0))
            for row in rows:
                number, self._versions[row] = self._numbers[row], None
                if (settings := groups.settings[number]) is not self._settings and settings != key.settings:
                    return False
                self._settings, options = settings, groups.options[number]
                if has_tensors := number in groups.with_tensors:
                    options = key.with_tensors_read(options)
                own = givens or key.facts | key.with_tensors_read(inputs.given_values(number))
                if not self._compute(row, options | own):
                    return False
                self._versions[row] = None if is_given or has_tensors else versions[row]
        return True

    def _compute(self, row: int, options: dict[str, Any]) -> bool:
        """Fills one row, and tells whether its flags are still the key's."""
        key, scalars, flag_count = self._key, self.scalars, len(self._key.flag_values)
        divisors = list(map(options.__getitem__, self._divisors))
        if divisors and not (self._checked[row] and all(map(is_, divisors, self._checked[row]))):
            refuse_zero_divisors(key.rule, key.variant.divisors, options)
            self._checked[row] = divisors
        values = key.variant.group_values(options)
        if key.variant.none_misuses or not all(map(is_, values, key.flag_values)):
            values, flags = key.group_values(options)
            if flags != key.flag_values:
                return False
        if key.is_sparse and key.spares_rows(options) != key.in_rows:
            return False
        scalars.options[row], scalars.values[row] = options, values
        if (backend := key.route.backend).is_kernel:
            numbers: Sequence[Any] = values[flag_count:]
            scalars.on_device.discard(row)
            if backend.reads_on_device and any(map(isinstance, numbers, repeat(Tensor))):
                scalars.on_device.add(row)
                numbers = [0.0 if isinstance(each, Tensor) else each for each in numbers]
            self._row.pack_into(scalars.numbers.data, row * self._row.size, *numbers)
        return True

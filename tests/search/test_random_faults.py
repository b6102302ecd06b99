"""On specs that nobody wrote, each NaN that a step stores is traced to a value that has one or an infinity."""

from random import Random

import numpy as np
import pytest

from optdsl import interpret
from tests.frontend.support import checked
from tests.search import random_specs


@pytest.mark.quick(seed=[0, 1, 2])
@pytest.mark.parametrize("seed", range(80))
def test_every_stored_nan_has_a_cause(seed):
    rng, numbers = Random(seed), np.random.default_rng(seed)
    drawn = random_specs.spec(rng, is_sharing=seed % 3 == 1, has_matrices=seed % 3 == 2)
    program, options = checked(drawn.text), random_specs.options(rng)
    shapes = [(3, 4), (2, 3, 2)] + [(), (3,)] * (not drawn.has_axes)
    params = [interpret.Parameter(np.asarray(numbers.normal(size=shape))) for shape in shapes]
    groups, records = [interpret.Group(params, options)], {}
    for odd in (1.0, 0.0, rng.choice([np.nan, np.inf, 1e200]), 1.0):
        for each in params:
            each.grad = np.asarray(numbers.normal(size=each.value.shape))
        params[0].grad[0] *= odd
        interpret.run(program, groups, watch=records.__setitem__)
        for each in params:
            spoilt = {name for name, value in {**each.state, "param": each.value}.items() if np.isnan(value).any()}
            if spoilt and records[each].method is None:
                fault = records[each].fault
                assert fault and fault.reaches, drawn.text
                assert not np.isfinite(fault.observation.counted).all(), drawn.text

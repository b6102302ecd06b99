"""Random layouts, storage offsets, dtypes and magnitudes, with guard values around every tensor."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from optdsl.optim import Prodigy
from tests.search.layouts import Layouts
from tests.support.catalogue import SPECS
from tests.support.device import BACKENDS
from tests.support.oracle import Oracle, random

SHAPES = st.lists(st.sampled_from([1, 2, 3, 5, 8, 17, 33]), max_size=4).filter(lambda shape: math.prod(shape) < 3000)
MAGNITUDES = {
    torch.float64: [1e-100, 1.0, 1e100],
    torch.float32: [1e-12, 1e-4, 1.0, 1e10],
    torch.bfloat16: [1e-12, 1.0, 1e10],
    torch.float16: [1e-3, 1.0, 100.0],
}


@pytest.mark.parametrize("backend", BACKENDS)
@given(data=st.data(), spec=st.sampled_from(SPECS), shapes=st.lists(SHAPES, min_size=1, max_size=3))
def test_random_tensors(backend, data, spec, shapes):
    shapes, layouts = spec.shapes(map(tuple, shapes)), Layouts(data.draw(st.randoms()))
    assume(shapes)
    dtype = data.draw(st.sampled_from(list(MAGNITUDES)))
    params = [layouts.embed(random(shape, seed, dtype)) for seed, shape in enumerate(shapes)]
    oracle = Oracle(spec, spec.cls(params, **spec.with_lr, backend=backend))
    scale = data.draw(st.sampled_from(MAGNITUDES[dtype]))
    for step in range(2):
        for seed, param in enumerate(params):
            param.grad = layouts.embed((scale * random(param.shape, 10 * step + seed + 5)).to(dtype))
            state = oracle.optimizer.state.get(param, {})
            state.update({key: layouts.embed(value, plain=True) for key, value in state.items()})
        oracle.resync()
        oracle.step()
        oracle.check()
    assert layouts.guards_stand()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_subnormal_state_is_one_of_the_two_nearest_values(backend):
    param = random((64,), 0, torch.bfloat16)
    param.grad = torch.full_like(param, 2.0**-41)
    (optimizer := Prodigy([param], backend=backend)).step()
    exact = 1e-6**2 * (1 - 0.999) * 2.0**-82 / 2.0**-133
    stored = optimizer.state[param]["exp_avg_sq"].double() / 2.0**-133
    assert set(stored.tolist()) == {math.floor(exact), math.ceil(exact)}

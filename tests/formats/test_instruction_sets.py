"""The C kernels' formats under each instruction set that this processor has, and their code for those that it lacks."""

import math
import re
from functools import partial

import pytest
import torch

from optdsl.optim import AdamW
from optdsl.runtime.backends.c import libraries
from optdsl.runtime.formats.blocks.codes import decode
from tests.formats.test_blocks import keeper, spread
from tests.runtime.test_c_functions import assembly, needs_gcc
from tests.support.oracle import assert_identical, random

# Full blocks, rows that end inside a block or inside a vector, rows of several tiles, and short blocks.
SHAPES = [(48, 128), (130, 40), (130, 37), (9, 769), (3, 3001), (1, 5000), (700, 7), (300, 16), (150, 31)]
LEVELS = list(libraries.LEVELS)
OWN_LEVEL = torch.backends.cpu.get_cpu_capability().lower()


@pytest.fixture(params=LEVELS)
def instruction_set(request, monkeypatch):
    if not libraries.HAS_LEVELS or LEVELS.index(request.param) > LEVELS.index(OWN_LEVEL):
        pytest.skip("this processor lacks it")
    if request.param != OWN_LEVEL:
        monkeypatch.setenv("OPTDSL_CFLAGS", " ".join(libraries.LEVELS[request.param]))


class Kept:
    """Stores values in 8 bits, and then takes steps that leave them as they are."""

    def __init__(self, values, backend="c"):
        self.params = list(map(torch.zeros_like, values))
        self.optimizer = keeper()(self.params, state_dtype=torch.int8, backend=backend)
        self.step(values)

    def step(self, grads=None):
        for at, param in enumerate(self.params):
            param.grad = grads[at] if grads else torch.full_like(param, 12345)
        self.optimizer.step()
        self.states = [self.optimizer.state[param]["kept"].clone() for param in self.params]


def test_codes_are_the_references_and_decode_as_its_do(instruction_set):
    values = [spread(shape, seed) for seed, shape in enumerate(SHAPES)]
    for each in values:
        flat = each.view(-1)
        flat[::97], flat[5], flat[1500], flat[-1], flat[2000:2200] = 0, math.inf, -math.inf, math.nan, -0.0
    ours, reference = Kept(values), Kept(values, "single")
    for state, expected in zip(ours.states, reference.states, strict=True):
        assert_identical(state.scales, expected.scales)
        gaps = (state.codes - expected.codes).view(torch.int8)
        assert gaps.int().abs().max() <= 1 and gaps.count_nonzero() < 1e-3 * gaps.numel()
    expected = [state.float() for state in ours.states]
    ours.step()
    assert_identical(ours.params, expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_every_code_survives_a_step_that_changes_nothing(instruction_set, sign):
    rows, highest = 8192, 255 if sign > 0 else 127
    codes = torch.randint(1, highest + 1, (rows, 64), generator=torch.Generator().manual_seed(0))
    codes[:, 0] = highest
    codes[:, 1::2] *= sign
    scales = sign * (8 * random((rows, 1), 0, torch.float32)).exp()
    kept = Kept([decode(codes := codes.to(torch.uint8), scales, torch.empty(rows, 64))])
    for _ in range(8):
        kept.step()
    assert torch.equal(kept.states[0].codes, codes)


@pytest.mark.parametrize("width", [37, 64])
def test_an_average_that_has_decayed_to_subnormals_keeps_its_values(instruction_set, width):
    """Each value is its block's peak, whose code would wrap around if a root were too large."""
    sizes = torch.arange(1, 4097, dtype=torch.int32).view(torch.float32)
    values = torch.cat([sizes, -sizes])[:, None].expand(-1, width).contiguous()
    assert_identical(Kept([values]).states[0].float(), values)


@needs_gcc
@pytest.mark.quick(level=["avx512"], options=[{"state_dtype": torch.int8}])
@pytest.mark.parametrize("level", ["avx2", "avx512"])
@pytest.mark.parametrize("options", [{}, {"exact_weights": True}, {"state_dtype": torch.int8}], ids=str)
def test_every_format_updates_in_the_widest_vectors(options, level, monkeypatch, tmp_path):
    loops, _ = assembly(partial(AdamW, **options), torch.bfloat16, level, monkeypatch, tmp_path)
    assert re.search({"avx2": "vsqrtps.*ymm", "avx512": "vsqrtps.*zmm"}[level], loops)

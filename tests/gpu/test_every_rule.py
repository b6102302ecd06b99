"""Every bundled spec follows the interpreter on a GPU."""

import torch

from tests.gpu.support import LARGE, SMALL, cases
from tests.support.catalogue import SPECS
from tests.support.oracle import SHAPES, Oracle, backends_of
from tests.triton.support import params_on

# The interpreter would take minutes to multiply or decompose the large ones.
FOR_MATRIX_RULES = [(96, 96), (40, 130), (4099,), (3, 20, 96), (16, 8, 3, 3)]


@cases(SPECS)
def test_float64_follows_the_interpreter(spec, backend, gpu):
    optimizer = spec.cls(
        params_on(gpu.device, spec.shapes(SHAPES)), **spec.busy_options, maximize=True, backend=backend
    )
    assert backends_of(optimizer) == {backend}
    Oracle(spec, optimizer).follow(8 if gpu.is_real else 1)


@cases(SPECS)
def test_float32_and_bfloat16_follow_the_interpreter(spec, backend, gpu):
    shapes = spec.shapes(gpu.shapes(FOR_MATRIX_RULES if spec.has_matrix_stage else LARGE, SMALL))
    params = [*params_on(gpu.device, shapes, torch.float32), *params_on(gpu.device, shapes[:2], torch.bfloat16)]
    optimizer = spec.cls(params, **spec.with_lr, backend=backend)
    assert backends_of(optimizer) == {backend}
    Oracle(spec, optimizer).follow(2, resync=True)

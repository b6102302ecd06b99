"""The kernels compute what the interpreter does, for every shape of tile and both sides of each boundary."""

import math

import pytest
import torch
import triton.language as tl

from optdsl.runtime.backends.triton.launch import Launch, options_for
from optdsl.runtime.backends.triton.layout import Config
from optdsl.runtime.backends.triton.reductions import combine
from tests.support.catalogue import BY_STEM, SPECS
from tests.support.oracle import SHAPES, Oracle, assert_identical, backends_of, random, set_grads, snapshot, train
from tests.triton.support import each_device, local_spec, params_on, quick_for

pytestmark = each_device

# Several programs each, with ragged edges: for each tile, for batches, and for each kind of small matrix.
TILED = [(19, 520), (130, 40), (600, 8), (700, 3), (1, 4100), (2, 40, 30), (70, 3, 3), (1100, 1, 1), (5, 50, 3)]
# A matrix for each thread, and folded rows that end inside a vector.
TILED += [(131, 3, 3), (129, 5, 2), (441, 7)]
# Strips of several tiles with a short last one, and reductions of many parts.
STRIPS = [(269, 256), (4200, 16), (9, 8500), (300_001,), (3, 300, 130), (130, 17, 17), (40, 200, 3, 3)]
STRIPS += [(127, 257), (5003, 7), (1501, 37), (4001, 1), (300, 5, 5), (200, 1, 7), (200, 3, 1)]


def follow(spec, params, steps=2, **options):
    optimizer = spec.cls(params, backend="triton", **options)
    assert backends_of(optimizer) == {"triton"}
    Oracle(spec, optimizer).follow(steps, resync=params[0].dtype != torch.float64)
    return optimizer


@pytest.mark.parametrize("spec", quick_for(SPECS, "adafactor", "adamw"))
def test_tiled_shapes(spec, device):
    follow(spec, params_on(device, spec.shapes([(), (4099,), *TILED])), **spec.busy_options)


@pytest.mark.parametrize("spec", quick_for(SPECS, "adafactor"))
def test_strips_of_several_tiles(spec, device):
    follow(spec, params_on(device, spec.shapes([(269, 256), (65_541,)]), torch.float32), steps=1, **spec.with_lr)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("stem", ["adafactor", "lamb"])
def test_large_shapes_in_each_dtype(stem, dtype, device):
    spec = BY_STEM[stem]
    follow(spec, params_on(device, [*SHAPES, *STRIPS], dtype), steps=1, **spec.with_lr)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(1, 1), (11, 270), (2, 300, 5), (3, 2, 3), (9, 1, 5), (130, 2, 3), (301, 3)], {}),
        ([(2, 33, 35), (3, 1, 1)], {"options": False, "num_warps": True}),
        pytest.param([*TILED, *STRIPS[:3]], {"num_warps": True}, marks=pytest.mark.slow),
    ],
)
def test_every_reduction(shapes, options, device):
    follow(local_spec("reductions"), params_on(device, shapes), **options)


@pytest.mark.parametrize("shape", [(9, 300), (3, 3, 3), (128, 2, 3)])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_reductions_pass_on_what_is_not_finite(shape, value, device):
    spec, params = local_spec("reductions"), params_on(device, [shape])
    oracle = Oracle(spec, spec.cls(params, backend="triton"))
    set_grads(params, 0)
    params[0].grad.view(-1)[-2] = value
    oracle.step()
    oracle.check()


@pytest.mark.parametrize(("parts", "width"), [(1, 300), (30, 5), (33, 9), (300, 1)])
@pytest.mark.parametrize("operator", ["sum", "amax", "amin"])
def test_partials_are_combined_in_float64(operator, parts, width, device):
    partials = random((parts, width), 0, torch.float32).to(device)
    totals = torch.zeros(width + 1, dtype=torch.float64, device=device)
    table = torch.tensor([partials.data_ptr(), totals.data_ptr(), parts, width], device=device)
    programs = torch.tensor([0, 0, 0, 1], dtype=torch.int32, device=device)
    config = Config(tl.float32, (), False, 1, 1, 1, False, False, 1, False, 0)
    Launch(combine, 2, (table, programs, totals.new_zeros(1), config, operator), options_for(128), totals, 0).run()
    torch.testing.assert_close(totals[:-1], getattr(partials.double(), operator)(0), rtol=1e-14, atol=1e-14)
    assert totals[-1] == 0


def test_more_tensors_than_one_program_has_lanes(device):
    optimizer = follow(BY_STEM["radam"], params_on(device, [(2,)] * 65), steps=1)
    assert [state["step"].item() for state in optimizer.state.values()] == [1] * 65


@pytest.mark.parametrize("stem", ["adafactor", "adamw"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_unaligned_views_leave_their_neighbours_alone(stem, dtype, device):
    buffer = random((3000,), 0, dtype).to(device)
    before = buffer.clone()
    follow(BY_STEM[stem], [buffer[1:1025].view(16, 64), buffer[1027:2051], buffer[2056:2568].view(8, 64)], lr=0.1)
    for gap in (slice(0, 1), slice(1025, 1027), slice(2051, 2056), slice(2568, None)):
        assert_identical(buffer[gap], before[gap])


@pytest.mark.parametrize(
    ("param", "grad", "state"),
    [
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.float16, torch.bfloat16),
        (torch.float16, torch.float64, torch.float16),
        (torch.bfloat16, torch.bfloat16, torch.float64),
    ],
    ids=str,
)
def test_each_slot_has_its_own_dtype(param, grad, state, device):
    spec, params = BY_STEM["adamax"], params_on(device, [(24,), (5,)], param)
    optimizer = spec.cls(params, lr=0.5, state_dtype=state, backend="triton")
    oracle = Oracle(spec, optimizer)
    for each in params:
        each.grad_dtype = grad
        each.grad = random(each.shape, 5, grad).to(device)
    oracle.step()
    oracle.check()
    assert optimizer.state[params[0]]["exp_avg"].dtype == state


def test_other_tensors_do_not_change_a_result(device):
    shapes = [(19, 256), (64, 8), (3, 3, 3)]
    alone, together = (
        train(BY_STEM["adafactor"].cls(params_on(device, shapes[:count], torch.float32), backend="triton"), 1)
        for count in (1, 3)
    )
    assert_identical(snapshot(together)[0], snapshot(alone)[0])

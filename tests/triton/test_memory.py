"""Which addresses the kernels touch, and how many bytes they move."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.kernels.least import least_bytes
from benchmarks.kernels.traffic import traffic_of
from optdsl.runtime.backends.triton.backend import TritonBackend
from optdsl.runtime.backends.triton.launch import Launch
from tests.support.catalogue import BY_STEM
from tests.support.oracle import Oracle, assert_identical, make_params, params_of, set_grads, snapshot, train
from tests.triton.support import KERNELS_ONLY, interpreted, launches_of, local_spec, name_of, quick_for, untouched
from tests.triton.watch import Access, Trace, in_reverse, watching

pytestmark = interpreted

BIND = TritonBackend.bind
SHAPES = [(), (4099,), (19, 300), (300, 8), (2, 40, 30), (70, 3, 3), (130, 2, 3), (301, 3)]
WITH_REDUCTIONS = [
    *quick_for(KERNELS_ONLY, "adafactor", "adamw"),
    pytest.param(local_spec("reductions"), id="reductions"),
]


def optimizer_of(spec):
    return spec.cls(make_params(spec.shapes(SHAPES), torch.float32), **spec.busy_options, backend="triton")


@pytest.mark.parametrize("spec", WITH_REDUCTIONS)
def test_programs_stay_in_bounds_and_apart(spec):
    with watching() as traces, mock.patch.object(TritonBackend, "bind", autospec=True, side_effect=BIND) as bind:
        optimizer = train(optimizer_of(spec), 1)
    params, batches = params_of(optimizer), [call.args[1] for call in bind.call_args_list]
    # A measure writes its terms, and before the first update it reads step counts that the optimizer never holds.
    terms = [vector for batch in batches for vector in batch.terms.values()]
    counts = [count for batch in batches if batch.terms for count in batch.tensors["step"]]
    states = (*optimizer.state.values(), *optimizer._optdsl.hidden.values())
    written = [*params, *terms, *(tensor for state in states for tensor in state.values())]
    assert traces
    for trace in traces:
        launch = trace.launch
        writable = [*written, launch.scratch] if launch.scratch.numel() else written
        readable = [*writable, *counts, *(param.grad for param in params), *launch.arguments[:3]]
        assert trace.strays(readable, stores=False) == 0, name_of(launch)
        assert trace.strays(writable, stores=True) == 0, name_of(launch)
        assert trace.races() == 0, name_of(launch)

    with in_reverse():
        assert_identical(snapshot(train(optimizer_of(spec), 1)), snapshot(optimizer))


def test_the_checks_catch_planted_faults():
    tensor = torch.zeros(4)
    first, last = np.array([tensor.data_ptr()]), np.array([tensor.data_ptr() + 12])
    sound = [Access(0, False, first, 4), Access(0, True, first, 4), Access(1, False, last, 4)]
    assert (Trace(None, sound).races(), Trace(None, sound).strays([tensor], stores=False)) == (0, 0)
    assert Trace(None, [*sound, Access(1, False, first, 4)]).races() == 1
    assert Trace(None, [*sound, Access(1, True, first, 4)]).races() > 0
    assert Trace(None, [Access(0, True, last, 8), Access(0, True, first - 4, 4)]).strays([tensor], stores=True) == 2


def test_no_scratch_is_read_before_it_is_written(monkeypatch):
    """Bytes of 255 are NaN in every float dtype."""
    spec, empty = BY_STEM["adafactor"], torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: empty(*args, **kwargs).fill_(255))
    Oracle(spec, optimizer_of(spec)).follow(1)


@pytest.mark.parametrize("spec", quick_for(KERNELS_ONLY, "adafactor", "adamw"))
def test_bytes_moved_are_near_the_least(spec):
    shape = (16, 4096) if spec.is_elementwise else (512, 768)
    optimizer = spec.cls(make_params([shape], torch.float32), backend="triton")
    set_grads(params_of(optimizer), 0)
    optimizer.preinitialize()  # A measure does without the states that don't exist yet.
    moved, least = sum(traffic_of(launch).moved for launch in launches_of(optimizer)), least_bytes(optimizer)
    assert least <= moved <= 1.05 * least
    if expected := {"adafactor": 24, "adamw": 28}.get(spec.stem):
        assert least == expected * math.prod(shape) + (2 * 4 * sum(shape) if spec.stem == "adafactor" else 0)


def test_one_program_of_each_kind_stands_for_all():
    optimizer = BY_STEM["adafactor"].cls(make_params([(4099,), (19, 520), (1301, 7)], torch.float32), backend="triton")
    set_grads(params_of(optimizer), 0)
    for launch in launches_of(optimizer):
        with watching() as traces:
            launch.run()
        moved = sum(len(np.unique(access.addresses)) * access.itemsize for access in traces[0].accesses)
        assert traffic_of(launch).moved == moved, name_of(launch)


@pytest.mark.parametrize(("stem", "shape"), [("adamw", (16, 4096)), ("adamw", (9, 1100)), ("came", (70, 70))])
def test_8_bit_state_and_exact_weights(stem, shape):
    options = {"state_dtype": "int8", "exact_weights": True, "backend": "triton"}
    optimizer = BY_STEM[stem].cls(make_params([shape], torch.bfloat16), **options)
    with watching() as traces:
        [param] = params_of(train(optimizer, 1))
    written = [param, *tree_leaves(optimizer.state_dict()["state"]), *optimizer.state[param].values()]
    written = [each for each in written if type(each) in (torch.Tensor, torch.nn.Parameter)]
    for trace in traces:
        assert trace.races() == trace.strays([*written, trace.launch.scratch], stores=True) == 0
    if shape == (16, 4096):
        least = 2 * 4 + 2 + 2 * 2 * (1 + 4 / 64)
        assert least <= sum(trace.bytes_moved for trace in traces) / param.numel() <= 1.05 * least
        # What lies beyond the least is tables and scalars.
        arrays = [each for each in (*written, param.grad) if each.ndim]
        assert sum(trace.bytes_moved_within(arrays) for trace in traces) == least * param.numel()


def last_program_of(launch):
    table, programs, *rest = launch.arguments
    return launch._replace(programs=1, arguments=(table, programs[2 * launch.programs - 2 :], *rest), loaded=None)


@pytest.mark.parametrize(
    ("stem", "shape"),
    [("sgd", (2**31 + 8,)), ("adafactor", (2**16 + 8, 2**15)), ("adafactor", (2**21 + 1, 16, 64))],
    ids=["flat", "matrix", "batch"],
)
def test_offsets_reach_past_two_to_the_31(stem, shape):
    (param,) = untouched([shape], torch.bfloat16)
    optimizer = BY_STEM[stem].cls([param], backend="triton")
    with watching() as traces:
        Launch.run(last_program_of(launches_of(optimizer)[-1]))
    stored = np.concatenate([access.addresses for access in traces[0].accesses if access.is_store])
    assert stored.max() == param.data_ptr() + 2 * (param.numel() - 1)
    assert stored.min() >= param.data_ptr() + 2 * 2**31

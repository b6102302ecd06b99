"""What the launcher asks of the device, and what it reads again at every step."""

import operator
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from optdsl.runtime.backends.triton import backend, launch
from optdsl.tools.workloads import WORKLOADS
from tests.support.catalogue import BY_STEM, ROOT
from tests.support.oracle import Oracle, assert_identical, make_params, params_of, set_grads, snapshot, train
from tests.triton.support import KERNELS_ONLY, interpreted, launches_of, local_spec, name_of, untouched

pytestmark = interpreted

ADAFACTOR, ADAMW = BY_STEM["adafactor"], BY_STEM["adamw"]


def launches_for(spec, shapes, **options):
    return launches_of(spec.cls(untouched(shapes), backend="triton", **options))


@pytest.mark.parametrize("spec", KERNELS_ONLY, ids=repr)
def test_launches_do_not_grow_with_the_tensors(spec):
    def shapes(*sizes):
        """Each kind keeps to the same tiles, whether a rule sees its last two axes or its neurons."""
        kinds = (((8 * n,), (8 * n + 1,), (8 * n, 256), (256 * n, 8), (n + 64, 3, 3)) for n in sizes)
        return spec.shapes([shape for kind in kinds for shape in kind])

    # Small tensors alone need fewer, since they leave no partial results to combine.
    assert len(launches_for(spec, shapes(*range(1, 20), 200))) == len(launches_for(spec, shapes(1, 200)))


def test_launches_around_a_routine_do_not_grow_with_matrices_of_one_shape():
    muon = BY_STEM["muon"]
    assert len(launches_for(muon, [(8, 16)] * 20)) == len(launches_for(muon, [(8, 16)]))


def test_adamw_takes_two_launches():
    assert len(launches_for(ADAMW, WORKLOADS["gpt2"][2:18])) == 2


def test_a_loop_whose_guards_fail_is_not_launched():
    spec = local_spec("guarded")
    assert list(map(name_of, launches_for(spec, [(4, 400)]))) == ["matrix_tensor_0", "matrix_element_1"]
    for clips in (False, True):
        Oracle(spec, spec.cls(make_params([(4, 400), (3, 2, 2)]), clips=clips, backend="triton")).follow(1)


def test_scratch_is_under_two_percent_on_gpt2():
    params = untouched(WORKLOADS["gpt2"])
    launches = launches_of(ADAFACTOR.cls(params, backend="triton"))
    tensors = [tensor for one in launches for tensor in (one.scratch, *one.arguments[:3])]
    used = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    assert sum(used.values()) < 0.02 * sum(param.nbytes for param in params)


@pytest.mark.parametrize(("shape", "programs"), [((50257, 768), 1000), ((8, 4096), 16), ((4096, 8), 16)])
def test_a_matrix_is_spread_over_busy_programs(shape, programs):
    sweeps = [one for one in launches_for(ADAFACTOR, [shape]) if "element" in name_of(one)]
    assert len(sweeps) == 3
    for one in sweeps:
        config = one.arguments[3]
        assert one.programs >= programs
        assert config.vector == 4
        assert config.rows <= shape[0] and shape[1] % config.columns == 0


def test_small_matrices_have_no_row_or_column_buffers():
    launches = launches_for(ADAFACTOR, [(256, 256, 3, 3), (512, 256, 1, 1)])
    assert launches[0].scratch.nbytes < 0.005 * 4 * 256 * 256 * 9


def test_alignment_is_decided_at_every_step():
    (param,) = make_params([(64,)], torch.float32)
    optimizer, buffer = ADAMW.cls([param], backend="triton"), torch.ones(80)
    vectors = []
    for offset in (0, 1, 4, 2):
        param.grad = buffer[offset : offset + 64]
        vectors.append(launches_of(optimizer)[-1].arguments[3].vector)
    assert vectors == [4, 1, 4, 1]


def test_only_the_last_strip_of_a_ragged_tensor_goes_without_vectors():
    _, *sweeps = launches_for(ADAMW, [(5 * 1024 + 3,)])
    assert [(one.arguments[3].vector, one.programs) for one in sweeps] == [(4, 5), (1, 1)]


def test_only_what_has_changed_is_uploaded_again():
    optimizer = train(ADAMW.cls(make_params([(64,)]), backend="triton"), 1)
    (param,), scratch = params_of(optimizer), torch.empty(1024, dtype=torch.uint8)

    def changes():
        old = launches[-1].arguments
        with mock.patch.object(torch, "empty", return_value=scratch):
            launches[:] = launches_of(optimizer)
        return [
            name
            for name, *pair in zip(("table", "programs", "numbers"), old, launches[-1].arguments, strict=False)
            if operator.is_not(*pair)
        ]

    launches = launches_of(optimizer)
    assert changes() == ["table"]  # The scratch has moved.
    assert changes() == []
    optimizer.param_groups[0]["lr"] = 0.5
    assert changes() == ["numbers"]
    param.grad = param.grad.clone()
    assert changes() == ["table"]
    with mock.patch.object(launch, "current_stream", return_value=1):
        assert changes() == ["table", "programs", "numbers"]
        with mock.patch.object(backend, "is_capturing", return_value=True):
            assert changes() == changes() == ["table", "programs", "numbers"]
        # Nor does an eager step take what a graph has captured.
        assert changes() == ["table", "programs", "numbers"]


def test_tensors_that_have_moved_are_followed():
    optimizer = ADAFACTOR.cls(make_params([(3, 4), (5,)]), backend="triton")
    oracle, left_behind = Oracle(ADAFACTOR, optimizer), []
    for step in range(3):
        set_grads(params_of(optimizer), step)
        oracle.step()
        oracle.check()
        for param in params_of(optimizer):
            state = optimizer.state[param]
            left_behind += [param.data, param.grad, *state.values()]
            state.update({key: value.clone() for key, value in state.items()})
            if step:
                param.data = param.data.clone()


def test_freed_storage_is_refused_before_any_write():
    optimizer = train(ADAFACTOR.cls(make_params([(5,), (3, 4)]), backend="triton"), 1)
    before = snapshot(optimizer)
    params_of(optimizer)[1].grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"the gradient of a parameter of shape \(3, 4\) has no memory"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.slow
def test_asking_for_the_interpreter_too_late_is_explained():
    code = (
        "import os, torch, triton; from optdsl.optim import SGD; os.environ['TRITON_INTERPRET'] = '1'\n"
        "p = torch.ones(2); p.grad = p.clone(); SGD([p], backend='triton').step()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert "TRITON_INTERPRET=1 must be set before Triton is imported" in result.stderr

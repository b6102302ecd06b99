"""How tensors are cut into tiles: few launches, busy lanes and vectors. `test_kernels` checks the results."""

import pytest
import torch

from benchmarks.kernels.cases import Case
from benchmarks.kernels.traffic import traffic_of
from optdsl.runtime.backends import table
from optdsl.runtime.backends.triton import launcher
from optdsl.tools.workloads import WORKLOADS
from tests.triton.support import interpreted, name_of

pytestmark = interpreted


def launches_for(shapes, **more):
    """The optimizer comes too, since it holds the memory that they point to."""
    case = Case("Adafactor", shapes, **more)
    optimizer = case.optimizer()
    return case.launches(optimizer), optimizer


@pytest.mark.parametrize(("workload", "most"), [("gpt2", 17), ("resnet50", 26), ("odd", 24), ("lora", 15), ("tiny", 8)])
def test_launches(workload, most):
    launches, _ = launches_for(list(dict.fromkeys(WORKLOADS[workload])))
    assert len(launches) <= most


@pytest.mark.parametrize(
    ("shape", "idle", "in_vectors", "moved"),
    [((5003, 7), 0.1, 0.75, 34), ((256, 769), 0.08, 0.8, 25), ((256, 3, 3), 0.14, 0, 29), ((256, 5, 5), 0, 0, 26)],
    ids=str,
)
def test_lanes_vectors_and_bytes(shape, idle, in_vectors, moved):
    launches, optimizer = launches_for([shape])
    total = [sum(each) for each in zip(*map(traffic_of, launches), strict=True)]
    bytes_moved, lanes, busy, busy_in_vectors = total
    assert 1 - busy / lanes <= idle
    assert busy_in_vectors / busy >= in_vectors
    assert 20 < bytes_moved / optimizer.param_groups[0]["params"][0].numel() <= moved


def test_ragged_matrices_share_their_plain_sweeps():
    launches, _ = launches_for([(1021, 769), (333, 3001), (5003, 7), (30011, 37), (4000, 3)])
    last = [one for one in launches if name_of(one) == "matrix_element_3"]
    # Only a last element outside a whole vector costs a strip its vectors.
    assert [one.arguments[3].vector for one in last] == [4, 1]
    assert last[1].programs == 4


@pytest.mark.parametrize("shape", [(1021, 769), (30011, 37), (1000, 2048)], ids=str)
def test_a_million_elements_are_spread_over_a_gpu(shape):
    launches, _ = launches_for([shape])
    assert sum(one.programs for one in launches if name_of(one) == "matrix_element_3") >= 96


@pytest.mark.parametrize(("shape", "count"), [((10,), 0), ((10, 10), 0), ((2, 17, 18), 1)], ids=str)
def test_a_total_of_one_part_is_not_combined(shape, count):
    launches, _ = launches_for([shape])
    assert [name_of(one) for one in launches].count("combine") == count


def test_only_dense_matrices_get_a_thread_each():
    """Strided ones would spill."""
    for order, sides in (((), (3, 3)), ((0, 2, 3, 1), (0, 0))):
        launches, _ = launches_for([(16, 16, 3, 3)], order=order)
        assert launches[-1].arguments[3].sides == sides


def test_an_unchanged_batch_is_not_sorted_again(monkeypatch):
    case = Case("Adafactor", [(10,), (10, 10)])
    case.launches(optimizer := case.optimizer())
    monkeypatch.setattr(table, "places_of", None)
    monkeypatch.setattr(launcher.Launcher, "_arrange", None)
    case.launches(optimizer)
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.zeros_like(param)
    case.launches(optimizer)

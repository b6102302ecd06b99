"""What can't be served is refused by name, before anything is written."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from optdsl.optim import Adafactor, AdamW, SparseAdam
from tests.distributed.support import Twins, held, is_in, on
from tests.distributed.world import MESHES, on_ranks


def ones(mesh, local, *placements, whole=None):
    sizes = {} if whole is None else {"shape": torch.Size(whole), "stride": torch.empty(whole).stride()}
    return DTensor.from_local(torch.ones(local), MESHES[mesh], placements, **sizes)


def assert_refused(tensor, grad, message, **options):
    fine, param = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(tensor)
    fine.grad, param.grad = torch.ones(3), grad
    optimizer = AdamW([{"params": [("fine", fine)]}, {"params": [("odd", param)], **options}], foreach=True)
    with pytest.raises(RuntimeError, match=f"parameter 'odd'.*{message}"):
        optimizer.step()
    assert not optimizer.state
    assert fine.eq(1).all() and held(param).eq(1).all()


@on_ranks
def test_placements_that_are_not_a_box_of_values():
    partial = ones("line", (4,), Partial())
    assert_refused(partial, partial.clone(), "has the placement Partial")
    interleaved = ones("line", (4,), _StridedShard(0, split_factor=2), whole=(16,))
    assert_refused(interleaved, interleaved.detach(), "a strided shard is supported only")
    uneven = ones("grid", (2,), _StridedShard(0, split_factor=2), Shard(0), whole=(7,))
    assert_refused(uneven, uneven.detach(), "4 doesn't divide 7")
    mislabelled = ones("line", (3,), Shard(0), whole=(8,))
    assert_refused(mislabelled, mislabelled.detach(), r"should hold a shard of shape \(2,\), but it holds \(3,\)")


@on_ranks
def test_gradients_that_are_placed_otherwise():
    assert_refused(ones("line", (4,), Replicate()), ones("line", (4,), Partial()), "its gradient as .Partial")
    assert_refused(ones("line", (1, 4), Shard(0)), ones("line", (4, 1), Shard(1)), "its gradient as .Shard.dim=1")
    assert_refused(ones("line", (4,), Replicate()), ones("grid", (4,), Replicate(), Replicate()), "its gradient is on")
    assert_refused(ones("line", (4,), Replicate()), torch.ones(4), "only one is a DTensor")
    assert_refused(torch.ones(4), ones("line", (4,), Replicate()), "only one is a DTensor")


@on_ranks
def test_a_gradient_whose_placement_changes_after_the_first_step():
    twins = Twins(AdamW, [on("line", (4,), Replicate())], torch.float32, foreach=True).train(1)
    twins.params[0].grad = ones("line", (4,), Partial())
    with pytest.raises(RuntimeError, match=r"its gradient as \(Partial"):
        twins.sharded.step()
    twins.check(0)


@on_ranks
def test_a_shard_with_a_sparse_gradient():
    table = torch.nn.Parameter(ones("line", (2, 3), Shard(0)))
    optimizer, rows = SparseAdam([table]), torch.ones(2, 3).to_sparse(1)
    table.grad = DTensor(rows, table._spec, requires_grad=False)
    with pytest.raises(RuntimeError, match="parameter 0 is a DTensor with a sparse gradient"):
        optimizer.step()
    assert not optimizer.state and held(table).eq(1).all()


@on_ranks
def test_settings_and_meshes():
    tensor = ones("line", (4,), Shard(0))
    assert_refused(tensor, tensor.clone(), "differentiable=True", differentiable=True)
    if not is_in("pair"):
        elsewhere = ones("pair", (4,), Shard(0))
        assert_refused(elsewhere, elsewhere.detach(), "leaves this rank out")


@on_ranks
def test_a_parameter_that_is_passed_twice():
    param = torch.nn.Parameter(ones("line", (4,), Shard(0)))
    param.grad = torch.ones_like(param)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = Adafactor([param, param])
    with pytest.raises(RuntimeError, match="parameter 0 is sharded and shares memory"):
        optimizer.step()

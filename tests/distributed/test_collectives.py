"""The number of collectives in a step depends on the rule and the mesh, and not on the tensors."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

from benchmarks import exchange_bytes
from optdsl.optim import Adafactor
from tests.distributed.support import BACKENDS, Collectives, Placed, Twins, on, spec_named
from tests.distributed.world import on_ranks
from tests.support.catalogue import ROOT, SPECS


def collectives_of(twins):
    """The bytes of each collective, which must be the same in the first step and in a later one."""
    steps = []
    for step in range(2):
        twins.set_grads(step)
        with Collectives() as collectives:
            twins.sharded.step()
        steps.append(collectives.sizes)
    assert steps[0] == steps[1]
    return steps[0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("copies", [1, 4])
@on_ranks
def test_adafactor_takes_three_for_all_groups_ranks_and_dtypes(backend, copies):
    shapes = [(8, 6), (5,), (3, 4, 5)]
    dtypes = (torch.float32, torch.float64)
    layouts = [Placed(shape, "line", (Shard(0),), dtype) for shape in shapes for dtype in dtypes] * copies
    assert len(collectives_of(Twins(Adafactor, [*layouts, Placed((3, 3))], groups=3, backend=backend))) == 3


@pytest.mark.parametrize(
    ("placements", "count"),
    [
        ((Replicate(), Replicate()), 0),
        ((Replicate(), Shard(0)), 3),
        ((Replicate(), Shard(1)), 2),
        ((Shard(0), Shard(1)), 5),
        ((Shard(0), Shard(0)), 6),
    ],
    ids=str,
)
@on_ranks
def test_only_mesh_axes_that_split_what_is_reduced_take_any(placements, count):
    assert len(collectives_of(Twins(Adafactor, [on("grid", (8, 6), *placements)] * 3))) == count


@on_ranks
def test_elementwise_rules_take_none():
    layouts = [on("line", (8, 6), Shard(0)), on("grid", (5, 3), Shard(0), Shard(1))]
    for spec in SPECS:
        if spec.is_elementwise:
            assert collectives_of(Twins(spec.cls, layouts, foreach=True)) == [], spec


@on_ranks
def test_maxima_and_minima_share_one_in_each_round():
    twins = Twins(spec_named("every_reduction").cls, [on("line", (8, 6), Shard(0))] * 3, foreach=True)
    rounds = [each.reductions for each in twins.sharded.rule.variants[0].last.rounds]
    kinds = [
        {reduction.operator == "sum" for reduction in reductions if "rows" in reduction.reduces and not reduction.guard}
        for reductions in rounds
    ]
    assert len(collectives_of(twins)) == sum(map(len, kinds))


@on_ranks
def test_the_bytes_that_are_worked_out_are_those_of_a_real_step():
    model = [((9, 6), 1), ((8, 5), 0), ((7,), None)]
    layouts = [on("grid", whole, Shard(0), Replicate() if axis is None else Shard(axis)) for whole, axis in model]
    sent = collectives_of(Twins(Adafactor, layouts, foreach=True))
    mesh = {"data": 2, "tensor": 2}
    shards = [exchange_bytes.first_shard(whole, {"data": 0, "tensor": axis}, mesh) for whole, axis in model]
    if dist.get_rank() == 0:
        assert sorted(sent) == sorted(exchange_bytes.collectives(Adafactor.rule, shards))


def test_the_docs_give_the_bytes_that_are_worked_out():
    assert exchange_bytes.table() in (ROOT / "docs/distributed.md").read_text(encoding="utf-8")

"""Under torch's `ZeroRedundancyOptimizer`, a checkpoint continues exactly, or is refused."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from optdsl import optim
from optdsl.wrappers import EMA
from tests.distributed.world import on_ranks
from tests.support.oracle import assert_identical, make_params, params_of, snapshot, train

COMPACT = {"state_dtype": torch.int8, "exact_weights": True}


def new(cls, dtype=torch.bfloat16, **options):
    params = make_params([(64, 64), (64, 70), (8, 8), (5, 3)], dtype)
    return ZeroRedundancyOptimizer(params, cls, **{"backend": "single"} if hasattr(cls, "rule") else {}, **options)


def checkpoint_of(source):
    source.consolidate_state_dict(to=0)
    dist.broadcast_object_list(saved := [source.state_dict() if dist.get_rank() == 0 else None], src=0)
    return copy.deepcopy(saved[0])


def resume(target, source, load=None):
    for param, weights in zip(params_of(target), params_of(source), strict=True):
        param.data.copy_(weights)
    load(target, checkpoint_of(source)) if load else target.load_state_dict(checkpoint_of(source))
    return target


@pytest.mark.parametrize("is_direct", [False, True], ids=["checked", "put straight in the state"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", COMPACT),
        pytest.param("SGD", {"momentum": 0.9, "dampening": 0.5}, marks=pytest.mark.slow),
        pytest.param("SOAP", COMPACT, marks=pytest.mark.slow),
        pytest.param("Prodigy", {}, marks=pytest.mark.slow),
    ],
    ids=["compact", "unused", "matrices", "shared"],
)
@on_ranks
def test_a_run_resumes(name, options, is_direct):
    source, target = (new(getattr(optim, name), **options) for _ in range(2))
    source.optim.preinitialize() if name == "SGD" else (train(source, 2), train(target, 1))
    resume(target, source, ZeroRedundancyOptimizer.load_state_dict if is_direct else None)
    if name != "SGD":  # Its unused momentum is saved as None, and is not allocated again.
        assert_identical(*(each.optim.state_dict()["state"] for each in (target, source)))
    assert_identical(*(list(each.optim.float32_weights().values()) for each in (target, source)))
    assert_identical(*(snapshot(train(each, 2, start=2).optim) for each in (target, source)))


@on_ranks
def test_the_formats_need_not_be_given_again():
    source = train(new(optim.AdamW, **COMPACT), 2)
    target = resume(new(optim.AdamW), source)
    assert_identical(*(snapshot(train(each, 2, start=2).optim) for each in (target, source)))


@on_ranks
def test_torchs_checkpoint_under_a_new_wrapper():
    source = train(new(torch.optim.AdamW, torch.float32, lr=0.1), 2)
    target = resume(new(EMA[optim.AdamW], torch.float32), source)
    torch.testing.assert_close(*(params_of(train(each, 2, start=2)) for each in (target, source)))


@on_ranks
def test_another_rules_checkpoint_is_refused():
    saved, target = checkpoint_of(train(new(optim.Grams), 2)), train(new(optim.StableAdamW, lr=0.5), 1)
    before = snapshot(target.optim)
    with pytest.raises(ValueError, match="Grams saved it"):
        target.load_state_dict(saved)
    assert_identical(snapshot(target.optim), before)
    assert target.param_groups[0]["lr"] == 0.5

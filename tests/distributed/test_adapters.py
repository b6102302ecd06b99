"""Methods and totals where FSDP or ZeroRedundancyOptimizer holds the parameters, beside one process."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from optdsl.optim import SGD, AdamWScheduleFree, Prodigy
from optdsl.runtime.distributed import attendance
from optdsl.wrappers import EMA, SAM
from tests.distributed.support import is_in
from tests.distributed.test_wrappers import model
from tests.distributed.world import MESHES, on_ranks
from tests.support.oracle import assert_identical, random

AVERAGING = {
    "EMA": lambda: (EMA[SGD], {"lr": 0.5, "ema_decay": 0.8, "ema_warmup": True, "foreach": True}),
    "Schedule-Free": lambda: (AdamWScheduleFree, {"lr": 0.1, "foreach": True}),
}


def loss_of(module, at):
    return module(random((4, 6), at, torch.float32)).square().mean()


def losses_with_evaluations(module, optimizer, step=None, backward=torch.Tensor.backward):
    """Each forward pass without a backward pass leaves FSDP's root module gathered."""
    found = []
    for at in range(6):
        optimizer.train()
        backward(loss := loss_of(module, at))
        with torch.no_grad():
            found += [loss.item(), *([loss_of(module, 0).item()] if at == 3 and step is None else [])]
        step() if step else (optimizer.step(), module.zero_grad())
        with torch.no_grad():
            for call in [optimizer.train, optimizer.eval] * (at % 2):
                call()
                found.append(loss_of(module, 9).item())
    return found


def in_one_process(name, has_own_step=False):
    cls, options = AVERAGING[name]()
    optimizer = cls((module := model()).parameters(), **options)
    return losses_with_evaluations(
        module, optimizer, (lambda: (optimizer.step(), module.zero_grad())) if has_own_step else None
    )


@pytest.mark.quick(name=["EMA"])
@pytest.mark.quick(way=["FSDP2"])
@pytest.mark.parametrize("name", AVERAGING)
@pytest.mark.parametrize("way", ["FSDP2", "FSDP2, never resharded", "FSDP1", "FSDP1, original parameters"])
@on_ranks
def test_an_evaluation_under_fsdp(way, name):
    module, (cls, options) = model(), AVERAGING[name]()
    if "FSDP1" in way:
        module = FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params="original" in way)
    else:
        fully_shard(module[0], mesh=MESHES["line"], reshard_after_forward="never" not in way)
        fully_shard(module, mesh=MESHES["line"])
    found = losses_with_evaluations(module, cls(module.parameters(), **options))
    assert found == pytest.approx(in_one_process(name), rel=1e-4)


@pytest.mark.parametrize("name", AVERAGING)
@on_ranks
def test_an_evaluation_under_zero_redundancy(name):
    """Two of the four ranks have no parameter."""
    module, (cls, options) = model(), AVERAGING[name]()
    zero = ZeroRedundancyOptimizer(module.parameters(), cls, **options)
    found = losses_with_evaluations(module, zero.optim, lambda: (zero.step(), module.zero_grad()))
    assert found == pytest.approx(in_one_process(name, has_own_step=True), rel=1e-5)


@pytest.mark.parametrize("mesh", ["pair", "three"])
@pytest.mark.parametrize("is_sparse", [False, True])
@on_ranks
def test_zero_redundancy_clips_by_the_whole_norm(mesh, is_sparse):
    if not is_in(mesh):
        return
    params = [torch.nn.Parameter(torch.zeros(1)) for _ in range(2)]
    zero = ZeroRedundancyOptimizer(params, SGD, MESHES[mesh].get_group(), lr=1, max_grad_norm=1, foreach=True)
    for grads in ([3.0, 4.0], [math.nan, 4.0]):
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.tensor([grad])
        params[1].grad = params[1].grad.to_sparse() if is_sparse else params[1].grad
        zero.step()
        assert [each.item() for each in params] == pytest.approx([-0.6, -0.8], rel=1e-5)
    assert zero.optim.skipped_steps == 1


@on_ranks
def test_zero_redundancy_has_one_step_size_from_a_warm_up_on():
    found = []
    for make in (lambda params, **options: ZeroRedundancyOptimizer(params, Prodigy, **options), Prodigy):
        optimizer = make((module := model()).parameters(), d0=1e-3, max_grad_norm=1, foreach=True)
        for at in range(8):
            optimizer.param_groups[0]["lr"] = min(at, 1)
            module.zero_grad()
            (loss_of(module, 0) * (math.nan if at == 4 else 1)).backward()
            optimizer.step()
        found.append([optimizer.param_groups[0]["d"], *module.parameters()])
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-7)
    assert found[0][0] > 2e-3


@on_ranks
def test_what_zero_redundancy_refuses():
    zero = ZeroRedundancyOptimizer((module := model()).parameters(), SAM[SGD], foreach=True)
    with pytest.raises(RuntimeError, match=r"first_step\(\) needs the whole model's gradients"):
        zero.step(lambda: loss_of(module, 0).backward())
    zero = ZeroRedundancyOptimizer(module.parameters(), EMA[SGD], foreach=True)
    if dist.get_rank() == 0:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=r"every rank must call eval\(\)"):
            patch.setattr(attendance, "PATIENCE", 0.1)
            zero.optim.eval()
    dist.barrier()
    assert_identical(module.state_dict(), model().state_dict())


@pytest.mark.parametrize("way", ["FSDP2", "FSDP2 without reducing", "DDP"])
@on_ranks
def test_sam_drops_no_accumulated_batch(way):
    if way == "DDP":
        module = DistributedDataParallel(model(), gradient_as_bucket_view=True)
    else:
        module = fully_shard(model(), mesh=MESHES["line"])
    optimizer = SAM[SGD](module.parameters(), foreach=True)
    for _ in range(2):
        optimizer.step(lambda: loss_of(module, 0).backward())
    optimizer.zero_grad()
    if "without" in way:
        module.set_requires_gradient_sync(False)
    with module.no_sync() if way == "DDP" else contextlib.nullcontext():
        loss_of(module, 1).backward()
    with pytest.raises(RuntimeError, match="gradient accumulation"):
        optimizer.step(lambda: loss_of(module, 2).backward())


@on_ranks
def test_an_optimizer_that_a_closure_builds_is_not_one_of_zero_redundancys():
    def inner_loop():
        (param := torch.zeros(1)).grad = torch.full((1,), 3.0)
        SGD([param], lr=1, max_grad_norm=1, foreach=True).step()
        return param.item()

    assert ZeroRedundancyOptimizer(model().parameters(), SGD).step(inner_loop) == pytest.approx(-1, rel=1e-5)

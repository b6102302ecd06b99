"""On a stand-in for a GPU, a sharded step never waits, and each group is handed tensors on a device that it serves."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

from optdsl import optim
from optdsl.runtime.distributed import dtensors, exchange
from tests.distributed.support import Twins, on
from tests.distributed.world import RANKS, on_ranks
from tests.support.pretend import PretendDevice


def steps_on(pretend, twins):
    """Three steps, of which the stand-in counts the last. A shard goes to the device by a mark on its memory."""
    peers_of = dtensors.peers_of

    def on_gpus(mesh):
        return {axis: peers._replace(device_type="cuda") for axis, peers in peers_of(mesh).items()}

    for step in range(3):
        twins.set_grads(step)
        twins.whole.step()
        for param in twins.params:
            pretend.adopt([param, param.grad])
        with pretend, mock.patch.object(dtensors, "peers_of", on_gpus):
            pretend.waits.clear()
            twins.sharded.step()


@pytest.mark.parametrize(
    ("cls", "options"),
    [(optim.AdamW, {"max_grad_norm": 1.0}), (optim.Adafactor, {}), (optim.Muon, {"ns_bfloat16": False})],
)
@on_ranks
def test_a_sharded_step_never_waits(cls, options):
    twins = Twins(cls, [on("line", (8, 6), Shard(0)), on("grid", (8, 6), Shard(0), Shard(1))], **options, foreach=True)
    steps_on(pretend := PretendDevice("cuda"), twins)
    assert (pretend.waits, pretend.sent_from) == ([], {"cuda"})
    twins.check(1e-9)


@pytest.mark.parametrize(
    ("config", "held_on", "sent_from"),
    [
        ("cuda:nccl", "cpu", "cuda"),  # So is a group of "nccl", and on a GPU one made with no back end's name.
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda", "cuda"),
        ("cpu:gloo", "cuda", "cpu"),
    ],
)
@on_ranks
def test_a_group_is_handed_tensors_on_a_device_that_it_serves(config, held_on, sent_from):
    with PretendDevice("cuda") as pretend, mock.patch.object(dist, "get_backend_config", return_value=config):
        total = exchange.over_all_ranks(torch.ones(1, device=held_on), "sum")
        param = torch.nn.Parameter(torch.eye(4, device=held_on))
        param.grad = torch.ones_like(param)
        optim.Muon([param], foreach=True, process_group=dist.group.WORLD).step()
        assert (total.item(), total.device.type, pretend.sent_from) == (RANKS, held_on, {sent_from})


@on_ranks
def test_torch_lists_the_devices_of_a_group_as_assumed():
    assert dist.get_backend_config(dist.group.WORLD).startswith("cpu:gloo")
    assert str(dist.BackendConfig("nccl")) == "cuda:nccl"
    a_gpu = mock.Mock(return_value=torch.device("cuda"))  # torch 2.14 asks by the second name.
    with mock.patch("torch._C._get_accelerator", a_gpu), mock.patch("torch.accelerator.current_accelerator", a_gpu):
        assert str(dist.BackendConfig("undefined")) == "cuda:nccl"


@pytest.mark.slow
@pytest.mark.parametrize(("cls", "fused"), [(optim.Adafactor, True), (optim.AdamW, False)])
@on_ranks
def test_an_overflow_in_one_shard_skips_the_step_on_every_rank(cls, fused):
    twins = Twins(cls, [on("line", (8, 6), Shard(0))], torch.float32, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    scaler.scale(torch.ones(()))
    twins.train(1).set_grads(1, lambda grad: grad.index_fill(0, torch.tensor([0]), torch.inf))
    scaler.step(twins.sharded)
    scaler.update()
    assert scaler.get_scale() == 1
    twins.check(1e-5)

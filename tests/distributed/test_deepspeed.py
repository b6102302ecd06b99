"""The real DeepSpeed, on CPUs. tests/runtime/test_surroundings.py has a quick stand-in for its flat partitions."""

import os

import pytest
import torch
import torch.distributed as dist

from optdsl import optim
from tests.distributed.world import on_ranks
from tests.support.oracle import random
from tests.support.recipes import follow

pytestmark = pytest.mark.slow


def start():
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", RANK=str(dist.get_rank()), WORLD_SIZE="4")
    import deepspeed
    import deepspeed.comm.torch

    # Its collectives in shared memory take minutes to build, and gloo serves.
    deepspeed.comm.torch.build_shm_op = lambda: None
    torch.manual_seed(0)
    return deepspeed, torch.nn.Sequential(torch.nn.Linear(6, 8, bias=False), torch.nn.Linear(8, 4, bias=False))


def losses(model, backward, step, steps=range(4)):
    found = []
    for at in steps:
        backward(loss := model(random((4, 6), at, torch.float32)).square().mean())
        step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks
def test_the_recipe_trains_and_resumes(stage, tmp_path):
    deepspeed, model = start()
    names = follow("DeepSpeed", deepspeed=deepspeed, model=model, stage=stage)
    engine = names["engine"]
    ours = losses(engine, engine.backward, engine.step, range(2))
    engine.save_checkpoint(tmp_path)
    engine = follow("DeepSpeed", deepspeed=deepspeed, model=start()[1], stage=stage)["engine"]
    engine.load_checkpoint(tmp_path)
    ours += losses(engine, engine.backward, engine.step, range(2, 5))

    _, model = start()
    peer = torch.optim.AdamW(model.parameters(), lr=0.05)
    theirs = losses(model, torch.Tensor.backward, lambda: (peer.step(), peer.zero_grad()), range(5))
    assert ours == pytest.approx(theirs, rel=1e-4)

    for cls in (optim.Muon, optim.Adafactor, optim.LAMB):
        _, model = start()
        with pytest.raises(RuntimeError, match="depends on each parameter's shape or totals"):
            engine, *_ = deepspeed.initialize(model=model, optimizer=cls(model.parameters()), config=names["config"])
            losses(engine, engine.backward, engine.step)


@on_ranks
def test_accelerate_keeps_the_decay_decoupled_under_offload():
    deepspeed, model = start()
    from accelerate.utils.deepspeed import map_pytorch_optim_to_deepspeed

    with pytest.MonkeyPatch.context() as patch:  # The real one compiles an extension.
        patch.setattr(deepspeed.ops.adam, "DeepSpeedCPUAdam", lambda groups, **options: options)
        assert map_pytorch_optim_to_deepspeed(optim.AdamW(model.parameters()))["adamw_mode"]

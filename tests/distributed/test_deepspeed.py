"""The real DeepSpeed, on CPUs. tests/runtime/test_surroundings.py has a quick stand-in for its flat partitions."""

import importlib
import os

import pytest
import torch
import torch.distributed as dist

from optdsl import checkpoint, optim
from optdsl.wrappers import SAM
from tests.distributed.test_adapters import AVERAGING, in_one_process, losses_with_evaluations
from tests.distributed.world import on_ranks
from tests.support.oracle import random
from tests.support.recipes import follow

pytestmark = pytest.mark.slow


def start():
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", RANK=str(dist.get_rank()), WORLD_SIZE="4")
    import deepspeed

    # Its collectives in shared memory take minutes to build, and gloo serves.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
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


def engine_for(stage, cls, has_two_groups, **options):
    deepspeed, model = start()
    config = follow("DeepSpeed", deepspeed=deepspeed, model=model, stage=stage)["config"]
    params = list((model := start()[1]).parameters())
    optimizer = cls([{"params": [each]} for each in params] if has_two_groups else params, **options)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], optimizer


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks
def test_optdsls_checkpoint_refuses_partitions(stage, tmp_path):
    engine, optimizer = engine_for(stage, optim.AdamW, False)
    plain = start()[1]
    checkpoint.save(tmp_path, plain, optim.AdamW(plain.parameters()), step=1)
    calls = [(engine, engine.optimizer), (engine.module, optimizer), *[(engine.module,)] * (stage == 3)]
    for arguments in calls:
        for call in (checkpoint.save, checkpoint.load):
            with pytest.raises((TypeError, ValueError), match="DeepSpeed"):
                call(tmp_path, *arguments)
    assert checkpoint.load(tmp_path) == {"step": 1}


@pytest.mark.parametrize("name", AVERAGING)
@pytest.mark.parametrize("has_two_groups", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks
def test_the_model_gets_the_average(stage, has_two_groups, name):
    cls, options = AVERAGING[name]()
    engine, optimizer = engine_for(stage, cls, has_two_groups, **options)
    found = losses_with_evaluations(engine, optimizer, engine.step, engine.backward)
    assert found == pytest.approx(in_one_process(name, has_own_step=True), rel=1e-4)
    with pytest.raises(RuntimeError, match=r"read the model between eval\(\) and train\(\)"):
        optimizer.eval_weights()


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks
def test_totals_cover_the_whole_model_or_are_refused(stage):
    engine, optimizer = engine_for(stage, optim.Prodigy, False, d0=1e-3, foreach=True)
    alone = optim.Prodigy((model := start()[1]).parameters(), d0=1e-3, foreach=True)
    expected = losses(model, torch.Tensor.backward, lambda: (alone.step(), alone.zero_grad()), [0] * 8)
    assert losses(engine, engine.backward, engine.step, [0] * 8) == pytest.approx(expected, rel=1e-4)
    assert optimizer.param_groups[0]["d"] > 2e-3

    engine, _ = engine_for(stage, optim.Prodigy, True, foreach=True)
    with pytest.raises(RuntimeError, match="DeepSpeed steps them in 2 separate calls"):
        losses(engine, engine.backward, engine.step)
    with pytest.raises(RuntimeError, match="needs the whole model's gradients"):
        engine_for(stage, SAM[optim.SGD], False)[1].first_step()


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks
def test_the_weights_come_back_after_a_refused_step(stage):
    cls, options = AVERAGING["EMA"]()
    engine, optimizer = engine_for(stage, cls, True, **options)
    losses(engine, engine.backward, engine.step)
    [before] = losses(engine, float, list, [9])
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
        losses(engine, engine.backward, engine.step)
    optimizer.train()
    assert losses(engine, float, list, [9]) == [before]


@on_ranks
def test_accelerate_keeps_the_decay_decoupled_under_offload():
    deepspeed, model = start()
    from accelerate.utils.deepspeed import map_pytorch_optim_to_deepspeed

    with pytest.MonkeyPatch.context() as patch:  # The real one compiles an extension.
        patch.setattr(deepspeed.ops.adam, "DeepSpeedCPUAdam", lambda groups, **options: options)
        assert map_pytorch_optim_to_deepspeed(optim.AdamW(model.parameters()))["adamw_mode"]


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks
def test_shard_state_leaves_its_partitions_alone(stage):
    def trained(**sharding):
        deepspeed, model = start()
        config = follow("DeepSpeed", deepspeed=deepspeed, model=model, stage=stage)["config"]
        model = torch.nn.Linear(6, 4096, bias=False)
        optimizer = optim.AdamW(model.parameters(), foreach=True, **sharding)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        return losses(engine, engine.backward, engine.step), [len(x["exp_avg"]) for x in optimizer.state.values()]

    assert trained(shard_state=True) == trained()

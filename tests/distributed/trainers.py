"""A program for two ranks, in which real trainers save sharded state and resume from it. Its argument is a folder."""

import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import optdsl
from optdsl.frameworks.lightning import UseAverage
from optdsl.optim import SOAP, AdamW
from optdsl.wrappers import EMA
from tests.support.oracle import assert_identical, random
from tests.support.trainers import SaveAverage

ROWS = 80
DATA = random((16, 64), 0, torch.float32)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(64, ROWS)

    def forward(self, inputs, return_loss=True):
        return {"loss": self.linear(inputs).square().mean()}

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return EMA[AdamW](self.parameters(), shard_state=True, backend="single")


def assert_is_whole(saved, optimizer):
    assert len(saved["state"][0]["exp_avg"]) == ROWS
    assert len(next(iter(optimizer.state.values()))["exp_avg"]) == ROWS // 2


def with_transformers(folder):
    def made(name, callbacks=(), **options):
        args = transformers.TrainingArguments(
            folder / name, max_steps=4, per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True, **options
        )
        model, data = Model(), [{"inputs": row} for row in DATA]
        trainer = transformers.Trainer(model, args, None, data, data, optimizers=(model.configure_optimizers(), None))
        for callback in callbacks:
            trainer.add_callback(callback)
        return trainer

    evaluating = {"eval_strategy": "steps", "eval_steps": 2}
    best = evaluating | {"save_strategy": "best", "metric_for_best_model": "loss"}
    runs = {"steps": {"save_steps": 2}, "evaluated": {"save_steps": 2, **evaluating}, "best": best}
    for name, options in runs.items():
        (first := made(name, **options)).train()
        dist.barrier()
        assert_is_whole(torch.load(folder / name / "checkpoint-2/optimizer.pt"), first.optimizer)
        (second := made("resumed", **options)).train(str(folder / name / "checkpoint-2"))
        assert_identical(second.model.state_dict(), first.model.state_dict())

    (averaged := made("averaged", [SaveAverage], save_strategy="epoch")).train()
    dist.barrier()
    assert_is_whole(torch.load(folder / "averaged/checkpoint-4/optimizer.pt"), averaged.optimizer)

    (everywhere := made("everywhere", save_steps=4, save_on_each_node=True)).train()
    if dist.get_rank() == 1:
        assert_is_whole(everywhere.optimizer.state_dict(), everywhere.optimizer)


def with_accelerate(folder):
    def made():
        accelerator, model = accelerate.Accelerator(cpu=True), Model()
        return accelerator, *accelerator.prepare(model, model.configure_optimizers())

    def train(accelerator, model, optimizer):
        for batch in DATA.chunk(2)[dist.get_rank()].chunk(2):
            optimizer.zero_grad()
            accelerator.backward(model(batch)["loss"])
            optimizer.step()
        return model.state_dict()

    train(*(first := made()))
    first[0].save_state(folder)
    dist.barrier()
    assert_is_whole(torch.load(folder / "optimizer.bin"), first[2])
    (second := made())[0].load_state(folder)
    assert_identical(train(*second), train(*first))


def with_lightning(folder):
    def fitted(name, callbacks, checkpoint=None, **when):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(folder / name, "{step}", save_top_k=-1, **when)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=[saving, *callbacks], **quiet
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(DATA, 4), ckpt_path=checkpoint)
        return trainer

    logging = [lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)] * (dist.get_rank() == 0)
    averaging = [UseAverage(), *logging]
    for name, callbacks, when in (("plain", [], {}), ("averaged", averaging, {"every_n_train_steps": 1})):
        first, checkpoint = fitted(name, callbacks, **when), folder / name / "step=2.ckpt"
        assert_is_whole(torch.load(checkpoint)["optimizer_states"][0], first.optimizers[0])
        assert_identical(fitted(f"{name}2", callbacks, checkpoint, **when).model.state_dict(), first.model.state_dict())

    # The average is the same as in the run that never put it in the model.
    for step, found in ((2, torch.load(checkpoint)["state_dict"]), (4, first.lightning_module.state_dict())):
        plain = torch.load(folder / f"plain/step={step}.ckpt")["optimizer_states"][0]["state"]
        assert_identical(list(found.values()), [each["ema"] for each in plain.values()])


def with_fabric(folder):
    (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    (model, first), (_, second) = (fabric.setup(each, each.configure_optimizers()) for each in (Model(), Model()))
    fabric.backward(model(DATA)["loss"])
    first.step()
    fabric.save(folder, {"optimizer": first})
    assert_is_whole(torch.load(folder)["optimizer"], first)
    fabric.load(folder, {"optimizer": second})
    assert_identical(list(second.state.values()), list(first.state.values()))
    assert len(get_optimizer_state_dict(model.module, first)["state"]["linear.weight"]["exp_avg"]) == ROWS

    # Without sharded state, each rank has a checkpoint.
    for make in (AdamW, lambda *x, **y: optdsl.combine(AdamW(*x, **y)), partial(SOAP, process_group=dist.group.WORLD)):
        model, optimizer = fabric.setup(model := Model(), make(model.parameters(), backend="single"))
        fabric.backward(model(DATA)["loss"])
        optimizer.step()
        assert optimizer.state_dict()["state"].keys() == {0, 1}
        optimizer.consolidate_state_dict()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    for run in (with_transformers, with_accelerate, with_lightning, with_fabric):
        run(Path(sys.argv[1], run.__name__))
        dist.barrier()
    dist.destroy_process_group()

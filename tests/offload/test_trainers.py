"""Real trainers on the pretend GPU train, save and resume, and never put offloaded state there."""

from unittest import mock

import pytest
import torch

import optdsl
from optdsl.optim import AdamW
from tests.offload.support import FORMATS, assert_offloaded, bytes_on_the_host, shrink_chunks, values_of
from tests.support.oracle import assert_identical, random

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
accelerate, lightning, transformers = map(pytest.importorskip, ("accelerate", "lightning", "transformers"))

DATA = random((8, 64), 0, torch.bfloat16)


class Model(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.options = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in "1234")).bfloat16(), options

    def forward(self, inputs):
        return {"loss": self.layers(inputs).square().mean()}

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return AdamW(self.parameters(), backend="foreach", **self.options)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    shrink_chunks(monkeypatch, 256)


@pytest.fixture
def files_read(pretend, monkeypatch):
    """Where `torch.load` is asked to put each file, by its name."""
    read, load = {}, torch.load

    def noting(file, map_location=None, **options):
        read[str(file).rpartition("/")[2]] = str(map_location)
        return load(file, "cpu", **options)

    monkeypatch.setattr(torch, "load", noting)
    yield read
    assert torch.load is noting
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_lightning(pretend, tmp_path):
    class Gpu(lightning.pytorch.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    class Look(lightning.Callback):
        def on_train_start(self, trainer, model):
            self.bytes_at_start = pretend.memory.peak

        def on_train_end(self, trainer, model):
            self.values, self.on_the_host = values_of(trainer.optimizers[0]), bytes_on_the_host(trainer.optimizers[0])

    def fit(epochs, checkpoint=None, **options):
        strategy = lightning.pytorch.strategies.SingleDeviceStrategy(pretend.device, Gpu())
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(strategy=strategy, max_epochs=epochs, callbacks=[look := Look()], **quiet)
        before = pretend.memory.peak = pretend.memory.live
        trainer.fit(Model(**FORMATS, **options), torch.utils.data.DataLoader(DATA, 4), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return look.values, look.on_the_host, look.bytes_at_start - before

    fit(1, offload=True)
    values, on_the_host, at_start = fit(2, tmp_path / "1.ckpt", offload=True)
    expected, _, weights = fit(2)
    assert_identical(values, expected)
    assert at_start - weights < 1024 < on_the_host


@pytest.mark.parametrize(("setting", "place"), [("offload", "cpu"), ("shard_state", "cpu"), ("maximize", "cuda:0")])
def test_transformers_as_one_of_several_processes(setting, place, pretend, files_read, tmp_path, monkeypatch):
    def train(checkpoint=None):
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "disable_tqdm": True}
        args = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
        model = Model(**{setting: True}).to(pretend.device)
        optimizers, data = (model.configure_optimizers(), None), [{"inputs": row} for row in DATA]
        trainer = transformers.Trainer(model, args, None, data, optimizers=optimizers)
        trainer.accelerator.state.device = pretend.device
        load = trainer._load_optimizer_and_scheduler

        def among_others(folder):
            with mock.patch.object(type(args), "world_size", 2):
                load(folder)

        trainer._load_optimizer_and_scheduler = among_others
        with mock.patch.object(type(args), "device", pretend.device):
            trainer.train(checkpoint)
        return optimizers[0]

    first, second = train(), train(str(tmp_path / "checkpoint-2"))
    assert_identical(values_of(second), values_of(first))
    assert (files_read["optimizer.pt"], files_read["scheduler.pt"]) == (place, "None")
    assert (bytes_on_the_host(second) > 0) == (setting == "offload")


@pytest.mark.slow
def test_a_configured_trainer_saves_an_offloaded_average_and_resumes(pretend, tmp_path):
    def train(offload, checkpoint=None):
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "disable_tqdm": True}
        args = transformers.TrainingArguments(tmp_path / str(offload), use_cpu=True, **options)
        trainer = transformers.Trainer(Model().to(pretend.device), args, None, [{"inputs": row} for row in DATA])
        trainer.accelerator.state.device = pretend.device
        optdsl.frameworks.transformers.configure(trainer, "ema[adamw]", offload=offload, backend="single")
        with mock.patch.object(type(args), "device", pretend.device):
            trainer.train(checkpoint)
        assert (bytes_on_the_host(trainer.optimizer.optimizer) > 0) == offload
        return values_of(trainer.optimizer.optimizer)

    assert_identical([train(True), train(True, str(tmp_path / "True/checkpoint-2"))], [train(False)] * 2)


def test_accelerate_as_one_of_several_processes(pretend, files_read, tmp_path):
    def step(optimizer):
        model(DATA.to(pretend.device))["loss"].backward()
        optimizer.step(), optimizer.zero_grad()

    accelerator, model = accelerate.Accelerator(cpu=True), Model(offload=True, **FORMATS).to(pretend.device)
    accelerator.state.device = pretend.device
    step(optimizer := model.configure_optimizers())
    before = values_of(optimizer)
    with pretend.memory.measuring() as usage:
        prepared = accelerator.prepare(optimizer)
        accelerator.save_state(tmp_path)
        with mock.patch.multiple(type(accelerator), num_processes=2, multi_device=True):
            accelerate.PartialState().device = pretend.device
            accelerator.load_state(tmp_path)
    assert (usage.peak < 1024, files_read["optimizer.bin"]) == (True, "cpu")
    assert_identical(values_of(optimizer), before)
    step(prepared)
    assert_offloaded(optimizer)

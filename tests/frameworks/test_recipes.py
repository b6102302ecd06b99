"""Each recipe gives what torch's optimizer would."""

import shlex
import sys

import hydra
import lightning
import pytest
import torch
import transformers
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

from optdsl.optim import AdamW
from tests.support.oracle import params_of, random, resume, train
from tests.support.recipes import follow, recipe
from tests.support.trainers import DATA, arguments, llama, trainer_for

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(5, 2)


@pytest.mark.quick(number=[0, 2])
@pytest.mark.parametrize(("number", "rules"), [(0, "AdamW"), (1, "EMAMuon"), (2, "Muon AdamW")])
@pytest.mark.usefixtures("no_collection")
def test_trainer(number, rules, tmp_path):
    model = llama()
    _, matrix, *others = params = list(model.parameters())
    names = {"model": model, "args": arguments(tmp_path, max_steps=1), "data": DATA, "trainer": trainer_for(tmp_path)}
    names |= {"Trainer": transformers.Trainer, "matrices": [matrix], "others": [params[0], *others]}
    (trainer := follow("transformers", number, **names)["trainer"]).train()
    optimizer = trainer.optimizer.optimizer
    assert [type(part).__name__ for part in getattr(optimizer, "parts", [optimizer])] == rules.split()
    assert optimizer.grad_norm > 0


def test_hydra():
    ours = train(hydra.utils.instantiate(OmegaConf.create(recipe("Hydra")), linear().parameters()), 2)
    theirs = train(torch.optim.AdamW(linear().parameters(), lr=0.05, betas=(0.9, 0.95)), 2)
    torch.testing.assert_close(params_of(ours), params_of(theirs))
    assert resume(AdamW(linear().parameters()), ours).param_groups[0]["betas"] == (0.9, 0.95)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.counts = linear(), []

    def train_dataloader(self):
        return torch.utils.data.DataLoader(random((12, 5), 0, torch.float32), 4)

    def training_step(self, batch):
        return self.model(batch).square().sum()

    def on_train_batch_end(self, *_):
        self.counts.append(self.optimizers().state[self.model.weight]["step"].item())


def test_lightning_cli_and_the_state_behind_its_wrapper(monkeypatch):
    def trained(command):
        monkeypatch.setattr(sys, "argv", shlex.split(command)[1:])
        return LightningCLI(Module, trainer_defaults={"max_epochs": 1, **QUIET}, save_config_callback=None)

    ours, theirs = trained(recipe("LightningCLI")), trained(recipe("LightningCLI").replace("optdsl", "torch"))
    assert type(ours.trainer.optimizers[0]) is AdamW and ours.model.counts == [1, 2, 3]
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


def test_fabric(tmp_path):
    fabric, model = lightning.Fabric(accelerator="cpu"), linear()
    wrapped, optimizer = fabric.setup(model, AdamW(model.parameters()))
    fabric.save(tmp_path / "saved", {"model": wrapped, "optimizer": train(optimizer, 2)})
    fabric.load(tmp_path / "saved", {"model": wrapped, "optimizer": train(optimizer, 1)})
    assert optimizer.state[model.weight]["step"] == 2
    torch.testing.assert_close(params_of(train(optimizer, 2, 2)), params_of(train(AdamW(linear().parameters()), 4)))

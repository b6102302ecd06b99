"""Trainers take a combined optimizer, and resume it, with the result of separate optimizers and `clip_grad_norm_`."""

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator

import optdsl
from optdsl.frameworks.lightning import UseAverage
from optdsl.optim import SGD, AdamW, AdamWScheduleFree, Muon
from optdsl.wrappers import EMA, SAM
from tests.frameworks.test_recipes import QUIET
from tests.support.oracle import assert_identical, random

pytestmark = pytest.mark.filterwarnings("ignore")


def split(model):
    matrices = [param for name, param in model.named_parameters() if param.ndim == 2 and ".h." in name]
    return matrices, [param for param in model.parameters() if all(param is not each for each in matrices)]


def train_apart(model, parts, schedule, losses, limit):
    schedulers = list(map(schedule, parts))
    for loss in losses:
        model.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), limit) > limit
        for each in (*parts, *schedulers):
            each.step()
    return model.state_dict()


def gpt2():
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, **no_dropout)
    return transformers.GPT2LMHeadModel(config).double()


@pytest.mark.quick(clips_itself=[True])
@pytest.mark.parametrize("clips_itself", [True, False])
def test_trainer_trains_and_resumes(clips_itself, tmp_path):
    row = torch.arange(12) * 5 % 16

    def trained(**resuming):
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1, "max_grad_norm": 0.1}
        args = transformers.TrainingArguments(tmp_path, **options, use_cpu=True, report_to=[], disable_tqdm=True)
        model, data = gpt2(), [{"input_ids": row, "labels": row}] * 4
        optimizer = optdsl.combine(*parts_of_the_recipe(model), max_grad_norm=0.1 if clips_itself else None)
        args.max_grad_norm *= not clips_itself
        transformers.Trainer(model, args, train_dataset=data, optimizers=(optimizer, None)).train(**resuming)
        return model.state_dict()

    def parts_of_the_recipe(model):
        matrices, others = split(model)
        return Muon(matrices, lr=0.02), AdamW(others, lr=3e-3)

    def schedule(part):
        return transformers.get_linear_schedule_with_warmup(part, 0, 4)

    ours, model = trained(), gpt2()
    losses = (model(row[None], labels=row[None]).loss for _ in range(4))
    torch.testing.assert_close(ours, train_apart(model, parts_of_the_recipe(model), schedule, losses, 0.1))
    assert_identical(trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), ours)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)).double()


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)


class Module(lightning.LightningModule):
    def __init__(self, *classes, limit=None):
        super().__init__()
        self.model, self.classes, self.limit, self.counts = network(), classes, limit, []

    def configure_optimizers(self):
        matrices, others = list(self.parameters())[::2], list(self.parameters())[1::2]
        parts = (cls(each, foreach=True) for cls, each in zip(self.classes, (matrices, others), strict=True))
        optimizer = optdsl.combine(*parts, max_grad_norm=self.limit)
        return [optimizer], [{"scheduler": one_cycle(optimizer), "interval": "step"}]

    def train_dataloader(self):
        return torch.utils.data.DataLoader(random((12, 5), 0), 4)

    def training_step(self, batch):
        return self.model(batch).square().sum()

    def on_train_batch_end(self, *_):
        wrapper = self.optimizers()
        self.counts.append((int(wrapper.state[self.model[0].bias]["step"]), len(wrapper.report())))


def fit(module, epochs, ckpt_path=None, **options):
    trainer = lightning.Trainer(max_epochs=epochs, precision="64-true", accelerator="cpu", **QUIET, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("clips_itself", [True, False])
def test_lightning_trains_and_resumes(clips_itself, tmp_path):
    def made():
        return Module(Muon, AdamW, limit=0.1 if clips_itself else None)

    options = {} if clips_itself else {"gradient_clip_val": 0.1}
    fit(made(), 1, **options).save_checkpoint(tmp_path / "saved")
    fit(ours := made(), 2, tmp_path / "saved", **options)
    assert ours.counts == [(4, 4), (5, 4), (6, 4)]

    params = list((model := network()).parameters())
    losses = (model(batch).square().sum() for batch in random((12, 5), 0).split(4) * 2)
    expected = train_apart(model, [Muon(params[::2], foreach=True), AdamW(params[1::2])], one_cycle, losses, 0.1)
    torch.testing.assert_close(ours.model.state_dict(), expected)


def test_lightning_drives_sam_and_reaches_the_average():
    fit(ours := Module(SAM[SGD], EMA[AdamW]), 1, callbacks=[UseAverage()])

    [optimizer], [schedule] = (theirs := Module(SAM[SGD], EMA[AdamW])).configure_optimizers()
    for batch in theirs.train_dataloader():
        optimizer.step(lambda batch=batch: theirs.training_step(batch).backward())
        schedule["scheduler"].step()
    optimizer.eval()
    assert_identical(ours.state_dict(), theirs.state_dict())


def test_accelerate_keeps_the_parts_in_step_and_forwards_the_methods():
    def trained(prepare):
        params = list((model := network()).parameters())
        parts = Muon(params[::2], foreach=True), AdamWScheduleFree(params[1::2], foreach=True)
        model, optimizer = prepare(model, optdsl.combine(*parts, max_grad_norm=0.1))
        optimizer.train()
        for number, batch in enumerate(random((12, 5), 0).split(4)):
            parts[1].param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)
            model(batch).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
        optimizer.eval()
        assert parts[1].state[params[1]] is optimizer.state[params[1]]
        return params, parts[1].grad_norm

    assert_identical(trained(Accelerator(cpu=True).prepare), trained(lambda *both: both))

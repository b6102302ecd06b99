"""Prodigy, Schedule-Free, averaging and clipping in real trainers, which evaluate and save the right weights."""

import copy

import accelerate
import lightning
import prodigyopt
import pytest
import schedulefree
import torch
import transformers

from optdsl.frameworks.lightning import UseAverage
from optdsl.optim import SGD, AdamW, AdamWScheduleFree, Prodigy
from optdsl.wrappers import EMA, SAM
from tests.frameworks.test_recipes import QUIET, Module, linear
from tests.support.oracle import assert_identical, random
from tests.support.trainers import SaveAverage

pytestmark = pytest.mark.filterwarnings("ignore")
PEERS = {Prodigy: (prodigyopt.Prodigy, 1.0), AdamWScheduleFree: (schedulefree.AdamWScheduleFree, 0.02)}


def trainer_for(cls, folder, lr, is_ours=True):
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, **no_dropout)
    model = transformers.GPT2LMHeadModel(config).double()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (32, 6))]
    options = {"max_steps": 7, "save_steps": 3, "eval_steps": 2, "eval_strategy": "steps", "max_grad_norm": 0.5}
    args = transformers.TrainingArguments(
        folder,
        learning_rate=lr,
        lr_scheduler_type="constant",
        use_cpu=True,
        report_to=[],
        eval_on_start=True,
        **options,
    )
    own = {"lr": lr}
    if is_ours:
        own["max_grad_norm"], args.max_grad_norm = args.max_grad_norm, 0
    given = {"optimizer_cls_and_kwargs": (cls, own), "callbacks": [SaveAverage] * hasattr(cls, "eval")}
    return transformers.Trainer(model, args, train_dataset=data, eval_dataset=data[:4], **given)


def losses_of(trainer):
    return [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each]


@pytest.mark.quick(cls=[Prodigy])
@pytest.mark.parametrize("cls", PEERS)
def test_trainer_follows_the_peer_and_its_own_clipping(cls, tmp_path):
    peer, lr = PEERS[cls]
    ours, theirs = trainer_for(cls, tmp_path / "ours", lr), trainer_for(peer, tmp_path / "theirs", lr, is_ours=False)
    ours.train(), theirs.train()
    assert ours.optimizer.optimizer.grad_norm > 0.5
    assert losses_of(ours) == pytest.approx(losses_of(theirs))
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


@pytest.mark.quick(name=["EMA"])
@pytest.mark.parametrize("name", ["Prodigy", "AdamWScheduleFree", "EMA"])
def test_trainer_saves_the_average_and_resumes(name, tmp_path):
    cls = {"Prodigy": Prodigy, "AdamWScheduleFree": AdamWScheduleFree, "EMA": EMA[AdamW]}[name]
    unbroken, resumed = (trainer_for(cls, tmp_path / each, 0.05) for each in ("unbroken", "resumed"))
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(folder := tmp_path / "unbroken/checkpoint-3"))
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
    for group in (torch.load(folder / "optimizer.pt")["param_groups"][0], unbroken.optimizer.param_groups[0]):
        assert group.get("ema_in_model", True) and not group.get("train_mode")


def by_hand(cls, batches, evaluates_every):
    """The weights at each evaluation, with torch's clipping."""
    peer, lr = PEERS[cls]
    optimizer, found = peer((model := linear()).parameters(), lr=lr), []
    for step, batch in enumerate(batches, 1):
        getattr(optimizer, "train", list)()
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if step % evaluates_every == 0:
            getattr(optimizer, "eval", list)()
            found.append(copy.deepcopy(model.state_dict()))
    return found


@pytest.mark.quick(cls=[AdamWScheduleFree])
@pytest.mark.parametrize("cls", PEERS)
def test_accelerate(cls, tmp_path):
    accelerator, model, batches = accelerate.Accelerator(cpu=True), linear(), random((6, 4, 5), 0, torch.float32)
    model, optimizer = accelerator.prepare(model, cls(model.parameters(), lr=PEERS[cls][1], max_grad_norm=0.5))

    def run(batches):
        optimizer.train()
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(model(batch).square().sum())
            optimizer.step()
        optimizer.eval()
        return copy.deepcopy(model.state_dict())

    first = run(batches[:3])
    accelerator.save_state(tmp_path)
    torch.testing.assert_close([first, last := run(batches[3:])], by_hand(cls, batches, 3))
    accelerator.load_state(tmp_path)
    assert_identical(run(batches[3:]), last)


@pytest.mark.parametrize("cls", PEERS)
def test_lightning(cls, tmp_path):
    validated = []

    class Validating(Module):
        val_dataloader = Module.train_dataloader

        def configure_optimizers(self):
            return cls(self.parameters(), lr=PEERS[cls][1], max_grad_norm=0.5)

        def validation_step(self, batch):
            validated.append(copy.deepcopy(self.model.state_dict()))

    def fit(**more):
        callbacks = [UseAverage()]
        callbacks.append(lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
        options = QUIET | {"enable_checkpointing": True, "num_sanity_val_steps": 0, "limit_val_batches": 1}
        lightning.Trainer(max_epochs=2, callbacks=callbacks, **options).fit(module := Validating(), **more)
        return module.model.state_dict()

    final = fit()
    torch.testing.assert_close(validated, by_hand(cls, [*Module().train_dataloader()] * 2, 3))
    assert_identical(torch.load(tmp_path / "epoch=0.ckpt")["state_dict"]["model.weight"], validated[0]["weight"])
    assert_identical([final, fit(ckpt_path=tmp_path / "epoch=0.ckpt")], [validated[1]] * 2)


@pytest.mark.parametrize("batches", [1, 2, 4])
def test_sam_in_lightning_drops_no_batch(batches):
    class Sharp(Module):
        on_train_batch_end = lightning.LightningModule.on_train_batch_end

        def configure_optimizers(self):
            return SAM[SGD](self.parameters(), lr=0.01, foreach=True)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(random((8, 5), 0, torch.float32), batch_size=2)

    trainer, module = lightning.Trainer(max_epochs=1, accumulate_grad_batches=batches, **QUIET), Sharp()
    expected = copy.deepcopy(module)
    if batches > 1:
        with pytest.raises(RuntimeError, match="gradient accumulation"):
            trainer.fit(module)
    else:
        trainer.fit(module)
        optimizer = expected.configure_optimizers()
        for batch in expected.train_dataloader():
            optimizer.step(lambda batch=batch: expected.training_step(batch).backward())
    assert_identical(module.state_dict(), expected.state_dict())


def test_peft_keeps_an_adapter_that_is_loaded_during_evaluation():
    import peft

    model = peft.get_peft_model(torch.nn.Sequential(linear()), peft.LoraConfig(r=2, target_modules=["0"]))
    optimizer, saved = EMA[SGD](model.parameters(), lr=0.1, ema_decay=0.5, foreach=True), []
    for step in range(3):
        optimizer.train()
        model(random((4, 5), step, torch.float32)).square().mean().backward()
        optimizer.step()
        optimizer.eval()
        saved.append(copy.deepcopy(peft.get_peft_model_state_dict(model)))
    peft.set_peft_model_state_dict(model, saved[1])
    with pytest.warns(UserWarning, match="keeps the new values"):
        optimizer.train()
    assert_identical(peft.get_peft_model_state_dict(model), saved[1])

"""`UseAverage` in Lightning's trainer, under both of its package names."""

import copy
import pickle
import runpy
import sys
from functools import partialmethod

import lightning
import pytest
import pytorch_lightning
import schedulefree
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import optdsl
from optdsl.frameworks.lightning import UseAverage
from optdsl.optim import SGD, AdamW, AdamWScheduleFree
from optdsl.wrappers import EMA
from tests.frameworks.test_recipes import QUIET, linear
from tests.support.oracle import assert_identical, random
from tests.support.recipes import follow

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = random((12, 5), 0, torch.float32)
PLAIN = {"lr": 0.05, "backend": "single"}
MAKERS = {
    "ema": lambda params: EMA[AdamW](params, ema_decay=0.5, **PLAIN),
    "schedule_free": lambda params: AdamWScheduleFree(params, **PLAIN),
}


def module_with(make, package=lightning.pytorch, **hooks):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.seen = linear(), []

        def train_dataloader(self):
            return torch.utils.data.DataLoader(DATA, 4)

        def val_dataloader(self):
            return torch.utils.data.DataLoader(DATA, batch_size=12)

        def training_step(self, batch):
            return self.model(batch).square().sum()

        def validation_step(self, batch):
            self.seen.append(weights_of(self))

        def configure_optimizers(self):
            return make(list(self.parameters()))

        test_dataloader = predict_dataloader = val_dataloader
        test_step = predict_step = validation_step

    return type("Hooked", (Module,), hooks)()


def trainer_with(*callbacks, package=lightning.pytorch, **options):
    usual = QUIET | {"max_epochs": 2, "num_sanity_val_steps": 0, "accelerator": "cpu"}
    usual["enable_checkpointing"] = any(isinstance(each, package.callbacks.ModelCheckpoint) for each in callbacks)
    return package.Trainer(callbacks=[UseAverage(), *callbacks], **usual | options)


def weights_of(module):
    return copy.deepcopy(dict(module.state_dict()))


def saved_weights(path):
    return dict(torch.load(path)["state_dict"])


def averages_of_peer(name):
    """The average after each of six steps, as torch's `AveragedModel` or the schedulefree package has it."""
    module, found = module_with(None), []
    average = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    average.update_parameters(module)
    optimizer = (torch.optim.AdamW if name == "ema" else schedulefree.AdamWScheduleFree)(module.parameters(), lr=0.05)
    for batch in [*DATA.split(4)] * 2:
        getattr(optimizer, "train", list)()
        optimizer.zero_grad()
        module.training_step(batch).backward()
        optimizer.step()
        average.update_parameters(module)
        getattr(optimizer, "eval", list)()
        found.append(weights_of(average.module if name == "ema" else module))
    return found


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning], ids=lambda each: each.__name__)
@pytest.mark.parametrize("name", MAKERS)
def test_all_that_is_evaluated_or_saved_is_the_average_and_resuming_is_exact(name, package, tmp_path):
    def fitted(folder, **more):
        options = {"every_n_train_steps": 1, "save_top_k": -1}
        whole = package.callbacks.ModelCheckpoint(folder, "{step}", save_last=True, **options)
        trainer, module = trainer_with(whole, package=package), module_with(MAKERS[name], package)
        trainer.fit(module, **more)
        return trainer, module

    (trainer, module), expected = fitted(tmp_path), averages_of_peer(name)
    torch.testing.assert_close([saved_weights(tmp_path / f"step={step}.ckpt") for step in range(1, 7)], expected)
    trainer.test(module, verbose=False)
    trainer.predict(module)
    torch.testing.assert_close([*module.seen, weights_of(module)], [expected[2], *[expected[5]] * 4])
    assert_identical(weights_of(fitted(tmp_path / "again", ckpt_path=tmp_path / "step=3.ckpt")[1]), weights_of(module))


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_saving_by_hand_between_the_forward_and_the_backward_pass(name, weights_only, tmp_path):
    def training_step(self, batch):
        loss = self.model(batch.requires_grad_()).square().sum()  # Its backward pass reads the weights.
        self.trainer.save_checkpoint(tmp_path / str(self.global_step), weights_only=weights_only)
        return loss

    trainer_with().fit(module := module_with(MAKERS[name], training_step=training_step))
    found = [*(saved_weights(tmp_path / str(step)) for step in range(1, 6)), weights_of(module)]
    torch.testing.assert_close(found, averages_of_peer(name))


@torch.no_grad()
def clamp(module, *_):
    module.model.weight.clamp_(-0.1, 0.1)


def test_a_modules_hook_gets_the_training_weights_after_a_checkpoint(tmp_path):
    first, second = (module_with(MAKERS["ema"], on_train_batch_end=partialmethod(clamp)) for _ in range(2))
    trainer_with().fit(first)
    trainer_with(ModelCheckpoint(tmp_path, every_n_train_steps=1)).fit(second)
    assert_identical(weights_of(second), weights_of(first))


def test_a_callback_gets_the_training_weights_after_another_has_saved(tmp_path):
    saving = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint(tmp_path / "saved"))
    clamping = LambdaCallback(on_train_batch_end=lambda _, module, *others: clamp(module))
    trainer_with(clamping).fit(first := module_with(MAKERS["ema"]))
    trainer_with(saving, clamping).fit(second := module_with(MAKERS["ema"]))
    assert_identical(weights_of(second), weights_of(first))


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start", "on_validation_start"])
def test_the_order_of_the_callbacks_does_not_matter(hook):
    def seen_from(place):
        seen, trainer = [], trainer_with(val_check_interval=2)
        trainer.callbacks.insert(place, LambdaCallback(**{hook: lambda _, x, *others: seen.append(weights_of(x))}))
        trainer.fit(module_with(MAKERS["ema"]))
        return seen

    assert_identical(seen_from(0), seen_from(1))


@pytest.mark.slow
def test_a_second_fit_with_a_callback_that_the_module_makes(tmp_path):
    def training_step(self, batch):
        self.trainer.save_checkpoint(tmp_path / "saved")
        return self.model(batch).square().sum()

    trainer = trainer_with()
    for _ in range(2):
        hooks = {"training_step": training_step, "configure_callbacks": lambda self: UseAverage()}
        trainer.fit(module := module_with(MAKERS["ema"], **hooks))
        torch.testing.assert_close(weights_of(module), averages_of_peer("ema")[-1])
        trainer.fit_loop.max_epochs += 2


def test_two_optimizers_of_the_same_weights():
    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.model(batch).square().sum())
            optimizer.step()

    def fitted(**options):
        module = module_with(lambda x: [MAKERS["ema"](x[:1]), MAKERS["ema"](x)], training_step=training_step)
        module.automatic_optimization = False
        trainer_with(**options).fit(module)
        return weights_of(module)

    assert_identical(fitted(val_check_interval=1), fitted(limit_val_batches=0))


@pytest.mark.slow
def test_the_best_checkpoint_is_tested_as_it_was_validated(tmp_path):
    def validation_step(self, batch):
        self.seen.append(weights_of(self))
        self.log("distance", abs(self.global_step - 2.0))

    best = ModelCheckpoint(tmp_path, monitor="distance", save_weights_only=True, save_on_train_epoch_end=False)
    trainer = trainer_with(best, val_check_interval=1)
    trainer.fit(module := module_with(MAKERS["ema"], validation_step=validation_step))
    trainer.test(ckpt_path="best", verbose=False)
    torch.testing.assert_close(module.seen, [*(expected := averages_of_peer("ema")), expected[1]])


def test_after_an_interrupt_a_test_gets_the_average_or_the_checkpoint_that_it_names(tmp_path):
    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.trainer.save_checkpoint(tmp_path / "early")
        if self.global_step == 5:
            raise KeyboardInterrupt

    for path, step in ((None, 5), (tmp_path / "early", 2)):
        trainer, module = trainer_with(), module_with(MAKERS["ema"], on_train_batch_end=on_train_batch_end)
        with pytest.raises(SystemExit):
            trainer.fit(module)
        trainer.test(module, ckpt_path=path, verbose=False)
        torch.testing.assert_close(module.seen[-1], averages_of_peer("ema")[step - 1])


def test_accumulation_with_validation_in_between_and_a_sanity_check():
    first, second = module_with(MAKERS["ema"]), module_with(MAKERS["ema"])
    trainer_with(accumulate_grad_batches=2, limit_val_batches=0).fit(first)
    trainer_with(accumulate_grad_batches=2, val_check_interval=1, num_sanity_val_steps=1).fit(second)
    assert len(second.seen) == 7
    assert_identical(weights_of(second), weights_of(first))


@pytest.mark.parametrize("name", MAKERS)
def test_a_search_for_the_rate_leaves_no_trace(name, tmp_path):
    trainer, module = trainer_with(default_root_dir=tmp_path), module_with(MAKERS[name])
    found = Tuner(trainer).lr_find(module, num_training=3, update_attr=False)
    assert len(found.results["loss"]) >= 2
    trainer.fit(module)
    torch.testing.assert_close(weights_of(module), averages_of_peer(name)[-1])


def test_a_combined_optimizer_and_the_peers_own_class():
    def combined(params):
        return optdsl.combine(MAKERS["ema"](params[:1]), MAKERS["ema"](params[1:]))

    for name, make in (("ema", combined), ("schedule_free", lambda x: schedulefree.AdamWScheduleFree(x, lr=0.05))):
        trainer_with(limit_val_batches=0).fit(module := module_with(make))
        torch.testing.assert_close(weights_of(module), averages_of_peer(name)[-1])


@pytest.mark.parametrize("make", [torch.optim.SGD, lambda params: SGD(params, backend="single")])
def test_an_optimizer_without_an_average_is_left_alone(make, tmp_path):
    names = follow("Lightning", lightning=lightning, options=QUIET | {"max_epochs": 2})
    names["trainer"].fit(module_with(make))
    names["trainer"].save_checkpoint(tmp_path / "saved")
    lightning.Trainer(max_epochs=2, **QUIET).fit(theirs := module_with(make))
    assert_identical(saved_weights(tmp_path / "saved"), weights_of(theirs))


def test_a_trainer_still_pickles_and_saves_through_one_wrapper():
    [callback] = (trainer := trainer_with()).callbacks
    callback.setup(trainer, None, "fit")
    first = trainer.save_checkpoint
    callback.setup(trainer, None, "test")
    assert trainer.save_checkpoint.args == first.args
    copied = pickle.loads(pickle.dumps(trainer))
    assert copied.save_checkpoint.args[0] is copied


def test_one_package_is_enough_if_the_other_is_broken(monkeypatch, tmp_path):
    def imported():
        return runpy.run_path(optdsl.frameworks.lightning.__file__)["UseAverage"]

    (tmp_path / "pytorch_lightning.py").write_text("raise RuntimeError('an old release')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pytorch_lightning")
    assert imported().__bases__ == (lightning.Callback,)
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    with pytest.raises(ImportError, match=r"needs lightning or pytorch_lightning.*an old release"):
        imported()

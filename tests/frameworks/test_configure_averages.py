"""A configured trainer evaluates, saves and ends with the average, and resumes exactly."""

import copy
import sys
from unittest import mock

import pytest
import torch
import transformers

import optdsl
from optdsl.frameworks.transformers import configure
from optdsl.optim import SGD, AdamWScheduleFree
from tests.frameworks.test_configure import configured, inner, trained
from tests.support.oracle import assert_identical
from tests.support.trainers import DATA, EVALUATING, llama, logged, trainer_for, weights_in

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_collection")]
RULES = {"ema[adamw]": {"ema_decay": 0.5}, "adamw_schedule_free": {}, "schedule_free[lion]": {}}
with_each_rule = pytest.mark.parametrize("name", RULES)


def averaging(folder, name, **more):
    return configured(folder, name, RULES[name], **{"learning_rate": 0.05, "max_steps": 4} | more)


def average_of(trainer):
    """What `eval()` gives on a copy."""
    model, optimizer = copy.deepcopy((dict(trainer.model.named_parameters()), inner(trainer)))
    optimizer.eval()
    return {name: param.detach() for name, param in model.items()}


def at(event, trainer, step, action):
    def hook(self, args, state, control, **others):
        if state.global_step == step:
            action()

    trainer.add_callback(type("At", (transformers.TrainerCallback,), {event: hook}))


@pytest.mark.quick(name=["ema[adamw]", "adamw_schedule_free"], dtype=[torch.float64])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@with_each_rule
def test_checkpoints_hold_the_average_and_resume_exactly(name, dtype, tmp_path):
    def made(folder):
        return averaging(tmp_path / folder, name, model=llama(dtype=dtype), save_strategy="steps", save_steps=2)

    unbroken, seen = made("unbroken"), []
    for step in (2, 4):
        at("on_step_end", unbroken, step, lambda: seen.append(average_of(unbroken)))
    at("on_step_end", unbroken, 4, lambda: seen.append(copy.deepcopy(unbroken.model.state_dict())))
    trained(unbroken)
    assert_identical([weights_in(tmp_path / f"unbroken/checkpoint-{step}") for step in (2, 4)], seen[:2])
    assert not torch.equal(seen[1]["lm_head.weight"], seen[2]["lm_head.weight"])
    resumed = trained(made("resumed"), tmp_path / "unbroken/checkpoint-2")
    assert_identical([dict(each.model.state_dict()) for each in (unbroken, resumed)], [seen[1]] * 2)


@pytest.mark.quick(name=["adamw_schedule_free"])
@pytest.mark.parametrize("event", ["on_step_end", "on_substep_end", "on_pre_optimizer_step"])
@with_each_rule
def test_save_model_gives_the_average_and_leaves_the_run_alone(name, event, tmp_path):
    saving, alone = (averaging(tmp_path, name, gradient_accumulation_steps=2, max_steps=3) for _ in range(2))
    seen = []
    at(event, saving, 2, lambda: (seen.append(average_of(saving)), saving.save_model(tmp_path / "early")))
    at(event, alone, 2, list)
    at("on_train_end", saving, 3, lambda: saving.model.save_pretrained(tmp_path / "last"))
    at("on_step_end", alone, 3, lambda: seen.append(average_of(alone)))
    trained(saving), trained(alone)
    assert_identical([weights_in(tmp_path / each) for each in ("early", "last")], seen)


@pytest.mark.quick(name=["ema[adamw]"])
@with_each_rule
def test_an_evaluation_or_a_checkpoint_may_come_just_before_a_step(name, tmp_path):
    busy, alone = averaging(tmp_path, name), averaging(tmp_path, name)
    at("on_pre_optimizer_step", busy, 1, busy.evaluate)
    at("on_pre_optimizer_step", busy, 2, lambda: busy._save_checkpoint(busy.model, None))
    torch.testing.assert_close(trained(busy).model.state_dict(), trained(alone).model.state_dict())


@pytest.mark.quick(name=["ema[adamw]"])
@with_each_rule
def test_the_best_average_is_loaded_and_stays(name, tmp_path):
    more = EVALUATING | {"load_best_model_at_end": True, "greater_is_better": True, "max_steps": 5}
    trainer = trained(averaging(tmp_path, name, **more))
    assert trainer.state.best_global_step == 2
    assert trainer.evaluate()["eval_loss"] == logged(trainer, "eval_loss")[0]
    upload = "hf_api" if hasattr(sys.modules["transformers.trainer"], "hf_api") else "upload_folder"
    with mock.patch(f"transformers.trainer.{upload}"), mock.patch.object(trainer, "create_model_card"):
        trainer.hub_model_id = "local/none"
        trainer.push_to_hub()
    best = weights_in(tmp_path / "checkpoint-2")
    assert_identical([weights_in(tmp_path), dict(trainer.model.state_dict())], [best] * 2)


def test_a_callback_can_edit_the_training_weights_after_a_checkpoint(tmp_path):
    saving, alone = averaging(tmp_path, "ema[adamw]", **EVALUATING), averaging(tmp_path, "ema[adamw]")
    for trainer in (saving, alone):
        at("on_step_begin", trainer, 2, trainer.model.lm_head.weight.data.zero_)
    assert_identical(trained(saving).model.state_dict(), trained(alone).model.state_dict())


def test_a_subclass_need_not_call_the_optimizers_methods(tmp_path):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch):
            (loss := self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)).backward()
            return loss.detach()

    own, plain = (averaging(tmp_path, "adamw_schedule_free", cls=x, **EVALUATING) for x in (Own, transformers.Trainer))
    assert_identical(trained(own).model.state_dict(), trained(plain).model.state_dict())


@pytest.mark.quick(name=["adamw_schedule_free"])
@with_each_rule
def test_a_save_that_pushes_to_the_hub_averages_once(name, tmp_path):
    trainer = averaging(tmp_path, name)
    at("on_step_end", trainer, 3, mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.args.push_to_hub = True
    with mock.patch.object(trainer, "push_to_hub", lambda **_: trainer.save_model(_internal_call=True)):
        trainer.save_model()
    assert_identical(weights_in(tmp_path), average_of(trainer))


@pytest.mark.quick(name=["adamw_schedule_free"])
@with_each_rule
def test_a_subclass_may_switch_the_weights_around_its_saving(name, tmp_path):
    class Switching(transformers.Trainer):
        def save_model(self, *args, **kwargs):
            self.optimizer.eval()
            super().save_model(*args, **kwargs)
            self.optimizer.train()

    own = averaging(tmp_path / "own", name, cls=Switching, save_strategy="steps", save_steps=2)
    at("on_step_end", own, 2, lambda: own.save_model(tmp_path / "early"))
    trained(own).save_model()
    resumed = trained(averaging(tmp_path, name), tmp_path / "own/checkpoint-2")
    assert_identical(weights_in(tmp_path / "early"), weights_in(tmp_path / "own/checkpoint-2"))
    assert_identical(own.model.state_dict(), resumed.model.state_dict())


def test_a_subclass_may_evaluate_without_the_trainers_loop(tmp_path):
    class Own(transformers.Trainer):
        def evaluate(self, **others):
            seen.append(dict(copy.deepcopy(self.model.state_dict())))
            return {}

    seen = []
    trained(averaging(tmp_path, "ema[adamw]", cls=Own, max_steps=2, **EVALUATING))
    assert_identical(seen[0], weights_in(tmp_path / "checkpoint-2"))


def test_a_combined_optimizer_is_averaged_and_saved_after_an_interrupt(tmp_path):
    first, *others = (model := llama()).parameters()
    optimizer = optdsl.combine(SGD([first], backend="single"), AdamWScheduleFree(others, backend="single"))
    configure(trainer := trainer_for(tmp_path, model, given={"optimizers": (optimizer, None)}))
    at("on_step_end", trainer, 3, mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model()
    assert_identical(weights_in(tmp_path), average_of(trainer))
    assert logged(trainer, "grad_norm")[-1] > 0
    assert not torch.equal(weights_in(tmp_path)["lm_head.weight"], model.lm_head.weight)


@pytest.mark.slow
def test_lora_ends_with_its_best_average(tmp_path):
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    more = EVALUATING | {"load_best_model_at_end": True, "greater_is_better": True, "label_names": ["labels"]}
    trainer = trained(averaging(tmp_path, "ema[adamw]", model=model, **more))
    assert trainer.state.best_global_step == 2
    assert trainer.evaluate(DATA[:4])["eval_loss"] == pytest.approx(logged(trainer, "eval_loss")[0], rel=1e-7)

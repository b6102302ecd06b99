"""`configure` follows `Trainer`'s own run, takes the arguments that suit a rule, and clips in the step where it can."""

import pickle
import subprocess
import sys
from unittest import mock

import accelerate
import pytest
import torch
import transformers

import optdsl
from optdsl.frameworks.transformers import configure
from optdsl.optim import AdamW, Lion, Muon
from tests.support.oracle import assert_identical
from tests.support.trainers import EVALUATING, assert_same_run, llama, logged, trainer_for

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_collection")]
TUNED = {"learning_rate": 0.02, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.3}
CAN_MOVE = hasattr(transformers.Trainer, "_clip_grad_norm")  # Releases before 5.3 clip for themselves.


def configured(folder, name=None, options=None, **more):
    configure(trainer := trainer_for(folder, **more), name, **{"backend": "single"} | (options or {}))
    return trainer


def trained(trainer, *arguments):
    trainer.train(*map(str, arguments))
    return trainer


def inner(trainer):
    return trainer.optimizer.optimizer


def groups_of(*arguments, **more):
    return configured(*arguments, **more).create_optimizer().param_groups


def test_it_follows_the_trainers_own_run_and_shares_its_checkpoints(tmp_path):
    more = TUNED | EVALUATING | {"gradient_accumulation_steps": 3, "warmup_steps": 2, "load_best_model_at_end": True}
    more |= {"greater_is_better": True}

    def run(name, is_ours, *checkpoint):
        trainer = trainer_for(tmp_path / name, **more)
        if is_ours:
            configure(trainer)
        return trained(trainer, *checkpoint)

    theirs = run("theirs", False)
    real = accelerate.Accelerator.clip_grad_norm_
    with mock.patch.object(accelerate.Accelerator, "clip_grad_norm_", autospec=True, side_effect=real) as clip:
        ours = run("ours", True)
    assert clip.called != CAN_MOVE
    assert type(inner(ours)) is AdamW and min(logged(ours, "grad_norm")) > 0.3 and ours.state.best_global_step < 6
    assert_same_run(ours, theirs)
    assert torch.load(tmp_path / "ours/checkpoint-2/training_args.bin", weights_only=False).max_grad_norm == 0.3
    assert torch.load(tmp_path / "ours/checkpoint-2/optimizer.pt")["param_groups"][0]["max_grad_norm"] is None
    assert_same_run(run("to ours", True, tmp_path / "theirs/checkpoint-2"), theirs)
    assert_same_run(run("to theirs", False, tmp_path / "ours/checkpoint-2"), theirs)
    resumed = run("resumed", True, tmp_path / "ours/checkpoint-2")
    assert_identical(inner(resumed).state_dict()["state"], inner(ours).state_dict()["state"])


@pytest.mark.quick(optim=["adafactor"])
@pytest.mark.parametrize(
    ("optim", "more"),
    [
        ("adafactor", {}),
        ("adamw_torch", {"max_grad_norm": 0}),
        ("sgd", {"optim_args": "momentum=0.9, nesterov=true"}),
        ("schedule_free_adamw", {"warmup_steps": 3, **EVALUATING}),
        ("galore_adamw", {"optim_args": "rank=2", "optim_target_modules": ["mlp"]}),
        ("galore_adamw_layerwise", {"optim_args": "rank=2", "optim_target_modules": ["mlp"]}),
    ],
)
def test_a_name_of_transformers_means_what_it_does_there(optim, more, tmp_path):
    more = TUNED | more | {"optim": optim, "lr_scheduler_type": "constant" if "layerwise" in optim else "linear"}
    ours = trained(configured(tmp_path / "ours", model=llama(dtype=torch.float32), **more))
    assert_same_run(ours, trained(trainer_for(tmp_path / "theirs", llama(dtype=torch.float32), **more)), 1e-4)
    ours.model(torch.arange(4)[None]).logits.sum().backward()  # No hook outlives the run.
    assert all(param.grad is not None for param in ours.model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adafactor", "adagrad", "rmsprop", "schedule_free_adamw", "stable_adamw"])
def test_a_run_of_another_of_the_trainers_optimizers_resumes(optim, tmp_path):
    more = TUNED | {"optim": optim, "max_steps": 4, **EVALUATING}
    theirs = trained(trainer_for(tmp_path, llama(dtype=torch.float32), **more))
    ours = configured(tmp_path / "ours", model=llama(dtype=torch.float32), **more)
    assert_same_run(trained(ours, tmp_path / "checkpoint-2"), theirs, 1e-4)


@pytest.mark.parametrize(
    ("name", "options", "more", "expected"),
    [
        ("lion", {}, {}, {"lr": 5e-5, "betas": (0.9, 0.99), "weight_decay": 0}),
        ("lion", {}, TUNED, {"lr": 0.02, "betas": (0.9, 0.9), "weight_decay": 0.1}),
        ("lion", {"lr": "1e-3", "weight_decay": 0.5}, TUNED, {"lr": 1e-3, "weight_decay": 0.5}),
        ("lion", {"beta1": 0.5}, {"optim_args": "betas=(0.8, 0.7)"}, {"betas": (0.5, 0.7)}),
        (Lion, {}, TUNED, {"lr": 0.02}),
        ("muon", {}, TUNED, {"lr": 0.02, "eps": 1e-7, "adamw_eps": 1e-4, "adamw_betas": (0.9, 0.9)}),
        ("nor_muon", {}, TUNED, {"lr": 0.02, "beta2": 0.95, "adamw_betas": (0.9, 0.9)}),
        ("muon", {}, {}, {"lr": 5e-5, "adjust_lr_fn": "match_rms_adamw"}),
        ("muon", {}, {"optim_args": "adjust_lr_fn=original"}, {"adjust_lr_fn": "original"}),
        ("nor_muon", {}, {}, {"use_adjusted_lr": True}),
        ("muon", {"adamw_lr": 5e-5}, {}, {"adjust_lr_fn": None}),
        ("adadelta", {}, {}, {"lr": 1}),
        ("mars", {}, TUNED, {"lr": 0.02, "lr_1d_factor": 1}),
        ("prodigy", {}, {}, {"lr": 1}),
        ("prodigy", {}, {"learning_rate": 0.5}, {"lr": 0.5}),
        ("prodigy", {}, {"learning_rate": "5e-1"}, {"lr": 0.5}),  # PyYAML leaves such a number as text.
        ("sgd_schedule_free", {}, {}, {"lr": 5e-5}),
        ("came", {}, TUNED, {"eps": (1e-30, 1e-16)}),
        ("hf_adafactor", {}, TUNED, {"lr": 0.02, "beta1": None, "relative_step": False, "scale_parameter": False}),
    ],
)
def test_a_rule_takes_the_arguments_that_suit_it(name, options, more, expected, tmp_path):
    groups = groups_of(tmp_path, name, options, **more)
    assert expected.items() <= groups[0].items()
    assert {group["lr"] for group in groups} == {groups[0]["lr"]} and groups[-1]["weight_decay"] == 0


def test_a_small_rate_for_a_rule_that_finds_its_own_is_questioned(tmp_path):
    with pytest.warns(UserWarning, match="you probably want 1"):
        configured(tmp_path, "prodigy", learning_rate=2e-4)


@pytest.mark.parametrize("name", ["galore", "galore_adamw"])
def test_only_the_target_modules_are_projected(name, tmp_path):
    groups = groups_of(tmp_path, name, optim_args="rank=2", optim_target_modules=["q_proj", "up_proj"])
    projected = [x for each in groups if each["rank"] and each["algorithm"] != "adamw" for x in each["param_names"]]
    assert projected == ["model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.up_proj.weight"]


@pytest.mark.parametrize(
    ("name", "more", "rates", "own_warmup"),
    [
        ("adamw_schedule_free", {}, [1, 1, 1, 1], 0),
        ("adamw_schedule_free", {"warmup_steps": 0.5 if CAN_MOVE else 2}, [1, 1, 1, 1], 2),
        ("radam_schedule_free", {"warmup_steps": 2}, [0, 0.5, 1, 1], None),
        ("adamw_schedule_free", {"warmup_steps": 2, "lr_scheduler_type": "cosine"}, [0, 0.5, 1, 0.5], 0),
    ],
)
def test_schedule_free_warms_up_once_and_does_not_decay(name, more, rates, own_warmup, tmp_path):
    trainer = trained(configured(tmp_path, name, learning_rate=0.01, max_steps=4, **more))
    assert logged(trainer, "learning_rate") == pytest.approx([0.01 * each for each in rates])
    assert inner(trainer).param_groups[0].get("warmup_steps") == own_warmup
    assert trainer.args.lr_scheduler_type == more.get("lr_scheduler_type", "linear")


def test_adafactor_can_work_out_its_own_rate(tmp_path):
    trainer = trained(configured(tmp_path, "adafactor", {"relative_step": True, "warmup_init": True}, max_steps=3))
    assert logged(trainer, "learning_rate")[1:] == pytest.approx([1e-6, 2e-6])


class ClipsByValue(transformers.Trainer):
    def _clip_grad_norm(self, model):
        norm = super()._clip_grad_norm(model)
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.01 * norm)
        return norm


class Shifts(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **others):
        for param in model.parameters():
            param.grad += 0.01


@pytest.mark.parametrize("more", [{"cls": ClipsByValue}, {"given": {"callbacks": [Shifts]}}])
def test_clipping_stays_for_code_that_follows_it(more, tmp_path):
    trained(configured(tmp_path, None, {"max_grad_norm": 0.01}, **TUNED, save_strategy="steps", max_steps=1))
    resumed = more | TUNED | {"max_steps": 3}
    ours, theirs = configured(tmp_path, **resumed), trainer_for(tmp_path, **resumed)
    assert_same_run(*(trained(each, tmp_path / "checkpoint-1") for each in (ours, theirs)))


@pytest.mark.skipif(not CAN_MOVE, reason="such a limit is refused")
@pytest.mark.parametrize("limit", [0.5, None])
def test_an_explicit_limit_wins_over_the_arguments_and_a_checkpoint(limit, tmp_path):
    trained(configured(tmp_path, None, {"max_grad_norm": 0.1}, **TUNED, save_strategy="steps", max_steps=1))
    ours = configured(tmp_path, None, {"max_grad_norm": limit}, **TUNED, max_steps=3)
    theirs = trainer_for(tmp_path, **TUNED | {"max_grad_norm": limit or 0}, max_steps=3)
    assert_same_run(*(trained(each, tmp_path / "checkpoint-1") for each in (ours, theirs)))


class Looping(transformers.Trainer):
    """Stands for a subclass with its own loop, or for transformers before 5.3: no override reaches its clipping."""

    def _inner_training_loop(self, *args, **kwargs):
        clip = lambda model: self.accelerator.clip_grad_norm_(model.parameters(), self.args.max_grad_norm)  # noqa: E731
        self._clip_grad_norm, self._get_grad_norm = clip, lambda model, grad_norm: grad_norm
        return super()._inner_training_loop(*args, **kwargs)


def test_a_trainer_that_always_clips_is_not_held_to_another_limit(tmp_path):
    trained(configured(tmp_path, None, {"max_grad_norm": 0.01}, **TUNED, save_strategy="steps", max_steps=1))
    ours, theirs = (make(tmp_path, cls=Looping, **TUNED, max_steps=2) for make in (configured, trainer_for))
    assert_same_run(*(trained(each, tmp_path / "checkpoint-1") for each in (ours, theirs)))
    with pytest.raises(ValueError, match=r"limit of 0\.5 would never apply"):
        configured(tmp_path, None, {"max_grad_norm": 0.5}, cls=Looping, **TUNED).train()


def test_an_optimizer_that_has_already_run_keeps_its_limit(tmp_path):
    def made():
        given = {"optimizers": (AdamW((model := llama()).parameters(), max_grad_norm=0.1, backend="single"), None)}
        return trained(trainer_for(tmp_path, model, given=given, max_grad_norm=0, max_steps=1))

    configure(ours := made())
    assert_identical(trained(ours).model.state_dict(), trained(made()).model.state_dict())


def test_a_release_that_would_save_the_wrong_weights_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_checkpoint")
    with pytest.raises(RuntimeError, match=r"needs Trainer\._save_checkpoint"):
        configured(tmp_path)
    monkeypatch.setattr("optdsl.frameworks.transformers.transformers.__version__", "4.46.0.dev0")
    with pytest.raises(RuntimeError, match=r"needs transformers 4\.51 or later"):
        configured(tmp_path)


@pytest.mark.parametrize("fused", [None, True])
def test_steps_that_overflow_under_a_scaler_are_skipped(fused, tmp_path):
    def run(trainer):
        accelerator, scales = trainer.accelerator, iter([1, torch.inf, 1, 1])
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
        trainer.model.lm_head.weight.register_hook(lambda grad: grad * next(scales))
        with (
            mock.patch.object(type(accelerator), "mixed_precision", "fp16"),
            mock.patch("accelerate.accelerator.get_mixed_precision_context_manager", lambda *_: torch.enable_grad()),
        ):
            return trained(trainer)

    more = TUNED | {"max_steps": 4, "optim": "adamw_torch_fused" if fused else "adamw_torch"}
    ours = run(
        configured(tmp_path, None, {"backend": "auto", "fused": fused}, model=llama(dtype=torch.float32), **more)
    )
    theirs = run(trainer_for(tmp_path, llama(dtype=torch.float32), **more))
    for trainer in (ours, theirs):
        assert not trainer.state.log_history[1].pop("grad_norm") < torch.inf
    assert_same_run(ours, theirs, 1e-5)
    assert (inner(ours).grad_norm is not None) == CAN_MOVE


@pytest.mark.parametrize("is_whole", [True, False])
def test_an_optimizer_that_was_given_is_kept(is_whole, tmp_path):
    def made():
        params = list((model := llama()).parameters())[not is_whole :]
        parts = Muon(params[1:5], backend="single", ns_bfloat16=False), AdamW(params[:1] + params[5:], backend="single")
        return trainer_for(tmp_path, model, given={"optimizers": (optdsl.combine(*parts), None)}, **TUNED, max_steps=2)

    configure(ours := made())
    configure(ours)
    assert_same_run(trained(ours), trained(made()))
    assert (inner(ours).grad_norm is not None) == (is_whole and CAN_MOVE)
    assert not any(group["max_grad_norm"] for group in ours.optimizer.param_groups)


def test_a_class_that_was_given_gets_the_arguments(tmp_path):
    given = {"optimizer_cls_and_kwargs": (Lion, {"betas": (0.5, 0.6)})}
    assert {"lr": 0.02, "betas": (0.5, 0.6)}.items() <= groups_of(tmp_path, given=given, **TUNED)[0].items()


def test_each_run_of_a_search_gets_its_own_arguments_and_model(tmp_path):
    more = TUNED | {"given": {"model_init": lambda: llama()}, "max_steps": 2}
    ours, theirs = configured(tmp_path, **more), trainer_for(tmp_path, **more)
    for trial in ({"learning_rate": 0.1, "max_grad_norm": 0.1}, {"weight_decay": 0.5, "max_grad_norm": 5.0}):
        for trainer in (ours, theirs):
            vars(trainer.args).update(trial)
        assert_same_run(trained(ours), trained(theirs))
    configure(ours, "lion", backend="single")
    assert type(inner(trained(ours))) is Lion


def test_a_second_run_and_a_smaller_batch_keep_the_optimizer(tmp_path):
    class Short(transformers.Trainer):
        def compute_loss(self, model, inputs, **others):
            if len(inputs["labels"]) > 2:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, **others)

    more = TUNED | {"cls": Short, "auto_find_batch_size": True, "per_device_train_batch_size": 3, "max_steps": 2}
    ours, theirs = configured(tmp_path, **more), trainer_for(tmp_path, **more)
    assert_same_run(trained(trained(ours)), trained(trained(theirs)))


def test_the_last_call_counts_and_survives_pickling(tmp_path):
    accelerate.state.GradientState._reset_state()  # It may hold weak references to other tests' loaders.
    configure(trainer := configured(tmp_path, "sgd", {"momentum": 0.5}, max_steps=2), "lion", backend="single")
    copied = pickle.loads(pickle.dumps(trainer))
    assert type(inner(trained(copied))) is Lion and trainer.optimizer is None
    assert_same_run(copied, trained(trainer), 0)
    assert type(trainer).__name__ == "Trainer" and not isinstance(trainer_for(tmp_path).create_optimizer(), Lion)


def test_a_subclass_keeps_its_groups(tmp_path):
    class Regrouping(transformers.Trainer):
        def get_decay_parameter_names(self, model):
            return ["lm_head.weight"]

    class Adding(transformers.Trainer):
        def get_optimizer_cls_and_kwargs(self, args, model=None):
            cls, options = super().get_optimizer_cls_and_kwargs(args, model)
            return cls, options | {"optimizer_dict": [{"params": [model.lm_head.weight], "lr": 3 * options["lr"]}]}

    assert groups_of(tmp_path, "lion", cls=Regrouping, **TUNED)[0]["param_names"] == ["lm_head.weight"]
    [group] = groups_of(tmp_path, "muon", cls=Adding, **TUNED)
    assert (group["lr"], group["algorithm"]) == (0.06, "adamw")


@pytest.mark.parametrize("cls", [torch.optim.SGD, Lion])
def test_a_subclass_that_ignores_the_choice_is_refused(cls, tmp_path):
    class Stubborn(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = cls(self.model.parameters())

    with pytest.raises(RuntimeError, match="Stubborn makes its own optimizer"):
        configured(tmp_path, "muon", cls=Stubborn).train()

    class Older(transformers.Trainer):
        def create_optimizer_and_scheduler(self, num_training_steps):
            self.optimizer = cls(self.model.parameters())

    with pytest.raises(RuntimeError, match="Older makes its own optimizer"):
        configured(tmp_path, "muon", cls=Older).create_optimizer_and_scheduler(1)  # As train() does before 5.3.


@pytest.mark.parametrize(
    ("name", "options", "more", "message"),
    [
        ("lino", {}, {}, "Did you mean 'lion'"),
        ("lion", {"beta": 0.9}, {}, "no option 'beta'"),
        (None, {}, {"optim_args": "rank=4"}, "no option 'rank'"),
        ("nor_muon", {"adamw_wd": 0}, {}, "adamw_wd would have no effect"),
        (None, {}, {"optim": "lomo"}, "can't serve"),
        ("galore_adamw_layerwise", {}, {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps must be 1"),
        (torch.optim.SGD, {}, {}, "a class that optdsl built"),
        ("lion", {}, {"given": {"optimizer_cls_and_kwargs": (AdamW, {})}}, "leave one out"),
        pytest.param("sam[sgd]", {}, {}, "second forward and backward pass", marks=pytest.mark.slow),
    ],
)
def test_a_refused_call_changes_nothing(name, options, more, message, tmp_path):
    trainer = trainer_for(tmp_path, **more)
    with pytest.raises((TypeError, ValueError), match=message):
        configure(trainer, name, **options)
    assert type(trainer) is transformers.Trainer


def test_a_call_that_comes_too_late_is_refused(tmp_path):
    with pytest.raises(ValueError, match="already has an optimizer"):
        configure(trainer := trained(trainer_for(tmp_path, max_steps=1)))
    trainer.optimizer = None
    configure(trainer, "lion", backend="single")
    assert type(inner(trained(trainer))) is Lion
    with pytest.raises(ValueError, match="already has an optimizer"):
        configure(trainer, "sgd")


@pytest.mark.slow
def test_one_import_is_enough():
    program = "import optdsl, sys; assert 'transformers' not in sys.modules; optdsl.frameworks.transformers.configure"
    subprocess.run([sys.executable, "-c", program], check=True)

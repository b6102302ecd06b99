"""A tiny language model in transformers' `Trainer`, and what to compare of two runs."""

import pytest
import safetensors.torch
import torch
import transformers

DATA = [
    {"input_ids": row, "labels": row} for row in torch.randint(16, (20, 6), generator=torch.Generator().manual_seed(0))
]
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}


def llama(width=8, dtype=torch.float64):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes, mlp_bias=True)).to(dtype)


def arguments(folder, cls=transformers.TrainingArguments, **more):
    usual = {
        "use_cpu": True,
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    return cls(str(folder), report_to=[], disable_tqdm=True, **usual | more)


def trainer_for(folder, model=None, cls=transformers.Trainer, given=None, **more):
    """`given` goes to the trainer, and `more` to its arguments."""
    given = given or {}
    model = llama() if model is None and "model_init" not in given else model
    trainer = cls(model, arguments(folder, **more), train_dataset=DATA, eval_dataset=DATA[:4], **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, key):
    return [each[key] for each in trainer.state.log_history if key in each]


def weights_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def assert_same_run(ours, theirs, tolerance=1e-6):
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=tolerance, atol=tolerance)
    assert logged(ours, "grad_norm")
    for key in ("loss", "eval_loss", "grad_norm", "learning_rate"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=10 * tolerance), key


class SaveAverage(transformers.TrainerCallback):
    """The callback that released docs told users to paste. Their programs must keep working."""

    def on_step_end(self, args, state, control, optimizer, **others):
        if control.should_save:
            optimizer.eval()

    def on_epoch_end(self, args, state, control, optimizer, **others):
        optimizer.eval()

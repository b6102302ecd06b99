"""`configure` in TRL's trainers, and on a pretrained model."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

from optdsl.frameworks.transformers import configure
from optdsl.optim import AdamW
from tests.support.trainers import EVALUATING, arguments, assert_same_run, llama, logged, weights_in

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_collection")]
WORDS = "abcdefghijklm"


def trl_trainer(kind, folder, **more):
    import datasets
    import tokenizers
    import trl

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>")
    texts = [" ".join(WORDS[at : at + 4]) + " " for at in range(8)]
    columns = {"text": texts} if kind == "SFT" else {"prompt": texts, "chosen": texts[::-1], "rejected": texts}
    data, reference = datasets.Dataset.from_dict(columns), {"ref_model": llama()} if kind == "DPO" else {}
    args = arguments(folder, getattr(trl, f"{kind}Config"), bf16=False, **more)
    given = {"args": args, "train_dataset": data, "eval_dataset": data, "processing_class": tokenizer, **reference}
    return getattr(trl, f"{kind}Trainer")(llama(), **given)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_it_follows_the_trainers_own_run(kind, tmp_path):
    more = EVALUATING | {"learning_rate": 0.02, "weight_decay": 0.1, "max_grad_norm": 0.01, "adam_epsilon": 1e-5}
    ours, theirs = (trl_trainer(kind, tmp_path / x, gradient_accumulation_steps=2, **more) for x in ("ours", "theirs"))
    configure(ours)
    ours.train(), theirs.train()
    assert type(ours.optimizer.optimizer) is AdamW and ours.optimizer.optimizer.grad_norm > 0.01
    assert_same_run(ours, theirs, 1e-5)


def test_sft_saves_the_average_and_its_own_default_rate_leaves_prodigy_alone(tmp_path):
    configure(trainer := trl_trainer("SFT", tmp_path, save_strategy="steps"), "ema[prodigy]", d0=0.01, backend="single")
    trainer.train()
    assert logged(trainer, "learning_rate")[0] == 1
    average = trainer.optimizer.state[trainer.model.lm_head.weight]["ema"]
    assert torch.equal(weights_in(tmp_path / "checkpoint-6")["lm_head.weight"], average)


@pytest.mark.parametrize("has_lora", [False, True])
def test_muon_trains_a_pretrained_model(has_lora, tmp_path):
    import peft

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2")
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} can't be downloaded")
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    tokens = torch.tensor(tokenizer(" ".join(topics["specialnames"].split())).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in tokens[: 64 * 32].view(64, 32)]
    args = arguments(tmp_path, learning_rate=5e-3 if has_lora else 5e-4, max_steps=8, per_device_train_batch_size=4)
    trainer = transformers.Trainer(model, args, train_dataset=rows[1::2], eval_dataset=rows[::8])
    configure(trainer, "muon", ns_bfloat16=False)  # Few CPUs multiply bfloat16 quickly.
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"Held-out loss: {before:.3f} before, and {(after := trainer.evaluate()['eval_loss']):.3f} after")
    assert after < before - 0.1
    assert "muon" in {group["algorithm"] for group in trainer.optimizer.param_groups if group["params"]}

"""Fine-tunes the pretrained T5-small with optdsl's Adafactor on the C kernels, and with torch's from the same seed.

The task is T5's own: filling in spans cut from real text, here Python's language reference. The model is downloaded
from huggingface.co on first use. The script fails if the two losses part. Training amplifies differences in the last
bit, the more so with dropout or a larger rate. `--control` shows how far torch's own foreach path strays.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from transformers import AutoTokenizer, T5ForConditionalGeneration

from examples.tiny_lm import reference_text
from optdsl.optim import Adafactor

PIECES, PIECE, SPAN = 4, 16, 3


def batches(name: str, size: int) -> Iterator[dict[str, Tensor]]:
    """Each passage is some pieces, whose last few tokens move to the labels behind a sentinel."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(reference_text(), add_special_tokens=False, verbose=False).input_ids)
    passages = tokens.unfold(0, PIECES * PIECE, PIECES * PIECE)
    sentinels = tokenizer.convert_tokens_to_ids([f"<extra_id_{number}>" for number in range(PIECES)])
    marks = torch.tensor(sentinels).expand(size, PIECES).unsqueeze(-1)
    end = torch.full((size, 1), tokenizer.eos_token_id)
    generator = torch.Generator().manual_seed(0)
    while True:
        pieces = passages[torch.randint(len(passages), (size,), generator=generator)].view(size, PIECES, PIECE)
        inputs, labels = torch.cat([pieces[..., :-SPAN], marks], -1), torch.cat([marks, pieces[..., -SPAN:]], -1)
        yield {"input_ids": torch.cat([inputs.flatten(1), end], 1), "labels": torch.cat([labels.flatten(1), end], 1)}


def fine_tuning(
    name: str, make_optimizer: Callable[..., torch.optim.Optimizer], size: int, dropout: float
) -> Iterator[tuple[float, float, float]]:
    """Yields each loss, the seconds of the optimizer's step, and those of the whole training step."""
    model = T5ForConditionalGeneration.from_pretrained(name, dropout_rate=dropout)
    model.train()
    optimizer = make_optimizer(model.parameters())
    for step, batch in enumerate(batches(name, size)):
        torch.manual_seed(step)  # For dropout.
        start = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        before_step = time.perf_counter()
        optimizer.step()
        end = time.perf_counter()
        optimizer.zero_grad()
        yield loss.item(), end - before_step, end - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-t5/t5-small", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--tolerance", type=float, default=0.01, help="the largest gap between the losses")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--control", action="store_true", help="run torch's foreach path as well")
    arguments = parser.parse_args()

    optimizers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "torch": partial(torch.optim.Adafactor, lr=arguments.lr),
        "optdsl": partial(Adafactor, lr=arguments.lr, backend="c"),
    }
    if arguments.control:
        optimizers["torch foreach"] = partial(torch.optim.Adafactor, lr=arguments.lr, foreach=True)
    runs = {
        label: fine_tuning(arguments.model, each, arguments.batch, arguments.dropout)
        for label, each in optimizers.items()
    }
    history: dict[str, list[tuple[float, float, float]]] = {label: [] for label in runs}
    for step in range(1, arguments.steps + 1):
        for label, run in runs.items():
            history[label].append(next(run))
        print(f"step {step:3}  loss:", *(f" {label} {each[-1][0]:.5f}" for label, each in history.items()), flush=True)

    gaps = {
        label: [abs(own[0] - theirs[0]) for own, theirs in zip(each, history["torch"], strict=True)]
        for label, each in history.items()
    }
    for label, each in history.items():
        _, step_time, whole = (1e3 * statistics.median(column) for column in zip(*each, strict=True))
        gap = "" if label == "torch" else f"; at most {max(gaps[label]):.1e} from torch's loss"
        print(f"{label}: {step_time:.0f} ms for step(), {whole:.0f} ms for a whole training step{gap}")
    return 0 if all(gap <= arguments.tolerance for gap in gaps["optdsl"]) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Fine-tunes the pretrained T5-small with optdsl's Adafactor on the C kernels, and with torch's from the same seed.

The task is T5's own: filling in spans cut from real text, here Python's language reference. The model is downloaded
from huggingface.co on first use. The script fails if the two losses part.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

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
    name: str, make_optimizer: Callable[..., torch.optim.Optimizer], size: int
) -> Iterator[tuple[float, float, float]]:
    """Yields each loss, the seconds of the optimizer's step, and those of the whole training step."""
    model = T5ForConditionalGeneration.from_pretrained(name)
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
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--tolerance", type=float, default=0.01, help="the largest gap between the losses")
    arguments = parser.parse_args()

    optimizers = (partial(Adafactor, lr=arguments.lr, backend="c"), partial(torch.optim.Adafactor, lr=arguments.lr))
    runs = [fine_tuning(arguments.model, optimizer, arguments.batch) for optimizer in optimizers]
    history = []
    for step, (ours, theirs) in enumerate(islice(zip(*runs, strict=True), arguments.steps), 1):
        history.append((ours, theirs))
        print(f"step {step:3}  loss: optdsl {ours[0]:.5f}  torch {theirs[0]:.5f}", flush=True)

    for label, run in zip(("optdsl", "torch"), zip(*history, strict=True), strict=True):
        _, step_time, whole = (1e3 * statistics.median(each) for each in zip(*run, strict=True))
        print(f"{label:>6}: {step_time:.0f} ms for step(), {whole:.0f} ms for a whole training step")
    gaps = [abs(ours[0] - theirs[0]) for ours, theirs in history]
    print(f"largest gap between the losses: {max(gaps):.1e}")
    return 0 if all(gap <= arguments.tolerance for gap in gaps) else 1


if __name__ == "__main__":
    sys.exit(main())

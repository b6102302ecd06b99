"""Fine-tunes the pretrained T5-small with optdsl's Adafactor on the C kernels, and with torch's from the same seed.

The task is T5's own: filling in spans cut from real text, here Python's language reference. The model is downloaded
from huggingface.co on first use. Each update is compared with the one that float64 makes from the same weights and
gradients, and the script fails if optdsl's is off. The losses are only shown, since training amplifies differences in
the last bit. `--control` shows how far torch's own foreach path strays.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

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


class Float64Judge:
    """Follows a float32 run with torch's Adafactor in float64. It holds one tensor in float64 at a time."""

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        eps = torch.finfo(torch.float32).eps, 1e-3  # The first would otherwise follow the dtype.
        self._exact = {param: torch.empty(0, dtype=torch.float64) for param in params}
        self._optimizer = torch.optim.Adafactor(self._exact.values(), lr=lr, eps=eps)
        self._before: dict[Tensor, Tensor] = {}

    def remember(self) -> None:
        """Call it before the step."""
        self._before = {param: param.detach().clone() for param in self._exact if param.grad is not None}

    def error(self) -> float:
        """The worst tensor's, as a share of the norm of its update. Rounding the new weights to float32 is no error."""
        errors = []
        for param, before in self._before.items():
            assert param.grad is not None
            exact = self._exact[param]
            exact.data, exact.grad = before.double(), param.grad.double()
            self._optimizer.step()
            excess = ((param.detach() - exact).abs() - (exact.float() - exact).abs()).norm()
            errors.append(excess / (exact - before).norm() if excess else excess)
            exact.grad, exact.data = None, exact.new_empty(0)
        return torch.stack(errors).max().item()


class Step(NamedTuple):
    loss: float
    error: float
    optimizer_seconds: float
    seconds: float


def fine_tuning(
    name: str, make_optimizer: Callable[..., torch.optim.Optimizer], lr: float, size: int, dropout: float
) -> Iterator[Step]:
    model = T5ForConditionalGeneration.from_pretrained(name, dropout_rate=dropout)
    model.train()
    optimizer, judge = make_optimizer(model.parameters(), lr=lr), Float64Judge(model.parameters(), lr)
    for step, batch in enumerate(batches(name, size)):
        torch.manual_seed(step)  # For dropout.
        start = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        model_seconds = time.perf_counter() - start
        judge.remember()
        start = time.perf_counter()
        optimizer.step()
        seconds = time.perf_counter() - start
        error = judge.error()
        optimizer.zero_grad()
        yield Step(loss.item(), error, seconds, model_seconds + seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-t5/t5-small", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--tolerance", type=float, default=1e-4, help="the largest error, as a share of an update")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--control", action="store_true", help="run torch's foreach path as well")
    arguments = parser.parse_args()

    optimizers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "torch": torch.optim.Adafactor,
        "optdsl": partial(Adafactor, backend="c"),
    }
    if arguments.control:
        optimizers["torch foreach"] = partial(torch.optim.Adafactor, foreach=True)
    runs = {
        label: fine_tuning(arguments.model, each, arguments.lr, arguments.batch, arguments.dropout)
        for label, each in optimizers.items()
    }
    history: dict[str, list[Step]] = {label: [] for label in runs}
    for step in range(1, arguments.steps + 1):
        for label, run in runs.items():
            history[label].append(next(run))
        print(
            f"step {step:3}  loss:", *(f" {label} {each[-1].loss:.5f}" for label, each in history.items()), flush=True
        )

    for label, steps in history.items():
        _, errors, *times = zip(*steps, strict=True)
        step_time, whole = (1e3 * statistics.median(each) for each in times)
        print(f"{label}: {step_time:.0f} ms for step(), {whole:.0f} ms for a whole training step")
        print(f"  updates within {max(errors):.1e} of float64's")
        if label != "torch":
            gap = max(abs(own.loss - theirs.loss) for own, theirs in zip(steps, history["torch"], strict=True))
            print(f"  losses within {gap:.1e} of torch's")
    return 0 if all(each.error <= arguments.tolerance for each in history["optdsl"]) else 1


if __name__ == "__main__":
    sys.exit(main())

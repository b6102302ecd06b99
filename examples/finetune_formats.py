"""Fine-tunes the pretrained T5-small with AdamW in each format, beside torch and bitsandbytes, and plots them.

Every run computes its gradients in float32, so they differ only in how weights, gradients and state are stored.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import bitsandbytes
import matplotlib.pyplot as plt
import torch
from transformers import T5ForConditionalGeneration

from examples.finetune_t5 import batches
from optdsl.optim import AdamW

RUNS: dict[str, tuple[torch.dtype, Callable[..., torch.optim.Optimizer]]] = {
    "torch, float32": (torch.float32, partial(torch.optim.AdamW, fused=True)),
    "torch, bfloat16": (torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    "bitsandbytes, 8-bit": (torch.float32, bitsandbytes.optim.AdamW8bit),
    "optdsl, 8-bit": (torch.float32, partial(AdamW, state_dtype=torch.int8)),
    "optdsl, exact bfloat16": (torch.bfloat16, partial(AdamW, exact_weights=True)),
    "optdsl, both": (torch.bfloat16, partial(AdamW, state_dtype=torch.int8, exact_weights=True)),
}
WINDOW = 15


def fine_tune(label: str, arguments: argparse.Namespace) -> tuple[list[float], float]:
    """The losses, and the bytes of weight, gradient and state for each parameter."""
    dtype, make_optimizer = RUNS[label]
    model = T5ForConditionalGeneration.from_pretrained(arguments.model, dropout_rate=0).to(dtype)
    optimizer, losses = make_optimizer(model.parameters(), lr=arguments.lr), []
    for batch in islice(batches(arguments.model, arguments.batch), arguments.steps):
        weights = {name: param.float() for name, param in model.named_parameters()}
        loss = torch.func.functional_call(model, weights, kwargs=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    state: list[Any] = [value for each in optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.parameters(), *state))
    return losses, size / model.num_parameters()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-t5/t5-small", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--plot", type=Path, default=Path("reports/formats.png"))
    arguments = parser.parse_args()

    figure, (curves, bars) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained", width_ratios=(3, 2))
    reference = None
    for label, style in zip(RUNS, ("-", "-", "--", "--", ":", ":"), strict=True):
        losses, size = fine_tune(label, arguments)
        reference = reference or losses
        gap = statistics.fmean(abs(own - other) for own, other in zip(losses, reference, strict=True))
        smooth = [statistics.fmean(losses[max(0, end - WINDOW) : end]) for end in range(1, len(losses) + 1)]
        [line] = curves.plot(smooth, style)
        bars.bar_label(bars.barh(label, size, color=line.get_color()), fmt="%.1f", padding=3)
        print(f"{label:23} loss {smooth[-1]:.3f}, {gap:.4f} from float32's on average; {size:.1f} bytes", flush=True)
    curves.set(xlabel="step", ylabel=f"loss, mean of {WINDOW} steps", title=f"T5-small, AdamW at lr {arguments.lr:g}")
    bars.set(xlabel="bytes per parameter", title="Weight, gradient and state", xmargin=0.15)
    bars.invert_yaxis()
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=110)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()

"""Trains one small model in float32, in bfloat16 with torch's AdamW, and in bfloat16 with optdsl's, and plots them.

At a small learning rate most updates are less than half the gap between two bfloat16 numbers. Rounding to nearest
drops them, and stochastic rounding keeps them on average.
"""

import argparse
import statistics
from itertools import islice
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import optdsl.optim
from examples.tiny_lm import seeded_model, training

RUNS = {
    "float32, torch": (torch.float32, torch.optim.AdamW, "-"),
    "bfloat16, torch": (torch.bfloat16, torch.optim.AdamW, "-"),
    "bfloat16, optdsl": (torch.bfloat16, optdsl.optim.AdamW, "--"),
}
WINDOW = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--plot", type=Path, default=Path("reports/bfloat16.png"))
    arguments = parser.parse_args()

    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for label, (dtype, cls, style) in RUNS.items():
        model = seeded_model(width=64, layers=2).to(dtype)
        optimizer = cls(model.parameters(), lr=arguments.lr)
        losses = [loss for loss, _ in islice(training(model, optimizer, batch=8), arguments.steps)]
        state = [value for each in optimizer.state.values() for value in each.values()]
        # Each parameter has a gradient of its own size.
        kilobytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.parameters(), *state)) / 1e3
        smooth = [statistics.fmean(losses[max(0, end - WINDOW) : end]) for end in range(1, len(losses) + 1)]
        axes.plot(smooth, style, label=f"{label} ({kilobytes:,.0f} kB)")
        print(f"{label:17} loss {smooth[-1]:.3f}   {kilobytes:,.0f} kB of parameters, gradients and state", flush=True)
    axes.set(xlabel="step", ylabel=f"loss, mean of {WINDOW} steps", title=f"AdamW at lr {arguments.lr:g}")
    axes.legend()
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=110)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()

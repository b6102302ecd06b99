"""Trains a small transformer on real text with AdamW, Muon and SOAP, each at the best of some rates, and plots them.

Every run has the same first weights and batches. Its rate warms up, and then falls to zero.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch

import optdsl
from examples.tiny_lm import TinyLM, seeded_model, training
from optdsl.optim import SOAP, AdamW, Muon

WINDOW = 30

Maker = Callable[[TinyLM, float], torch.optim.Optimizer]


def _muon(model: TinyLM, lr: float) -> torch.optim.Optimizer:
    """With this adjustment, one rate suits its matrices and the rest."""
    return Muon(optdsl.muon_groups(model), lr, weight_decay=0, adjust_lr_fn="match_rms_adamw")


OPTIMIZERS: dict[str, Maker] = {
    "AdamW": lambda model, lr: AdamW(model.parameters(), lr, betas=(0.9, 0.95), weight_decay=0),
    "Muon": _muon,
    "SOAP": lambda model, lr: SOAP(model.parameters(), lr, weight_decay=0),
}


class Run(NamedTuple):
    losses: list[float]  # Each is the mean of the last steps.
    seconds: list[float]


def run(name: str, make: Maker, lr: float, arguments: argparse.Namespace) -> Run:
    steps, model = arguments.steps, seeded_model(arguments.width, arguments.layers)
    optimizer = make(model, lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min((at + 1) / 20, 1 - at / steps))
    losses, times = [], []
    for loss, _ in islice(training(model, optimizer, arguments.batch), steps):
        schedule.step()
        losses.append(loss)
        times.append(time.perf_counter())
    smooth = [statistics.fmean(losses[max(0, end - WINDOW) : end]) for end in range(1, steps + 1)]
    print(f"{name:6} lr {lr:<7g} loss {smooth[-1]:.3f} in {times[-1] - times[0]:.0f} s", flush=True)
    return Run(smooth, [each - times[0] for each in times])


def tuned(name: str, make: Maker, arguments: argparse.Namespace) -> tuple[float, Run]:
    """Doubles or halves the rate until both neighbours of the best are worse."""
    runs: dict[float, Run] = {}
    best = arguments.lr
    while untried := [lr for lr in (best, best / 2, best * 2) if lr not in runs]:
        runs[untried[0]] = run(name, make, untried[0], arguments)
        best = min(runs, key=lambda lr: runs[lr].losses[-1])
    return best, runs[best]


def compare(optimizers: dict[str, Maker], description: str, chart: str, against_time: bool = False) -> None:
    """Reads the command line, tunes each optimizer's rate, and plots its best run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=0.02, help="where the search starts")
    parser.add_argument("--plot", type=Path, default=Path("reports", chart))
    arguments = parser.parse_args()

    panels = 2 if against_time else 1
    figure, axes = plt.subplots(
        1, panels, figsize=(4 + 3 * panels, 4), layout="constrained", sharey=True, squeeze=False
    )
    by_step, by_time = axes[0, 0], axes[0, -1]
    for name, make in optimizers.items():
        lr, best = tuned(name, make, arguments)
        by_step.plot(range(WINDOW, arguments.steps), best.losses[WINDOW:], label=f"{name}, lr {lr:g}")
        if against_time:
            by_time.plot(best.seconds[WINDOW:], best.losses[WINDOW:])
            by_time.set(xlabel=f"seconds of training, on {torch.get_num_threads()} CPU threads")
    by_step.set(xlabel="step", ylabel=f"training loss, mean of {WINDOW} steps")
    by_step.legend()
    figure.suptitle(
        f"A transformer of {arguments.layers} layers of width {arguments.width}, on Python's reference text"
    )
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=110)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    compare(OPTIMIZERS, __doc__, "matrix-optimizers.png", against_time=True)

"""Trains a small transformer twice from one seed: with the Adafactor that optdsl built, and with torch's."""

import argparse
import statistics
from itertools import islice

import torch

from examples.tiny_lm import seeded_model, training
from optdsl.optim import Adafactor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps

    model, twin = seeded_model(), seeded_model()
    optimizer = Adafactor(model.named_parameters(), lr=0.03)
    ours, theirs = training(model, optimizer), training(twin, torch.optim.Adafactor(twin.parameters(), lr=0.03))
    print(f"{sum(param.numel() for param in model.parameters()):,} parameters\n{optimizer.plan()}\n")
    print(f"{'':>9}  {'loss':^16}  {'ms per step()':^16}\n{'step':>9}  {'optdsl   torch':>16}  {'optdsl   torch':>16}")
    times: list[tuple[float, float]] = []
    for step, ((loss, seconds), (their_loss, their_seconds)) in enumerate(
        islice(zip(ours, theirs, strict=True), steps), 1
    ):
        times.append((seconds, their_seconds))
        if step % 10 == 0 or step == steps:
            mine, peer = (1e3 * statistics.median(each) for each in zip(*times[-10:], strict=True))
            print(f"{f'{step}/{steps}':>9}  {loss:8.4f}{their_loss:8.4f}  {mine:8.2f}{peer:8.2f}", flush=True)
    if times:
        mine, peer = (statistics.median(each) for each in zip(*times, strict=True))
        print(f"\nThe optimizer's step was {peer / mine:.1f} times as fast as torch's.")


if __name__ == "__main__":
    main()

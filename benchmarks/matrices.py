"""Times Muon, SOAP, Kron and APOLLO beside their peers, on the hidden matrices of gpt2's layers.

Run it as `python -m benchmarks.matrices`. The layers are alike, so more of them only take longer.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import apollo_torch
import kron_torch
import pytorch_optimizer
import torch

from optdsl import optim
from optdsl.tools.workloads import WORKLOADS

Factory = Callable[..., torch.optim.Optimizer]

MUONS: dict[str, Factory] = {
    "torch's Muon": torch.optim.Muon,
    "Muon": optim.Muon,
    'Muon, `ns_method="gram"`': partial(optim.Muon, ns_method="gram"),
}
SOAPS: dict[str, Factory] = {"pytorch_optimizer's SOAP": pytorch_optimizer.SOAP, "SOAP": optim.SOAP}
KRONS: dict[str, Factory] = {
    # The peer compiles its refresh in the first step that has one, which must be the one that is left out.
    "kron_torch's Kron": partial(kron_torch.Kron, preconditioner_update_probability=lambda n: 0.1 if n else 1),
    "Kron": partial(optim.Kron, preconditioner_update_probability=0.1),
}
PROJECTED = {
    "rank": 128,
    "proj": "random",
    "scale_type": "channel",
    "scale": 1,
    "update_proj_gap": 200,
    "proj_type": "std",
}
APOLLOS: dict[str, Factory] = {
    "apollo_torch's APOLLO": lambda params: apollo_torch.APOLLOAdamW([{"params": params, **PROJECTED}]),
    "APOLLO": lambda params: optim.APOLLO([{"params": params, **PROJECTED}]),
}
REFRESH_PERIOD = 10


def step_times(contestants: Mapping[str, Factory], layers: int, steps: int, device: str) -> dict[str, list[float]]:
    """They take turns, so that a change in the machine's speed touches them alike. The first step is left out."""
    shapes = [shape for shape in WORKLOADS["gpt2"][2:] if len(shape) == 2][: 4 * layers]
    params = {name: [torch.zeros(shape, device=device) for shape in shapes] for name in contestants}
    optimizers = {name: make(params[name]) for name, make in contestants.items()}
    times: dict[str, list[float]] = {name: [] for name in contestants}
    generator = torch.Generator(device).manual_seed(0)
    for _ in range(1 + steps):
        grads = [torch.randn(shape, generator=generator, device=device) for shape in shapes]
        for name, optimizer in optimizers.items():
            for param, grad in zip(params[name], grads, strict=True):
                param.grad = grad.clone()
            params[name][-1].sum().item()  # It waits for a GPU.
            start = time.perf_counter()
            optimizer.step()
            params[name][-1].flatten()[0].item()
            times[name].append(time.perf_counter() - start)
    return {name: each[1:] for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2, choices=range(1, 13), metavar="1..12")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print("| Optimizer | ms a step | Speed |\n|---|--:|--:|")
    # The means of SOAP and Kron are over a whole period, with one refresh.
    steady, periodic = (3, statistics.median), (REFRESH_PERIOD, statistics.fmean)
    for contestants, (steps, average) in ((MUONS, steady), (SOAPS, periodic), (KRONS, periodic), (APOLLOS, steady)):
        times = step_times(contestants, arguments.layers, steps, arguments.device)
        peer = average(next(iter(times.values())))
        for name, each in times.items():
            print(f"| {name} | {1e3 * average(each):,.0f} | {peer / average(each):.2f}× |", flush=True)


if __name__ == "__main__":
    main()

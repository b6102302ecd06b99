"""Times Muon, SOAP, Kron and APOLLO beside their peers, on the hidden matrices of gpt2's layers.

Run it as `python -m benchmarks.matrices`, or name some of them. The layers are alike, so more of them only take longer.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import apollo_torch
import kron_torch
import pytorch_optimizer
import torch

from optdsl import optim
from optdsl.runtime import matrices
from optdsl.tools.workloads import WORKLOADS

Factory = Callable[..., torch.optim.Optimizer]
Shapes = Sequence[Sequence[int]]


class Timing(NamedTuple):
    steps: int
    average: Callable[[list[float]], float]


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
# The means of SOAP and Kron are over a whole period, with one refresh.
STEADY, PERIODIC = Timing(3, statistics.median), Timing(10, statistics.fmean)
CONTESTS = {"muon": (MUONS, STEADY), "soap": (SOAPS, PERIODIC), "kron": (KRONS, PERIODIC), "apollo": (APOLLOS, STEADY)}
# A trial on matrices whose sides are this many times shorter shows whether torch's Muon is too slow to wait for.
TRIAL_SHRINK = 8


def step_times(contestants: Mapping[str, Factory], shapes: Shapes, steps: int, device: str) -> dict[str, list[float]]:
    """They take turns, so that a change in the machine's speed touches them alike. The first step is left out."""
    # apollo_torch gives a seed only to a tensor that requires a gradient.
    params = {name: [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes] for name in contestants}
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


def emulated_muon_seconds(shapes: Shapes, device: str) -> float:
    """Roughly how long a step of torch's Muon takes on a CPU without bfloat16, where it can be minutes. Otherwise 0."""
    if torch.device(device).type != "cpu" or matrices.multiplies_quickly(torch.bfloat16):
        return 0
    small = [[side // TRIAL_SHRINK for side in shape] for shape in shapes]
    [times] = step_times({"peer": torch.optim.Muon}, small, 2, device).values()
    return min(times) * TRIAL_SHRINK**3


def machine(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    native = ", ".join(
        f"{name} is {'native' if matrices.multiplies_quickly(getattr(torch, name)) else 'not native'}"
        for name in ("bfloat16", "float16")
    )
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads; {native}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizers", nargs="*", help=f"some of {', '.join(CONTESTS)}; by default all")
    parser.add_argument("--layers", type=int, default=2, choices=range(1, 13), metavar="1..12")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--limit", type=float, default=60, help="the most seconds for a step of torch's Muon")
    arguments = parser.parse_args()
    if unknown := set(arguments.optimizers) - CONTESTS.keys():
        parser.error(f"there is no optimizer {min(unknown)!r}: choose from {', '.join(CONTESTS)}")
    shapes = [shape for shape in WORKLOADS["gpt2"][2:] if len(shape) == 2][: 4 * arguments.layers]
    print(f"{machine(torch.device(arguments.device))}\n\n| Optimizer | ms a step | Speed |\n|---|--:|--:|", flush=True)
    for contestants, (steps, average) in map(CONTESTS.__getitem__, arguments.optimizers or CONTESTS):
        peer = next(iter(contestants))
        if contestants is MUONS and (seconds := emulated_muon_seconds(shapes, arguments.device)) > arguments.limit:
            print(f"| {peer} | Not run: about {1e3 * seconds:,.0f} by a small trial | |", flush=True)
            contestants = {name: make for name, make in contestants.items() if name != peer}
        times = {name: average(each) for name, each in step_times(contestants, shapes, steps, arguments.device).items()}
        for name, each in times.items():
            speed = f"{times[peer] / each:.2f}×" if peer in times else ""
            print(f"| {name} | {1e3 * each:,.0f} | {speed} |", flush=True)


if __name__ == "__main__":
    main()

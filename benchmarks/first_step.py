"""Times the first step with an empty cache and a full one, and shows how a step grows with ten times the work."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import optdsl.optim
from optdsl.tools import timing
from optdsl.tools.workloads import make_params

SIZES = {
    "100 of (256, 256)": [(256, 256)] * 100,
    "1000 of (256, 256)": [(256, 256)] * 1000,
    "100 of (1024, 640)": [(1024, 640)] * 100,
}
# A whole program, which prints the seconds from its first import of optdsl to the end of its first step.
START = """
import time, torch
param = torch.zeros(64, 64, device={device!r})
param.grad = torch.ones_like(param)
torch.optim.SGD([param])  # torch imports much of itself for its first optimizer.
start = time.perf_counter()
import optdsl
{cls}([param]).step()
print(time.perf_counter() - start)
"""


def start_up(cls: str, device: str) -> tuple[float, float]:
    """The seconds that a new process takes with an empty cache, and then their median with a full one."""
    command = [sys.executable, "-c", START.format(cls=cls, device=device)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"OPTDSL_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        cold, *warm = (float(subprocess.check_output(command, env=environment)) for _ in range(10))
    return cold, statistics.median(warm)


def first_step(name: str, workload: str, device: str) -> float:
    optimizer = getattr(optdsl.optim, name)(make_params(workload, torch.float32, device))
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(OPTDSL_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        start = time.perf_counter()
        optimizer.step()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    # Each has a process of its own, which has loaded no kernel yet.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, workload in (("Adafactor", "gpt2"), ("Adafactor", "resnet50"), ("AdamW", "gpt2"), ("CAME", "gpt2")):
            print(
                f"{name} on {workload}: first step in {pool.submit(first_step, name, workload, device).result():.2f} s"
            )

    for cls in ("optdsl.optim.AdamW", "optdsl.wrappers.EMA[optdsl.optim.AdamW]"):
        cold, warm = start_up(cls, device)
        print(f"{cls}: ready in {cold:.2f} s with an empty cache, and in {warm:.2f} s with a full one")

    for name in ("Adafactor", "AdamW"):
        for label, shapes in SIZES.items():
            params = [torch.rand(shape, device=device) for shape in shapes]
            for param in params:
                param.grad = torch.rand_like(param)
            optimizer = getattr(optdsl.optim, name)(params)
            optimizer.preinitialize()
            extra = timing.peak_bytes(optimizer.step, device)
            seconds = timing.time_steps({name: optimizer.step}, device, 1)[name]
            print(f"{name} on {label}: {1e3 * seconds:.1f} ms, {extra / 1e3:.0f} kB extra")


if __name__ == "__main__":
    main()

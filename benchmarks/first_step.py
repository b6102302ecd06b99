"""Times the first step with an empty kernel cache, and shows how a step grows with ten times the work."""

import argparse
import os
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

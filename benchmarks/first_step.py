"""Times the first step with an empty kernel cache, and shows how a step grows with ten times the work."""

import os
import tempfile
import time

import torch

import optdsl.optim
from optdsl.tools import timing
from optdsl.tools.workloads import make_params

SIZES = {
    "100 of (256, 256)": [(256, 256)] * 100,
    "1000 of (256, 256)": [(256, 256)] * 1000,
    "100 of (1024, 640)": [(1024, 640)] * 100,
}


def main() -> None:
    for name, workload in (("Adafactor", "gpt2"), ("Adafactor", "resnet50"), ("AdamW", "gpt2"), ("CAME", "gpt2")):
        optimizer = getattr(optdsl.optim, name)(make_params(workload, torch.float32, "cpu"))
        with tempfile.TemporaryDirectory() as cache:
            # A flag of its own keeps this process from reusing a library that it has loaded already.
            os.environ.update(OPTDSL_CACHE_DIR=cache, OPTDSL_CFLAGS=f"-DCOLD_{workload}_{name}")
            start = time.perf_counter()
            optimizer.step()
            print(f"{name} on {workload}: first step in {time.perf_counter() - start:.2f} s")
    del os.environ["OPTDSL_CACHE_DIR"], os.environ["OPTDSL_CFLAGS"]

    for name in ("Adafactor", "AdamW"):
        for label, shapes in SIZES.items():
            params = [torch.rand(shape) for shape in shapes]
            for param in params:
                param.grad = torch.rand_like(param)
            optimizer = getattr(optdsl.optim, name)(params)
            optimizer.preinitialize()
            extra = timing.peak_bytes(optimizer.step, "cpu")
            seconds = timing.time_steps({name: optimizer.step}, "cpu", 1)[name]
            print(f"{name} on {label}: {1e3 * seconds:.1f} ms, {extra / 1e3:.0f} kB extra")


if __name__ == "__main__":
    main()

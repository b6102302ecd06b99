"""Cold `torch.compile` time of a step on 100 Linear(10, 10) layers, beside torch's foreach path.

python -m benchmarks.compile_time [OPTIMIZER ...]
python -m benchmarks.compile_time --growth AdamW
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

OPTIMIZERS = ("Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "RMSprop", "Rprop", "Adafactor")
DTYPES = ("float32", "complex64")


def first_compiled_step(library: str, name: str, dtype: str, layers: int) -> float:
    import torch

    import optdsl.optim

    model = torch.nn.Sequential(*(torch.nn.Linear(10, 10, dtype=getattr(torch, dtype)) for _ in range(layers)))
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    if library == "torch":
        optimizer = getattr(torch.optim, name)(model.parameters(), foreach=True)
    else:
        optimizer = getattr(optdsl.optim, name)(model.parameters())
    start = time.perf_counter()
    # torch's own step breaks the graph, so only ours can be held to one.
    torch.compile(optimizer.step, fullgraph=library == "optdsl")()
    return time.perf_counter() - start


def in_fresh_process(library: str, name: str, dtype: str, layers: int, limit: float) -> float:
    """Seconds, with every cache empty, or infinity if the process is still running after `limit`."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "OPTDSL_CACHE_DIR": cache, "TMPDIR": cache}
        command = [sys.executable, "-m", __spec__.name, name, "--dtype", dtype, f"--layers={layers}", "--one", library]
        try:
            return float(subprocess.check_output(command, env=environment, text=True, timeout=limit).split()[-1])
        except subprocess.TimeoutExpired:
            return math.inf


def print_growth(names: list[str], limit: float) -> None:
    print("| Optimizer | 200 tensors | 2,000 tensors | Ratio |\n|---|---|---|---|")
    for name in names:
        few, many = (in_fresh_process("optdsl", name, "float32", layers, limit) for layers in (100, 1000))
        print(f"| {name} | {few:.1f} s | {many:.1f} s | {many / few:.2f}× |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("optimizers", nargs="*", default=OPTIMIZERS, metavar="OPTIMIZER")
    parser.add_argument("--dtype", choices=DTYPES, help="only this dtype")
    parser.add_argument("--layers", type=int, default=100)
    parser.add_argument("--limit", type=float, default=900, help="seconds after which a process is stopped")
    parser.add_argument("--repeats", type=int, default=1, help="turns that each takes; the median is shown")
    parser.add_argument("--growth", action="store_true", help="time optdsl alone, on 100 and on 1,000 layers")
    parser.add_argument("--one", choices=("torch", "optdsl"), help="time one case in this process")
    arguments = parser.parse_args()
    if arguments.one:
        print(first_compiled_step(arguments.one, arguments.optimizers[0], arguments.dtype, arguments.layers))
        return
    if arguments.growth:
        print_growth(arguments.optimizers, arguments.limit)
        return
    print("| Optimizer | dtype | torch foreach | optdsl | Ratio |\n|---|---|---|---|---|")
    for name in arguments.optimizers:
        for dtype in [arguments.dtype] if arguments.dtype else DTYPES:
            # Neither library's Adafactor takes complex parameters.
            if (name, dtype) != ("Adafactor", "complex64"):
                run = partial(in_fresh_process, name=name, dtype=dtype, layers=arguments.layers, limit=arguments.limit)
                turns = [(run("torch"), run("optdsl")) for _ in range(arguments.repeats)]
                theirs, ours = map(statistics.median, zip(*turns, strict=True))
                cells = [f"{each:.1f} s" if each < math.inf else "stopped" for each in (theirs, ours)]
                ratio = f"{theirs / ours:.2f}×" if max(theirs, ours) < math.inf else ""
                print(f"| {name} | {dtype} | {' | '.join(cells)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()

"""The stages, the most valuable first.

Most of a stage's time is Triton's compiler, so the tests are divided by how many kernels they compile. Counted on a CPU
and rounded, `rules` has 790, `kernels` 170, `formats` 150, `graphs` 140, `steps` 80, `clipping` 60 and `muon` 40. At
three seconds each on 16 cores, the largest stage would compile for 150 seconds, and its longest test for 200.
"""

import sys
from dataclasses import dataclass

# In seconds. With the time to start and to clean up, a stage ends within eight minutes.
LIMIT = 450

# What optdsl imports, by the names of the modules.
_PACKAGE = ("filelock", "jinja2", "lark", "numpy", "platformdirs", "rich", "triton")
# The tests run in a process for each core.
_ONE_THREAD = "env", "OMP_NUM_THREADS=1", "TORCHINDUCTOR_COMPILE_THREADS=1"
_HEADLINE = "adamw", "adafactor", "muon"
_COSTS = "whole", "formats", "bfloat16", "rounding", "irregular", "layouts"
_TIME_OFFLOAD = sys.executable, "-m", "benchmarks.gpu_check.offload"


@dataclass(frozen=True)
class Stage:
    name: str
    covers: str
    command: tuple[str, ...]  # It tells its results through `benchmarks.gpu_check.results`.
    needs: tuple[str, ...] = ()  # The modules without which it is skipped.
    limit: float = LIMIT


def stages(processes: int = 1) -> list[Stage]:
    """`processes` is how many tests the machine has room for at once."""

    def tests(name: str, covers: str, *paths: str, most: int = 16, marks: str = "gpu and not slow") -> Stage:
        options = "--gpu", "--slow", "-m", marks, f"-n{min(processes, most)}", "--dist=worksteal", "-q", "--tb=short"
        command = *_ONE_THREAD, sys.executable, "-m", "pytest", "-p", "benchmarks.gpu_check.plugin", *options, *paths
        return Stage(name, covers, command, (*_PACKAGE, "hypothesis", "pytest", "xdist"))

    def timing(name: str, covers: str, *sections: str) -> Stage:
        command = sys.executable, "-m", "benchmarks.gpu_check.speed", *sections
        return Stage(name, covers, command, (*_PACKAGE, "transformers"))

    return [
        tests("kernels", "Every tile, reduction, operator and dtype of the Triton kernels", "tests/triton"),
        timing("headline", "AdamW in bfloat16 and with 8 bits, Adafactor and Muon, beside their peers", *_HEADLINE),
        tests("steps", "Graphs, GradScaler, random bits, and a host that never waits", "tests/gpu/test_on_device.py"),
        tests("clipping", "max_grad_norm, with skipped steps and in a graph", "tests/gpu/test_clipping.py"),
        tests("wrappers", "Every wrapper, Schedule-Free and Prodigy", "tests/gpu/test_wrappers.py"),
        tests("recipes", "Sparse rows, neurons, views and combined optimizers", "tests/gpu/test_recipes.py"),
        tests("formats", "8-bit state, exact weights and stochastic rounding", "tests/gpu/test_formats.py"),
        tests("offload", "State in pinned host memory: results, waits, graphs and peaks", "tests/gpu/test_offload.py"),
        Stage("pinned", "An offloaded step beside plain pinned copies", _TIME_OFFLOAD, _PACKAGE),
        tests("muon", "Muon beside torch's, and every rule with matrix work", "tests/gpu/test_muon.py"),
        tests("nccl", "Shards, owners, FSDP2, ZeRO and shard_state over NCCL", "tests/gpu/test_nccl.py", most=4),
        timing("speed", "AdamW in float32, and steps with new rates and gradients", "fused", "changing"),
        tests("training", "Streams, torch.compile and a step in the backward pass", "tests/gpu/test_training.py"),
        tests("rules", "Every spec on every back end, against the interpreter", "tests/gpu/test_every_rule.py"),
        tests("graphs", "Every spec's step, captured and replayed", "tests/gpu/test_every_graph.py"),
        timing("costs", "The speed of clipping, EMA, formats and layouts", *_COSTS),
        tests("shards", "Four ranks that share the card, over gloo", "tests/distributed/test_meaning.py", most=2),
        tests("huge", "Tensors of more than 2**31 elements", "tests/gpu", most=1, marks="gpu and slow"),
    ]

"""Times steps against each other, and measures the memory that one needs."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from optdsl.runtime.plan.apply import SPARES

Step = Callable[[], object]

FLOOR_BYTES_PER_FLOAT32 = 12
_FEWEST_ROUNDS = 5
# Short steps repeat within a turn, so that each runs with the cache as it leaves it.
_TURN_SECONDS = 0.03


def floor_step(params: Sequence[Tensor]) -> Step:
    """The least that any optimizer does: it reads the parameter and the gradient, and writes the parameter."""
    values = [param.detach() for param in params]
    grads = [param.grad for param in params if param.grad is not None]
    return lambda: torch._foreach_add_(values, grads, alpha=-1e-6)


def in_training(optimizer: Any) -> Any:
    """Some optimizers step only after `train()`."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def time_steps(
    steps: Mapping[str, Step], device: torch.device | str, seconds: float, before: Step = lambda: None
) -> dict[str, float]:
    """The median seconds of each step, after two to warm up, over about `seconds` in all.

    The steps take turns, so that a change in the machine's speed touches them all alike. `before` runs ahead of
    each, and is not timed.
    """
    on_gpu = torch.device(device).type == "cuda"

    def once(step: Step) -> float:
        before()
        start = time.perf_counter()
        step()
        if on_gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    repeats = {name: max(1, int(_TURN_SECONDS / min(once(step), once(step)))) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < end:
        for name, step in steps.items():
            times[name] += [once(step) for _ in range(repeats[name])]
        rounds += 1
    return {name: statistics.median(each) for name, each in times.items()}


def peak_bytes(work: Step, device: torch.device | str) -> int:
    """The most that torch's allocator holds during `work`, beyond what it held before."""
    gc.collect()
    SPARES.clear()  # A step that took over an earlier optimizer's scratch would seem to need none.
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    assert recording.profiler is not None
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak

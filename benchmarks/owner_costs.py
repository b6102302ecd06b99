"""Works out Muon's time and memory for the hidden matrices of a 70B model on 512 ranks. Nothing is run or timed.

Run it as `python -m benchmarks.owner_costs`.
"""

import heapq
import math

from benchmarks.exchange_bytes import LAYER, LAYERS
from optdsl.runtime.model.view import Shape

RANKS, ROUNDS = 512, 5
OPERATIONS_PER_SECOND, BYTES_PER_SECOND = 600e12, 50e9
# Scratch in and out, and a buffer in flight each way. An owner has four whole copies as it works, and two in flight.
COPIES_OF_SHARDS, COPIES_OF_WHOLES = 4, 6


def operations(shape: Shape) -> float:
    short, long = sorted(shape)
    return ROUNDS * (4.0 * short * short * long + 2.0 * short**3)


def table() -> str:
    shapes = sorted((shape for shape, _ in LAYER * LAYERS if len(shape) == 2), key=operations, reverse=True)
    loads = [(0.0, 0)] * RANKS  # Operations and bytes.
    for shape in shapes:
        heapq.heapreplace(loads, (loads[0][0] + operations(shape), loads[0][1] + 4 * math.prod(shape)))
    (work, owned), everything = max(loads), sum(size for _, size in loads)
    shards, largest = everything / RANKS, 4 * math.prod(shapes[0])
    rows = {
        "Without owners": (sum(map(operations, shapes)), everything, 4 * largest),
        "With owners": (work, owned + shards, COPIES_OF_SHARDS * shards + COPIES_OF_WHOLES * largest),
    }
    lines = ["| The busiest rank | Products | Bytes received | Their time | Extra memory |", "|---|--:|--:|--:|--:|"]
    for name, (count, received, memory) in rows.items():
        times = count / OPERATIONS_PER_SECOND, received / BYTES_PER_SECOND
        lines.append(
            f"| {name} | {times[0]:.2f} s | {received / 1e9:.1f} GB | {times[1]:.2f} s | {memory / 1e9:.1f} GB |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())

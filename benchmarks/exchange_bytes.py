"""Works out from the schedules what a rank exchanges in one step of a 70B model. Nothing is run or timed.

Run it as `python -m benchmarks.exchange_bytes`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from optdsl import optim
from optdsl.runtime import Rule
from optdsl.runtime.model.view import Peers, View, level_shape

WIDTH, HIDDEN, KEYS, VOCABULARY, LAYERS = 8192, 28672, 1024, 128256, 80
# Each tensor's shape, and the axis that tensor parallelism splits.
LAYER = [
    ((WIDTH, WIDTH), 0),
    *[((KEYS, WIDTH), 0)] * 2,
    ((WIDTH, WIDTH), 1),
    *[((HIDDEN, WIDTH), 0)] * 2,
    ((WIDTH, HIDDEN), 1),
    *[((WIDTH,), None)] * 2,
]
MODEL = [*LAYER * LAYERS, *[((VOCABULARY, WIDTH), 0)] * 2, ((WIDTH,), None)]
MESHES = {"FSDP2 over 512": {"data": 512}, "FSDP2 over 64, tensor parallel over 8": {"data": 64, "tensor": 8}}


def first_shard(whole: tuple[int, ...], axes: Mapping[str, int | None], mesh: Mapping[str, int]) -> View:
    """Rank 0's shard, which is the largest. `axes` tells which axis each mesh axis splits."""
    splits = [(axis, name) for name in mesh if (axis := axes[name]) is not None]
    parts = [math.prod(mesh[name] for axis, name in splits if axis == each) for each in range(len(whole))]
    shape = tuple(-(-size // count) for size, count in zip(whole, parts, strict=True))
    return View(whole, shape, (0,) * len(whole), tuple((axis, Peers(name, "cpu")) for axis, name in splits))


def collectives(rule: Rule, shards: Iterable[View]) -> list[int]:
    """The bytes in each all-reduce of a step, if every reduction of the rule is in use."""
    sizes: Counter[tuple[int, Peers, bool]] = Counter()
    for shard in shards:
        variant = rule.variant_for(len(shard.whole))
        for number, each in enumerate(variant.last.rounds if variant else ()):
            for reduction in each.reductions:
                count = math.prod(level_shape(shard.shape, reduction.level))
                for peers in shard.peers_for(reduction):
                    # Totals are float64, and a maximum or a minimum has a second one that flags NaN.
                    sizes[number, peers, reduction.operator == "sum"] += count * (
                        8 if reduction.operator == "sum" else 16
                    )
    # The first on each mesh axis has three more numbers, by which the ranks check that they have the same gradients.
    first = min((number for number, _, _ in sizes), default=0)
    sizes.update({(first, peers, True): 24 for _, peers, _ in sizes})
    return list(sizes.values())


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table() -> str:
    lines = [_row(["Rule", "Mesh", "All-reduces", "Bytes in them, on each rank"]), "|---|---|--:|--:|"]
    for cls in (optim.Adafactor, optim.LAMB, optim.AdamW):
        for name, mesh in MESHES.items():
            shards = (first_shard(whole, {"data": 0, "tensor": axis}, mesh) for whole, axis in MODEL)
            sizes = collectives(cls.rule, shards)
            lines.append(_row([cls.__name__, name, str(len(sizes)), f"{sum(sizes):,}"]))
    return "\n".join(lines)


if __name__ == "__main__":
    print(f"{len(MODEL)} tensors, {sum(math.prod(whole) for whole, _ in MODEL):,} parameters\n\n{table()}")

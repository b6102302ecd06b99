"""Counts a step's bytes and lanes in Triton's interpreter. TRITON_INTERPRET=1 must be set before this is imported."""

from collections import Counter
from collections.abc import Hashable, Iterator
from math import prod
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from triton.runtime.interpreter import interpreter_builder as builder

from optdsl.runtime.backends import table
from optdsl.runtime.backends.triton import layout, memory, reductions
from optdsl.runtime.backends.triton.launch import Launch


class Traffic(NamedTuple):
    moved: int  # Bytes that programs load and store. One that asks for an address in several lanes counts it once.
    # Over every load and store of a whole tile of parameters, gradients or full-size state.
    lanes: int
    busy_lanes: int
    lanes_in_vectors: int


def traffic_of(launch: Launch) -> Traffic:
    """It runs one program of each kind, since a large workload has too many to run them all."""
    entries, programs, *rest = launch.arguments
    if launch.kernel.fn.__name__.rsplit("_", 2)[-2:-1] == ["tensor"]:
        return _watch(launch)
    kinds = list(_kinds(launch))
    examples, total = {kind: at for at, kind in enumerate(kinds)}, np.zeros(len(Traffic._fields), np.int64)
    for kind, count in Counter(kinds).items():
        one = launch._replace(programs=1, arguments=(entries, programs[2 * examples[kind] :], *rest), loaded=None)
        total += count * np.array(_watch(one))
    return Traffic(*total.tolist())


def _kinds(launch: Launch) -> Iterator[Hashable]:
    """Programs do the same if their tensors have one shape, and they lie on the same edges of it."""
    words, config = launch.arguments[0].tolist(), launch.arguments[3]
    pairs = launch.arguments[1][: 2 * launch.programs].view(-1, 2).tolist()
    lasts = dict(pairs)
    for start, number in pairs:
        if launch.kernel is reductions.combine:
            yield *words[start + reductions.PARTS.value : start + reductions.WIDTH.value + 1], number == lasts[start]
            continue
        batch, rows, columns = words[start : start + table.WHOLE_BATCH]
        fold = words[start + layout.STRIPS.value] >> 2 * layout.STRIP_BITS.value if config.folded else 1
        across = -(-columns * fold // config.columns) if config.has_rows and config.has_columns else 1
        # In a batch of large matrices, any program may lie on an edge.
        is_unique = number > lasts[start] - across or (batch > 1 and config.matrices == 1)
        yield batch, rows, columns, number % across == across - 1, number if is_unique else None


def _watch(launch: Launch) -> Traffic:
    config = launch.arguments[3]
    tile = config.matrices * config.rows * config.columns
    is_exchanged = config.rows * config.columns <= memory.MOST_EXCHANGED.value
    moved = lanes = busy = 0
    is_sweep = any(word in launch.kernel.fn.__name__ for word in ("_element_", "_matrices_"))

    def watching(access: Any, is_store: bool) -> Any:
        def watched(pointers: Any, *rest: Any) -> Any:
            nonlocal moved, lanes, busy
            addresses = pointers.data[np.broadcast_to(rest[is_store].data, pointers.data.shape).astype(bool)]
            distinct = len(np.unique(addresses))
            moved += distinct * pointers.get_element_ty().primitive_bitwidth // 8
            if is_sweep and pointers.data.size == tile and distinct == addresses.size:
                # Padding within one thread is compiled away, as the machine code's count of loads shows.
                in_one_thread = any(config.sides) and not (is_store and is_exchanged)
                lanes += config.matrices * prod(config.sides) if in_one_thread else tile
                busy += distinct
            return access(pointers, *rest)

        return watched

    load, store = watching(builder.create_masked_load, False), watching(builder.create_masked_store, True)
    with mock.patch.multiple(builder, create_masked_load=load, create_masked_store=store):
        launch.run()
    return Traffic(moved, lanes, busy, busy if config.vector > 1 else 0)

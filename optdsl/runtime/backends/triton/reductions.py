"""On the device: `sum`, `amax` and `amin`, without atomics and in a fixed order.

Each program writes its own partial results, in the working dtype. `combine` then makes float64 totals of them.
Where one program has all the terms of a total, it writes that itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from optdsl.runtime.backends.triton import device, memory, ops, tiles
from optdsl.runtime.backends.triton.tiles import Place, Tile

# The words of a reduction's entry: two addresses, how many partial results make a total, and how many totals.
PARTIALS, TOTALS, PARTS, WIDTH = map(tl.constexpr, range(4))
# With more parts than this, a program combines few totals and many parts at a time.
FEW_PARTS = tl.constexpr(32)
DEEP_WIDTH, SHALLOW_WIDTH, COMBINED_AT_ONCE = map(tl.constexpr, (8, 256, 1024))
# The axes of a tile, unless each thread has a matrix.
_ROW_AXIS, _COLUMN_AXIS = map(tl.constexpr, (1, 2))


class Destination(NamedTuple):
    """Where a reduction's results go. The host gives both the same address if each total has only one part."""

    totals: tl.tensor
    partials: tl.tensor
    is_whole: tl.tensor


@device.function
def destination(entry: tl.tensor, field: tl.constexpr, config: tl.constexpr) -> Destination:
    partials: tl.constexpr = field + 1
    is_whole = device.uniform(memory.word(entry, field)) == memory.word(entry, partials)
    totals = memory.array(entry, field, tl.float64, config)
    return Destination(totals, memory.array(entry, partials, config.work, config), is_whole)


@device.function
def _identity(operator: tl.constexpr, shape: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.full(shape, 0.0 if operator == "sum" else float("inf" if operator == "amin" else "-inf"), dtype)


@device.function
def _masked(operator: tl.constexpr, values: tl.tensor, at: Place) -> tl.tensor:
    """Puts the operator's identity in the lanes outside `at`, and spreads a value of a coarser level over the rest."""
    return tl.where(at.mask, values, _identity(operator, (), values.dtype))


@device.function
def _reduce(operator: tl.constexpr, values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    if operator == "sum":
        result = tl.sum(values, axis, keep_dims=True)
    else:
        # Triton's own max and min pass over NaN.
        is_nan = values != values
        known = tl.where(is_nan, 0.0, values)
        result = tl.max(known, axis, keep_dims=True) if operator == "amax" else tl.min(known, axis, keep_dims=True)
        result = tl.where(tl.max(is_nan.to(tl.int32), axis, keep_dims=True) > 0, float("nan"), result)
    return result


@device.function
def start(operator: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """A running result for each lane, to carry down a strip."""
    # Triton 3.6 can't put an attribute of a constexpr straight into a tuple.
    rows: tl.constexpr = config.rows
    columns: tl.constexpr = config.columns
    shape: tl.constexpr = (rows * columns,) if config.folded else (1, rows, columns)
    return _identity(operator, shape, config.work)


@device.function
def add(operator: tl.constexpr, running: tl.tensor, values: tl.tensor, at: Place) -> tl.tensor:
    values = _masked(operator, values, at)
    if operator == "sum":
        running += values
    elif operator == "amax":
        running = ops.maximum(running, values)
    else:
        running = ops.minimum(running, values)
    return running


@device.function
def along(operator: tl.constexpr, values: tl.tensor, at: Place, config: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    """The finished reduction along axis -1 or -2, of a tile that holds whole matrices."""
    return _reduce(operator, _masked(operator, values, at), (2 if config.per_thread else 3) + axis)


@device.function
def write(
    to: Destination, operator: tl.constexpr, level: tl.constexpr, tile: Tile, values: tl.tensor, at: Place
) -> None:
    """Reduces the values of one tile to `level`, as this program's part."""
    finish(to, operator, level, tile, _masked(operator, values, at))


@device.function
def finish(to: Destination, operator: tl.constexpr, level: tl.constexpr, tile: Tile, values: tl.tensor) -> None:
    """Reduces masked values or running results to `level`, and stores them as totals or as this part's partials."""
    if level == "row":
        part, at = tile.across * tile.batch * tile.rows, tiles.at_row(tile)
        result = _reduce(operator, values, _COLUMN_AXIS)
    elif level == "column":
        part, at = tile.down * tile.batch * tile.columns, tiles.at_column(tile)
        result = _reduce(operator, values, _ROW_AXIS)
    elif level == "matrix":
        # A matrix's value is reduced from rows or from columns, so one of the two positions is 0.
        part, at = (tile.down + tile.across) * tile.batch, tiles.at_matrix(tile)
        result = _reduce(operator, _reduce(operator, values, _COLUMN_AXIS), _ROW_AXIS)
    else:
        result = _reduce(operator, values, None)
        first = tl.full(result.shape, 0, tl.int64)
        part, at = tile.number, tiles.place(first, first == 0)
    if operator == "sum":
        result += 0.0  # A total is never -0, whether or not `combine` makes it.
    if level != "row":
        memory.write(to.totals, tiles.only_if(at, to.is_whole), result)
        memory.write(to.partials + part, tiles.only_if(at, ~to.is_whole), result)
    elif to.is_whole:  # Rows are written for every tile, where a second store would cost a barrier.
        memory.write(to.totals, at, result)
    else:
        memory.write(to.partials + part, at, result)


@device.function
def _combine(
    entry: tl.tensor, number: tl.tensor, lanes: tl.constexpr, operator: tl.constexpr, config: tl.constexpr
) -> None:
    depth: tl.constexpr = COMBINED_AT_ONCE // lanes
    partials = tl.load(entry + PARTIALS).to(tl.pointer_type(config.work))
    totals = tl.load(entry + TOTALS).to(tl.pointer_type(tl.float64))
    parts, width = tl.load(entry + PARTS), tl.load(entry + WIDTH)
    total = number * lanes + tl.arange(0, lanes)[None, :]
    running = _identity(operator, (depth, lanes), tl.float64)
    for index in device.times((parts - 1) // depth + 1):
        part = tl.arange(0, depth)[:, None] + index * depth
        at = tiles.place(part * width + total, (part < parts) & (total < width))
        running = add(operator, running, memory.load(partials, at, config).to(tl.float64), at)
    tl.store(totals + total, _reduce(operator, running, 0), total < width)


@triton.jit  # type: ignore[untyped-decorator]
def combine(
    table: tl.tensor, programs: tl.tensor, numbers: tl.tensor, config: tl.constexpr, operator: tl.constexpr
) -> None:
    """Makes the totals of one round's reductions, for all tensors."""
    if memory.is_skipped(numbers):
        return
    entry, number = tiles.assignment(table, programs)
    if tl.load(entry + PARTS) > FEW_PARTS:
        _combine(entry, number, DEEP_WIDTH, operator, config)
    else:
        _combine(entry, number, SHALLOW_WIDTH, operator, config)

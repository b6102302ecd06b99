"""On the device: which values a program works on.

A tile has the axes (matrix, row, column), and a value of a coarser level has size 1 on the axes that it
lacks. A sweep's program takes a strip of tiles, one below the other. All offsets are 64-bit.

Two kinds of tile differ. A folded one has a single axis, on which every lane has a row and a column of its own. One
with a matrix for each thread has the axes (row, column, matrix).
"""

from typing import NamedTuple

import triton.language as tl

from optdsl.runtime.backends.triton import device
from optdsl.runtime.backends.triton.layout import (
    AXIS_SIZE,
    AXIS_STRIDE,
    AXIS_WORDS,
    BATCH,
    COLUMNS,
    FOLD,
    INDICES,
    LISTED,
    PARAM_AXES,
    PLAIN_TILES,
    PROGRAM_ENTRY,
    PROGRAM_NUMBER,
    PROGRAM_WORDS,
    REDUCING_TILES,
    ROWS,
    STRIP_BITS,
    STRIP_MASK,
    STRIPS,
    WALKED,
)


class Place(NamedTuple):
    """Where a tile's values of one level lie in an array of that level, and which lanes hold one."""

    offsets: tl.tensor
    mask: tl.tensor
    walked: tl.tensor  # The offsets in the order of the walk, which `mapped` leaves as they are.


class Tile(NamedTuple):
    """The part of a tensor that a program works on at one time."""

    entry: tl.tensor
    # Its program's number within the tensor, and that program's position within the matrix.
    number: tl.tensor
    down: tl.tensor
    across: tl.tensor
    # How many tiles the program takes.
    tiles: tl.tensor
    batch: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    # The index of each lane.
    matrix: tl.tensor
    row: tl.tensor
    column: tl.tensor
    # How many rows lie side by side in a row of the tile, and each lane's place in the matrix of such longer rows.
    fold: tl.tensor
    long_row: tl.tensor
    long_column: tl.tensor


class Stretch(NamedTuple):
    """A strip of a tensor whose rule has no use for rows and columns."""

    entry: tl.tensor
    number: tl.tensor
    tiles: tl.tensor
    start: tl.tensor
    end: tl.tensor


@device.function
def entries(table: tl.tensor, programs: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Each lane's entry, in a loop over tensors. Spare lanes repeat the last, and so store the same values again."""
    lanes = tl.program_id(0) * config.columns + tl.arange(0, config.columns)
    return table + tl.load(programs + PROGRAM_WORDS * lanes + PROGRAM_ENTRY)


@device.function
def assignment(table: tl.tensor, programs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's entry, and its number among the programs of that entry."""
    pair = programs + PROGRAM_WORDS * tl.program_id(0)
    return table + tl.load(pair + PROGRAM_ENTRY), tl.load(pair + PROGRAM_NUMBER).to(tl.int64)


@device.function
def _in_vectors(size: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Shows the compiler that a mask never splits a vector, which it must know to use wide loads."""
    return size // config.vector * config.vector


@device.function
def _of_strips(entry: tl.tensor, which: tl.constexpr) -> tl.tensor:
    return (tl.load(entry + STRIPS) >> (STRIP_BITS * which)) & STRIP_MASK


@device.function
def locate(table: tl.tensor, programs: tl.tensor, config: tl.constexpr) -> Tile:
    """This program's first tile. If each thread takes a matrix, its rows, its columns and their masks are constants."""
    entry, number = assignment(table, programs)
    one = tl.full((), 1, tl.int64)
    batch = tl.load(entry + BATCH)
    if config.per_thread:
        rows, columns, tiles = one * config.sides[0], one * config.sides[1], one
    else:
        rows = tl.load(entry + ROWS) if config.has_rows else one
        columns = tl.load(entry + COLUMNS) if config.has_columns else one
        which: tl.constexpr = PLAIN_TILES if config.plain else REDUCING_TILES
        tiles = _of_strips(entry, which) if config.has_rows and config.has_columns else one
    fold = _of_strips(entry, FOLD) if config.folded else one
    if config.has_columns:
        columns = columns if config.folded else _in_vectors(columns, config)
    elif config.has_rows:
        rows = _in_vectors(rows, config)
    else:
        batch = _in_vectors(batch, config)
    height, width = (rows - 1) // fold + 1, columns * fold

    programs_across = (width - 1) // config.columns + 1
    programs_down = (height - 1) // (tiles * config.rows) + 1
    across = number % programs_across
    down = number // programs_across % programs_down
    top = down * tiles * config.rows
    first_matrix = number // (programs_across * programs_down) * config.matrices
    if config.folded:
        # With more than one axis, Triton 3.6 would give the rows' values to other threads than the elements.
        lane = tl.arange(0, config.rows * config.columns)
        matrix = first_matrix + tl.arange(0, 1)
        long_row, long_column = top + lane // config.columns, across * config.columns + lane % config.columns
        # A folded row has fewer than 2**32 elements. Lanes beyond its end get a column that is masked.
        further = (long_column.to(tl.uint32) // columns.to(tl.uint32)).to(tl.int64)
        row = long_row * fold + further
        column = tl.where(long_column < width, long_column - further * columns, columns)
    elif config.per_thread:
        # The matrices are the last axis, and `memory` gives neighbours on that axis to neighbouring threads.
        matrix = first_matrix + tl.arange(0, config.matrices)[None, None, :]
        row = tl.arange(0, config.rows).to(tl.int64)[:, None, None]
        column = tl.arange(0, config.columns).to(tl.int64)[None, :, None]
    else:
        matrix = first_matrix + tl.arange(0, config.matrices)[:, None, None]
        row = top + tl.arange(0, config.rows)[None, :, None]
        column = across * config.columns + tl.arange(0, config.columns)[None, None, :]
    if not config.folded:
        long_row, long_column = row, column
    tiles = tl.minimum(tiles, (height - top - 1) // config.rows + 1)
    return Tile(
        entry, number, down, across, tiles, batch, rows, columns, matrix, row, column, fold, long_row, long_column
    )


@device.function
def below(first: Tile, index: tl.tensor, config: tl.constexpr) -> Tile:
    """The tile that is `index` tiles further down the strip."""
    entry, number, down, across, tiles, batch, rows, columns, matrix, row, column, fold, long_row, long_column = first
    row, long_row = row + index * config.rows * fold, long_row + index * config.rows
    return Tile(
        entry, number, down, across, tiles, batch, rows, columns, matrix, row, column, fold, long_row, long_column
    )


@device.function
def place(offsets: tl.tensor, mask: tl.tensor) -> Place:
    return Place(offsets, mask, offsets)


@device.function
def at_matrix(tile: Tile) -> Place:
    return place(tile.matrix, tile.matrix < tile.batch)


@device.function
def at_row(tile: Tile) -> Place:
    return place(tile.matrix * tile.rows + tile.row, (tile.matrix < tile.batch) & (tile.row < tile.rows))


@device.function
def at_column(tile: Tile) -> Place:
    mask = (tile.matrix < tile.batch) & (tile.column < tile.columns)
    return place(tile.matrix * tile.columns + tile.column, mask)


@device.function
def at_element(tile: Tile, config: tl.constexpr) -> Place:
    if config.folded:
        # The host gives a strip with a ragged end to a kernel without vectors, so no element is left out.
        width = _in_vectors(tile.fold * tile.columns, config)
        offsets = tile.long_row * width + tile.long_column
        mask = (tile.long_column < width) & (offsets < _in_vectors(tile.rows * tile.columns, config))
    else:
        rows = at_row(tile)
        offsets, mask = rows.offsets * tile.columns + tile.column, rows.mask & (tile.column < tile.columns)
    return place(offsets, mask)


@device.function
def only_if(at: Place, test: tl.tensor) -> Place:
    return Place(at.offsets, at.mask & test, at.walked)


@device.function
def locate_flat(table: tl.tensor, programs: tl.tensor, config: tl.constexpr) -> Stretch:
    """This program's strip of a flat tensor. The host gives one with a ragged end to a kernel without vectors."""
    entry, number = assignment(table, programs)
    numel = _in_vectors(tl.load(entry + COLUMNS), config)
    tiles = _of_strips(entry, REDUCING_TILES)
    step = config.rows * numel if config.rows > 1 else config.columns  # From one tile to the next.
    start = number * tiles * step
    if config.rows > 1:  # Each row of a tile holds one of the tensor's, which is a short block of 8-bit codes.
        numel *= tl.load(entry + ROWS)
    elif config.has_rows:  # Each row starts a strip, and so a block.
        across = (numel - 1) // (tiles * config.columns) + 1
        start = number // across * numel + number % across * tiles * config.columns
        numel *= number // across + 1
    return Stretch(entry, number, tl.minimum(tiles, (numel - start - 1) // step + 1), start, numel)


@device.function
def at_flat(strip: Stretch, index: tl.tensor, config: tl.constexpr) -> Place:
    column = tl.arange(0, config.columns)[None, None, :]
    if config.rows > 1:
        columns = _in_vectors(tl.load(strip.entry + COLUMNS), config)
        starts = strip.start + (index * config.rows + tl.arange(0, config.rows)[None, :, None]) * columns
        at = place(starts + column, (starts < strip.end) & (column < columns))
    else:
        offsets = strip.start + index * config.columns + column
        at = place(offsets, offsets < strip.end)
    return at


@device.function
def in_named_rows(entry: tl.tensor, at: Place, level: tl.constexpr, config: tl.constexpr) -> Place:
    """Where a level's values lie in a slot, if the walk is over a sparse gradient's. It masks the walk's spare rows."""
    if config.in_rows:
        size = tl.load(entry + BATCH)
        if level == "row" or level == "element":
            size *= tl.load(entry + ROWS)
        if level == "column" or level == "element":
            size *= tl.load(entry + COLUMNS)
        size = size // tl.load(entry + WALKED)
        counter: tl.constexpr = config.counter if level == "element" else tl.int64
        listing = (at.offsets.to(counter) // size.to(counter)).to(tl.int64)
        mask = at.mask & (listing < tl.load(entry + LISTED))
        index = tl.load(tl.load(entry + INDICES).to(tl.pointer_type(tl.int64)) + listing, mask, 0)
        at = place(at.offsets + (index - listing) * size, mask)
    return at


@device.function
def mapped(table: tl.tensor, entry: tl.tensor, order: tl.constexpr, at: Place, config: tl.constexpr) -> Place:
    """Where the elements of a walk lie: in the "param", in the "grad", or by their row-major "index"."""
    which: tl.constexpr = 0 if order == "param" else 1 if order == "grad" else 2
    count: tl.constexpr = config.axes[which]
    if config.in_rows:
        named = in_named_rows(entry, at, "element", config)
        at = place(at.offsets, named.mask) if order == "grad" else named
    offsets = at.offsets
    if count > 0:
        axes = table + tl.load(entry + (PARAM_AXES + which))
        rest = offsets.to(config.counter)
        offsets = tl.zeros_like(offsets)
        for axis in tl.static_range(count - 1):
            size = tl.load(axes + (AXIS_WORDS * axis + AXIS_SIZE)).to(config.counter)
            offsets += (rest % size).to(tl.int64) * tl.load(axes + (AXIS_WORDS * axis + AXIS_STRIDE))
            rest = rest // size
        offsets += rest.to(tl.int64) * tl.load(axes + (AXIS_WORDS * (count - 1) + AXIS_STRIDE))
    return Place(offsets, at.mask, at.walked)

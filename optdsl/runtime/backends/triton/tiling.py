"""Cuts a tensor into tiles. The choice rests on its shape alone, so other tensors never change its sums."""

import math
from typing import NamedTuple

Sizes = tuple[int, int, int]  # Matrices, rows and columns.

# On an H200, twice this is no faster in float32, and up to a fifth slower in bfloat16.
_TILE = 1024
# Each shape in use costs a launch for each sweep, so there are few. The earlier ones read longer runs.
_FLAT = (1, 1, _TILE)
_MATRIX_TILES = ((1, 4, 256), (1, 32, 32), (1, 128, 8), (1, 256, 4), _FLAT)
# Their rows hold whole blocks of 8-bit codes.
_BLOCK_TILES = ((1, 4, 256), (1, 16, 64), _FLAT)
# A strip of 32 of the first makes partial results that are 1.2% of its size.
_LONGEST_STRIP, _LONGEST_FLAT_STRIP = 32, 8
_FEWEST_PROGRAMS = 16

_SMALL_SIDES = (1, 4, 8, 16, 64, 256)


class Shape(NamedTuple):
    """A tile, and what a kernel needs to know to use it."""

    sizes: Sizes
    threads: int
    has_rows: bool
    has_columns: bool


# For the loops that are not sweeps. In a loop over tensors, the columns are tensors.
LOOP_SHAPES = {
    "tensor": Shape((1, 1, 64), 64, False, False),
    "matrix": Shape((128, 1, 1), 128, False, False),
    "row": Shape((1, 256, 1), 128, True, False),
    "column": Shape((1, 1, 256), 128, False, True),
}


class Tiling(NamedTuple):
    """How a tensor is swept: each program takes a strip of `tiles`, and covers `span` with them."""

    shape: Shape
    tiles: int
    span: Sizes


def flat(sizes: Sizes) -> Tiling:
    """For a rule without axes, which sees one long row. Four elements for each thread leave room for many states."""
    tiles = _strip(sizes, _FLAT, _LONGEST_FLAT_STRIP)
    return Tiling(Shape(_FLAT, 256, sizes[1] > 1, True), tiles, (1, 1, tiles * _TILE))


def by_matrix(sizes: Sizes, in_blocks: bool = False) -> Tiling:
    """Takes the first tile that keeps most lanes busy, or else the one that wastes fewest."""
    choices = _BLOCK_TILES if in_blocks else _MATRIX_TILES
    busy = (tile for tile in choices if 2 * math.prod(sizes) > _TILE * _count(sizes, tile))
    tile = next(busy, None) or min(choices, key=lambda tile: _count(sizes, tile))
    tiles = _strip(sizes, tile, _LONGEST_STRIP)
    return Tiling(Shape(tile, 128, True, True), tiles, (1, tiles * tile[1], tile[2]))


def of_small_matrices(sizes: Sizes) -> Tiling | None:
    """A tile that holds several whole matrices, or None if this is no batch of small ones."""
    rows, columns = (next((side for side in _SMALL_SIDES if side >= size), size) for size in sizes[1:])
    if sizes[0] <= 1 or max(rows, columns) > _SMALL_SIDES[-1] or rows * columns > _TILE:
        return None
    tile = (_TILE // (rows * columns), rows, columns)
    return Tiling(Shape(tile, 128, rows > 1, columns > 1), 1, tile)


def _count(sizes: Sizes, tile: Sizes) -> int:
    return math.prod(-(-size // side) for size, side in zip(sizes, tile, strict=True))


def _strip(sizes: Sizes, tile: Sizes, longest: int) -> int:
    return min(max(_count(sizes, tile) // _FEWEST_PROGRAMS, 1), longest)

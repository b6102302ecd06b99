"""What the host and the kernels agree on. Every kernel takes `table`, `programs`, `numbers` and a `Config`.

- `table` holds int64 words: an entry for each tensor, one for each reduction that has to be combined, and the axes.
  The entry of a tensor without a gradient has 0 for STEP, and its programs do nothing.
- `programs` holds two int32 for each program: where its entry starts, and which part of it the program takes.
- `numbers` holds float64: whether to skip the step, and then each group's values.

Device code imports the constants by name. Triton's cache of kernels would miss a change to `layout.ROWS`.
"""

from typing import NamedTuple

import triton.language as tl

from optdsl.runtime.backends import table

# The words of a tensor's entry.
BATCH, ROWS, COLUMNS, WHOLE_BATCH, WHOLE_ROWS, WHOLE_COLUMNS, FIRST = map(tl.constexpr, range(table.PARAM_AXES))
PARAM_AXES, GRAD_AXES, INDEX_AXES, STRIPS = map(tl.constexpr, range(table.PARAM_AXES, table.GROUP))
GROUP, STREAM, STEP, FIELDS = map(tl.constexpr, (table.GROUP, table.STREAM, table.STEP, table.FIELDS))
INDICES, LISTED, WALKED = map(tl.constexpr, (table.INDICES, table.LISTED, table.WALKED))

# STRIPS holds three numbers of STRIP_BITS each. From the lowest, they are the tiles in a strip of a sweep that reduces
# rows or columns, those in a strip of a plain sweep, and a plain sweep's fold.
REDUCING_TILES, PLAIN_TILES, FOLD = map(tl.constexpr, range(3))
STRIP_BITS, STRIP_MASK = map(tl.constexpr, (16, 0xFFFF))
# The pair of each program in `programs`, and that of each axis in `table`.
PROGRAM_ENTRY, PROGRAM_NUMBER, PROGRAM_WORDS = map(tl.constexpr, range(3))
AXIS_SIZE, AXIS_STRIDE, AXIS_WORDS = map(tl.constexpr, range(3))
# The start of `numbers`.
SKIP, FIRST_NUMBER = map(tl.constexpr, range(2))
ALIGNMENT = tl.constexpr(16)


class Config(NamedTuple):
    """What a kernel is compiled for, beside the flags of its rule."""

    work: tl.dtype
    dtypes: tuple[tl.dtype, ...]  # Of each slot, by its field.
    stochastic: bool  # Whether 16-bit floats are rounded with random bits.
    # The shape of a tile.
    matrices: int
    rows: int
    columns: int
    # An axis that is absent has size 1, whatever the entry says.
    has_rows: bool
    has_columns: bool
    # If above 1, every array is aligned, and the size of the last axis present is a multiple of this.
    vector: int
    formats: tuple[str, ...]  # The `kernel_name` of each slot's format, by its field.
    extras: int  # The field of the first slot's extra.
    stochastic_codes: bool = False  # Whether 8-bit codes are rounded with random bits.
    multipliers: tuple[int, ...] = ()  # Of each slot, for those bits.
    # How many axes each of the walk's maps has, and the integers that can count through them.
    axes: tuple[int, int, int] = (0, 0, 0)
    counter: tl.dtype = tl.uint32
    ragged: bool = False  # Whether rows end inside a block of 8-bit codes.
    plain: bool = False  # Whether it is a sweep that reduces to nothing finer than the tensor.
    folded: bool = False  # Whether each row of a tile runs over several rows of the matrix.
    # Whether each thread takes a whole matrix. The matrices are then a tile's last axis, and all have these sides.
    per_thread: bool = False
    sides: tuple[int, int] = (0, 0)
    in_rows: bool = False  # Whether the walk is over the values of a sparse gradient.

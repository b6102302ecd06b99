"""What the host and the kernels agree on. Every kernel takes `table`, `programs`, `numbers` and a `Form`.

- `table` holds int64 words: an entry for each tensor, and then one for each reduction that has to be combined.
- `programs` holds two int32 for each program: where its entry starts, and which part of it the program takes.
- `numbers` holds float64: whether to skip the step, and then the variant's group values.

Device code imports the constants by name. Triton's cache of kernels would miss a change to `layout.ROWS`.
"""

from typing import NamedTuple

import triton.language as tl

# The words of a tensor's entry. First the memory at hand, as a batch of matrices.
BATCH, ROWS, COLUMNS = map(tl.constexpr, range(3))
# The whole tensor, which is what a spec's sizes mean, and the row-major index in it of the first element here.
WHOLE_BATCH, WHOLE_ROWS, WHOLE_COLUMNS, FIRST = map(tl.constexpr, range(3, 7))
# The tiles in one program's strip, the stream of random bits, and the address of `step`.
TILES, STREAM, STEP = map(tl.constexpr, range(7, 10))
# Generated code numbers the rest from 0: the addresses of the slots and of the buffers, then `param.shape[i]`.
FIELDS = tl.constexpr(10)

# The words of a reduction's entry: two addresses, how many partial results make a total, and how many totals.
PARTIALS, TOTALS, PARTS, WIDTH = map(tl.constexpr, range(4))
# With more parts than this, a program combines few totals and many parts at a time.
FEW_PARTS = tl.constexpr(32)
DEEP_WIDTH, SHALLOW_WIDTH, COMBINED_AT_ONCE = map(tl.constexpr, (8, 256, 1024))

ALIGNMENT = tl.constexpr(16)


class Form(NamedTuple):
    """What a kernel is compiled for, beside the flags of its rule."""

    work: tl.dtype
    param: tl.dtype
    grad: tl.dtype
    state: tl.dtype
    stochastic: bool
    # The shape of a tile.
    matrices: int
    rows: int
    columns: int
    # An axis that is absent has size 1, whatever the entry says.
    has_rows: bool
    has_columns: bool
    # If above 1, every array is aligned, and the size of the last axis present is a multiple of this.
    vector: int

"""On the device: the one place where kernels load and store, and so where dtypes and rounding apply."""

import triton.language as tl

from optdsl.runtime.backends.triton import device, formats, rounding, tiles
from optdsl.runtime.backends.triton.formats import Elements
from optdsl.runtime.backends.triton.layout import (
    ALIGNMENT,
    FIELDS,
    FIRST_NUMBER,
    GROUP,
    SKIP,
    STEP,
    WHOLE_BATCH,
    WHOLE_COLUMNS,
    WHOLE_ROWS,
)
from optdsl.runtime.backends.triton.tiles import Place

# Threads exchange their matrices before a store, up to this many lanes each. More would nearly fill their registers.
MOST_EXCHANGED = tl.constexpr(16)


@device.function
def is_skipped(numbers: tl.tensor) -> tl.tensor:
    return tl.load(numbers + SKIP) != 0


@device.function
def has_gradient(entry: tl.tensor) -> tl.tensor:
    return tl.load(entry + STEP) != 0


@device.function
def is_idle(table: tl.tensor, programs: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Whether a program that works on one tensor has nothing to do: the step is skipped, or there is no gradient."""
    entry, _ = tiles.assignment(table, programs)
    return is_skipped(numbers) | (tl.load(entry + STEP) == 0)


@device.function
def number(numbers: tl.tensor, entry: tl.tensor, index: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return device.uniform(tl.load(numbers + (tl.load(entry + GROUP) + (FIRST_NUMBER + index))).to(dtype))


@device.function
def size(entry: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """The whole tensor's "batch" of matrices, its "rows" or its "columns"."""
    if name == "batch":
        count = tl.load(entry + WHOLE_BATCH).to(tl.float64)
    elif name == "rows":
        count = tl.load(entry + WHOLE_ROWS).to(tl.float64)
    else:
        count = tl.load(entry + WHOLE_COLUMNS).to(tl.float64)
    return count


@device.function
def numel(entry: tl.tensor) -> tl.tensor:
    return size(entry, "batch") * size(entry, "rows") * size(entry, "columns")


@device.function
def word(entry: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(entry + (FIELDS + field))


@device.function
def next_step(entry: tl.tensor) -> tl.tensor:
    return tl.load(tl.load(entry + STEP).to(tl.pointer_type(tl.float64)), has_gradient(entry), 0.0) + 1.0


@device.function
def advance_step(entry: tl.tensor) -> tl.tensor:
    step = next_step(entry)
    tl.debug_barrier()  # Every thread has read it.
    tl.store(tl.load(entry + STEP).to(tl.pointer_type(tl.float64)), step, has_gradient(entry))
    return step


@device.function
def load_scalar(entry: tl.tensor, field: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    address = word(entry, field).to(tl.pointer_type(tl.float64))
    return device.uniform(tl.load(address, has_gradient(entry), 0.0).to(dtype))


@device.function
def store_scalar(entry: tl.tensor, field: tl.constexpr, value: tl.tensor) -> None:
    tl.store(word(entry, field).to(tl.pointer_type(tl.float64)), value.to(tl.float64), has_gradient(entry))


@device.function
def array(entry: tl.tensor, field: tl.constexpr, dtype: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    pointer = word(entry, field).to(tl.pointer_type(dtype))
    if config.vector > 1:
        pointer = tl.multiple_of(pointer, ALIGNMENT)
    return pointer


@device.function
def _in_line(x: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Flattens a tile with a matrix for each thread. Only in one dimension does every Triton deal lanes out in turn."""
    if config.per_thread:
        x = tl.reshape(x, (x.numel,))
    return x


@device.function
def _place_in_line(at: Place, config: tl.constexpr) -> Place:
    return Place(_in_line(at.offsets, config), _in_line(at.mask, config), _in_line(at.walked, config))


@device.function
def _value_in_line(value: tl.tensor, at: Place, config: tl.constexpr) -> tl.tensor:
    if config.per_thread:
        value = _in_line(tl.where(at.mask, value, 0.0), config)
    return value


@device.function
def load(pointer: tl.tensor, at: Place, config: tl.constexpr) -> tl.tensor:
    """Loads values in the working dtype. A lane outside the mask may hold anything."""
    value = tl.load(pointer + _in_line(at.offsets, config), _in_line(at.mask, config))
    if value.dtype == tl.bfloat16:
        value = rounding.widen(value)
    return tl.reshape(value.to(config.work), at.offsets.shape)


@device.function
def store(pointer: tl.tensor, at: Place, value: tl.tensor, config: tl.constexpr) -> None:
    write(pointer, _place_in_line(at, config), _value_in_line(value, at, config))


@device.function
def write(pointer: tl.tensor, at: Place, value: tl.tensor, random_bits: tl.tensor = None) -> None:
    """Rounds to the pointer's dtype, and stores the lanes as they lie."""
    if pointer.dtype.element_ty == tl.bfloat16:
        value = rounding.narrow(value.to(tl.float32), random_bits)
    elif pointer.dtype.element_ty == tl.float16:
        value = value.to(tl.float32).to(tl.float16)
    tl.store(pointer + at.offsets, value.to(pointer.dtype.element_ty), at.mask)


@device.function
def elements(entry: tl.tensor, field: tl.constexpr, config: tl.constexpr) -> Elements:
    values = array(entry, field, config.dtypes[field], config)
    name: tl.constexpr = config.formats[field]
    if name == "BLOCKS":
        extra = word(entry, config.extras + field).to(tl.pointer_type(tl.float32))
    elif name == "SHORT_BLOCKS":
        extra = word(entry, config.extras + field).to(tl.pointer_type(tl.uint8))
    elif name == "SPLIT_BF16" or name == "SPLIT_F16":
        extra = array(entry, config.extras + field, tl.int16, config)
    else:
        extra = values
    return Elements(entry, values, extra)


@device.function
def load_elements(slot: Elements, at: Place, field: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    name: tl.constexpr = config.formats[field]
    if name == "BLOCKS" or name == "SHORT_BLOCKS":
        value = formats.load_blocks(slot, at, config)
    elif name == "SPLIT_BF16" or name == "SPLIT_F16":
        value = tl.reshape(formats.load_split(slot, _place_in_line(at, config)), at.offsets.shape)
    else:
        value = load(slot.stored, at, config)
    return value.to(config.work)


@device.function
def store_elements(
    slot: Elements, at: Place, value: tl.tensor, words: tl.tensor, field: tl.constexpr, config: tl.constexpr
) -> None:
    """Stores a full-size slot in its format. `words` holds each element's random word, for stochastic rounding."""
    name: tl.constexpr = config.formats[field]
    multiplier: tl.constexpr = config.multipliers[field]
    if config.per_thread and config.rows * config.columns <= MOST_EXCHANGED:
        # The cache merges scattered loads, but each scattered store goes to memory alone. With the matrices as the
        # first axis, neighbouring threads store neighbouring elements.
        value = tl.where(at.mask, value, 0.0).permute(2, 0, 1)
        at = Place(at.offsets.permute(2, 0, 1), at.mask.permute(2, 0, 1), at.walked.permute(2, 0, 1))
        words = words.permute(2, 0, 1)
    if name == "BLOCKS" or name == "SHORT_BLOCKS":
        bits = rounding.noise(words, multiplier, count=12) if config.stochastic_codes else None
        formats.store_blocks(slot, at, value, bits, config)
    else:
        at, value, words = _place_in_line(at, config), _value_in_line(value, at, config), _in_line(words, config)
        if name == "SPLIT_BF16" or name == "SPLIT_F16":
            formats.store_split(slot, at, value)
        elif config.stochastic and slot.stored.dtype.element_ty == tl.bfloat16:
            write(slot.stored, at, value, rounding.noise(words, multiplier, count=16))
        elif config.stochastic and slot.stored.dtype.element_ty == tl.float16:
            bits = rounding.noise(words, multiplier, count=13)
            write(slot.stored, at, rounding.for_float16(value.to(tl.float32), bits))
        else:
            write(slot.stored, at, value)

"""On the device: the one place where kernels load and store, and so where dtypes and rounding apply."""

import triton.language as tl

from optdsl.runtime.triton import device, rounding
from optdsl.runtime.triton.layout import ALIGNMENT, FIELDS, STEP, WHOLE_BATCH, WHOLE_COLUMNS, WHOLE_ROWS
from optdsl.runtime.triton.rounding import Seed
from optdsl.runtime.triton.tiles import Place


@device.function
def is_skipped(numbers: tl.tensor) -> tl.tensor:
    return tl.load(numbers) != 0


@device.function
def number(numbers: tl.tensor, index: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return device.uniform(tl.load(numbers + (1 + index)).to(dtype))


@device.function
def size(entry: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """The whole tensor's `batch`, `rows`, `columns` or `numel`."""
    if name == "batch":
        count = tl.load(entry + WHOLE_BATCH)
    elif name == "rows":
        count = tl.load(entry + WHOLE_ROWS)
    elif name == "columns":
        count = tl.load(entry + WHOLE_COLUMNS)
    else:
        count = tl.load(entry + WHOLE_BATCH) * tl.load(entry + WHOLE_ROWS)
        count *= tl.load(entry + WHOLE_COLUMNS)
    return count.to(tl.float64)


@device.function
def word(entry: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(entry + (FIELDS + field))


@device.function
def finish_reading() -> None:
    """Stands before stores. The thread that replaces a value need not be the only one that reads it."""
    tl.debug_barrier()


@device.function
def advance_step(entry: tl.tensor) -> tl.tensor:
    address = tl.load(entry + STEP).to(tl.pointer_type(tl.float64))
    step = tl.load(address) + 1.0
    finish_reading()
    tl.store(address, step)
    return step


@device.function
def load_scalar(entry: tl.tensor, field: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return device.uniform(tl.load(word(entry, field).to(tl.pointer_type(tl.float64))).to(dtype))


@device.function
def store_scalar(entry: tl.tensor, field: tl.constexpr, value: tl.tensor) -> None:
    tl.store(word(entry, field).to(tl.pointer_type(tl.float64)), value.to(tl.float64))


@device.function
def array(entry: tl.tensor, field: tl.constexpr, dtype: tl.constexpr, form: tl.constexpr) -> tl.tensor:
    pointer = word(entry, field).to(tl.pointer_type(dtype))
    if form.vector > 1:
        pointer = tl.multiple_of(pointer, ALIGNMENT)
    return pointer


@device.function
def load(pointer: tl.tensor, at: Place, form: tl.constexpr) -> tl.tensor:
    """In the working dtype. A lane outside the mask holds anything."""
    value = tl.load(pointer + at.offsets, at.mask)
    if value.dtype == tl.bfloat16:
        value = rounding.widen(value)
    return value.to(form.work)


@device.function
def store(pointer: tl.tensor, at: Place, value: tl.tensor, random_bits: tl.tensor = None) -> None:
    if pointer.dtype.element_ty == tl.bfloat16:
        value = rounding.narrow(value.to(tl.float32), random_bits)
    elif pointer.dtype.element_ty == tl.float16:
        value = value.to(tl.float32).to(tl.float16)
    tl.store(pointer + at.offsets, value.to(pointer.dtype.element_ty), at.mask)


@device.function
def store_elements(
    pointer: tl.tensor, at: Place, value: tl.tensor, seed: Seed, slot: tl.constexpr, form: tl.constexpr
) -> None:
    """For the parameter and its full-size state. `slot` chooses their random bits."""
    if form.stochastic and pointer.dtype.element_ty == tl.bfloat16:
        store(pointer, at, value, rounding.noise(seed, slot, at.offsets))
    else:
        store(pointer, at, value)

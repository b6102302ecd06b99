"""On the device: the operators whose spelling in Triton is approximate, drops NaN, or is missing."""

import triton.language as tl

from optdsl.runtime.backends.triton import device


@device.function
def constant(value: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A literal in exactly this dtype. A bare one can pass through float32 on its way to float64."""
    return device.uniform(tl.full((), value, dtype))


@device.function
def neg(x: tl.tensor) -> tl.tensor:
    # In Triton 3.6, -x is 0 - x, which loses the sign of a zero.
    return x * -1.0


@device.function
def square(x: tl.tensor) -> tl.tensor:
    return x * x


@device.function
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0.0).to(x.dtype) - (x < 0.0).to(x.dtype)


@device.function
def div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Division that is correctly rounded in float32 too. Either operand may be a literal."""
    return x / y if (x * y).dtype == tl.float64 else tl.div_rn(x, y)


@device.function
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@device.function
def rsqrt(x: tl.tensor) -> tl.tensor:
    return div(1.0, sqrt(x))


@device.function
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@device.function
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@device.function
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Interpolates from the nearer end, so that both ends are exact."""
    near_start = tl.abs(weight) < 0.5
    return tl.where(near_start, start, end) - tl.where(near_start, neg(weight), 1.0 - weight) * (end - start)

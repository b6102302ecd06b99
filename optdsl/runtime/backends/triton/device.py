"""The few things that are done differently when Triton interprets kernels than when it compiles them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

# Triton settles this for its own functions when it is imported, whatever TRITON_INTERPRET says later.
INTERPRETED = not isinstance(tl.sum, triton.JITFunction)

Function = TypeVar("Function", bound=Callable[..., Any])


def function(body: Function) -> Function:
    """`triton.jit` for a function that only kernels call.

    Under the interpreter the function stays plain Python. Each call of a jit function would patch the language
    again, which takes longer than all the arithmetic.
    """
    return body if INTERPRETED else cast(Function, triton.jit(body))


def _as_block(value: tl.tensor) -> tl.tensor:
    """Gives a scalar one axis. Otherwise the interpreter broadcasts a comparison of it in its operands' dtype."""
    return value if len(value.shape) else tl.expand_dims(value, 0)


def _as_it_is(value: tl.tensor) -> tl.tensor:
    return value


def _python_range(count: tl.tensor) -> range:
    """`range` of a scalar, which Triton 3.6's interpreter can't turn into an index under NumPy 2.4."""
    return range(count.handle.data.item())


class _NumPyLibrary:
    """Stands in for the vendor's math library, with NumPy's function of each name."""

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        ufunc = getattr(np, {"pow": "power", "atan2": "arctan2"}.get(name, name))

        def apply(*operands: tl.tensor) -> tl.tensor:
            like = sum(operands[1:], operands[0])
            values = ufunc(*(operand.handle.data for operand in operands))
            return tl.tensor(replace(like.handle, data=values), like.type)

        return apply


# Prepares one of a spec's values that is the same in every lane.
uniform = _as_block if INTERPRETED else function(_as_it_is)
# `range` for a count that is known only on the device.
times: Callable[[tl.tensor], range] = _python_range if INTERPRETED else tl.range
# The vendor's math library, which torch's own kernels use too. The interpreter can't call it.
library: Any = _NumPyLibrary() if INTERPRETED else libdevice

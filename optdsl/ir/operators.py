"""The IR's types and operators. Every back end has one table with a spelling for each operator."""

from dataclasses import dataclass
from enum import Enum


class Type(Enum):
    BOOL = "bool"
    REAL = "real"
    TABLE = "table"  # Rows of numbers, which stay on the host. Only "entry" takes one.


@dataclass(frozen=True)
class Signature:
    operands: tuple[Type, ...]
    result: Type


def _family(names: str, operands: tuple[Type, ...], result: Type) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), Signature(operands, result))


_B, _R = Type.BOOL, Type.REAL

OPERATORS: dict[str, Signature] = {
    **_family("neg abs sign square sqrt rsqrt exp log tanh sin cos floor", (_R,), _R),
    **_family("add sub mul div pow min max atan2", (_R, _R), _R),
    **_family("lerp", (_R, _R, _R), _R),
    **_family("lt le gt ge eq ne", (_R, _R), _B),
    **_family("and or", (_B, _B), _B),
    **_family("not", (_B,), _B),
    **_family("real", (_B,), _R),  # False and True as 0 and 1.
    # A table's number in a row and a column. A row beyond either end is the nearest, and a preset's numbers are NaN.
    **_family("entry", (Type.TABLE, _R, _R), _R),
}

# Partial results of these combine with the same operator. The passes rewrite the others into them.
BASIC_REDUCTIONS = ("sum", "amax", "amin")
REDUCTIONS = (*BASIC_REDUCTIONS, "mean", "rms", "norm")

PRECISIONS = ("bfloat16", "float16")
DECOMPOSITIONS = ("eigh", "qr", "svd")

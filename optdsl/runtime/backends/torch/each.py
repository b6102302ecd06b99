"""What generated foreach code needs beside `torch._foreach_*`.

There a scalar is a number, a 0-d tensor, or a float64 vector with one entry for each parameter of the chunk.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.backends.torch import ops
from optdsl.runtime.backends.torch.ops import Value


def numbers(value: Value, like: Sequence[Tensor]) -> Any:
    """A scalar on the host, as the number or list of numbers that a foreach operator takes."""
    return value.to(like[0].dtype).tolist() if isinstance(value, Tensor) else ops.fit(value, like[0])


def operands(value: Value, like: Sequence[Tensor]) -> Any:
    """A scalar that may be on the device, as a foreach operator takes it. The host never reads it."""
    return tensors(value, like) if isinstance(value, Tensor) else ops.fit(value, like[0])


def tensors(value: Value, like: Sequence[Tensor]) -> Sequence[Tensor]:
    """A scalar as one 0-d tensor for each parameter."""
    value = ops.tensor(value, like[0]).to(like[0].device)
    return value.unbind() if value.ndim else [value] * len(like)


def apply(function: Callable[..., Tensor], *lists: Sequence[Tensor], **keywords: Any) -> list[Tensor]:
    """Applies an operator that has no foreach form to each parameter's operands."""
    return [function(*operands, **keywords) for operands in zip(*lists, strict=True)]


def sum_of_squares(values: list[Tensor], axis: int | None = None) -> list[Tensor]:
    if axis is None and values[0].is_cuda:
        # One launch, and a GPU sums in a tree, which doesn't drift.
        return list(torch._foreach_pow(torch._foreach_norm(values), 2))
    return apply(ops.sum_of_squares, values, axis=axis)


def stack(totals: list[Tensor], device: str | None = None) -> Tensor:
    return torch.stack(totals).to(device).double()


def sizes(like: Sequence[Tensor], which: str | int, on_device: bool = False) -> Value:
    values = [ops.size_of(param.shape, which) for param in like]
    if len(set(values)) == 1:
        return values[0]
    if not on_device:
        return torch.tensor(values, dtype=torch.float64, device="cpu")
    # Fills, because a copy from the host can't be captured.
    filled = {value: torch.full((), value, dtype=torch.float64, device=like[0].device) for value in set(values)}
    return torch.stack([filled[value] for value in values])

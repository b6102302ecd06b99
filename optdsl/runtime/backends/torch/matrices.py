"""Products and reductions for generated matrix routines. Each works on every matrix of a 3-d stack by itself."""

import torch
from torch import Tensor

from optdsl.runtime.backends.torch import ops


def product(left: Tensor, right: Tensor) -> Tensor:
    dtype = torch.promote_types(left.dtype, right.dtype)
    return torch.bmm(left.to(dtype), right.to(dtype))


def add_product(base: Tensor, left: Tensor, right: Tensor, beta: ops.Value = 1.0, alpha: ops.Value = 1.0) -> Tensor:
    """`beta * base + alpha * (left @ right)`, rounded to bfloat16 only at the end."""
    dtype = torch.promote_types(base.dtype, torch.promote_types(left.dtype, right.dtype))
    is_alike = base.shape == (*left.shape[:-1], right.shape[-1])
    if is_alike and _suits_blas(beta) and _suits_blas(alpha):
        return torch.baddbmm(base.to(dtype), left.to(dtype), right.to(dtype), beta=beta, alpha=alpha)
    wide = torch.promote_types(dtype, torch.float32)
    total: Tensor = beta * base.to(wide) + alpha * torch.bmm(left.to(wide), right.to(wide))
    return total.to(dtype)


def _suits_blas(factor: ops.Value) -> bool:
    """BLAS skips the term of a zero factor, which would hide a NaN, and torch refuses a factor that overflows."""
    return not isinstance(factor, Tensor) and 0 < abs(factor) <= torch.finfo(torch.bfloat16).max


def _axes(axis: int | None) -> tuple[int, ...]:
    return (-2, -1) if axis is None else (axis,)


def sum(x: Tensor, axis: int | None = None) -> Tensor:
    return x.sum(_axes(axis), keepdim=True)


def mean(x: Tensor, axis: int | None = None) -> Tensor:
    return x.mean(_axes(axis), keepdim=True)


def amax(x: Tensor, axis: int | None = None) -> Tensor:
    return x.amax(_axes(axis), keepdim=True)


def amin(x: Tensor, axis: int | None = None) -> Tensor:
    return x.amin(_axes(axis), keepdim=True)


def norm(x: Tensor, axis: int | None = None) -> Tensor:
    return _root(sum(_widened(x).square(), axis)).to(x.dtype)


def rms(x: Tensor, axis: int | None = None) -> Tensor:
    return _root(mean(_widened(x).square(), axis)).to(x.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _root(total: Tensor) -> Tensor:
    """As with torch's norm, the gradient at zero is zero."""
    return torch.sqrt(ops.only_where(total != 0, total))

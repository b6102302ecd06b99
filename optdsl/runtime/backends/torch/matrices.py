"""Products and reductions for generated matrix routines. Each works on every matrix of a 3-d stack by itself."""

from collections.abc import Callable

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


def _of_each_matrix(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=(-2, -1): reduce(x, axis, keepdim=True)


sum, mean = _of_each_matrix(torch.sum), _of_each_matrix(torch.mean)
amax, amin = _of_each_matrix(torch.amax), _of_each_matrix(torch.amin)


def norm(x: Tensor, *axis: int) -> Tensor:
    return _root(sum, x, *axis)


def rms(x: Tensor, *axis: int) -> Tensor:
    return _root(mean, x, *axis)


def _root(reduce: Callable[..., Tensor], x: Tensor, *axis: int) -> Tensor:
    """The squares neither overflow nor underflow, because the values are first scaled, exactly, by a power of two."""
    work = torch.promote_types(x.dtype, torch.float32)
    peak = torch.maximum(amax(x.detach(), *axis), -amin(x.detach(), *axis)).to(work)
    limits = torch.finfo(work)
    scale = torch.exp2(peak.nan_to_num(1.0).clamp(limits.tiny, 1 / limits.tiny).log2().floor())
    total = reduce((x / scale).square(), *axis)
    # As with torch's norm, the gradient at zero is zero.
    return (torch.sqrt(ops.only_where(total != 0, total)) * scale).to(x.dtype)

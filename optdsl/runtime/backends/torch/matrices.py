"""Products and reductions for generated matrix stages. Each treats the matrices of a stack apart."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import pairwise

import torch
from torch import Tensor

from optdsl.runtime.backends.torch import ops
from optdsl.runtime.model import memory

# Of a symmetric product on a CPU, only the bands of rows up to the diagonal are computed. Narrower ones would be slow.
_BAND, _MOST_BANDS = 128, 8


def product(left: Tensor, right: Tensor, symmetric: bool = False) -> Tensor:
    return _product((left, right), torch.bmm, symmetric)


def add_product(
    base: Tensor, left: Tensor, right: Tensor, beta: ops.Value = 1.0, alpha: ops.Value = 1.0, symmetric: bool = False
) -> Tensor:
    """`beta * base + alpha * (left @ right)`, rounded to 16 bits only at the end."""
    if base.shape == (*left.shape[:-1], right.shape[-1]) and _suits_blas(beta) and _suits_blas(alpha):
        return _product((left, right, base), lambda x, y, z: torch.baddbmm(z, x, y, beta=beta, alpha=alpha), symmetric)
    dtype = reduce(torch.promote_types, (base.dtype, left.dtype, right.dtype))
    wide = torch.promote_types(dtype, torch.float32)
    total: Tensor = beta * base.to(wide) + alpha * product(left.to(wide), right.to(wide))
    return total.to(dtype)


def _product(operands: Sequence[Tensor], multiply: Callable[..., Tensor], symmetric: bool) -> Tensor:
    dtype, like = reduce(torch.promote_types, (each.dtype for each in operands)), operands[0]
    inner = torch.float32 if like.is_cpu and not _multiplies_quickly(dtype) else dtype
    left, right, *base = (each.flatten(0, 1).to(inner) for each in operands)
    shape = *like.shape[:-1], right.shape[-1]
    if len(bands := _bands(like, symmetric and not any(each.requires_grad for each in operands))) == 1:
        return multiply(left, right, *base).to(dtype).view(shape)
    result = left.new_empty((len(left), left.shape[1], left.shape[1]), dtype=dtype)
    for start, end in bands:
        band = multiply(left[:, start:end], right[:, :, :end], *(each[:, start:end, :end] for each in base))
        result[:, start:end, :end] = band
        result[:, :start, start:end] = band[:, :, :start].mT
    return result.view(shape)


def _bands(left: Tensor, symmetric: bool) -> list[tuple[int, int]]:
    size = left.shape[-2]
    count = max(1, min(size // _BAND, _MOST_BANDS)) if symmetric and left.is_cpu else 1
    return list(pairwise([*(size // count // 32 * 32 * at for at in range(count)), size]))


def add_gram_(base: Tensor, left: Tensor, right: Tensor, beta: ops.Value, alpha: ops.Value) -> Tensor:
    """`add_product` in the memory of `base` where it can, for a `right` that is the transpose of `left`."""
    is_alike = base.shape == (*left.shape[:-1], right.shape[-1]) and base.dtype == left.dtype
    if not (is_alike and _suits_blas(beta) and _suits_blas(alpha)):
        return add_product(base, left, right, beta, alpha)
    for start, end in _bands(left, symmetric=True):
        band = product(left[..., start:end, :], right[..., :end]).mul_(alpha)
        for target, term in ((base[..., start:end, :end], band), (base[..., :start, start:end], band[..., :start].mT)):
            torch.add(term, target, alpha=beta, out=target)
    return base


@cache
def _multiplies_quickly(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for products in a dtype. If not, float32 gives the same exact products."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported()
    return dtype != torch.float16 or torch.cpu._is_amx_fp16_supported()


def _suits_blas(factor: ops.Value) -> bool:
    """Whether BLAS can apply a factor. With zero it would hide a NaN, and torch refuses one that overflows."""
    return not isinstance(factor, Tensor) and 0 < abs(factor) <= torch.finfo(torch.bfloat16).max


def _of_each_matrix(total: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=(-2, -1): total(x, axis, keepdim=True)


def _root(total_of: Callable[..., Tensor], x: Tensor, *axis: int | tuple[int, ...]) -> Tensor:
    """The root of a total of squares. Scaling by a power of two first keeps the squares within range."""
    work = torch.promote_types(x.dtype, torch.float32)
    peak = torch.maximum(amax(x.detach(), *axis), -amin(x.detach(), *axis)).to(work)
    limits = torch.finfo(work)
    scale = torch.exp2(peak.nan_to_num(1.0).clamp(limits.tiny, 1 / limits.tiny).log2().floor())
    total = total_of((x / scale).square(), *axis)
    # As with torch's norm, the gradient at zero is zero.
    return (torch.sqrt(ops.only_where(total != 0, total)) * scale).to(x.dtype)


sum, mean = _of_each_matrix(torch.sum), _of_each_matrix(torch.mean)
amax, amin = _of_each_matrix(torch.amax), _of_each_matrix(torch.amin)
norm, rms = partial(_root, sum), partial(_root, mean)
upper = torch.triu


def _solve(x: Tensor, known: Tensor, upper: bool) -> Tensor:
    """Solves with one triangle of each matrix. Where there is no solution libraries differ, so this gives NaN."""
    dtype = torch.promote_types(x.dtype, known.dtype)
    work = torch.promote_types(dtype, torch.float32)  # No library solves in 16 bits.
    triangle, known = (x.triu() if upper else x.tril()).to(work), known.to(work)
    checks = triangle.isfinite(), known.isfinite(), triangle.diagonal(0, -2, -1).unsqueeze(-1) != 0
    is_solvable = reduce(torch.logical_and, (each.all((-2, -1), keepdim=True) for each in checks))
    result = torch.linalg.solve_triangular(triangle.where(is_solvable, 1), known.where(is_solvable, 0), upper=upper)
    return torch.where(is_solvable, result, torch.nan).to(dtype)


solve_upper, solve_lower = partial(_solve, upper=True), partial(_solve, upper=False)


def widened(total: Tensor) -> Tensor:
    """A total of each tensor, in the dtype in which scalars are computed on its device."""
    return total.to(memory.widest_float(total.device))


def first_columns(x: Tensor, count: float) -> Tensor:
    return x[..., : max(0, int(count))]


def take(x: Tensor, order: Tensor, axis: int) -> Tensor:
    if order.shape[:2] == (1, 1):
        return x.index_select(axis, order.flatten())
    return x.gather(axis, (order if axis == -1 else order.mT).expand(x.shape))

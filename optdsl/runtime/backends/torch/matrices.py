"""Products and reductions for generated matrix stages. Each treats the matrices of a stack apart."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from itertools import pairwise

import torch
from torch import Tensor

from optdsl.runtime.backends.torch import ops
from optdsl.runtime.model import memory

# Of a symmetric product on a CPU, only the bands of rows up to the diagonal are computed. These are a band's least
# width, and the most bands. 16-bit instructions are so quick that narrow bands and their mirroring cost what they save.
_BANDS, _BANDS_IN_16_BITS = (128, 8), (256, 4)
# From this many multiplications, a 16-bit product on a CPU is worth a call of its own.
_LARGE_PRODUCT = 1 << 26
_CACHE_LINE = 64


def product(left: Tensor, right: Tensor, symmetric: bool = False) -> Tensor:
    return _product((left, right), symmetric)


def add_product(
    base: Tensor, left: Tensor, right: Tensor, beta: ops.Value = 1.0, alpha: ops.Value = 1.0, symmetric: bool = False
) -> Tensor:
    """`beta * base + alpha * (left @ right)`, rounded to 16 bits only at the end."""
    if base.shape == (*left.shape[:-1], right.shape[-1]) and _suits_blas(beta) and _suits_blas(alpha):
        if _is_by_columns(base):  # The result is then stored by columns too, which saves transposing it.
            return _product((base.mT, right.mT, left.mT), symmetric, beta=beta, alpha=alpha).mT
        return _product((base, left, right), symmetric, beta=beta, alpha=alpha)
    dtype = reduce(torch.promote_types, (base.dtype, left.dtype, right.dtype))
    wide = torch.promote_types(dtype, torch.float32)
    total: Tensor = beta * base.to(wide) + alpha * product(left.to(wide), right.to(wide))
    return total.to(dtype)


def _product(operands: Sequence[Tensor], symmetric: bool, **factors: float) -> Tensor:
    """The product of the last two operands. With factors, it is added to the first."""
    dtype, like = reduce(torch.promote_types, (each.dtype for each in operands)), operands[-2]
    inner = torch.float32 if like.is_cpu and not multiplies_quickly(dtype) else dtype
    *base, left, right = (_as_batch(each).to(inner) for each in operands)
    (rows, depth), columns = left.shape[1:], right.shape[-1]
    shape = *like.shape[:-1], columns
    can_split = like.is_cpu and not any(each.requires_grad for each in operands)
    if can_split and inner.itemsize == 2 and rows * depth * columns >= _LARGE_PRODUCT:
        return _one_by_one(base, left, right, symmetric, factors).view(shape)
    multiply: Callable[..., Tensor] = partial(torch.baddbmm, **factors) if base else torch.bmm
    if not (symmetric and can_split and inner.itemsize > 2) or len(bands := _bands(rows, *_BANDS)) == 1:
        return multiply(*base, left, right).to(dtype).view(shape)
    result = left.new_empty((len(left), rows, rows), dtype=dtype)
    for start, end in bands:
        band = multiply(*(each[:, start:end, :end] for each in base), left[:, start:end], right[:, :, :end])
        result[:, start:end, :end] = band
        result[:, :start, start:end] = band[:, :, :start].mT
    return result.view(shape)


def _one_by_one(
    base: Sequence[Tensor], left: Tensor, right: Tensor, symmetric: bool, factors: Mapping[str, float]
) -> Tensor:
    """Multiplies a batch of 16-bit matrices on a CPU, where `bmm` would copy each band and `mm` takes it as it lies."""
    multiply: Callable[..., Tensor] = partial(torch.addmm, **factors) if base else torch.mm
    (count, rows, depth), (width, most) = left.shape, _BANDS_IN_16_BITS
    result = left.new_empty((count, rows, right.shape[-1]))
    for *z, x, y, out in zip(*base, left, right, result, strict=True):
        # A shallow product gives an element sooner than mirroring does.
        if not symmetric or depth < 2 * width:
            multiply(*z, x, y, out=out)
            continue
        for start, end in _bands(rows, width, most):
            multiply(*(each[start:end, :end] for each in z), x[start:end], y[:, :end], out=out[start:end, :end])
            out[:start, start:end] = out[start:end, :start].mT
    return result


def _bands(size: int, width: int, most: int) -> list[tuple[int, int]]:
    """The first and the end row of each band. The last band is the widest."""
    count = max(1, min(size // width, most))
    return list(pairwise([*(size // count // 32 * 32 * at for at in range(count)), size]))


def _is_by_columns(x: Tensor) -> bool:
    return not x.is_contiguous() and x.mT.is_contiguous()


def _as_batch(x: Tensor) -> Tensor:
    """Joins the first two axes. A 16-bit `bmm` copies even a single matrix if it lacks a dense batch's strides."""
    return x.mT.flatten(0, 1).mT if _is_by_columns(x) else x.flatten(0, 1)


def add_gram_(base: Tensor, left: Tensor, right: Tensor, beta: ops.Value, alpha: ops.Value) -> Tensor:
    """`add_product` in the memory of `base` where it can, for a `right` that is the transpose of `left`."""
    is_alike = base.shape == (*left.shape[:-1], right.shape[-1]) and base.dtype == left.dtype
    if not (is_alike and _suits_blas(beta) and _suits_blas(alpha)):
        return add_product(base, left, right, beta, alpha)
    size, line = base.shape[-1], _CACHE_LINE // base.itemsize
    if not base.is_cpu or len(bands := _bands(size, *_BANDS)) == 1:
        return torch.add(product(left, right).mul_(alpha), base, alpha=beta, out=base)
    left, right = _as_batch(left), _as_batch(right)
    # Its rows lie an odd number of cache lines apart, so that those of one column don't evict each other.
    scratch = base.new_empty((len(left), size - bands[-1][0], (-(-size // line) | 1) * line))
    for start, end in bands:
        band = scratch[:, : end - start, :end].baddbmm_(left[:, start:end], right[:, :, :end], beta=0, alpha=alpha)
        band = band.unflatten(0, base.shape[:2])
        for target, term in ((base[..., start:end, :end], band), (base[..., :start, start:end], band[..., :start].mT)):
            torch.add(term, target, alpha=beta, out=target)
    return base


def prefers_bfloat16(device: torch.device) -> bool:
    """Whether a device has instructions for products in bfloat16, and none for float16."""
    return device.type == "cpu" and multiplies_quickly(torch.bfloat16) and not multiplies_quickly(torch.float16)


def multiplies_quickly(dtype: torch.dtype) -> bool:
    """Whether torch multiplies a dtype natively on this CPU. If not, float32 gives the same exact products."""
    return dtype.itemsize > 2 or (dtype in _native_dtypes() and bool(torch.backends.mkldnn.enabled))


@cache
def _native_dtypes() -> frozenset[torch.dtype]:
    """The 16-bit dtypes that oneDNN multiplies with AMX or AVX512-BF16. It supports others too, by emulation."""
    if not torch.backends.mkldnn.is_available():
        return frozenset()
    has, onednn = torch.cpu.get_capabilities().get, torch.ops.mkldnn
    found = {
        torch.bfloat16: has("avx512_bf16") and onednn._is_mkldnn_bf16_supported(),
        torch.float16: has("amx_fp16") and onednn._is_mkldnn_fp16_supported(),
    }
    return frozenset(filter(found.get, found))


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
    scaled = x / scale if x.dtype == work or not x.is_cpu else x.to(work).div_(scale)
    total = total_of(scaled.square() if x.requires_grad else scaled.square_(), *axis)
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

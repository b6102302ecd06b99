"""Products, reductions and decompositions for generated matrix stages. Each treats the matrices of a stack apart."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import pairwise

import torch
from torch import Tensor

from optdsl.runtime.backends.torch import ops
from optdsl.runtime.model import memory

# Of a symmetric product on a CPU, only the bands of rows up to the diagonal are computed. Narrower ones would be slow.
_BAND, _MOST_BANDS = 128, 8

Axis = int | tuple[int, ...]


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
    size, has_graph = left.shape[1], any(each.requires_grad for each in operands)
    bands = min(size // _BAND, _MOST_BANDS) if symmetric and like.is_cpu and not has_graph else 1
    if bands < 2:
        return multiply(left, right, *base).to(dtype).unflatten(0, like.shape[:2])
    result = left.new_empty((len(left), size, size), dtype=dtype)
    for start, end in pairwise([*(size // bands // 32 * 32 * at for at in range(bands)), size]):
        band = multiply(left[:, start:end], right[:, :, :end], *(each[:, start:end, :end] for each in base))
        result[:, start:end, :end] = band
        result[:, :start, start:end] = band[:, :, :start].mT
    return result.unflatten(0, like.shape[:2])


@cache
def _multiplies_quickly(dtype: torch.dtype) -> bool:
    """On this CPU. Products of 16-bit numbers are exact in float32, and are summed in it either way."""
    has_instructions = {
        torch.bfloat16: torch.cpu._is_avx512_bf16_supported,
        torch.float16: torch.cpu._is_amx_fp16_supported,
    }
    return dtype not in has_instructions or has_instructions[dtype]()


def _suits_blas(factor: ops.Value) -> bool:
    """BLAS skips the term of a zero factor, which would hide a NaN, and torch refuses a factor that overflows."""
    return not isinstance(factor, Tensor) and 0 < abs(factor) <= torch.finfo(torch.bfloat16).max


def _of_each_matrix(total: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=(-2, -1): total(x, axis, keepdim=True)


sum, mean = _of_each_matrix(torch.sum), _of_each_matrix(torch.mean)
amax, amin = _of_each_matrix(torch.amax), _of_each_matrix(torch.amin)


def norm(x: Tensor, *axis: Axis) -> Tensor:
    return _root(sum, x, *axis)


def rms(x: Tensor, *axis: Axis) -> Tensor:
    return _root(mean, x, *axis)


def _root(total_of: Callable[..., Tensor], x: Tensor, *axis: Axis) -> Tensor:
    """The squares neither overflow nor underflow, because the values are first scaled, exactly, by a power of two."""
    work = torch.promote_types(x.dtype, torch.float32)
    peak = torch.maximum(amax(x.detach(), *axis), -amin(x.detach(), *axis)).to(work)
    limits = torch.finfo(work)
    scale = torch.exp2(peak.nan_to_num(1.0).clamp(limits.tiny, 1 / limits.tiny).log2().floor())
    total = total_of((x / scale).square(), *axis)
    # As with torch's norm, the gradient at zero is zero.
    return (torch.sqrt(ops.only_where(total != 0, total)) * scale).to(x.dtype)


def first_columns(x: Tensor, count: float) -> Tensor:
    return x[..., : max(0, int(count))]


def take(x: Tensor, order: Tensor, axis: int) -> Tensor:
    return torch.take_along_dim(x, order if axis == -1 else order.mT, axis)


def order(row: Tensor) -> Tensor:
    return decompose("order", row.nan_to_num())[0]


def eigh(x: Tensor) -> list[Tensor]:
    return _factors("eigh", x)


def qr(x: Tensor) -> list[Tensor]:
    return _factors("qr", x)


def svd(x: Tensor) -> list[Tensor]:
    return _factors("svd", x)


def _factors(name: str, x: Tensor) -> list[Tensor]:
    """Those of a matrix that is not finite are NaN. LAPACK, which may raise or never return, is given zeros instead."""
    is_finite = x.isfinite().all((-2, -1), keepdim=True)
    x = torch.where(is_finite, x, 0).to(torch.promote_types(x.dtype, torch.float32))
    return [torch.where(is_finite, each, torch.nan) for each in decompose(name, x)]


def decompose(name: str, x: Tensor) -> Sequence[Tensor]:
    """Signs are chosen as the interpreter chooses them, so that devices agree."""
    if name == "order":
        return [x.argsort(stable=True, dim=-1, descending=True)]
    # In float32 the iteration may not converge where many values are equal.
    with contextlib.suppress(torch.linalg.LinAlgError):
        factors = _DECOMPOSITIONS[name](x)
        if not memory.has_values(x) or not any(each.isnan().any() for each in factors):
            return factors
    return [each.to(x.dtype) for each in _DECOMPOSITIONS[name](x.double())]


def _eigh(x: Tensor) -> Sequence[Tensor]:
    values, vectors = torch.linalg.eigh(x)
    return values.flip(-1).unsqueeze(-2), (vectors * _signs(vectors)).flip(-1)


def _qr(x: Tensor) -> Sequence[Tensor]:
    q, r = torch.linalg.qr(x)
    signs = torch.where(r.diagonal(0, -2, -1) < 0, -1, 1).unsqueeze(-2)
    return q * signs, r * signs.mT


def _svd(x: Tensor) -> Sequence[Tensor]:
    u, values, vh = torch.linalg.svd(x, full_matrices=False)
    signs = _signs(u)
    return u * signs, values.unsqueeze(-2), vh.mT * signs


def _signs(vectors: Tensor) -> Tensor:
    return torch.where(amax(vectors, -2) < -amin(vectors, -2), -1, 1)


_DECOMPOSITIONS = {"eigh": _eigh, "qr": _qr, "svd": _svd}

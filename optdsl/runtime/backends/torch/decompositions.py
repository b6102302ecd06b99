"""Decompositions for generated matrix stages. Each treats the matrices of a stack apart."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from optdsl.runtime.model import memory

# From this size, a CPU's QR is faster in panels of these widths, where nearly all the work is large products.
_LARGE, _PANEL_WIDTHS = 1024, (256, 32)


def order(row: Tensor) -> Tensor:
    return decompose("order", row.nan_to_num())[0]


def _factors(name: str, x: Tensor) -> list[Tensor]:
    """The factors of each matrix, or NaN for one that is not finite, on which LAPACK may raise or never return."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if x.device.type == "mps":  # MPS has neither these decompositions nor float64.
        return [each.to(x.device) for each in _factors(name, x.cpu())]
    if x.is_cpu and memory.has_values(x) and x.sum().isfinite():
        return list(decompose(name, x))
    is_finite = x.isfinite().all((-2, -1), keepdim=True)
    return [torch.where(is_finite, each, torch.nan) for each in decompose(name, torch.where(is_finite, x, 0))]


eigh, qr, svd = partial(_factors, "eigh"), partial(_factors, "qr"), partial(_factors, "svd")


def decompose(name: str, x: Tensor) -> Sequence[Tensor]:
    """Decomposes finite matrices, with signs chosen as the interpreter chooses them, so that devices agree."""
    if name == "order":
        return [x.argsort(stable=True, dim=-1, descending=True)]
    # In float32 the iteration may not converge where many values are equal.
    with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        factors = _DECOMPOSITIONS[name](x)
        if not memory.has_values(x) or not math.isnan(sum(each.detach().sum() for each in factors)):
            return factors
    return [each.to(x.dtype) for each in _DECOMPOSITIONS[name](x.double())]


def _eigh(x: Tensor) -> Sequence[Tensor]:
    values, vectors = torch.linalg.eigh(x)
    return values.flip(-1).unsqueeze(-2), (vectors * _signs(vectors)).flip(-1)


def _qr(x: Tensor) -> Sequence[Tensor]:
    """The q of a QR decomposition. Generated code multiplies for r, if the rule reads it."""
    if x.requires_grad:
        q, r = torch.linalg.qr(x)
    elif x.is_cpu and x.shape[:2] == (1, 1) and min(x.shape[2:]) >= _LARGE:
        return [_qr_in_panels(x[0, 0])[None, None]]
    else:
        r, scales = torch.geqrf(x)
        q = torch.linalg.householder_product(r[..., : scales.shape[-1]], scales)
    signs = torch.where(r.diagonal(0, -2, -1) < 0, -1, 1).unsqueeze(-2)
    return [q * signs if x.requires_grad else q.mul_(signs)]


def _qr_in_panels(x: Tensor) -> Tensor:
    """A large matrix's q, stored column by column, with the signs that make r's diagonal positive."""
    q = x[:, : min(x.shape)].mT.clone(memory_format=torch.contiguous_format).mT
    panels = list(_reflect(q, _PANEL_WIDTHS))
    signs = torch.where(q.diagonal() < 0, -1, 1)
    q.zero_().diagonal().copy_(signs)
    for start, vectors, mixing in reversed(panels):
        # The later panels have left this one's rows and columns diagonal.
        rest, width = q[start:, start:], len(mixing)
        own, later = vectors[:width].mT * signs[start : start + width], vectors[width:].mT @ rest[width:, width:]
        rest.addmm_(vectors, mixing @ torch.cat([own, later], dim=1), alpha=-1)
    return q


def _reflect(x: Tensor, widths: Sequence[int]) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Leaves in `x` what `geqrf` would give, and yields each panel's Householder reflections.

    They act from row `start` on, and their product is `I - vectors @ mixing @ vectors.T`.
    """
    for start in range(0, x.shape[1], widths[0]):
        panel, rest = x[start:, start : start + widths[0]], x[start:, start + widths[0] :]
        if widths[1:]:
            scales = torch.cat([mixing.diagonal() for _, _, mixing in _reflect(panel, widths[1:])])
        else:
            packed, scales = torch.geqrf(panel)
            panel.copy_(packed)
        vectors = panel.mT.triu(1).mT
        vectors.diagonal().fill_(1)
        overlaps = scales[:, None] * (vectors.mT @ vectors)
        mixing = torch.linalg.solve_triangular(overlaps, scales.diag(), upper=True, unitriangular=True)
        rest.addmm_(vectors, mixing.mT @ (vectors.mT @ rest), alpha=-1)
        yield start, vectors, mixing


def _svd(x: Tensor) -> Sequence[Tensor]:
    u, values, vh = torch.linalg.svd(x, full_matrices=False)
    signs = _signs(u)
    return u * signs, values.unsqueeze(-2), vh.mT * signs


def _signs(vectors: Tensor) -> Tensor:
    return torch.where(vectors.amax(-2, keepdim=True) < -vectors.amin(-2, keepdim=True), -1, 1)


_DECOMPOSITIONS = {"eigh": _eigh, "qr": _qr, "svd": _svd}

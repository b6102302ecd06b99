"""8-bit storage. This is the reference for the format, which the kernels repeat and which checkpoints fix.

A block is up to 64 neighbours, in row-major order, within one slice along axis 0. Its scale `s` is its largest finite
magnitude, as a float32.

    code = (round(4096 * n * (|x| / s) ** 0.25) + u) // 4096
    x    = ±s * (code / n) ** 4

If the block holds a number that is negative or not finite, the scale's sign bit is set, `n` is 127, and codes are two's
complement, with -128 for NaN and the infinities. Otherwise `n` is 255. Unless the block holds a negative number, a
positive one gets code 1 at least.

`u` is 12 random bits, or 2048 to round to nearest. The first rounding absorbs float32's errors, so a value that has not
changed keeps its code.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from optdsl.runtime.model.rounding import Noise
from optdsl.runtime.model.view import Shape

BLOCK = 64
# What is converted at once, which bounds the temporaries.
_CPU_CHUNK, _GPU_CHUNK = 1 << 17, 1 << 24


def scales_shape(shape: Shape) -> tuple[int, int]:
    return shape[0], -(-math.prod(shape[1:]) // BLOCK)


def decode(codes: Tensor, scales: Tensor, out: Tensor) -> Tensor:
    for rows in _chunks(codes):
        stored, scale = _blocked(codes[rows]), scales[rows, :, None]
        is_signed = scale.signbit()
        code = torch.where(is_signed, stored.view(torch.int8).float(), stored.float())
        root = code * torch.where(is_signed, 1 / 127, 1 / 255).float()
        values = (root * root).mul_(root * root.abs()).mul_(scale.abs()).masked_fill_(code == -128, math.nan)
        out[rows] = _unblocked(values, codes[rows])
    return out


def encode(values: Tensor, codes: Tensor, scales: Tensor, noise: Noise | None = None, slot: int = 0) -> None:
    """Writes the codes and the scales of `values`. Without `noise` it rounds to nearest."""
    for rows in _chunks(codes):
        given = _blocked(values[rows].to(codes.device, torch.float32))
        x, is_finite = given.nan_to_num(0.0, 0.0, 0.0), given.isfinite()
        peak, has_negative = x.abs().amax(-1, keepdim=True), x.amin(-1, keepdim=True) < 0
        is_signed = has_negative | ~is_finite.all(-1, keepdim=True)
        factor = torch.where(peak > 0, torch.where(is_signed, 127 << 12, 255 << 12) / peak.sqrt().sqrt(), 0.0)
        u = 2048 if noise is None else _blocked(noise.bits(slot, 12, rows))
        code = x.abs().sqrt_().sqrt_().mul_(factor).round_().add_(u).mul_(2.0**-12).floor_()
        code = torch.maximum(code, (x > 0) & ~has_negative).copysign_(x).masked_fill_(~is_finite, -128)
        codes[rows] = _unblocked(code.to(torch.int16), codes[rows])
        scales[rows] = torch.where(is_signed, -peak, peak).squeeze(-1)


def _chunks(codes: Tensor) -> Iterator[slice]:
    if codes.numel():
        rows = max(1, (_CPU_CHUNK if codes.is_cpu else _GPU_CHUNK) // codes[0].numel())
        yield from (slice(start, start + rows) for start in range(0, len(codes), rows))


def _blocked(tensor: Tensor) -> Tensor:
    """The tensor with three axes: slices, blocks and places. Zeros fill up the last block of each slice."""
    slices = tensor.reshape(len(tensor), -1)
    if missing := -slices.shape[1] % BLOCK:
        slices = torch.nn.functional.pad(slices, (0, missing))
    return slices.reshape(len(tensor), -1, BLOCK)


def _unblocked(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(1)[:, : like[0].numel()].reshape(like.shape)

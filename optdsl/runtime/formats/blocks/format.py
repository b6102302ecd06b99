"""The formats of 8-bit state.

A checkpoint holds the `codes` and `scales` that one process would have. Shards that may have other blocks than that
save their values as float32, from which the same shards get the same values back.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from optdsl.common.blocks import BLOCK, SHORT_BLOCK, is_large_enough
from optdsl.runtime.formats.base import Format
from optdsl.runtime.formats.blocks.codes import decode, encode, scales_dtype, scales_shape
from optdsl.runtime.formats.blocks.tensor import Coded, Quantized
from optdsl.runtime.model import memory
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.rounding import Noise
from optdsl.runtime.model.settings import Settings
from optdsl.runtime.model.view import Shape, View
from optdsl.runtime.placements import Outline, Placement, local, whole


@dataclass(frozen=True)
class Blocks(Format):
    """A byte for each element, and a scale for each block. `optimizer.state` holds the two as one `Quantized`."""

    extra, opens, block = "scales", True, BLOCK
    kernel_name, state_dtype = "BLOCKS", torch.float32
    scales_dtype: ClassVar[torch.dtype] = torch.float32

    dtype: torch.dtype = torch.uint8

    @classmethod
    def suits(cls, param: Tensor, settings: Settings) -> bool:
        is_wanted = settings.state_dtype == torch.int8 and not param.is_complex()
        return is_wanted and is_large_enough(param.shape) and scales_dtype(param.shape) == cls.scales_dtype

    @classmethod
    def recognises(cls, key: str, value: Any) -> bool:
        if isinstance(held := local(value), Quantized):
            return held.scales.dtype == cls.scales_dtype
        return isinstance(held, Coded | Mapping)

    def load(self, stored: Tensor, extra: Tensor, work: torch.dtype) -> Tensor:
        return decode(stored, extra, torch.empty_like(stored, dtype=work))

    def store(self, stored: Tensor, extra: Tensor, value: Tensor, noise: Noise | None, number: int) -> None:
        encode(value.expand(stored.shape), stored, extra, noise if self.stochastic else None, number)

    def empty(self, placement: Placement, likes: Sequence[Tensor], shapes: Iterable[Shape] | None) -> list[Tensor]:
        """The two are plain tensors, whatever the parameter's class is."""
        plain = [torch.empty(0, device=placement.device)] * len(likes)
        sizes: list[Shape] = [each.shape for each in likes] if shapes is None else list(shapes)
        scales = placement.empty(plain, self.scales_dtype, map(scales_shape, sizes))
        return list(map(Quantized, placement.empty(plain, torch.uint8, sizes), scales))

    @classmethod
    def open(cls, held: list[Any]) -> tuple[list[Tensor], list[Tensor]] | None:
        if set(map(type, held)) != {Quantized}:
            return None
        return list(map(attrgetter("codes"), held)), list(map(attrgetter("scales"), held))

    @classmethod
    def fill(cls, held: list[Any], value: float) -> None:
        for each in held:
            if value == 0:
                each.codes.zero_(), each.scales.zero_()
            else:
                (one := Quantized(each.codes.new_empty(1), each.scales.new_empty(1, 1))).fill_(value)
                each.codes.copy_(one.codes), each.scales.copy_(one.scales)

    def lies_well(self, held: Tensor, like: Tensor | None) -> bool:
        return isinstance(held, Quantized)

    @classmethod
    def saved_form(cls, value: Any, placement: Placement) -> Any:
        if not isinstance(held := placement.local(value), Quantized):
            return value
        of_codes, of_scales = _outlines(view := placement.view(value, "a state"))
        if _cuts_blocks(view):
            return placement.wrap(held.dequantize(), value, of_codes)
        sizes = _saved_shape(view.shape) if None not in of_scales.axes else (len(held), *of_scales.shape[1:])
        codes, scales = held.codes, held.scales.view(sizes)
        return {"codes": placement.wrap(codes, value, of_codes), "scales": placement.wrap(scales, value, of_scales)}

    @classmethod
    def cut_like(cls, key: str, param: Tensor) -> Tensor:
        is_plain_vector = param.ndim == 1 and local(param) is param
        return param.detach()[::BLOCK, None] if key == "scales" and is_plain_vector else param

    @classmethod
    def live_form(cls, saved: Any, placement: Placement, param: Tensor, what: str) -> Any:
        """Gives the whole tensor if its scales can't be cut as the parameter is. Each rank encodes its part again."""
        if not isinstance(saved, Mapping):
            return saved
        if saved.keys() != {"codes", "scales"}:
            raise StateError(f"{what} is in 8 bits, so it needs 'codes' and 'scales', but has {list(saved)}")
        if not param.ndim:
            raise StateError(f"{what} is in 8 bits, which that of a parameter of shape {tuple(param.shape)} never is")
        of_codes, of_scales = _outlines(view := placement.view(param, what))
        codes = _checked(saved["codes"], f"the codes of {what}", torch.uint8, of_codes.shape)
        scales = _checked(saved["scales"], f"the scales of {what}", scales_dtype(view.whole), of_scales.shape)
        if memory.has_values(held := local(scales)) and not held.isfinite().all():
            raise StateError(f"the scales of {what} are damaged: some are not finite")
        if param.ndim == 1 or _cuts_blocks(view):
            return _quantized(codes, scales)
        parts = placement.part_of(codes, param, of_codes, what), placement.part_of(scales, param, of_scales, what)
        return placement.wrap(_quantized(*parts), param, of_codes)


class ShortBlocks(Blocks):
    """For short slices, such as the rows of a low-rank adapter. Each is a block, whose scale takes only one byte."""

    block, kernel_name, scales_dtype = SHORT_BLOCK, "SHORT_BLOCKS", torch.uint8


def _quantized(codes: Tensor, scales: Tensor) -> Quantized:
    codes = whole(codes)
    return Quantized(codes, whole(scales).to(codes.device).reshape(scales_shape(codes.shape)))


def _checked(value: Any, what: str, dtype: torch.dtype, shape: Shape) -> Tensor:
    if not isinstance(value, Tensor) or (value.dtype, value.shape) != (dtype, shape):
        found = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise StateError(f"{what} must be {dtype} of shape {shape}, not {found}")
    return value


def _saved_shape(codes: Shape) -> Shape:
    """The shape of saved scales. Where rows hold whole blocks they have the codes' axes, and can be split alike."""
    if len(codes) == 1:
        return scales_shape(codes)[:1]
    return scales_shape(codes) if codes[-1] % BLOCK else (*codes[:-1], codes[-1] // BLOCK)


def _outlines(view: View) -> tuple[Outline, Outline]:
    """The outlines of the saved codes and of the saved scales."""
    axes = range(len(view.whole))
    shared = [0, *[None] * len(axes[1:])] if view.whole[-1] % BLOCK else axes
    return Outline(view.whole, axes), Outline(_saved_shape(view.whole), shared)


def _cuts_blocks(view: View) -> bool:
    """Whether some rank's part may have other blocks than the whole tensor has there."""
    if len(view.whole) == 1:
        return bool(view.splits)
    row_parts = math.prod(peers.group.size() for axis, peers in view.splits if axis == len(view.whole) - 1)
    return any(axis != 0 for axis, _ in view.splits) and view.whole[-1] % (BLOCK * row_parts) != 0

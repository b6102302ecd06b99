"""8-bit state in a checkpoint: a dict of plain `codes` and `scales`, which is the same however the run was sharded."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model import blocks, memory
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.quantized import Quantized
from optdsl.runtime.model.view import BLOCK, Shape


def is_coded(value: Any) -> bool:
    return isinstance(dtensors.local(value), Quantized)


def must_be_gathered(value: Any) -> bool:
    """Whether saving it takes a collective."""
    return dtensors.is_dtensor(value) and is_coded(value) and not _has_whole_blocks(value)


def saved_form(value: Any) -> dict[str, Tensor]:
    held, shape = dtensors.local(value), _scales_shape(value.shape)
    if not dtensors.is_dtensor(value):
        return {"codes": held.codes, "scales": held.scales.view(shape)}
    mesh, placements = value.device_mesh, _scales_placements(value)
    scales_view = dtensors.locate(shape, mesh, placements, "a state")
    codes, scales = held.codes, held.scales
    if not _has_whole_blocks(value):
        whole = dtensors.placed(held.dequantize(), value.shape, mesh, value.placements).full_tensor()
        (again := Quantized.empty(whole)).copy_(whole)
        codes = dtensors.view_of(value, "a state").part_of(again.codes).clone()
        scales = scales_view.part_of(again.scales.view(shape)).clone()
    return {
        "codes": dtensors.placed(codes, value.shape, mesh, value.placements),
        "scales": dtensors.placed(scales.view(scales_view.shape), shape, mesh, placements),
    }


def live_form(saved: Mapping[str, Any], param: Any, what: str) -> Any:
    """It may share memory with `saved`. For a shard that cuts blocks it is the whole tensor."""
    if saved.keys() != {"codes", "scales"}:
        raise StateError(f"{what} is in 8 bits, so it needs 'codes' and 'scales', but has {list(saved)}")
    if param.ndim < 2:
        raise StateError(f"{what} is in 8 bits, which that of a parameter of shape {tuple(param.shape)} never is")
    codes = _checked(saved["codes"], f"the codes of {what}", torch.uint8, tuple(param.shape))
    scales = _checked(saved["scales"], f"the scales of {what}", torch.float32, _scales_shape(param.shape))
    if memory.has_values(held := dtensors.local(scales)) and not held.isfinite().all():
        raise StateError(f"the scales of {what} are damaged: some are not finite")
    if not (dtensors.is_dtensor(param) and _has_whole_blocks(param)):
        return _quantized(*(each.full_tensor() if dtensors.is_dtensor(each) else each for each in (codes, scales)))
    mesh = param.device_mesh
    codes = dtensors.own_part(codes, mesh, param.placements, what)
    scales = dtensors.own_part(scales, mesh, _scales_placements(param), what)
    return dtensors.placed(_quantized(codes, scales), param.shape, mesh, param.placements)


def _quantized(codes: Tensor, scales: Tensor) -> Quantized:
    return Quantized(codes, scales.to(codes.device).reshape(blocks.scales_shape(codes.shape)))


def _checked(value: Any, what: str, dtype: torch.dtype, shape: Shape) -> Any:
    if not isinstance(value, Tensor) or (value.dtype, value.shape) != (dtype, shape):
        found = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise StateError(f"{what} must be {dtype} of shape {shape}, not {found}")
    return value


def _scales_shape(whole: Shape) -> Shape:
    """Where rows hold whole blocks, the scales have the tensor's axes, and can be split as it is."""
    return blocks.scales_shape(whole) if whole[-1] % BLOCK else (*whole[:-1], whole[-1] // BLOCK)


def _has_whole_blocks(tensor: Any) -> bool:
    """Whether the blocks of every rank's shard are blocks of the whole tensor."""
    splits = [(axis, peers.group.size()) for axis, peers in dtensors.view_of(tensor, "a state").splits]
    row_parts = math.prod(ranks for axis, ranks in splits if axis == tensor.ndim - 1)
    return all(axis == 0 for axis, _ in splits) or tensor.shape[-1] % (BLOCK * row_parts) == 0


def _scales_placements(tensor: Any) -> list[Any]:
    kept = range(tensor.ndim if _has_whole_blocks(tensor) and tensor.shape[-1] % BLOCK == 0 else 1)
    replicate = dtensors.api().Replicate()
    return [each if dtensors.split_axis(each, tensor.ndim) in kept else replicate for each in tensor.placements]

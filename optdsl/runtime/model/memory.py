"""Questions about how tensors lie in memory."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

TensorType = TypeVar("TensorType", bound=type[Tensor])

# The classes whose memory the kernels may write directly. Arrangements count them, to notice a new one.
plain_types: set[type] = {Tensor, torch.nn.Parameter}


def register_tensor_type(cls: TensorType) -> TensorType:
    """Lets the fast back ends serve a subclass of `torch.Tensor`. It also works as a class decorator.

    This promises that an instance holds its own values, in its own storage, as a plain tensor does. The
    kernels write to that memory directly, past `__torch_function__` and `__torch_dispatch__`.
    """
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"register_tensor_type takes a subclass of torch.Tensor, not {cls!r}")
    plain_types.add(cls)
    return cls


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in plain_types


def is_frozen(param: Tensor) -> bool:
    """Whether a parameter will get no gradient. A tensor that is no `nn.Parameter` may have one set by hand."""
    return isinstance(param, torch.nn.Parameter) and not param.requires_grad


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor's elements fill one stretch of memory, in some order of the axes."""
    axes = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1)
    return tensor.is_contiguous() or [stride for stride, _ in axes] == [1, *map(math.prod, axes[:-1])]


def same_order(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape have the same strides, on the axes where those matter."""
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(size == 1 or left == right for size, left, right in strides)


def repeats_elements(tensor: Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def has_address(tensor: Tensor) -> bool:
    """Whether a kernel can reach a tensor's memory. A sparse one has none, nor has a wrapper of `torch.func`."""
    try:
        return is_plain(tensor) and not tensor.is_meta and tensor.data_ptr() >= 0
    except RuntimeError:
        return False


def has_values(tensor: Tensor) -> bool:
    """Whether a tensor can be read, as it can't on the meta device or under FakeTensorMode."""
    return not tensor.is_meta and (is_plain(tensor) or not is_fake(tensor))


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """The tensors' version counters. One that was made in inference mode has none, and counts as 0."""
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:
        return [0 if each.is_inference() else each._version for each in tensors]


def widest_float(device: torch.device) -> torch.dtype:
    """The widest dtype that a device computes in."""
    return torch.float32 if device.type == "mps" else torch.float64


def stored_values(tensor: Tensor) -> Tensor:
    """A dense tensor itself, or the values that a sparse one lists."""
    return tensor if tensor.layout == torch.strided else tensor.to_sparse()._values()


def dtype_of_sums(sparse: Tensor) -> torch.dtype:
    """The dtype in which the values of a repeated index are added up. In 16 bits, a common row would lose most."""
    return torch.promote_types(sparse.dtype, torch.float32)


def coalesced(sparse: Tensor) -> Tensor:
    """Sums the values of repeated indices. Check those first: on a negative one, torch writes out of bounds."""
    return sparse.to_sparse().to(dtype_of_sums(sparse)).coalesce()


def sum_of_squares(tensor: Tensor, device: torch.device) -> Tensor:
    """The squared norm of a tensor that may be sparse or complex, in float64 on `device`."""
    values = (tensor if tensor.layout == torch.strided else coalesced(tensor).values()).to(device)
    return (values.to(torch.complex128).abs() if values.is_complex() else values.double()).square().sum()


def lacks_memory(tensor: Tensor) -> bool:
    """Whether a tensor's storage has been shrunk under it, as FSDP does to free a parameter."""
    if not (tensor.numel() and has_address(tensor)):
        return False
    return tensor.untyped_storage().nbytes() < int(tensor.storage_offset()) * tensor.element_size() + extent_of(tensor)


def overlapping(keys: Iterable[int], tensors: list[Tensor]) -> set[int]:
    """The keys of the tensors that are listed twice, or whose stretch of memory meets another's."""
    # A tensor without memory can overlap only itself, so it stands at its negated id, clear of all addresses.
    spans = [(x.data_ptr(), extent_of(x)) if has_address(x) and x.numel() else (-id(x), 1) for x in tensors]
    found, end, owner = set(), -math.inf, -1
    for (start, extent), key in sorted(zip(spans, keys, strict=True)):
        if start < end:
            found |= {key, owner}
        if start + extent > end:
            end, owner = start + extent, key
    return found


def extent_of(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()

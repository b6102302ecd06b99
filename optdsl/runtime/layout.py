"""Questions about how tensors lie in memory."""

from collections.abc import Mapping

from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in some order of the axes."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def same_order(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape have the same strides, on the axes where those matter."""
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(size == 1 or left == right for size, left, right in strides)


def repeats_elements(tensor: Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def has_storage(tensor: Tensor) -> bool:
    """False for a sparse tensor, and for the wrappers that `torch.func` passes off as plain tensors."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def lacks_memory(tensor: Tensor) -> bool:
    """Whether its storage has been shrunk under it, as FSDP does to free a parameter."""
    if not (tensor.numel() and has_storage(tensor)):
        return False
    return tensor.untyped_storage().nbytes() < int(tensor.storage_offset()) * tensor.element_size() + _extent(tensor)


def overlapping(tensors: Mapping[int, Tensor]) -> set[int]:
    """The keys of the tensors whose stretch of memory meets another's."""
    spans = sorted((tensor.data_ptr(), _extent(tensor), key) for key, tensor in tensors.items())
    found: set[int] = set()
    end, owner = 0, -1
    for start, extent, key in spans:
        if start < end:
            found |= {key, owner}
        if start + extent > end:
            end, owner = start + extent, key
    return found


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()

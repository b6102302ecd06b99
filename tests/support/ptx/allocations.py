"""The memory that a kernel may use: that of the live tensors. It reads addresses from a table, so any may be meant."""

import atexit
import gc
from weakref import WeakValueDictionary

import torch

_older = WeakValueDictionary()


def note_older_objects():
    """Takes all present objects out of the collector's lists, which `live_regions` has to search at each launch."""
    gc.collect()
    _older.update((id(each), each) for each in _newer())
    gc.freeze()


atexit.register(gc.unfreeze)  # Or Triton's bindings report their objects as leaked.


def live_regions():
    """The start and the end of each tensor."""
    tensors = (*_older.values(), *_newer())
    return [_region_of(each) for each in tensors if each.is_cpu and each.layout == torch.strided and each.numel()]


def _newer():
    return [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]


def _region_of(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize

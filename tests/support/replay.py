"""A stand-in for CUDA graph capture: records one step's operations, and runs them again on the same tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class HostRead(AssertionError):
    """The recorded code read a tensor on the host, which a real capture would refuse."""


_aten = torch.ops.aten
_READS = {
    _aten._local_scalar_dense.default,
    _aten.is_nonzero.default,
    _aten.equal.default,
    _aten.nonzero.default,
}


class _NoConversions(torch.overrides.TorchFunctionMode):
    """These reach the host without passing the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            raise HostRead(function.__name__)
        return function(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    """Unlike a real capture, recording also runs the step."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self._no_conversions = _NoConversions()

    def __enter__(self):
        self._no_conversions.__enter__()
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._no_conversions.__exit__(*exception)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in _READS:
            raise HostRead(str(function))
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten":
            self.add(function, args, kwargs or {}, result)
        return result

    def add(self, function, args=(), kwargs=None, result=None):
        """Records a call. What bypasses the dispatcher, such as a kernel launch, is added by hand."""
        self.calls.append((function, args, kwargs or {}, result))

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, recorded in self.calls:
            result = function(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=False):
                # A graph writes each result to the address that it had during capture.
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

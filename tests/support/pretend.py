"""Has CPU tensors pass for those of a GPU or of MPS, so that tests without one reach the code for it.

The values are real. What the real device would refuse raises, and what would make the host wait for it is counted.
"""

import traceback
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from optdsl.runtime.model.quantized import Quantized
from optdsl.runtime.plan import fingerprint
from optdsl.runtime.plan.planner import Plan

_READS = {"item", "tolist", "equal", "nonzero", "coalesce", "__bool__", "__float__", "__int__", "__index__"}
# On CUDA these read their status back.
_CHECKED = {"linalg_eigh", "linalg_svd"}
_NOT_ON_MPS = {*_CHECKED, "geqrf"}
_COLLECTIVES = {"all_reduce", "all_to_all_single", "broadcast"}
_COPIES = {"copy_", "_foreach_copy_"}


class PretendDevice(TorchFunctionMode):
    """Inside its `with` block, `tensor.to(pretend.device)` works. `waits` counts each cause and line of code."""

    def __init__(self, kind):
        super().__init__()
        self.device, self.waits, self.plans = torch.device(kind, 0), Counter(), 0
        self.sent_from = set()  # The types of device whose tensors were handed to a collective.

    def __enter__(self):
        plan = Plan.__init__

        def counted(*arguments):
            self.plans += 1
            plan(*arguments)

        self._patches = ExitStack()
        self._patches.enter_context(mock.patch.object(Plan, "__init__", counted))
        self._patches.enter_context(mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)))
        # The fingerprints that C takes would show the real device.
        self._patches.enter_context(mock.patch.object(fingerprint, "_compiled", return_value=None))
        # Triton's interpreter can reach these tensors.
        self._patches.enter_context(mock.patch("optdsl.runtime.backends.triton.launch.check_device"))
        return super().__enter__()

    def __exit__(self, *failure):
        self._patches.close()
        return super().__exit__(*failure)

    def forget(self):
        """Starts counting afresh, as after the first steps."""
        self.waits.clear()
        self.plans = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("__set__", "device"):
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cpu"):
            return self._moved(*args, **kwargs, **({"device": "cpu"} if name == "cpu" else {}))
        if kwargs.get("device") is not None:
            return self._created(name, function, args, kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if name in _COLLECTIVES:
            self.sent_from.update(self.device.type if _is_remote(each) else "cpu" for each in tensors)
        if not any(map(_is_remote, tensors)):
            return function(*args, **kwargs)
        if name in _COPIES:
            for target, source in zip(tree_leaves(args[0]), tree_leaves(args[1]), strict=True):
                self._copy(source, _is_remote(target), target.dtype, kwargs.get("non_blocking"))
            return function(*args, **kwargs)
        self._check(name, args, tensors)
        return self.adopt(function(*args, **kwargs))

    def _attribute(self, getter, tensor):
        answers = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        name = getattr(getter.__self__, "__name__", "")
        return answers[name] if name in answers and _is_remote(tensor) else getter(tensor)

    def _moved(self, tensor, *args, device=None, dtype=None, non_blocking=False, copy=False, **others):
        for each in args:
            if isinstance(each, Tensor):
                device, dtype = self.device if _is_remote(each) else "cpu", each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            else:
                device = each
        is_remote = _is_remote(tensor) if device is None else torch.device(device).type == self.device.type
        self._copy(tensor, is_remote, dtype := dtype or tensor.dtype, non_blocking)
        moved = tensor.to(dtype, copy=copy or is_remote != _is_remote(tensor), **others)
        return self.adopt(moved) if is_remote else moved

    def _copy(self, source, to_remote, dtype, non_blocking):
        if not isinstance(source, Tensor) or _is_remote(source) == to_remote:
            return
        if self.device.type == "mps" and not to_remote and dtype == torch.float64:
            raise TypeError("MPS can't convert to float64 as it copies to the CPU")
        if source.numel() and not non_blocking:
            self._wait("a copy to the device" if to_remote else "a copy to the host")

    def _created(self, name, function, args, kwargs):
        if torch.device(kwargs["device"]).type != self.device.type:
            return function(*args, **kwargs)
        if name in ("tensor", "as_tensor") and not (isinstance(args[0], Tensor) and _is_remote(args[0])):
            self._wait("a copy to the device")
        return self.adopt(function(*args, **kwargs | {"device": "cpu"}))

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__") or (self.device.type == "mps" and name in _NOT_ON_MPS):
            raise NotImplementedError(f"{name} does not run on {self.device}")
        if name in _READS | _CHECKED:
            self._wait(name)
        if name in ("__getitem__", "__setitem__") and isinstance(args[1], list):
            self._wait("a list as an index")
        if name == "__setitem__":
            target, source = args[0][args[1]], args[2]
            if isinstance(source, Tensor):
                self._copy(source, _is_remote(args[0]), target.dtype, non_blocking=False)
            elif not target.ndim:
                self._wait("a number assigned to an element")
            return
        # Most operators take a 0-d tensor on the host as a number.
        is_written = name.endswith("_") and not name.endswith("__") and not _is_remote(tensors[0])
        if is_written or any(not _is_remote(x) and (x.ndim or name in ("stack", "cat")) for x in tensors):
            raise RuntimeError(f"{name} was given tensors on {self.device} and on the CPU")

    def adopt(self, result):
        """Marks the memory of some tensors as the device's."""
        for tensor in (each for each in tree_leaves(result) if isinstance(each, Tensor)):
            if self.device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
                raise TypeError(f"MPS has no {tensor.dtype}")
            for storage in _storages(tensor):
                storage.is_remote = True
        return result

    def _wait(self, cause):
        frames = (each for each in reversed(traceback.extract_stack()) if each.filename != __file__)
        frame = next(each for each in frames if "site-packages" not in each.filename)
        self.waits[f"{cause} at {Path(frame.filename).name}:{frame.lineno}"] += 1


def _storages(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)
    if isinstance(tensor, Quantized):
        return [tensor.codes.untyped_storage(), tensor.scales.untyped_storage()]
    parts = [tensor._values(), tensor._indices()] if tensor.is_sparse else [tensor]
    return [each.untyped_storage() for each in parts]


def _is_remote(tensor):
    return not tensor.is_meta and getattr(_storages(tensor)[0], "is_remote", False)

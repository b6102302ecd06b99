"""Chooses the back end for each parameter, and says why."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from optdsl.runtime import layout
from optdsl.runtime.c import library
from optdsl.runtime.errors import BuildError
from optdsl.runtime.precision import Precision
from optdsl.runtime.rule import Variant
from optdsl.runtime.settings import Settings

# The oldest generation of NVIDIA's GPUs that Triton supports.
_OLDEST_CAPABILITY = (8, 0)

_plain_types: set[type] = {Tensor, torch.nn.Parameter}
# The back ends whose kernels could not be built, each with the value that CC had.
_failures: set[tuple[str, str | None]] = set()

TensorType = TypeVar("TensorType", bound=type[Tensor])


def register_tensor_type(cls: TensorType) -> TensorType:
    """Lets the fast back ends serve a subclass of `torch.Tensor`. It also works as a class decorator.

    This promises that an instance holds its own values, in its own storage, as a plain tensor does. The
    kernels write to that memory directly, past `__torch_function__` and `__torch_dispatch__`.
    """
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"register_tensor_type takes a subclass of torch.Tensor, not {cls!r}")
    _plain_types.add(cls)
    return cls


def registered_count() -> int:
    """Grows with each registration, which makes earlier choices stale."""
    return len(_plain_types)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _plain_types


@dataclass(frozen=True)
class Route:
    backend: str
    reason: str

    @property
    def is_kernel(self) -> bool:
        return self.backend in ("c", "triton")


def choose(
    param: Tensor,
    grad: Tensor,
    label: str,
    variant: Variant,
    precision: Precision,
    settings: Settings,
    shared: bool,
) -> Route:
    """`shared` tells that the parameter's memory meets that of another in its group."""
    _refuse_what_none_can_serve(param, grad, label, variant, settings)
    if settings.differentiable:
        return Route("single", "autograd passes through the single-tensor path")
    if settings.backend == "single":
        return Route("single", "it was asked for")
    if grad.layout != torch.strided:
        return Route("single", "the gradient is sparse")
    unknown = next((type(tensor) for tensor in (param, grad) if not is_plain(tensor)), None)
    if unknown is not None and settings.backend != "foreach":
        return Route("single", f"{unknown.__name__} is a tensor subclass that has not been registered")
    if shared:
        return Route("single", "its memory overlaps another parameter's")
    if param.is_neg():
        return Route("single", "it is a lazily negated view")
    route = _for_device(param.device, label, settings.backend)
    if route.is_kernel and not all(map(layout.has_storage, (param, grad))):
        return Route("single", "it or its gradient is wrapped by torch.func")
    if route.is_kernel and (obstacle := _obstacle(param, grad, variant, precision, settings)):
        # On a GPU, a launch for each operation on each tensor would take most of the time.
        return Route("single" if param.is_cpu else "foreach", obstacle)
    return route


def _refuse_what_none_can_serve(param: Tensor, grad: Tensor, label: str, variant: Variant, settings: Settings) -> None:
    if param.layout != torch.strided:
        raise RuntimeError(f"{label} has layout {param.layout}; parameters must be dense")
    if (grad.shape, grad.device) != (param.shape, param.device):
        raise RuntimeError(
            f"{label} has shape {tuple(param.shape)} on {param.device}, "
            f"but its gradient has shape {tuple(grad.shape)} on {grad.device}"
        )
    if param.numel() and layout.repeats_elements(param):
        raise RuntimeError(f"{label} is an expanded view, whose elements share memory: clone it")
    if param.is_conj():
        raise RuntimeError(f"{label} is a lazily conjugated view, which can't be written: use resolve_conj()")
    if any(is_plain(tensor) and layout.lacks_memory(tensor) for tensor in (param, grad)):
        raise RuntimeError(f"{label} or its gradient has no memory: its storage has been freed")
    if settings.differentiable and param.is_leaf and param.requires_grad:
        raise RuntimeError(f"{label} is a leaf, which autograd lets no differentiable step change: pass a clone")
    if param.is_complex() and not variant.is_elementwise:
        raise RuntimeError(f"{label} is complex, and this rule is not elementwise, so it has no meaning there")
    if grad.layout != torch.strided and variant.only_named_rows_change is None:
        raise RuntimeError(f"{label} has a sparse gradient, which this optimizer does not accept")
    if grad.layout != torch.strided and settings.capturable and param.device.type != "cpu":
        raise RuntimeError(f"{label} has a sparse gradient, whose size a captured step can't follow")


def _for_device(device: torch.device, label: str, backend: str) -> Route:
    if backend == "foreach":
        return Route("foreach", "it was asked for")
    if backend == "auto":
        return _fastest(device)
    if device.type == "cpu" and backend in ("c", "fused"):
        library.toolchain()
        return Route("c", "it was asked for")
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if backend != "c" and (device.type == "cuda" or interpreted):
        if not _has_triton():
            raise RuntimeError("the Triton back end needs the triton package: install it, or use foreach=True")
        return Route("triton", "it was asked for")
    takes = {"c": "CPU tensors", "triton": "GPU tensors, or CPU tensors under TRITON_INTERPRET=1"}
    asked = "fused=True" if backend == "fused" else f"backend={backend!r}"
    raise RuntimeError(f"{label} is on {device}, and {asked} takes {takes.get(backend, 'CPU and GPU tensors')}")


def _fastest(device: torch.device) -> Route:
    if device.type == "cpu":
        return _if_usable(Route("c", "it is the fastest on a CPU"), library.toolchain)
    if device.type != "cuda":
        return Route("foreach", f"it is the default on {device.type}")
    if torch.version.hip:
        return Route("foreach", "the Triton kernels have not been run on AMD's GPUs")
    if torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY:
        return Route("foreach", "this GPU is too old for Triton")
    if not _has_triton():
        return Route("foreach", "the triton package is not installed")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return Route("foreach", "Triton's interpreter can't reach a GPU")
    return _if_usable(Route("triton", "it is the fastest on a GPU"), _import_triton)


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _import_triton() -> None:
    try:
        importlib.import_module("optdsl.runtime.triton.launcher")
    except ImportError as error:
        raise BuildError(f"Triton can't be imported: {error}") from error


def _if_usable(route: Route, probe: Callable[[], object]) -> Route:
    if (route.backend, os.environ.get("CC")) not in _failures:
        try:
            probe()
            return route
        except BuildError as error:
            give_up(route.backend, error)
    return Route("foreach", f"the {route.backend.title()} kernels can't be built")


def give_up(backend: str, error: BuildError) -> None:
    """Has "auto" pass over a back end from now on, and warns the first time."""
    if (failure := (backend, os.environ.get("CC"))) not in _failures:
        _failures.add(failure)
        warnings.warn(f"optdsl is using torch operations, which are slower: {error}", stacklevel=2)


def _obstacle(param: Tensor, grad: Tensor, variant: Variant, precision: Precision, settings: Settings) -> str | None:
    if grad.is_conj() or grad.is_neg():
        return "its gradient is a lazily conjugated or negated view"
    if param.is_contiguous() and grad.is_contiguous():
        return None
    if not layout.is_dense(param):
        return "the parameter has gaps in memory"
    if not layout.same_order(param, grad):
        return "the gradient's strides differ from the parameter's"
    if variant.has_axes:
        return "the kernels need rows to be contiguous"
    if settings.stochastic and precision.stores_bfloat16:
        return "stochastic rounding in the kernels needs row-major order"
    return None

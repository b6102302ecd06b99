"""Queues work on the device without waiting for it: copies of tables, and launches of kernels."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from optdsl.runtime.backends.triton.device import INTERPRETED
from optdsl.runtime.model.errors import BuildError
from optdsl.runtime.model.options import is_capturing

Value = TypeVar("Value")

# Lets one thread interpret at a time, since the interpreter keeps the running program in global variables.
_interpreter = threading.Lock()
# Pinned tensors that are kept for ever: a graph copies from them at every replay, and its end can't be observed.
_read_by_graphs: list[Tensor] = []


@contextmanager
def building() -> Iterator[None]:
    """Raises BuildError for any error from starting Triton's driver or compiling, as those have no common type."""
    try:
        yield
    except Exception as error:
        raise BuildError(
            f"Triton could not build its kernels: {error}\nBeside a GPU that it supports, it needs a C compiler and "
            "Python's headers (`apt install gcc python3-dev`)."
        ) from error


def options_for(threads: int) -> dict[str, Any]:
    """How to compile for the current device: with no fused multiply-add, and no flushing of subnormals."""
    if INTERPRETED:
        return {}
    target = triton.runtime.driver.active.get_current_target()
    options = {"num_warps": threads // target.warp_size, "num_stages": 1, "enable_fp_fusion": False}
    return options | ({"enable_reflect_ftz": False, "maxnreg": None} if target.backend == "cuda" else {})


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` current, since Triton launches on the current device wherever the arguments lie."""
    return nullcontext() if INTERPRETED else torch.cuda.device(device.index)


def check_device(device: torch.device) -> None:
    if INTERPRETED and device.type != "cpu":
        raise RuntimeError("Triton's interpreter can't reach GPU tensors by address: unset TRITON_INTERPRET")
    if not INTERPRETED and device.type == "cpu":
        raise RuntimeError("for CPU tensors, TRITON_INTERPRET=1 must be set before Triton is imported")


def current_stream(device: int) -> int:
    stream: int = 0 if INTERPRETED else triton.runtime.driver.active.get_current_stream(device)
    return stream


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copies `values` to the device without waiting. The caller must not write to them afterwards.

    Each call has its own memory on both sides. torch reuses pinned memory only once the copy from it has finished, and
    under capture the device's side comes from the graph's pool, which lives as long as the graph.
    """
    host = torch.from_numpy(values)
    if device.type == "cpu":
        return host
    pinned = host.pin_memory()
    if is_capturing():
        _read_by_graphs.append(pinned)
    return pinned.to(device, non_blocking=True)


class Resident(Generic[Value]):
    """An upload that later steps use again, until its key or their stream changes. Kernels only read it."""

    _held: tuple[Hashable, Value] | None = None

    def get(self, stream: int | None, key: Hashable, make: Callable[[], Value]) -> Value:
        """`stream` is None under capture. A graph may outlive what is held here, and copies only when replayed."""
        if stream is None:
            return make()
        if self._held is None or self._held[0] != (stream, key):
            self._held = (stream, key), make()
        return self._held[1]


class Launch(NamedTuple):
    """One launch of one kernel. Every launch goes through `run`, so a recorder need wrap only that."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    scratch: Tensor  # Held only to keep it alive: the kernel finds it by address.
    round: int
    stream: int | None = None  # By default the current one.
    # What `load` gave for the same kernel and number of programs. It spares Triton's search for the compiled kernel.
    loaded: Callable[..., None] | None = None

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=(self.programs,), **self.options)

    def load(self) -> Callable[..., None]:
        """Compiles the kernel for the current device. The result takes the arguments, and a `stream`."""
        if INTERPRETED:
            return partial(_interpret, self.kernel[(self.programs,)])
        loaded: Callable[..., None] = (kernel := self.compile())[self.programs, 1, 1]
        return roomier.load() if kernel.n_spills and (roomier := self.with_all_registers()) else loaded

    def with_all_registers(self) -> "Launch | None":
        """The launch to try if NVIDIA's assembler has spilled registers so as to fit more programs on the device."""
        return None if self.options.get("maxnreg", True) else self._replace(options=self.options | {"maxnreg": 255})

    def run(self) -> None:
        (self.loaded or self.load())(*self.arguments, stream=self.stream)


def _interpret(kernel: Callable[..., None], *arguments: Any, stream: int | None) -> None:
    with _interpreter, np.errstate(all="ignore"):
        kernel(*arguments)

"""One launch of one kernel. Every launch goes through `Launch.run`, so a recorder need wrap only that."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from optdsl.runtime.backends.triton.device import INTERPRETED
from optdsl.runtime.model.errors import BuildError

# Lets one thread interpret at a time, since the interpreter keeps the running program in global variables.
_interpreter = threading.Lock()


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


def options_for(threads: int, is_crowded: bool = False) -> dict[str, Any]:
    """How to compile for the current device: with no fused multiply-add, and no flushing of subnormals.

    NVIDIA's assembler may spill a few registers to fit one more program on a multiprocessor. A kernel that `is_crowded`
    is told to take all it needs. Others are not, since they would then take more than they need.
    """
    if INTERPRETED:
        return {}
    target = triton.runtime.driver.active.get_current_target()
    options = {"num_warps": threads // target.warp_size, "num_stages": 1, "enable_fp_fusion": False}
    if target.backend == "cuda":
        options |= {"enable_reflect_ftz": False, **({"maxnreg": 255} if is_crowded else {})}
    return options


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


class Launch(NamedTuple):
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
        loaded: Callable[..., None] = self.compile()[self.programs, 1, 1]
        return loaded

    def run(self) -> None:
        (self.loaded or self.load())(*self.arguments, stream=self.stream)


def _interpret(kernel: Callable[..., None], *arguments: Any, stream: int | None) -> None:
    with _interpreter, np.errstate(all="ignore"):
        kernel(*arguments)

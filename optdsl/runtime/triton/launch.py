"""One launch of one kernel. Every launch goes through `Launch.run`, so a recorder need wrap only that."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
from torch import Tensor

from optdsl.runtime.triton.device import INTERPRETED

# The interpreter keeps the running program in global variables.
_interpreter = threading.Lock()


def options_for(threads: int) -> dict[str, Any]:
    """How to compile for the current device: with no fused multiply-add, and no flushing of subnormals."""
    if INTERPRETED:
        return {}
    target = triton.runtime.driver.active.get_current_target()
    options = {"num_warps": threads // target.warp_size, "num_stages": 1, "enable_fp_fusion": False}
    return options | {"enable_reflect_ftz": False} if target.backend == "cuda" else options


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    # The kernel finds it by address, so the launch has to keep it alive.
    scratch: Tensor
    round: int

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=(self.programs,), **self.options)

    def run(self) -> None:
        if INTERPRETED:
            with _interpreter, np.errstate(all="ignore"):
                self.kernel[(self.programs,)](*self.arguments)
        else:
            self.kernel[(self.programs,)](*self.arguments, **self.options)

"""A driver for Triton that launches on the emulator. All above it is real: the plan, the launcher and Triton's JIT."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from benchmarks.kernels import offline
from tests.support.ptx import allocations, machine
from tests.support.ptx.parsing import parse
from tests.support.ptx.registers import WARP

# What every supported GPU gives a program.
_SHARED_BYTES, _THREADS = 99 * 1024, 1024


@contextmanager
def emulating(target="sm_90", edit=lambda ptx: ptx):
    """Has the Triton back end run on the emulator, and gives its driver. `edit` may plant a fault in each kernel.

    The assembler is left out and a kernel's binary is its PTX, so Triton's cache must be one that no GPU uses.
    """
    allocations.note_older_objects()
    driver = _Driver(target, edit)
    with (
        offline.on_cpu_tensors(driver),
        mock.patch.object(CUDABackend, "make_cubin", lambda self, ptx, *rest: ptx.encode()),
    ):
        yield driver


class _Driver(offline.Driver):
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": _SHARED_BYTES},
        # A module, a function, its registers and spills, and the most threads that it may have.
        load_binary=lambda name, binary, shared, device: (name, binary, 0, 0, _THREADS),
        unload_module=lambda module: None,
    )

    def __init__(self, target, edit):
        super().__init__(target)
        self.launches = 0
        self._module_of = cache(lambda binary: parse(edit(binary.decode())))

    @staticmethod
    def launcher_cls(source, metadata):
        """Triton keeps the result with the compiled kernel, which outlives this driver."""

        def launch(x, y, z, stream, binary, packed_metadata, launch_metadata, on_enter, on_exit, *arguments):
            assert x > 0 and y == z == 1, f"the grid is {x, y, z}"
            assert len(arguments) == len(source.signature), f"{metadata.name} has the wrong number of arguments"
            triton.runtime.driver.active.launch(binary, metadata, x, arguments)

        return launch

    def launch(self, binary, metadata, programs, arguments):
        # The other arguments are compile-time constants. Triton adds two pointers to scratch memory that is not used.
        pointers = [each.data_ptr() for each in arguments if isinstance(each, torch.Tensor)] + [0, 0]
        module, width = self._module_of(binary), metadata.num_warps * WARP
        machine.launch(module, programs, width, metadata.shared, pointers, allocations.live_regions())
        self.launches += 1

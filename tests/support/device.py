"""The device that the tests of `conftest.PORTABLE` put their tensors on, and its back ends."""

import os

DEVICE = os.environ["OPTDSL_TEST_DEVICE"]
ON_GPU = DEVICE == "cuda"
# The device's own kernels, and all that run there.
NATIVE = "triton" if ON_GPU else "c"
KERNELS = ("triton",) if ON_GPU else ("c", "triton")
# The back ends made of torch operations, which have nothing to compile.
TORCH_BACKENDS = ("single", "foreach")
BACKENDS = (*TORCH_BACKENDS, *KERNELS)
# Triton's interpreter is slow, so what is not about kernels leaves it out.
QUICK_BACKENDS = (*TORCH_BACKENDS, NATIVE)

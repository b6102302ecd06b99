"""What the generated Triton kernels call on the device, and the back end that runs them.

On the device: `tiles`, `memory`, `rounding`, `reductions` and `ops`, on top of `device`.
On the host: `backend` and `launcher`, which use `tiling`, `scratch`, `grids` and `launch`.
Both sides share `layout`, and a generated module describes its kernels in the terms of `pipeline`.
"""

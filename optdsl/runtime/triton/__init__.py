"""What the generated Triton kernels call on the device, and the launcher that runs them.

On the device: `tiles`, `memory`, `rounding`, `reductions` and `ops`, on top of `device`.
On the host: `launcher`, which uses `plan`, `tiling`, `launch` and `upload`.
Both sides share `layout`, and a generated module describes its kernels in the terms of `pipeline`.
"""

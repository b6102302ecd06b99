"""Counts what the Triton kernels do, without a GPU. `python -m benchmarks.kernels --help` lists the tables."""

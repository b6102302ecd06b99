"""Builds and loads the C kernels. The headers here are the part of them that no spec changes."""

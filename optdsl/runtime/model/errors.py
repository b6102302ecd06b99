"""Errors that more than one part of the runtime raises."""


class BuildError(RuntimeError):
    """A back end's kernels can't be built on this machine."""


class StateError(ValueError, RuntimeError):
    """State that doesn't fit its parameter."""

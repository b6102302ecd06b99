"""Where `optdsl.runtime` still imports `check_interface` from."""

from optdsl.runtime.released.folders import check_interface

__all__ = ["check_interface"]

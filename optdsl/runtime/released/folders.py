"""Checks that a generated folder fits this runtime, before any of its code runs."""

from pathlib import Path

from optdsl.common.interface import INTERFACE


def check_interface(interface: int, file: str) -> None:
    """Has a folder from an earlier release compiled again, and refuses one from a later release."""
    if 1 <= interface < INTERFACE:
        from optdsl.loading import released  # The runtime needs the compiler for nothing else.

        released.redirect(file)
    elif interface != INTERFACE:
        folder = Path(file).parent
        raise ImportError(
            f"{folder} was generated for optdsl's runtime interface {interface}, and this optdsl has interface "
            f"{INTERFACE}. Rebuild it: optdsl build {folder / 'spec' / folder.name}.opt -o {folder.parent}"
        )

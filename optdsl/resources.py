"""Finds the grammar, the templates and the bundled specs, in an installed package or a checkout."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parent


def folder(name: Literal["grammars", "specs", "templates"]) -> Path:
    """A wheel holds these folders inside the package; a checkout holds them beside it."""
    installed = _PACKAGE / name
    return installed if installed.is_dir() else _PACKAGE.parent / name

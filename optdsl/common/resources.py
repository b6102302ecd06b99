"""Finds the grammar, the templates and the bundled specs, in an installed package or a checkout."""

from importlib.resources import files
from pathlib import Path
from typing import Literal


def folder(name: Literal["grammars", "specs", "templates"]) -> Path:
    """A wheel holds these folders inside the package; a checkout holds them beside it."""
    package = Path(str(files("optdsl")))
    return package / name if (package / name).is_dir() else package.parent / name

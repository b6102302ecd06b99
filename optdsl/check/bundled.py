"""Knows which bundled spec defines a name, so that an error can give the import that is missing."""

import re
from functools import cache

from optdsl.common import resources


def import_of(name: str) -> str | None:
    """The line that imports a bundled optimizer, part or function."""
    module = _modules().get(name)
    return module and f"from {module} import {name}"


@cache
def _modules() -> dict[str, str]:
    """An optimizer's own helper functions are left out. The files are not parsed, which would take seconds."""
    modules: dict[str, str] = {}
    for path in sorted(resources.folder("specs").glob("*.opt")):
        text = path.read_text(encoding="utf-8")
        names = re.findall(r"^optimizer (\w+)", text, re.MULTILINE) or re.findall(r"^def (\w+)", text, re.MULTILINE)
        modules |= dict.fromkeys(names, path.stem)
    return modules

"""A wheel that carries compiled kernels is for one platform. `make wheel` compiles them; a plain build has none."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_LIBRARIES = "generated/optdsl_generated/**/prebuilt/*/*.so"


class KernelsHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "standard" and any(Path(self.root).glob(_LIBRARIES)):
            build_data["artifacts"].append(_LIBRARIES)
            # They are plain C, and so suit every version of Python.
            build_data |= {"pure_python": False, "tag": "py3-none-linux_x86_64"}

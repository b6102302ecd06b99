"""Finds the objects of libraries that leave no way from a parameter or an optimizer back to themselves."""

import gc
from typing import Any


def instances_of(cls: type) -> list[Any]:
    """It goes over all objects, so callers keep the result. `isinstance` would wake lazy modules and proxies."""
    return [each for each in gc.get_objects() if issubclass(type(each), cls)]

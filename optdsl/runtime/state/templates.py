"""What stands for a key that a new optimizer does not ask a distributed checkpoint for."""

import sys
import traceback
from typing import Any

_TORCH_LOADERS = {
    ("torch.distributed.checkpoint.state_dict", name) for name in ("set_state_dict", "set_optimizer_state_dict")
}


def placeholder() -> Any:
    """torch makes the same calls for two purposes, which no one value serves.

    To read files, it needs every leaf to be in them and, if flattened, every key to be here: an empty dict does.
    To spread a full state dict that it already has, it needs a leaf here for each of that one's.
    """
    callers = (
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return {} if _TORCH_LOADERS.isdisjoint(callers) else ...


def is_left_out(value: Any) -> bool:
    return value is ... or (isinstance(value, dict) and not value)

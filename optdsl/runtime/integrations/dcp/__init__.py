"""The adapter for `torch.distributed.checkpoint`.

torch takes the live optimizer's keys for those of the checkpoint: it fails on one that the checkpoint lacks, and drops
the checkpoint's others in silence. It has no hook for this, so the adapter wraps three of its functions, and
`load_state_dict` then gets the checkpoint as it was saved. The wrappers leave other libraries' optimizers alone.
"""

import importlib
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch.distributed as dist


@cache
def install() -> None:
    if not dist.is_available():
        return
    from optdsl.runtime.integrations.dcp import reading, restoring  # These need torch.distributed.

    planner = importlib.import_module("torch.distributed.checkpoint.default_planner").DefaultLoadPlanner
    state_dicts = importlib.import_module("torch.distributed.checkpoint.state_dict")
    _wrap(planner, "set_up_planner", reading.set_up_planner)
    _wrap(state_dicts, "_init_optim_state", restoring.allocate_state)
    _wrap(state_dicts, "_load_optim_state_dict", restoring.load_state)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes torch's function, and then its arguments. A function that torch has dropped is skipped."""
    if original := getattr(owner, name, None):
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

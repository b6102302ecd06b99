"""All that optdsl knows of the libraries that take an optimizer's parameters over. None of them is imported."""

from typing import Any

import torch.distributed as dist

from optdsl.runtime.integrations.adapters.former import deepspeed
from optdsl.runtime.integrations.adapters.former.base import Adapter
from optdsl.runtime.integrations.adapters.former.fsdp import FSDP1, FSDP2
from optdsl.runtime.integrations.adapters.former.zero_redundancy import ZeroRedundancy

_PLAIN = Adapter()


class Choice:
    """Chooses an optimizer's adapter. A library may take over at any time from construction to the first step."""

    def __init__(self) -> None:
        self._chosen = ZeroRedundancy.constructing()

    def adapter(self, optimizer: Any, is_final: bool) -> Adapter:
        if self._chosen is None and dist.is_available() and dist.is_initialized():
            params = [param for group in optimizer.param_groups for param in group["params"]]
            found = (find(optimizer, params) for find in (deepspeed.find, FSDP1.find, FSDP2.find))
            self._chosen = next(filter(None, found), _PLAIN if is_final else None)
        adapter = self._chosen or _PLAIN
        optimizer._optdsl.partition = adapter.partition
        return adapter

"""Remembers among which ranks each parameter's state is sharded.

The setting alone can't tell that. While state exists, the setting may change, and a process group may come or go.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optdsl.runtime.distributed.attendance import has_ranks
from optdsl.runtime.model import memory
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import setting_of
from optdsl.runtime.placements.rows import is_worth_cutting


class Sharding:
    """One optimizer's record, by the parameters' ids. An entry is made on first use, and only a call changes it."""

    def __init__(self, rule: Rule, process_group: Any) -> None:
        self._rule, self._process_group = rule, process_group
        self.among: dict[int, Any] = {}  # A process group, or None.
        self.exempt: set[int] = set()  # The parameters that a call has found unfit for sharding.
        self.is_off = False  # Whether another library has divided the parameters among the ranks already.
        self.is_in_use = False  # Whether calls have to consult the record, even with the setting off.
        self.version: Hashable = object()  # Another object whenever parameters may have to be placed anew.

    def fresh(self) -> Sharding:
        """The record for state that is about to be loaded."""
        other = Sharding(self._rule, self._process_group)
        other.exempt, other.is_off = self.exempt.copy(), self.is_off
        return other

    def copy(self) -> Sharding:
        """An equal record, which a call may change without affecting this one."""
        other = copy.copy(self)
        other.among, other.exempt = self.among.copy(), self.exempt.copy()
        return other

    @staticmethod
    def joined(parts: Sequence[Sharding]) -> Sharding:
        """The records of several optimizers as one, for a measure that serves them all."""
        whole = parts[0].fresh()
        whole.is_off, whole.version = True, tuple(each.version for each in parts)
        for each in parts:
            whole.among |= each.among
        return whole

    def update(self, among: dict[int, Any]) -> None:
        """Replaces the record with this one, for all of the optimizer's parameters, whose state must fit it by now."""
        if any(self.among.get(key) is not ranks for key, ranks in among.items()):
            self.version = object()
        self.among, self.exempt = among, self.exempt & among.keys()
        self.is_in_use = bool(self.exempt) or any(each is not None for each in among.values())

    def ranks(self) -> Any:
        """The process group that the setting now stands for, or None if the setting does nothing."""
        if self.is_off or not has_ranks():
            return None
        ranks = dist.group.WORLD if self._process_group is None else self._process_group
        return ranks if ranks is not None and ranks.size() > 1 and _exists(ranks) else None

    def wanted(self, param: Tensor, group: Group) -> Any:
        """The process group that a parameter's state should now be sharded among, or None."""
        if not setting_of(self._rule, group, "shard_state") or id(param) in self.exempt:
            return None
        return self.ranks() if memory.is_plain(param) and param.layout == torch.strided else None

    def ranks_of(self, param: Tensor, group: Group) -> Any:
        """The process group that a parameter's state is sharded among, or None."""
        if id(param) not in self.among:
            self.among[id(param)] = self.wanted(param, group)
        if (ranks := self.among[id(param)]) is not None:
            self.is_in_use = True
            if not _exists(ranks) and is_worth_cutting(param, ranks.size()):
                raise _destroyed()
        return ranks


def require_to_exist(process_group: Any) -> None:
    """Refuses to reach for state that lies with other ranks, once their process group is gone."""
    if process_group is not None and not _exists(process_group):
        raise _destroyed()


def _destroyed() -> RuntimeError:
    return RuntimeError(
        "this optimizer's state is sharded among a process group that has been destroyed, so this rank has only a "
        "part of it. Save, or call consolidate_state_dict(), before destroying the group. To go on, load a checkpoint"
    )


def _exists(process_group: Any) -> bool:
    try:
        return bool(dist.get_backend(process_group))
    except ValueError:
        return False

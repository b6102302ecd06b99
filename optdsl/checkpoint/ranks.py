"""Takes all ranks through a save or a load together, so that an error on one is raised on all."""

import pickle
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self, TypeVar

import torch.distributed as dist

from optdsl.runtime.distributed.attendance import require_every_rank
from optdsl.runtime.steps.consolidation import rank_and_size

Value = TypeVar("Value")


class Ranks:
    """A `with` block in which the ranks meet at times, and at its end.

    A rank that fails leaves the block, and so brings its error to the others' next meeting. They must therefore meet
    before any other collective.
    """

    def __init__(self, process_group: Any, call: str) -> None:
        self.group, self._call, self._is_over = process_group, call, False
        self.rank, self.size = rank_and_size(process_group)
        if self.rank < 0:
            raise ValueError(f"only the ranks of process_group may call {call}")

    def __enter__(self) -> Self:
        if self.size > 1:
            reason = "each has its own part of the run"
            require_every_rank([self.group or dist.group.WORLD], self._call, reason, is_patient=True)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.meet()
        elif not self._is_over:
            with suppress(RuntimeError):  # The error may be that a rank has died.
                self._exchange(None, _portable(error))

    def meet(self, value: Any = None) -> list[Any]:
        """Waits for all ranks, and returns the value of each. If one has failed, this raises its error."""
        self._is_over = True
        values, errors = zip(*self._exchange(value, None), strict=True)
        for rank, error in enumerate(errors):
            if error is not None:
                error.add_note(f"This happened on rank {rank}, in {self._call}.")
                raise error
        self._is_over = False
        return list(values)

    def union(self, items: Iterable[Value]) -> set[Value]:
        """Meets the other ranks, and returns the items that any of them has."""
        return set[Value]().union(*self.meet(list(items)))

    def _exchange(self, value: Any, error: BaseException | None) -> list[Any]:
        gathered = [(value, error)] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, (value, error), group=self.group)
        return gathered


def _portable(error: BaseException) -> BaseException:
    """A copy of an error that can be sent to other ranks."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy

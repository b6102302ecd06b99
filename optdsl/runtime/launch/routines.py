"""Runs a rule that calls matrix routines, on any back end.

Parameters of one shape go through it together, a bounded chunk at a time. For each call, the back end's own code
writes their matrices to a stack, and the routine replaces the stack with its result. Then the back end updates.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.launch.work import Batch, Launcher, Work
from optdsl.runtime.rule import Cut, GroupValues, Part, State, Variant

# The most elements in a stack, unless one parameter alone has more.
CPU_STACK_ELEMENTS = 1 << 22
GPU_STACK_ELEMENTS = 1 << 25

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Chunk:
    members: list[int]
    shape: Shape
    strides: Shape | None
    before: dict[Cut, Launcher]
    last: Launcher

    @property
    def size(self) -> int:
        return len(self.members) * math.prod(self.shape)

    def stack_in(self, buffer: Tensor) -> Tensor:
        count = len(self.members)
        if self.strides is None:
            return buffer[: self.size].view(count, *self.shape)
        return buffer.as_strided((count, *self.shape), (math.prod(self.shape), *self.strides))


class RoutineLauncher(Launcher):
    """Wraps the launchers of the back end `inner`.

    A kernel needs each matrix to lie like its parameter, whose `strides` it is given. With `one_by_one`, as
    parameters that share memory need, each is updated before the next is read.
    """

    def __init__(self, work: Work, inner: type[Launcher], strides: Sequence[Shape | None], one_by_one: bool) -> None:
        super().__init__(work)
        self.can_skip = inner.can_skip
        flags = dict(zip(work.variant.flags, work.flags, strict=True))
        self._cuts = work.variant.cuts_under(work.flags)
        for cut in self._cuts:
            if unread := [name for name in cut.arguments if flags.get(name, False) is None]:
                raise RuntimeError(
                    f"{work.rule.name}: the condition '{unread[0]}' of {cut.routine} depends on a tensor option, "
                    "so with capturable=True that option must be a number"
                )
        self._direct = None if self._cuts else inner(replace(work, variant=variant_of(work.variant)))
        self._chunks = [
            self._chunk(inner, members, strides[members[0]])
            for members in (self._alike(strides, one_by_one) if self._cuts else ())
        ]

    def _alike(self, strides: Sequence[Shape | None], one_by_one: bool) -> Iterator[list[int]]:
        limit = CPU_STACK_ELEMENTS if self.work.device.type == "cpu" else GPU_STACK_ELEMENTS
        kinds: dict[object, list[int]] = defaultdict(list)
        for member, order in enumerate(strides):
            split = self.work.shards[member].cuts if self.work.shards else ()
            kinds[member if one_by_one else (self.work.whole(member), split, order)].append(member)
        for members in kinds.values():
            count = max(1, limit // math.prod(self.work.whole(members[0])))
            yield from (members[start : start + count] for start in range(0, len(members), count))

    def _chunk(self, inner: type[Launcher], members: list[int], strides: Shape | None) -> _Chunk:
        variant, shape = self.work.variant, self.work.shapes[members[0]]
        work = replace(
            self.work,
            shapes=(shape,) * len(members),
            streams=tuple(_pick(self.work.streams, members)),
            shards=self.work.shards and tuple(_pick(self.work.shards, members)),
        )
        before = {
            cut: inner(replace(work, variant=variant_of(variant, cut.before), stochastic=False)) for cut in self._cuts
        }
        return _Chunk(members, shape, strides, before, inner(replace(work, variant=variant_of(variant))))

    def bind(self, batch: Batch) -> Callable[[], None]:
        work = self.work
        if self._direct:
            return self._direct.bind(without_matrices(batch, work.variant))
        size = max(chunk.size for chunk in self._chunks)
        # Autograd refuses to write to a view that was made while it was off.
        with torch.set_grad_enabled(work.differentiable):
            buffers = {cut: torch.empty(size, dtype=work.precision.work, device=work.device) for cut in self._cuts}
            actions = [action for chunk in self._chunks for action in self._actions(chunk, batch, buffers)]

        def update() -> None:
            for action in actions:
                action()

        return update

    def run(self, batch: Batch) -> None:
        self.bind(batch)()

    def _actions(self, chunk: _Chunk, batch: Batch, buffers: dict[Cut, Tensor]) -> Iterator[Callable[[], object]]:
        stacks = {cut: chunk.stack_in(buffer) for cut, buffer in buffers.items()}
        slots = [slot and _pick(slot, chunk.members) for slot in batch.slots]
        for cut in self.work.variant.cuts:
            slots.append([stacks[cut][at] for at in range(len(chunk.members))] if cut in stacks else None)
        batch = replace(batch, steps=_pick(batch.steps, chunk.members), slots=slots)
        # Every part advances the steps that it is given, and only the last may advance the real ones.
        spare = replace(batch, steps=[torch.empty_like(step) for step in batch.steps])
        for cut, stack in stacks.items():
            yield partial(_copy_steps, spare.steps, batch.steps)
            yield chunk.before[cut].bind(spare)
            yield partial(self._apply, cut, stack, batch.values, chunk.members)
        yield chunk.last.bind(batch)

    def _apply(self, cut: Cut, stack: Tensor, values: GroupValues, members: list[int]) -> None:
        """The one place where a routine runs. It gets a copy, which it or autograd may hold on to."""
        routine = getattr(self.work.rule.module("routines"), cut.routine)
        matrices = stack.clone(memory_format=torch.contiguous_format).view(-1, *stack.shape[-2:])
        with _without_autocast(stack.device):
            result = routine(matrices, *(getattr(values, name) for name in cut.arguments))
        stack.copy_(result.unflatten(0, stack.shape[:-2]))


def variant_of(variant: Variant, part: Part | None = None) -> Variant:
    """A part as its back end sees it: a variant with one more full-size slot for each cut. By default the last."""
    states = [replace(state, is_read=True) for state in variant.states] if part else list(variant.states)
    states += [State(cut.slot, "element") for cut in variant.cuts]
    part = part or variant.last
    assert part is not None
    return replace(variant, states=tuple(states), **vars(part))


def without_matrices(batch: Batch, variant: Variant) -> Batch:
    """The batch of the last part, when the options avoid every call."""
    return replace(batch, slots=[*batch.slots, *[None] * len(variant.cuts)])


def _pick(items: Sequence[Any], members: list[int]) -> list[Any]:
    return [items[member] for member in members]


def _copy_steps(spares: list[Tensor], steps: list[Tensor]) -> None:
    with torch.no_grad():
        torch._foreach_copy_(spares, steps)


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()

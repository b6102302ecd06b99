"""Finds the accesses of a launch whose outcome depends on the order in which threads run.

Only barriers order accesses: nothing does between programs, `bar.sync` does within a program, and `bar.warp.sync`
within a warp. So a race is found whichever order the emulator happened to take. Threads may store the same value in one
place, as the spare lanes of a tile do.
"""

from typing import NamedTuple

import numpy as np

from tests.support.ptx.errors import Race
from tests.support.ptx.registers import WARP, unsigned


class Clock:
    """Counts the barriers that each thread has passed. Threads are numbered through all programs."""

    def __init__(self, programs, width):
        self.programs, self.width = programs, width
        self.barriers, self.warp_barriers = np.zeros((2, programs * width), np.int64)

    def name_of(self, thread):
        return f"thread {thread % self.width} of program {thread // self.width}"


class _Accesses(NamedTuple):
    """Arrays with an entry for each word that a thread has loaded or stored."""

    place: np.ndarray
    value: np.ndarray
    thread: np.ndarray
    barriers: np.ndarray
    warp_barriers: np.ndarray
    is_store: np.ndarray
    entry: np.ndarray  # In the log.

    def take(self, index):
        return _Accesses(*(each[index] for each in self))


class _Entry(NamedTuple):
    """One instruction's accesses, with a row for each thread."""

    instruction: object
    is_store: bool
    places: np.ndarray
    values: np.ndarray
    when: tuple  # The threads, and their two counts of barriers.


class Log:
    """The accesses of one launch to one memory."""

    def __init__(self, clock):
        self.clock, self._entries = clock, []

    def add(self, instruction, threads, places, values, is_store):
        when = threads, self.clock.barriers[threads], self.clock.warp_barriers[threads]
        self._entries.append(_Entry(instruction, is_store, places, np.ascontiguousarray(values), when))

    def check(self):
        if not any(entry.is_store for entry in self._entries):
            return
        accesses = self._accesses()
        # This leaves few, since most words are only loaded, or belong to one thread.
        each = accesses.take(_in_conflict(accesses, accesses.thread, [accesses.place]))
        program, warp = each.thread // self.clock.width, each.thread // WARP
        for party, span, remark in (
            (program, [each.place], "in different programs"),
            (warp, [each.place, program, each.barriers], "with no barrier between them"),
            (each.thread, [each.place, warp, each.barriers, each.warp_barriers], "with no barrier between them"),
        ):
            if (found := _in_conflict(each, party, span)).size:
                together = np.flatnonzero(np.logical_and.reduce([key == key[found[0]] for key in span]))
                raise Race(f"{self._describe(each.take(together), party[together])} the same address, {remark}")

    def _accesses(self):
        """All accesses in words of the narrowest size, but for the loads that are far from every store."""
        stored = np.unique(np.concatenate([entry.places // 32 for entry in self._entries if entry.is_store]))
        kept = [
            (number, entry, near)
            for number, entry in enumerate(self._entries)
            if (near := stored[np.searchsorted(stored, entry.places // 32) % len(stored)] == entry.places // 32).any()
        ]
        size, parts = min(8, *(entry.values[0].nbytes for _, entry, _ in kept)), []
        for number, entry, near in kept:
            words = entry.values[near].view(unsigned(size))
            places = entry.places[near, None] + size * np.arange(words.shape[1])
            when = (each[near].repeat(words.shape[1]) for each in entry.when)
            constants = (np.full(words.size, each) for each in (entry.is_store, number))
            parts.append((places.ravel(), words.ravel(), *when, *constants))
        return _Accesses(*map(np.concatenate, zip(*parts, strict=True)))

    def _describe(self, accesses, party):
        """Names two of `accesses` that conflict."""
        pairs = (
            (store, others[0])
            for store in np.flatnonzero(accesses.is_store)
            for differs in [~accesses.is_store | (accesses.value != accesses.value[store])]
            if (others := np.flatnonzero((party != party[store]) & differs)).size
        )
        first, second = (
            f"{self.clock.name_of(accesses.thread[at])} in {self._entries[accesses.entry[at]].instruction}"
            for at in next(pairs)
        )
        return f"{first} and {second} use"


def _in_conflict(accesses, party, span):
    """The indices of the accesses that race, if those that agree in every key of `span` are in no order.

    Such a set races if it has more than one `party`, a store, and either a load or a store of another value.
    """
    if not len(party):
        return np.arange(0)
    order = np.lexsort(span)
    starts = np.flatnonzero(np.append(True, np.logical_or.reduce([np.diff(key[order]) != 0 for key in span])))

    def varies(values):
        return np.minimum.reduceat(values[order], starts) != np.maximum.reduceat(values[order], starts)

    has_store = np.logical_or.reduceat(accesses.is_store[order], starts)
    races = varies(party) & has_store & (varies(accesses.is_store) | varies(accesses.value))
    return order[races.repeat(np.diff(starts, append=len(order)))]

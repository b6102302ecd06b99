"""Runs one launch. All the threads that are at the same instruction run it together, whatever their programs."""

import numpy as np

from tests.support.ptx import arithmetic
from tests.support.ptx.errors import Divergence, Fault, Unsupported
from tests.support.ptx.memory import Global, Shared
from tests.support.ptx.races import Clock, Log
from tests.support.ptx.registers import WARP, Registers
from tests.support.ptx.transfers import TRANSFERS

# Each instruction that the machine knows beside `bra` and `ret`, with its modifiers.
_KNOWN = {"call": {"uni"}, "bar": {"sync", "warp"}}
_KNOWN |= {name: each.modifiers for name, each in (arithmetic.OPERATIONS | TRANSFERS).items()}


def launch(module, programs, width, shared_bytes, arguments, regions):
    """Runs `programs` programs of `width` threads. They may use `regions` of memory: pairs of a start and an end."""
    try:
        with np.errstate(all="ignore"):
            _Machine(module, Clock(programs, width), shared_bytes, regions).run(arguments)
    except (Fault, Unsupported) as error:
        error.add_note(f"in the kernel {module.kernel.name}")
        raise


class _Machine:
    def __init__(self, module, clock, shared_bytes, regions):
        self._module, self._clock = module, clock
        self._memories = {"global": Global(regions, Log(clock)), "shared": Shared(shared_bytes, Log(clock))}
        self._threads = np.arange(clock.programs * clock.width)
        numbers = self._threads.astype(np.uint64)
        self._special = {"%tid.x": numbers % clock.width, "%ctaid.x": numbers // clock.width, "%laneid": numbers % WARP}
        self._special["global_smem"] = np.zeros_like(numbers)  # Triton's name for the start of shared memory.

    def run(self, arguments):
        words = [np.full(len(self._threads), each, np.uint64) for each in arguments]
        self._call(self._module.kernel, self._threads, words)
        for memory in self._memories.values():
            memory.log.check()

    def _call(self, function, threads, arguments):
        """Runs `threads` until all have returned, and gives their registers."""
        parameters = dict(zip(function.parameters, arguments, strict=True))
        results = {name: np.zeros(len(self._threads), np.uint64) for name in function.results}
        registers = Registers(function, len(self._threads), self._special | parameters | results)
        waiting = {0: threads}  # The threads at each instruction, in order.
        while waiting:
            at, threads = self._take_next(function, waiting)
            instruction, taken = function.instructions[at], threads
            registers.select(threads)
            if instruction.guard:
                holds = registers.read(instruction.guard, "pred") != instruction.is_negated
                taken = threads[holds]
            if instruction.name in ("bra", "ret"):
                threads = threads[~holds] if instruction.guard else threads[:0]
            if instruction.name == "bra":
                _join(waiting, function.labels[instruction.operands[0]], taken)
            elif instruction.name != "ret" and taken.size:
                registers.select(taken)
                self._execute(instruction, registers)
            _join(waiting, at + 1, threads)
        return registers

    def _take_next(self, function, waiting):
        """Removes from `waiting` the earliest threads that can go on, so that those that have branched meet again."""
        for at in sorted(waiting):
            threads = waiting[at]
            if (size := self._team_size(function.instructions[at])) == 1:
                return at, waiting.pop(at)
            if (is_ready := _in_whole_teams(threads, size)).any():
                del waiting[at]
                _join(waiting, at, threads[~is_ready])
                return at, threads[is_ready]
        at = min(waiting)
        raise Divergence(self._stranded(function.instructions[at], waiting[at][0]))

    def _team_size(self, instruction):
        """How many threads have to reach an instruction before any of them runs it."""
        if "sync" not in instruction.modifiers:
            return 1
        return self._clock.width if instruction.name == "bar" and "warp" not in instruction.modifiers else WARP

    def _stranded(self, instruction, thread):
        return f"{self._clock.name_of(thread)} waits at {instruction} for threads that never come"

    def _execute(self, instruction, registers):
        threads, size = registers.threads, self._team_size(instruction)
        if instruction.guard and size > 1 and not (is_ready := _in_whole_teams(threads, size)).all():
            raise Divergence(self._stranded(instruction, threads[~is_ready][0]))
        try:
            self._dispatch(instruction, registers)
        except Unsupported as error:
            error.add_note(f"in {instruction}. To add it, see tests/support/ptx/__init__.py")
            raise

    def _dispatch(self, instruction, registers):
        if instruction.name not in _KNOWN:
            raise Unsupported(f"the instruction {instruction.name}")
        if unknown := instruction.modifiers - _KNOWN[instruction.name]:
            raise Unsupported(f"the modifier .{min(unknown)}")
        if instruction.name == "bar":
            self._pass_barrier(instruction, registers.threads)
        elif instruction.name == "call":
            self._call_from(instruction, registers)
        elif instruction.name in TRANSFERS:
            TRANSFERS[instruction.name].function(instruction, registers, self._memories)
        else:
            arithmetic.compute(instruction, registers)

    def _pass_barrier(self, instruction, threads):
        is_of_warp = "warp" in instruction.modifiers
        if instruction.operands != ((2**64 - 1,) if is_of_warp else (0,)):
            raise Unsupported("a barrier for some threads only")
        (self._clock.warp_barriers if is_of_warp else self._clock.barriers)[threads] += 1

    def _call_from(self, instruction, registers):
        targets, name, sources = instruction.operands
        function = self._module.functions[name]
        callee = self._call(function, registers.threads, list(map(registers.named, sources)))
        callee.select(registers.threads)
        registers.write(targets, callee.read(function.results, "b64"))


def _in_whole_teams(threads, size):
    return np.bincount(threads // size)[threads // size] == size


def _join(waiting, at, threads):
    if threads.size:
        waiting[at] = np.union1d(waiting[at], threads) if at in waiting else threads

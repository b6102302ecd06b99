"""Prints a loop over elements, rows, columns or matrices: a flat vector loop inside a walk over a job's tiles."""

from __future__ import annotations

from collections.abc import Mapping

from optdsl.backends import flow
from optdsl.backends.c.loops import LoopPrinter, condition
from optdsl.backends.unit import Unit
from optdsl.common.interface import FIRST_NOISE
from optdsl.ir import Given, Guard, Level, Store, Var
from optdsl.schedule import Fetch, Keep, Loop, Reduction


def format_name(slot: str) -> str:
    """The macro for the format of a slot, given the name of its number."""
    return slot.replace("SLOT", "FORMAT", 1)


class SweepPrinter(LoopPrinter):
    """Printing the body gathers what must run before and after it, for each job and for each tile."""

    number_type = "real"

    def __init__(self, unit: Unit, loop: Loop, slots: Mapping[str, str], buffers: Mapping[Var, str]) -> None:
        super().__init__(unit, loop, slots, buffers)
        self._before_job: list[str] = []
        self._before_tile: list[str] = []
        self._after_tile: list[str] = []
        self._after_job: list[str] = []
        self._sums: list[str] = []
        self._prefetches: list[str] = []
        self._slot_pointers: dict[str, str] = {}
        self._words: dict[int, str] = {}
        self._reads_index = False
        self._rounds = any(self._format(store.slot) for store in loop.stores)
        self._fetches: dict[Var, Fetch] = {fetch.var: fetch for fetch in loop.fetches}

    def print(self) -> list[str]:
        body = [*self._rounding_word(), *self.body()]
        position = f"const int64_t position = position_of(frame, {self.loop.level.name}, tile);"
        index = "const uint32_t first_index = index_tile(indices, frame, position, tile.size);"
        tile = [
            *([position] if self._slot_pointers or self._reads_index else []),
            *([index] if self._reads_index else []),
            *self._before_tile,
            *self._over_tile(body),
            *self._after_tile,
        ]
        return [
            f"const Job *job = (Job[]){{job_at(frame, {self.loop.level.name}, job_number)}};",
            *self.scalar_fetches(),
            *(["_Alignas(64) uint32_t indices[STRIDED_ROOM];"] if self._reads_index else []),
            *self._before_job,
            "for (Tile tile = first_tile(job); tile.size; tile = next_tile(job, tile)) {",
            *flow.indented(tile),
            "}",
            *self._after_job,
        ]

    def _over_tile(self, body: list[str]) -> list[str]:
        pragma = "#pragma omp simd" + (f" reduction(+ : {', '.join(self._sums)})" if self._sums else "")
        pragma += " linear(keyed : GOLDEN)" * self._rounds
        # A loop that only streams is fastest with the processor's own prefetcher.
        shared = (each.var for each in self.loop.body if isinstance(each, Fetch | Reduction))
        if not self._prefetches or all(var.level.is_scalar for var in shared):
            return [pragma, "for (int i = 0; i < tile.size; i++) {", *flow.indented(body), "}"]
        stretch = [*self._prefetches, pragma, "for (int i = from; i < to; i++) {", *flow.indented(body), "}"]
        stretches = "for (int from = 0, to; from < (to = end_of_stretch(tile, from)); from = to) {"
        return [stretches, *flow.indented(stretch), "}"]

    def _is_along_rows(self, level: Level) -> bool:
        """Whether a value of `level` is one for each row of this loop. See `shape_at` in tiles.h."""
        return level is (Level.ROW if self.loop.level is Level.ELEMENT else Level.MATRIX)

    def _when(self, guard: Guard, line: str) -> str:
        return f"if ({condition(self.unit, [guard])}) {line}" if guard else line

    def _room(self, name: str) -> str:
        room = self.namespace.fresh(name)
        self._before_job.append(f"_Alignas(64) real {room}[ROOM];")
        return room

    def _pointer(self, name: str, kind: str, value: str) -> str:
        pointer = self.namespace.fresh(f"{name}_at")
        self._before_tile.append(f"{kind} *{pointer} = {value};")
        return pointer

    def _format(self, slot: str) -> str | None:
        """How a slot is stored, unless that is as `real`."""
        return format_name(self.slots[slot]) if self.unit.slots[slot] is Level.ELEMENT else None

    def _slot(self, slot: str) -> str:
        if slot in self._slot_pointers:
            return self._slot_pointers[slot]
        is_stored, number = any(each.slot == slot and not each.only_if for each in self.loop.stores), self.slots[slot]
        kind, address = "real", f"SLOT_AT(real, {number}, position)"
        if stored := self._format(slot):
            kind, room = f"STORED({stored})", self.namespace.fresh(f"{slot}_room")
            arguments = f"{room}, sizeof *{room}, frame, {number}, position, tile.size"
            address = f"open_tile({arguments})"
            self._before_job.append(f"_Alignas(64) {kind} {room}[STRIDED_ROOM];")
            self._after_tile += [f"close_tile({arguments}, words);"] if is_stored else []
        self._slot_pointers[slot] = self._pointer(slot, kind if is_stored else f"const {kind}", address)
        self._prefetches.append(f"prefetch(frame, {number}, sizeof({kind}), position + from);")
        return self._slot_pointers[slot]

    def _destination(self, store: Store) -> str:
        """A store that is not needed goes to the stack, so the loop has no branch."""
        if store.only_if is None:
            return self._slot(store.slot)
        test, room = self.names[store.only_if], self.namespace.fresh(f"new_{store.slot}_room")
        kind = f"STORED({self._format(store.slot)})"
        arguments = f"{room}, sizeof *{room}, frame, {self.slots[store.slot]}, position, tile.size"
        self._before_job.append(f"_Alignas(64) {kind} {room}[ROOM];")
        self._after_tile.append(f"if ({test}) close_tile({arguments}, words);")
        return self._pointer(f"new_{store.slot}", kind, f"{test} ? open_tile({arguments}) : {room}")

    def load(self, slot: str) -> str:
        if source := self.unit.sources.get(slot):
            word = self._word(FIRST_NOISE + source.number) if source.kind == "uniform" else self._index()
            return f"from_{source.kind}({word})"
        return self._load(stored, self._slot(slot)) if (stored := self._format(slot)) else f"{self._slot(slot)}[i]"

    def _load(self, stored: str, pointer: str) -> str:
        return f"LOAD({stored}, {pointer}[i])"

    def _store(self, stored: str, pointer: str, value: str, noise: str) -> str:
        return f"{pointer}[i] = STORE({stored}, {value}, {noise});"

    def fetch_array(self, var: Var) -> str:
        name, buffer, guard = self.names[var], f"ARRAY({self.buffers[var]})", self._fetches[var].guard
        if var.level is self.loop.level:
            return self._pointer(name, "const real", f"{buffer} + tile.start") + "[i]"
        room = self._room(f"{name}_room")
        if var.level is Level.COLUMN:
            self._before_job.append(self._when(guard, f"spread_columns({room}, {buffer}, job);"))
            return self._pointer(name, "const real", f"columns_of({room}, {buffer}, job, tile)") + "[i]"
        along_rows = self._is_along_rows(var.level)
        spread = (
            f"spread_rows({room}, {buffer}, {self.loop.level.name}, tile)"
            if along_rows
            else f"spread_matrices({room}, {buffer}, job)"
        )
        pointer = self.namespace.fresh(f"{name}_at")
        value = f"{condition(self.unit, [guard])} ? {spread} : NULL" if guard else spread
        (self._before_tile if along_rows else self._before_job).append(f"const real *{pointer} = {value};")
        return f"{pointer}[WIDE ? 0 : i]" if var.level is Level.ROW else f"{pointer}[i]"

    def effect(self, statement: Keep | Reduction | Store) -> str:
        match statement:
            case Keep(var):
                kept = self._pointer(self.names[var], "real", f"ARRAY({self.buffers[var]}) + tile.start")
                return f"{kept}[i] = {self.names[var]};"
            case Store(slot, var) if stored := self._format(slot):
                noise = f"NOISE(word, {self.slots[slot]})"
                return self._store(stored, self._destination(statement), self.names[var], noise)
            case Store(slot, var):
                return f"{self._slot(slot)}[i] = {self.names[var]};"
            case Reduction():
                return self._reduce(statement)

    def _rounding_word(self) -> list[str]:
        """It comes before any store, because a parameter may stand in for its gradient."""
        if not self._rounds:
            return []
        key, grad, self._reads_index = self._key(int(not self.unit.advances)), self.load("grad"), True
        self._before_tile.append(f"uint32_t keyed = first_index * GOLDEN + {key};")
        self._before_job.append("_Alignas(64) uint32_t words[WORDS_ROOM];")
        return [
            f"const uint32_t word = rounding_word(STRIDED ? indices[i] * GOLDEN + {key} : keyed, {grad});",
            "keyed += GOLDEN;",
            "if (STOCHASTIC_CODES) words[i] = word;",
        ]

    def _word(self, number: int) -> str:
        if number not in self._words:
            self._words[number] = f"random_word({self._index()}, {self._key(number)})"
        return self._words[number]

    def _key(self, number: int) -> str:
        key, step = self.namespace.fresh("key"), self.leaf(Given("step"))
        self._before_job.append(f"const uint32_t {key} = random_key(frame->entry->stream, {number}, {step});")
        return key

    def _index(self) -> str:
        self._reads_index = True
        return "STRIDED ? indices[i] : first_index + i"

    def _reduce(self, reduction: Reduction) -> str:
        operator, buffer, term = reduction.operator.upper(), self.buffers[reduction.var], self.spell(reduction.operand)
        if reduction.var.level is Level.TENSOR and reduction.operator == "sum":
            total = self._sum(reduction)
            self._after_tile.append(
                self._when(reduction.guard, f"reduce_tensor(SUM, SCALARS({buffer}), job, {total});")
            )
            return f"{total} += {term};"
        room = self._room(f"{reduction.var.name}_terms")
        if reduction.var.level is Level.COLUMN:
            arguments = f"({operator}, {room}, ARRAY({buffer}), job);"
            self._before_job.append(self._when(reduction.guard, f"start_columns{arguments}"))
            self._after_job.append(self._when(reduction.guard, f"finish_columns{arguments}"))
            total = self._pointer(
                reduction.var.name, "real", f"columns_of({room}, band_of(ARRAY({buffer}), job), job, tile)"
            )
            return f"{total}[i] = combined({operator}, {total}[i], {term});"
        if reduction.var.level is Level.TENSOR:
            finish = f"reduce_tensor({operator}, SCALARS({buffer}), job, reduce_run({operator}, {room}, tile.size));"
        else:
            finish = f"reduce_rows({operator}, ARRAY({buffer}), {room}, job, tile);"
        gather = f"{room}[i] = {term};"
        if reduction.var.level is Level.ROW and reduction.operator == "sum":
            total = self._sum(reduction)
            finish = f"WIDE ? reduce_row(SUM, ARRAY({buffer}), {total}, job, tile) : {finish}"
            gather = f"if (WIDE) {total} += {term}; else {gather}"
        self._after_tile.append(self._when(reduction.guard, finish))
        return gather

    def _sum(self, reduction: Reduction) -> str:
        """A variable that sums over one tile."""
        total = self.namespace.fresh(reduction.var.name)
        self._sums.append(total)
        self._before_tile.append(f"real {total} = 0;")
        return total

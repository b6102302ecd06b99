"""Prints a loop over elements, rows, columns or matrices, in the frame that the runtime's sweeps.h defines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from optdsl.backends import flow
from optdsl.backends.c.loops import LoopPrinter, condition
from optdsl.backends.c.words import RESERVED
from optdsl.backends.names import Namespace
from optdsl.backends.unit import Unit
from optdsl.common.interface import FIRST_NOISE
from optdsl.ir import Assign, Given, Guard, Level, Load, Store, Var
from optdsl.schedule import Fetch, Keep, Loop, Reduction, Statement

_WIDTH = 110


def _is_read(statement: Statement) -> bool:
    return isinstance(statement, Fetch) or (isinstance(statement, Assign) and isinstance(statement.value, Load))


def _is_write(statement: Statement) -> bool:
    return isinstance(statement, Keep | Reduction | Store)


def _kind(unit: Unit, loop: Loop) -> str:
    """The loop's `Kind` in sweeps.h."""
    if any(not each.var.level.is_scalar for each in loop.body if isinstance(each, Fetch | Reduction)):
        return "SPREADING"
    has_only_elements = all(level is Level.ELEMENT or level.is_scalar for level in unit.slots.values())
    has_buffers = any(isinstance(statement, Keep | Reduction) for statement in loop.body)
    return "ELEMENTWISE" if loop.level is Level.ELEMENT and has_only_elements and not has_buffers else "STREAMING"


def _side_by_side(statements: Sequence[str]) -> list[str]:
    lines: list[str] = []
    for statement in statements:
        if lines and len(lines[-1]) + len(statement) < _WIDTH:
            lines[-1] += f" {statement}"
        else:
            lines.append(statement)
    return lines


class SweepPrinter(LoopPrinter):
    """Printing the body gathers what must run before and after it, for each job and for each tile."""

    number_type = "real"

    def __init__(self, unit: Unit, loop: Loop, slots: Mapping[str, str], buffers: Mapping[Var, str]) -> None:
        reads_first = tuple(sorted(loop.body, key=lambda statement: not _is_read(statement)))
        super().__init__(unit, replace(loop, body=reads_first), slots, buffers)
        self._before_job: list[str] = []
        self._opening: list[str] = []
        self._before_tile: list[str] = []
        self._after_tile: list[str] = []
        self._closing: list[str] = []
        self._after_job: list[str] = []
        self._sums: list[str] = []
        self._opened: set[str] = set()
        self._aliases = Namespace([*RESERVED, *slots.values()])
        self._words: dict[int, str] = {}
        self._fetches: dict[Var, Fetch] = {fetch.var: fetch for fetch in loop.fetches}

    def print(self) -> list[str]:
        body = [*self._noise(), *self.body()]
        clauses = f"reduction(+ : {', '.join(self._sums)})" if self._sums else ""
        tile = [
            *_side_by_side(self._opening),
            *self._before_tile,
            f"EACH_ELEMENT({clauses}) {{",
            *flow.indented(body),
            "}",
            *self._after_tile,
            *_side_by_side(self._closing),
        ]
        return [
            f"BEGIN_JOB({self.loop.level.name}, {_kind(self.unit, self.loop)});",
            *self.scalar_fetches(),
            *self._before_job,
            "EACH_TILE {",
            *flow.indented(tile),
            "}",
            *self._after_job,
        ]

    def paragraphs(self, statements: Sequence[Statement]) -> list[Sequence[Statement]]:
        """The loads, the arithmetic, and what is written after it."""
        start = len(list(takewhile(_is_read, statements)))
        end = len(statements) - len(list(takewhile(_is_write, reversed(statements))))
        return [statements[:start], statements[start:end], statements[end:]]

    def _is_along_rows(self, level: Level) -> bool:
        """Whether a value of `level` is one for each row of this loop. See `shape_at` in tiles.h."""
        return level is (Level.ROW if self.loop.level is Level.ELEMENT else Level.MATRIX)

    def _when(self, guard: Guard, line: str) -> str:
        return f"if ({condition(self.unit, [guard])}) {line}" if guard else line

    def _room(self, name: str) -> str:
        room = self.namespace.fresh(name)
        self._before_job.append(f"Reals {room};")
        return room

    def _pointer(self, name: str, kind: str, value: str) -> str:
        pointer = self.namespace.fresh(f"{name}_at")
        self._before_tile.append(f"{kind} *{pointer} = {value};")
        return pointer

    def _has_format(self, slot: str) -> bool:
        """Whether a slot is stored in a format of its own, and not as `real`."""
        return self.unit.slots[slot] is Level.ELEMENT

    def _open(self, slot: str) -> str:
        name = self.slots[slot]
        if slot not in self._opened:
            self._opened.add(slot)
            self._opening.append(f"OPEN({name});" if self._has_format(slot) else f"OPEN_REALS({name});")
            if self._has_format(slot) and any(each.slot == slot and not each.only_if for each in self.loop.stores):
                self._closing.append(f"CLOSE({name});")
        return name

    def _destination(self, store: Store) -> str:
        if store.only_if is None:
            return self._open(store.slot)
        test, alias = self.names[store.only_if], self._aliases.fresh(f"new_{store.slot}")
        self._opening.append(f"OPEN_IF({test}, {alias}, {self.slots[store.slot]});")
        self._closing.append(f"CLOSE_IF({test}, {alias});")
        return alias

    def load(self, slot: str) -> str:
        if source := self.unit.sources.get(slot):
            word = self._word(FIRST_NOISE + source.number) if source.kind == "uniform" else self._index()
            return f"from_{source.kind}({word})"
        return f"LOAD({self._open(slot)})"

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
            f"spread_rows({room}, {buffer}, LEVEL, tile)" if along_rows else f"spread_matrices({room}, {buffer}, job)"
        )
        pointer = self.namespace.fresh(f"{name}_at")
        value = f"{condition(self.unit, [guard])} ? {spread} : NULL" if guard else spread
        (self._before_tile if along_rows else self._before_job).append(f"const real *{pointer} = {value};")
        return f"OF_ROW({pointer})" if var.level is Level.ROW else f"{pointer}[i]"

    def effect(self, statement: Keep | Reduction | Store) -> str:
        match statement:
            case Keep(var):
                kept = self._pointer(self.names[var], "real", f"ARRAY({self.buffers[var]}) + tile.start")
                return f"{kept}[i] = {self.names[var]};"
            case Store(slot, var):
                macro = "STORE" if self._has_format(slot) else "STORE_REAL"
                return f"{macro}({self._destination(statement)}, {self.names[var]});"
            case Reduction():
                return self._reduce(statement)

    def _noise(self) -> list[str]:
        if not any(self._has_format(store.slot) for store in self.loop.stores):
            return []
        self._open("grad")
        self._index()
        self._opening.append(f"OPEN_NOISE({self._key(int(not self.unit.advances))});")
        return ["DRAW_NOISE;"]

    def _word(self, number: int) -> str:
        if number not in self._words:
            self._words[number] = f"random_word({self._index()}, {self._key(number)})"
        return self._words[number]

    def _key(self, number: int) -> str:
        key, step = self.namespace.fresh("key"), self.leaf(Given("step"))
        self._before_job.append(f"const uint32_t {key} = random_key(frame->entry->stream, {number}, {step});")
        return key

    def _index(self) -> str:
        if "OPEN_INDICES;" not in self._opening:
            self._opening.append("OPEN_INDICES;")
        return "INDEX"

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
            finish, gather = f"FINISH_ROWS({total}, {room}, ARRAY({buffer}));", f"ADD_TO_ROW({total}, {room}, {term});"
        self._after_tile.append(self._when(reduction.guard, finish))
        return gather

    def _sum(self, reduction: Reduction) -> str:
        """A variable that sums over one tile."""
        total = self.namespace.fresh(reduction.var.name)
        self._sums.append(total)
        self._before_tile.append(f"real {total} = 0;")
        return total

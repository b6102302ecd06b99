"""Prints one loop as a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from optdsl.backends import flow
from optdsl.backends.names import PYTHON_WORDS, Namespace, identifier
from optdsl.backends.text import python_comment
from optdsl.backends.triton.expressions import Expressions
from optdsl.backends.triton.pipeline import Field, Kernel, Pipeline
from optdsl.backends.wrap import wrap
from optdsl.ir import Assign, Expr, Given, Level, Load, Reduce, Store, Type, Var
from optdsl.schedule import Fetch, Keep, Reduction, Statement, is_flag

# Where the elements of a tile lie in memory, and in the row-major order of the whole tensor.
_MAPS = ("param", "grad", "index")
_RESERVED = PYTHON_WORDS | {
    *("device", "float", "library", "reductions", "memory", "ops", "rounding", "tiles", "tl"),
    *("entry", "config", "index", "numbers", "programs", "seed", "strip", "table", "tile", "stored_grad", "words"),
    *(f"at_{place}" for place in (*Level, *_MAPS)),
    "interpreter_semantic",  # Triton's interpreter writes this name into every assignment.
}
# What varies down a strip. All else is fetched before it, or reduced after it.
_PER_TILE = (Level.ROW, Level.ELEMENT)


@dataclass(frozen=True)
class Function:
    signature: list[str]
    doc: str
    body: list[str]


def print_kernel(pipeline: Pipeline, kernel: Kernel) -> Function:
    return _Printer(pipeline, kernel).print()


def _paragraph(lines: list[str]) -> list[str]:
    return ["", *lines] if lines else []


class _Printer:
    def __init__(self, pipeline: Pipeline, kernel: Kernel) -> None:
        self._pipeline, self._unit, self._kernel = pipeline, pipeline.unit, kernel
        self._dtype = "tl.float64" if kernel.loop.level is Level.TENSOR else "config.work"
        self._spell = Expressions(self._dtype, self._leaf)
        self._advances_step = kernel is pipeline.kernels[0]
        self._namespace = Namespace(_RESERVED | {"step"} if self._advances_step else _RESERVED)
        # These are noted as the statements are spelled, and then printed above them.
        self._pointers: dict[Field, tuple[str, str]] = {}
        self._places: set[Level] = set()
        self._maps: set[str] = set()

        statements = flow.branch(kernel.loop.body, is_flag)
        steps = {each.var for each in statements if isinstance(each, Assign) and each.value == Given("step")}
        statements = [each for each in statements if not (isinstance(each, Assign) and each.var in steps)]
        self._before = [each for each in statements if isinstance(each, Fetch) and each.var.level not in _PER_TILE]
        self._stores = [each for each in statements if isinstance(each, Store)]
        self._loads = [each for each in statements if self._is_load(each) and each not in self._before]
        self._keeps = [each for each in statements if isinstance(each, Keep)]
        outside = {*self._before, *self._loads, *self._keeps, *self._stores}
        self._work = [each for each in statements if each not in outside]
        # A kernel that runs before `step` is advanced has other random bits.
        self._ahead = "" if self._unit.advances else ", ahead=True"
        self._reads_step = bool(steps)
        self._rounds = any(each.var.level is Level.ELEMENT for each in self._stores)

        # A name that is assigned both before a strip and inside it would be carried from tile to tile.
        fixed = {each.var for each in self._before} if kernel.is_sweep else set()
        ordered = [*self._before, *self._loads, *self._work, *self._keeps, *self._stores]
        self._names = flow.name_variables(ordered, self._namespace, kind=fixed.__contains__)
        self._names |= dict.fromkeys(steps, "step")
        # No other name is in capitals, and neither is any that Triton's launch code keeps for itself.
        capitals = Namespace({"i", "o"})
        self._names |= {var: capitals.fresh(identifier(var.name).lower()).upper() for var in kernel.flags}
        carried = [
            reduction
            for reduction in kernel.loop.reductions
            if kernel.is_sweep and reduction.var.level not in _PER_TILE
        ]
        self._running = {reduction.var: self._namespace.fresh(reduction.var.name) for reduction in carried}

    def print(self) -> Function:
        kernel = self._kernel
        paragraphs = self._before, self._loads, self._work, self._keeps, self._stores
        before, loads, arithmetic, keeps, stores = (self._lines(each, self._statement) for each in paragraphs)
        if stores:
            # The thread that replaces a value need not be the only one that reads it.
            stores = ["tl.debug_barrier()", *stores]
        if self._rounds:
            # The gradient is loaded before any store, because a parameter may stand in for it.
            self._maps.add("index")
            loads = [f"stored_grad = {self._load('grad', Level.ELEMENT)}", *loads]
            stores = [f"words = rounding.words(seed, at_index, stored_grad, config{self._ahead})", *stores]
        work = [*loads, *_paragraph(arithmetic), *_paragraph([*keeps, *stores])]
        body = self._sweep(before, work) if kernel.is_sweep else self._single_tile([*before, *work])
        constants = ("config", *(self._names[var] for var in kernel.flags))
        arguments = ", ".join(f"{name}: tl.constexpr" for name in constants)
        # A loop over tensors has one in each lane, and masks those without a gradient.
        idle = "is_skipped(numbers)" if kernel.loop.level is Level.TENSOR else "is_idle(table, programs, numbers)"
        return Function(
            wrap([f"def {kernel.name}(table, programs, numbers, {arguments}):"]),
            kernel.doc,
            wrap([f"if memory.{idle}:", "    return", *body], indent=4),
        )

    def _is_load(self, statement: Statement) -> bool:
        """Whether a statement moves above the arithmetic. Beside whole matrices, early loads take more registers."""
        has_whole_matrices = self._kernel.loop.level is Level.ELEMENT and not self._kernel.is_sweep
        match statement:
            case Assign(value=Load(slot)):
                return slot not in self._unit.sources and not has_whole_matrices
        return isinstance(statement, Fetch)

    def _single_tile(self, work: list[str]) -> list[str]:
        if self._kernel.loop.level is not Level.TENSOR:
            return [*self._opening("tile", "locate"), *self._locate("tile", list(Level)), *self._map(), *work]
        lines = ["entry = tiles.entries(table, programs, config)"]
        if self._advances_step:
            function = "advance_step" if self._unit.advances else "next_step"
            lines.append(f"{'step = ' if self._reads_step else ''}memory.{function}(entry)")
        return [*lines, *work]

    def _sweep(self, before: list[str], work: list[str]) -> list[str]:
        carried = [reduction for reduction in self._kernel.loop.reductions if reduction.var in self._running]
        starts, ends = self._lines(carried, self._start), self._lines(carried, self._end)
        if self._unit.has_axes:
            opening = [*self._opening("strip", "locate"), *self._locate("strip", (Level.MATRIX, Level.COLUMN))]
            tile = ["tile = tiles.below(strip, index, config)", *self._locate("tile", _PER_TILE)]
        else:
            opening = self._opening("strip", "locate_flat")
            tile = ["at_element = tiles.at_flat(strip, index, config)"]
        loop = ["for index in device.times(strip.tiles):", *flow.indented([*tile, *self._map(), *work])]
        return [*opening, *before, *starts, *_paragraph(loop), *_paragraph(ends)]

    def _opening(self, tile: str, locate: str) -> list[str]:
        pointers = (self._pointers[field] for field in self._pipeline.fields.members if field in self._pointers)
        return [
            f"{tile} = tiles.{locate}(table, programs, config)",
            f"entry = {tile}.entry",
            *(f"{name} = {opening}" for name, opening in pointers),
            *([f"seed = rounding.seed_of(entry{self._ahead})"] if "index" in self._maps else []),
        ]

    def _locate(self, tile: str, levels: Sequence[Level]) -> list[str]:
        used = (level for level in levels if level in self._places)
        return [f"at_{level} = tiles.at_{level}({tile}{', config' * (level is Level.ELEMENT)})" for level in used]

    def _map(self) -> list[str]:
        used = (name for name in _MAPS if name in self._maps)
        return [f'at_{name} = tiles.mapped(table, entry, "{name}", at_element, config)' for name in used]

    def _lines(self, statements: Sequence[Statement], spell: Callable[[Statement], list[str]]) -> list[str]:
        return list(flow.python_lines(flow.nest(statements), self._names.__getitem__, spell))

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case Assign(var, value):
                name, text = self._names[var], self._spell(value)
                return [] if name == text else [*python_comment(statement.comment), f"{name} = {text}"]
            case Fetch(var):
                return [f"{self._names[var]} = {self._fetch(var)}{' != 0' if var.type is Type.BOOL else ''}"]
            case Keep(var):
                return [self._store(var, var)]
            case Store(slot, var, _, only_if):
                return [self._store(slot, var, only_if)]
        values = f"{self._spell(statement.operand)}, {self._at(statement.operand.level)}"
        if statement.var not in self._running:
            return [f"reductions.write({self._destination(statement)}, tile, {values})"]
        running = self._running[statement.var]
        return [f'{running} = reductions.add("{statement.operator}", {running}, {values})']

    def _start(self, reduction: Statement) -> list[str]:
        assert isinstance(reduction, Reduction)
        return [f'{self._running[reduction.var]} = reductions.start("{reduction.operator}", config)']

    def _end(self, reduction: Statement) -> list[str]:
        assert isinstance(reduction, Reduction)
        return [f"reductions.finish({self._destination(reduction)}, strip, {self._running[reduction.var]})"]

    def _destination(self, reduction: Reduction) -> str:
        where = f"reductions.destination(entry, {self._pipeline.fields[reduction.var]}, config)"
        # Only what every tile writes is worth its registers during the strip.
        if self._kernel.is_sweep and reduction.var not in self._running:
            where = self._pointer(reduction.var, "out", where)
        return f'{where}, "{reduction.operator}", "{reduction.var.level}"'

    def _leaf(self, expr: Expr) -> str:
        match expr:
            case Var():
                return self._names[expr]
            case Load(slot, level) if source := self._unit.sources.get(slot):
                self._maps.add("index")
                self._at(level)
                return f'rounding.indexed(seed, "{source.kind}", at_index, config, draw={source.number})'
            case Load("grad") if self._rounds:
                return "stored_grad"
            case Load(slot, level):
                return self._load(slot, level)
            case Given("numel", None):
                return "memory.numel(entry)"
            case Given(name, None):
                return f'memory.size(entry, "{name}")'
            case Given(_, int(axis)):
                return f"memory.word(entry, {self._pipeline.fields[axis]}).to(tl.float64)"
            case Reduce(operator, operand, axis):
                values = f"{self._spell(operand)}, {self._at(operand.level)}"
                return f'reductions.along("{operator}", {values}, config, axis={axis})'
        raise AssertionError(f"a kernel can't compute {expr}")

    def _fetch(self, var: Var) -> str:
        if var.level is Level.GROUP:
            return f"memory.number(numbers, entry, {self._pipeline.numbers[var]}, {self._dtype})"
        return self._load(var, var.level)

    def _load(self, home: str | Var, level: Level) -> str:
        """`home` is a slot, or a variable that has a buffer."""
        if level is Level.TENSOR:
            return f"memory.load_scalar(entry, {self._pipeline.fields[home]}, {self._dtype})"
        arguments = f"{self._array(home, level)}, {self._place(home, level)}"
        if level is not Level.ELEMENT:
            return f"memory.load({arguments}, config)"
        return f"memory.load_elements({arguments}, {self._pipeline.fields[home]}, config)"

    def _store(self, home: str | Var, var: Var, only_if: Var | None = None) -> str:
        if var.level is Level.TENSOR:
            return f"memory.store_scalar(entry, {self._pipeline.fields[home]}, {self._names[var]})"
        place = self._place(home, var.level)
        place = f"tiles.only_if({place}, {self._names[only_if]})" if only_if else place
        arguments = f"{self._array(home, var.level)}, {place}, {self._names[var]}"
        if isinstance(home, Var) or var.level is not Level.ELEMENT:
            return f"memory.store({arguments}, config)"
        return f"memory.store_elements({arguments}, words, {self._pipeline.fields[home]}, config)"

    def _array(self, home: str | Var, level: Level) -> str:
        field = self._pipeline.fields[home]
        if isinstance(home, Var):
            suffix, dtype = "buffer", "tl.float64" if home in self._pipeline.reduced else "config.work"
        elif level is Level.ELEMENT:
            # A full-size slot has a format, in place of a dtype.
            return self._pointer(home, "slot", f"memory.elements(entry, {field}, config)")
        else:
            suffix, dtype = "ptr", f"config.dtypes[{field}]"
        return self._pointer(home, suffix, f"memory.array(entry, {field}, {dtype}, config)")

    def _pointer(self, home: str | Var, suffix: str, opening: str) -> str:
        if home not in self._pointers:
            name = f"{self._pipeline.fields.members[home]}_{suffix}"
            self._pointers[home] = self._namespace.fresh(name), opening
        return self._pointers[home][0]

    def _place(self, home: str | Var, level: Level) -> str:
        place = self._at(level)
        if level is Level.ELEMENT:
            self._maps.add(name := "grad" if home == "grad" else "param")
            place = f"at_{name}"
        elif isinstance(home, str) and self._unit.in_rows:
            place = f'tiles.in_named_rows(entry, {place}, "{level}", config)'
        return place

    def _at(self, level: Level) -> str:
        self._places.add(level)
        return f"at_{level}"

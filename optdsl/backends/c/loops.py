"""Prints one loop of a schedule as a C function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from optdsl.backends import flow
from optdsl.backends.c.expressions import Speller
from optdsl.backends.c.words import RESERVED
from optdsl.backends.names import Namespace
from optdsl.backends.text import c_comment
from optdsl.backends.unit import Unit
from optdsl.ir import Assign, Expr, Given, Guard, Level, Load, Store, Type, Var
from optdsl.schedule import Fetch, Keep, Loop, Reduction, Statement, is_flag

_GIVENS = {
    "numel": "(double)size_of(frame->entry->whole)",
    **{name: f"(double)whole_of(frame).{name}" for name in ("batch", "rows", "columns")},
}


def flag_name(unit: Unit, flag: Var) -> str:
    return f"FLAG_{unit.group_values[flag]}"


def condition(unit: Unit, guards: Sequence[Guard]) -> str:
    """A constant expression that holds when one of `guards` does."""
    alternatives = [
        " && ".join(f"{'' if test.holds else '!'}{flag_name(unit, test.var)}" for test in guard) or "true"
        for guard in guards
    ]
    pairs = zip(alternatives, guards, strict=True)
    return " || ".join(f"({text})" if len(guard) > 1 and len(guards) > 1 else text for text, guard in pairs) or "false"


class LoopPrinter:
    """What scalar and array loops share: statements, names and `if`s on the flags."""

    number_type = "double"

    def __init__(self, unit: Unit, loop: Loop, slots: Mapping[str, str], buffers: Mapping[Var, str]) -> None:
        self.unit, self.loop, self.slots, self.buffers = unit, loop, slots, buffers
        self.namespace = Namespace(RESERVED)
        self.statements = flow.branch(loop.body, is_flag)
        # A scalar that an array loop fetches is set once, outside the loop, so nothing may reuse its name.
        outside = {fetch.var for fetch in loop.fetches if fetch.var.level.is_scalar}
        self.names = flow.name_variables(
            self.statements, self.namespace, lambda var: var if var in outside else var.type
        )
        self.names |= {flag: flag_name(unit, flag) for flag in unit.flags}
        self.spell = Speller(self.leaf, self.number_type)
        self._declared: set[str] = set()
        self._declared_first: list[str] = []

    def type_of(self, var: Var) -> str:
        return "bool" if var.type is Type.BOOL else self.number_type

    def leaf(self, expr: Expr) -> str:
        match expr:
            case Var():
                return self.names[expr]
            case Given("step"):
                return "*frame->entry->step" if self.unit.advances else "(*frame->entry->step + 1)"
            case Given(name, None):
                return _GIVENS[name]
            case Given(_, int(axis)):
                return f"(double)frame->entry->fields[SLOTS + {self.unit.shape_axes.index(axis)}]"
            case Load(slot):
                return self.load(slot)
        raise AssertionError(f"a kernel can't compute {expr}")

    def load(self, slot: str) -> str:
        return f"*SLOT_AT(double, SLOT_{self.slots[slot]}, 0)"

    def fetch_scalar(self, fetch: Fetch) -> str:
        var = fetch.var
        if var.level is Level.GROUP:
            source = f"frame->group[{self.unit.numbers.index(var)}]"
        elif var in self.unit.sides:  # A library that is built for one size of matrix has these as constants.
            source = f"whole_of(frame).{self.unit.sides[var]}"
        else:
            source = f"SCALARS({self.buffers[var]})[0]"
        cast = "" if self.type_of(var) == "double" else f"({self.type_of(var)})"
        value = f"{condition(self.unit, [fetch.guard])} ? {cast}{source} : 0" if fetch.guard else cast + source
        return f"const {self.type_of(var)} {self.names[var]} = {value};"

    def effect(self, statement: Keep | Reduction | Store) -> str:
        if isinstance(statement, Store):
            return f"{self.load(statement.slot)} = {self.names[statement.var]};"
        return f"SCALARS({self.buffers[statement.var]})[0] = {self.names[statement.var]};"

    def fetch_array(self, var: Var) -> str:
        raise AssertionError("a scalar loop fetches only scalars")

    def scalar_fetches(self) -> list[str]:
        return [self.fetch_scalar(fetch) for fetch in self.loop.fetches if fetch.var.level.is_scalar]

    def body(self) -> list[str]:
        work = [each for each in self.statements if not flow.is_idle(each, self.names)]
        work = [each for each in work if not (isinstance(each, Fetch) and each.var.level.is_scalar)]
        lines: list[str] = []
        for paragraph in filter(None, self.paragraphs(work)):
            printed = list(self._blocks(flow.nest(paragraph)))
            lines += [*([""] if lines else []), *self._declared_first, *printed]
            self._declared_first.clear()
        return lines

    def paragraphs(self, statements: Sequence[Statement]) -> list[Sequence[Statement]]:
        return [statements]

    def print(self) -> list[str]:
        return [*self.scalar_fetches(), *self.body()]

    def _blocks(self, blocks: Sequence[flow.Block]) -> Iterator[str]:
        for block in blocks:
            if not isinstance(block, flow.If):
                yield from self._statement(block)
                continue
            for number, (test, body) in enumerate(block.arms()):
                opening = f"if ({'' if test.holds else '!'}{self.names[test.var]}) {{" if test else "{"
                yield f"}} else {opening}" if number else opening
                yield from flow.indented(list(self._blocks(body)))
            yield "}"

    def _statement(self, statement: Statement) -> list[str]:
        if not isinstance(statement, Assign | Fetch):
            return [self.effect(statement)]
        var, declaration = statement.var, ""
        if self.names[var] not in self._declared:
            self._declared.add(self.names[var])
            if statement.guard:
                self._declared_first.append(f"{self.type_of(var)} {self.names[var]} = 0;")
            else:
                declaration = f"{self.type_of(var)} "
        if isinstance(statement, Fetch):
            return [f"{declaration}{self.names[var]} = {self.fetch_array(var)};"]
        return [
            *c_comment(statement.comment),
            f"{declaration}{self.names[var]} = {self.spell(statement.value)};",
        ]

"""Prints the torch operations for shards: a foreach function for each round of the schedule.

Element values are computed again in each round, as in the kernels, so none is held while shards exchange totals.
"""

from optdsl.backends import flow
from optdsl.backends.names import Namespace, names_read
from optdsl.backends.python.description import group_type
from optdsl.backends.python.foreach import ForeachPrinter
from optdsl.backends.python.function import Function, which_size
from optdsl.backends.python.module import RESERVED
from optdsl.backends.text import literal
from optdsl.backends.unit import Unit
from optdsl.backends.wrap import wrap
from optdsl.ir import Assign, Given, Load, Select, Store, Var
from optdsl.passes.fresh import Fresh
from optdsl.schedule import Statement


def round_printers(unit: Unit) -> list["RoundPrinter"]:
    return [RoundPrinter(unit, number) for number in range(len(unit.rounds))]


def _kept_slot(name: str) -> str:
    """To `Ownership`, a kept value lies in a slot of its own, under a name that no spec can spell."""
    return f"<{name}>"


class RoundPrinter(ForeachPrinter):
    """Prints `<variant>_round_<number>(group, step, shards)`, which returns the slots that the round stores."""

    def __init__(self, unit: Unit, number: int) -> None:
        super().__init__(unit, capturable=True)
        self.namespace = Namespace({*RESERVED, "shards"})
        self._round, self._number, self._keys = unit.rounds[number], number, unit.kept_names
        self._steps, self._fresh = unit.steps, Fresh(unit.whole.body + unit.variant.body)
        self._body = [each for each in self._round.body if each.var not in self._steps]
        self._stores = list(map(self._unconditional, self._round.stores))
        self._keeps = [
            Store(_kept_slot(self._keys[each.var]), each.var, each.guard)
            for each in self._body
            if each.var in self._keys
        ]
        self._loads = {each.value.slot: each.var for each in self._body if isinstance(each.value, Load)}
        self._fetched = [fetch.var for fetch in self._round.fetches if fetch.var not in self._steps]

    def _unconditional(self, store: Store) -> Store:
        """Torch operations can't skip a store, so they write the old value back."""
        if store.only_if is None:
            return store
        load = Load(store.slot, store.var.level)
        old = next((each.var for each in self._body if each.value == load), None)
        if old is None:
            old = self._fresh(store.slot, load)
            self._body.append(Assign(old, load, store.guard))
        new = self._fresh(store.slot, store.var)
        self._body.append(Assign(new, Select(store.only_if, store.var, old), store.guard))
        return Store(store.slot, new, store.guard)

    def size(self, given: Given) -> str:
        return f"each.sizes(shards.wholes, {which_size(given)}, on_device=True)"

    def reducer(self, name: str) -> str:
        # torch refuses the largest of no values, which is what an empty shard has.
        return super().reducer(name) if name == "sum" else f"ops.{name}"

    def print(self) -> Function:
        self._prepare()
        body = [
            *(f"{self.names[var]} = shards.load({literal(slot)})" for slot, var in self._loads.items()),
            *(f"{self.names[var]} = {self._kept(var)}" for var in self._fetched),
            *self._body_lines(),
            *(f"{self._kept(keep.var)} = {self._result_or_none(keep)}" for keep in self._keeps),
        ]
        results = (f"{literal(store.slot)}: {self._result_or_none(store)}" for store in self._stores)
        body.append(f"return {{{', '.join(results)}}}")
        if "like" in names_read(body):
            body.insert(0, "like = shards.like")
        return Function(wrap([self._signature()]), "", wrap(body, indent=4))

    def _prepare(self) -> None:
        self.arguments = self._loads | {_kept_slot(self._keys[var]): var for var in self._fetched}
        stored = {store.slot for store in self._round.stores}
        outputs = {each.name for each in self.unit.stage.outputs} if self.unit.stage else set()
        # A slot that a later round stores must keep its old value until then.
        spared = [Store(slot, var) for slot, var in self._loads.items() if slot not in (*stored, *outputs, "grad")]
        arguments = [Assign(var, Load(slot, var.level)) for slot, var in self.arguments.items()]
        work = [each for each in self._body if not isinstance(each.value, Load)]
        statements: list[Statement] = [*arguments, *work, *self._keeps, *self._stores, *spared]
        self.statements = flow.branch(statements, self.can_read)
        self._name(self._steps)

    def _kept(self, var: Var) -> str:
        return f"shards.kept[{literal(self._keys[var])}]"

    def _result_or_none(self, store: Store) -> str:
        tests = " and ".join(f"{'' if test.holds else 'not '}{self.names[test.var]}" for test in store.guard)
        return f"{self.result(store)} if {tests} else None" if tests else self.result(store)

    def _signature(self) -> str:
        arguments = f"group: {group_type(self.unit)}, step: Tensor, shards: Shards"
        return f"def {self.unit.name}_round_{self._number}({arguments}) -> Stores:"

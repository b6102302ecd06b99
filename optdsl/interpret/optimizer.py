"""The meaning of a step, or of a method, for all of an optimizer's parameters together."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from optdsl import ir
from optdsl.common.interface import IDLE
from optdsl.interpret.arithmetic import REDUCTIONS, Array
from optdsl.interpret.indexed import stream_after
from optdsl.interpret.machine import NAMED, Machine, seen_as, settings_of
from optdsl.interpret.matrices import Manner
from optdsl.interpret.watching import Fault, Record, Watcher
from optdsl.ir import rows


@dataclass(eq=False)
class Parameter:
    """`state` is empty before the first update. `stream` seeds `randn`.

    For a sparse gradient, `grad` is its dense form, and `named` is true for each element that it holds, even as a zero.
    If it `is_complex`, its arrays have a last axis for the two parts, which the spec doesn't see.
    """

    value: Array
    grad: Array | None = None
    state: dict[str, Any] = field(default_factory=dict)
    machine_eps: float = 2**-52
    stream: int = 0
    named: Array | None = None
    prefers_bfloat16: bool = False
    is_complex: bool = False

    @property
    def has_grad(self) -> bool:
        return self.grad is not None


@dataclass(eq=False)
class Group:
    """`options` holds the modes and shared states too. A missing key has its default or its first value."""

    params: Sequence[Parameter]
    options: dict[str, Any] = field(default_factory=dict)


# Is given what each block has computed for each parameter.
Watch = Callable[[Parameter, Record], None]
# The name of a total, and one parameter's contribution to it.
_Term = tuple[str, float]


def run(
    program: ir.Program,
    groups: Sequence[Group],
    method: str | None = None,
    *,
    manner: Manner | None = None,
    watch: Watch | None = None,
    only: Parameter | None = None,
    scale: float | None = None,
) -> None:
    """Takes a step, or calls a method, and puts the results in `groups`. No array is written in place.

    With `only`, just that parameter is watched and is sure to get its results. The others' arrays are then read only
    if a total or the clipping needs them, one parameter at a time. `scale` gives the result of the clipping: the factor
    for the update's gradients, or NaN to skip it.
    """
    methods, params = {each.method: each for each in program.methods}, [p for group in groups for p in group.params]
    block, with_grads = methods[method] if method else program, {each for each in params if each.has_grad}
    for check, group in product(block.checks, groups):
        if not Machine(settings_of(program, group.options), {}, {}, (), ()).result(check.holds):
            raise RuntimeError(f"{program.name} requires {check.text}")
    for at, name in enumerate(block.opening):
        # What a method does to the other parameters matters to any total that is taken after it.
        later = (*(methods[each] for each in block.opening[at + 1 :]), block)
        if only and any(variant.terms for each in later for variant in each.variants):
            run(program, groups, name, manner=manner, watch=watch and partial(_if_same, watch, only))
        else:
            run(program, groups, name, manner=manner, watch=watch, only=only)
    if scale is None and not method and (limit := _setting(program, groups[0], "max_grad_norm")):
        grads = (each.grad for each in params)
        scale = clipping_factor(np.sqrt(sum(np.square(grad).sum() for grad in grads if grad is not None)), limit)
    if np.isnan(scale := 1.0 if scale is None else scale):
        return
    call = _Call(block, groups, with_grads if ir.reads_grad(block) else set(params), manner, watch, only, scale)
    call.run()
    if method:
        for group in groups:
            for param in filter(call.is_wanted, group.params):
                _drop_state_of_other_modes(program, group, param)
    elif IDLE in methods and 0 < len(with_grads) < len(params):
        idle = {each for each in params if not each.has_grad and call.is_wanted(each) and each.state}
        replace(call, block=methods[IDLE], chosen=idle).run()


def clipping_factor(norm: float, limit: float) -> float:
    """What `max_grad_norm` multiplies gradients of this norm by. It is NaN if the step is to be skipped."""
    return min(1.0, limit / (norm + 1e-6)) if np.isfinite(norm) else np.nan


def first_fault(
    program: ir.Program, groups: Sequence[Group], method: str | None = None, *, manner: Manner | None = None
) -> tuple[Parameter, Fault] | None:
    """As `run`. It returns the first value that has made a parameter or a state not finite, if one has."""
    faults = []

    def note(param: Parameter, record: Record) -> None:
        if record.fault and record.fault.reaches:
            faults.append((param, record.fault))

    run(program, groups, method, manner=manner, watch=note)
    return min(faults, key=lambda pair: pair[1].is_foreign, default=None)


def run_block(block: ir.Program, groups: Sequence[Group], manner: Manner | None) -> None:
    """Runs one block on every parameter, without its requirements, its opening methods or clipping."""
    _Call(block, groups, {each for group in groups for each in group.params}, manner).run()


def _if_same(watch: Watch, wanted: Parameter, param: Parameter, record: Record) -> None:
    if param is wanted:
        watch(param, record)


@dataclass(frozen=True)
class _Call:
    """One block, on the `chosen` parameters. `scale` is the factor by which clipping multiplies the gradients."""

    block: ir.Program
    groups: Sequence[Group]
    chosen: Set[Parameter]
    manner: Manner | None
    watch: Watch | None = None
    only: Parameter | None = None
    scale: float = 1.0

    def is_wanted(self, param: Parameter) -> bool:
        return self.only in (None, param)

    def run(self) -> None:
        block = self.block
        with np.errstate(all="ignore"):
            for group, totals in zip(self.groups, self._settled_totals(), strict=True):
                own = [each for each in group.params if each in self.chosen]
                for param in filter(self.is_wanted, own):
                    variant, machine = self._machine(group, param, totals, is_watched=self.watch is not None)
                    machine.run(variant.body)
                    if self.watch and isinstance(machine, Watcher):
                        self.watch(param, machine.record(block.method))
                    _store(block, param, variant, machine)
                _store_shared(block, group, totals, any_gradient=bool(self.chosen), own_gradient=bool(own))
                if block.calls_key:
                    group.options[block.calls_key] = _calls(block, group) + 1

    def _settled_totals(self) -> list[dict[str, float]]:
        """Each group's. They are taken again and again, each time with those of the time before, until they stay."""
        block = self.block
        totals = [dict.fromkeys((total.name for total in block.totals), np.nan) for _ in self.groups]
        for _ in block.totals:
            terms = [list(self._terms(*each)) for each in zip(self.groups, totals, strict=True)]
            earlier, totals = totals, [{each.name: _total(each, own, terms) for each in block.totals} for own in terms]
            if repr(earlier) == repr(totals):
                break
        return totals

    def _terms(self, group: Group, totals: Mapping[str, float]) -> Iterator[_Term]:
        if not any(variant.terms for variant in self.block.variants):
            return
        for param in filter(self.chosen.__contains__, group.params):
            variant, machine = self._machine(group, param, totals, is_watched=False)
            firsts = (state.first for state in variant.states if isinstance(state.first, ir.Var))
            machine.run(ir.needed(variant.body, [*firsts, *(var for term in variant.terms for var in term.reads)]))
            for term in variant.terms:
                if not machine.is_empty and machine.holds(term.guard):
                    yield term.slot, float(machine.value(term.var))

    def _machine(
        self, group: Group, param: Parameter, totals: Mapping[str, float], is_watched: bool
    ) -> tuple[ir.Variant, Machine]:
        block, settings, value = self.block, settings_of(self.block, group.options), param.value
        seen = seen_as(block, settings, value.shape[: value.ndim - param.is_complex])
        if (variant := block.variant_for(len(seen.shape))) is None:
            raise ValueError(f"{block.name} does not take a parameter of rank {len(seen.shapes[0])}")
        grad, state = param.grad, param.state
        factor = -self.scale if _setting(block, group, "maximize") else self.scale
        slots = {**state, "param": value, "grad": np.zeros(value.shape) if grad is None else grad * factor}
        slots |= {} if (named := _named(param, variant)) is None else {NAMED: named}
        givens = _givens(param, state) | {"stream": stream_after(param.stream, _calls(block, group))}
        arguments = {**settings, **totals}, givens, slots, variant.states, seen, self.manner, param.is_complex
        if not is_watched:
            return variant, Machine(*arguments)
        firsts = {each.name: Machine(settings, {}, {}, (), ()).result(each.first) for each in block.shared}
        infinite = {name for name, first in firsts.items() if np.isinf(first)}
        return variant, Watcher(
            *arguments, variant=variant, named=named if block.is_lazy else None, may_be_infinite=infinite
        )


def _calls(block: ir.Program, group: Group) -> int:
    return int(group.options.get(block.calls_key, 0)) if block.calls_key else 0


def _setting(program: ir.Program, group: Group, name: str) -> Any:
    """A group's value of a setting, or None if it has none or the spec hides it."""
    return None if name in program.own_keys else group.options.get(name)


def _named(param: Parameter, variant: ir.Variant) -> Array | None:
    """The elements that a lazy rule updates, if not all. One that works along rows takes each row whole."""
    if param.named is None or not rows.takes_whole_rows(variant):
        return param.named
    in_rows = param.named.any(axis=tuple(range(1, param.named.ndim)), keepdims=True)
    return np.broadcast_to(in_rows, param.named.shape)


def _givens(param: Parameter, state: Mapping[str, Any]) -> dict[str, float]:
    step = int(state.get("step", 0)) + 1
    return {"step": step, "machine_eps": param.machine_eps, "prefers_bfloat16": param.prefers_bfloat16}


def _total(total: ir.Total, own: Sequence[_Term], terms: Sequence[Sequence[_Term]]) -> float:
    counted = own if total.scope is ir.Scope.GROUP else [each for group in terms for each in group]
    return float(REDUCTIONS[total.operator](np.array([x for name, x in counted if name == total.name]), None))


def _store(block: ir.Program, param: Parameter, variant: ir.Variant, machine: Machine) -> None:
    stores = [store for store in variant.stores if machine.holds(store.guard)]
    if not block.advances:
        values = {statement.var: statement.value for statement in variant.body}
        weights = machine.stored("param", None if machine.is_empty else machine.value(stores[0].var))
        stays = np.array_equal(weights, param.value, equal_nan=True)
        if stays and all(machine.is_untouched(store, values) for store in stores[1:]):
            return
        stores = [store for store in stores if values[store.var] != ir.Load(store.slot, store.var.level)]
    stored = {
        each.slot: machine.stored(each.slot, machine.value(each.var) if param.value.size else None) for each in stores
    }
    if block.is_lazy and param.value.size and (named := _named(param, variant)) is not None:
        for slot, level in ((each.slot, each.var.level) for each in stores):
            if level is ir.Level.ELEMENT:
                stored[slot] = np.where(named, stored[slot], machine.stored(slot, None))
            elif not level.is_scalar and named.ndim >= 2:
                absent = ~named.reshape(len(named), -1).any(axis=1)
                stored[slot][absent] = machine.stored(slot, None)[absent]
    param.value = stored.pop("param", param.value)
    if stored or block.advances:
        param.state = {**param.state, **stored, "step": int(param.state.get("step", 0)) + block.advances}


def _store_shared(
    block: ir.Program, group: Group, totals: Mapping[str, float], any_gradient: bool, own_gradient: bool
) -> None:
    """Modes always change. A state waits for a gradient, and for one in its group if it rests on a total there."""
    variant, settings = block.variants[0], settings_of(block, group.options)
    of_group = {total.name for total in block.totals if total.scope is ir.Scope.GROUP}
    for store in variant.shared:
        body = ir.needed(variant.body, [store.var])
        lacks_totals = not own_gradient and ir.shared_in(body, [store.var]) & of_group
        if store.var.type is ir.Type.BOOL or (any_gradient and not lacks_totals):
            machine = Machine({**settings, **totals}, {}, {}, (), ())
            group.options[store.slot] = machine.result(ir.Formula(body, store.var))


def _drop_state_of_other_modes(program: ir.Program, group: Group, param: Parameter) -> None:
    shape = param.value.shape[: -1 if param.is_complex else None]
    seen = seen_as(program, settings := settings_of(program, group.options), shape)
    variant = program.variant_for(len(seen.shape))
    for state in (each for each in variant.states if each.follows_mode) if variant else ():
        machine = Machine(settings, _givens(param, param.state), {}, (), seen)
        machine.run(ir.needed(variant.body if variant else (), (test.var for test in state.guard)))
        if not machine.holds(state.guard):
            param.state = {name: value for name, value in param.state.items() if name != state.name}

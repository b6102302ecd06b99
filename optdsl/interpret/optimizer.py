"""The meaning of a step, or of a method, for all of an optimizer's parameters together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from optdsl import ir
from optdsl.common.interface import IDLE
from optdsl.interpret.arithmetic import REDUCTIONS, Array
from optdsl.interpret.indexed import stream_after
from optdsl.interpret.machine import NAMED, Machine, seen_as, settings_of
from optdsl.interpret.matrices import Manner
from optdsl.ir import rows


@dataclass(eq=False)
class Parameter:
    """`state` is empty before the first update. `stream` seeds `randn`.

    For a sparse gradient, `grad` is its dense form, and `named` is true for each element that it holds, even as a zero.
    """

    value: Array
    grad: Array | None = None
    state: dict[str, Any] = field(default_factory=dict)
    machine_eps: float = 2**-52
    stream: int = 0
    named: Array | None = None
    prefers_bfloat16: bool = False


@dataclass(eq=False)
class Group:
    """`options` holds the modes and shared states too. A missing key has its default or its first value."""

    params: Sequence[Parameter]
    options: dict[str, Any] = field(default_factory=dict)


# The parameters that a block runs on, each with its gradient.
Gradients = Mapping[Parameter, Array]


def run(
    program: ir.Program, groups: Sequence[Group], method: str | None = None, *, manner: Manner | None = None
) -> None:
    """Takes a step, or calls a method, and puts the results in `groups`. No array is written in place."""
    methods, params = {each.method: each for each in program.methods}, [p for group in groups for p in group.params]
    block, grads = methods[method] if method else program, {p: p.grad for p in params if p.grad is not None}
    for check, group in product(block.checks, groups):
        if not Machine(settings_of(program, group.options), {}, {}, (), ()).result(check.holds):
            raise RuntimeError(f"{program.name} requires {check.text}")
    for name in block.opening:
        run(program, groups, name, manner=manner)
    if not method and (limit := _setting(program, groups[0], "max_grad_norm")):
        if not np.isfinite(norm := np.sqrt(sum(np.square(grad).sum() for grad in grads.values()))):
            return
        grads = {param: grad * min(1, limit / (norm + 1e-6)) for param, grad in grads.items()}
    run_block(block, groups, grads if ir.reads_grad(block) else {each: each.value for each in params}, manner)
    if method:
        for group in groups:
            for param in group.params:
                _drop_state_of_other_modes(program, group, param)
    elif IDLE in methods and 0 < len(grads) < len(params):
        run_block(
            methods[IDLE], groups, {each: each.value for each in params if each.grad is None and each.state}, manner
        )


def run_block(block: ir.Program, groups: Sequence[Group], grads: Gradients, manner: Manner | None) -> None:
    """It is run again and again, each time with the totals of the run before, until those are right."""
    totals = [dict.fromkeys((total.name for total in block.totals), np.nan) for _ in groups]
    with np.errstate(all="ignore"):
        for _ in range(len(block.totals) + 1):
            runs = [list(_runs(block, *each, grads, manner)) for each in zip(groups, totals, strict=True)]
            earlier, totals = totals, [{each.name: _total(each, own, runs) for each in block.totals} for own in runs]
            if repr(earlier) == repr(totals):
                break
        for group, own, known in zip(groups, runs, totals, strict=True):
            for param, variant, machine in own:
                _store(block, param, variant, machine)
            _store_shared(block, group, known, any_gradient=bool(grads), own_gradient=bool(own))
            if block.calls_key:
                group.options[block.calls_key] = _calls(block, group) + 1


def _calls(block: ir.Program, group: Group) -> int:
    return int(group.options.get(block.calls_key, 0)) if block.calls_key else 0


_Run = tuple[Parameter, ir.Variant, Machine]


def _setting(program: ir.Program, group: Group, name: str) -> Any:
    """A group's value of a setting, or None if it has none or the spec hides it."""
    return None if name in program.own_keys else group.options.get(name)


def _runs(
    block: ir.Program, group: Group, totals: Mapping[str, float], grads: Gradients, manner: Manner | None
) -> Iterator[_Run]:
    for param in filter(grads.__contains__, group.params):
        settings, grad = settings_of(block, group.options), grads[param]
        variant = block.variant_for(len((seen := seen_as(block, settings, grad.shape)).shape))
        if variant is None:
            raise ValueError(f"{block.name} does not take a parameter of rank {param.value.ndim}")
        slots = {**param.state, "param": param.value, "grad": -grad if _setting(block, group, "maximize") else grad}
        slots |= {} if (named := _named(param, variant)) is None else {NAMED: named}
        givens = _givens(param) | {"stream": stream_after(param.stream, _calls(block, group))}
        machine = Machine({**settings, **totals}, givens, slots, variant.states, seen, manner)
        machine.run(variant.body)
        yield param, variant, machine


def _named(param: Parameter, variant: ir.Variant) -> Array | None:
    """The elements that a lazy rule updates, if not all. One that works along rows takes each row whole."""
    if param.named is None or not rows.takes_whole_rows(variant):
        return param.named
    in_rows = param.named.any(axis=tuple(range(1, param.named.ndim)), keepdims=True)
    return np.broadcast_to(in_rows, param.named.shape)


def _givens(param: Parameter) -> dict[str, float]:
    step = int(param.state.get("step", 0)) + 1
    return {"step": step, "machine_eps": param.machine_eps, "prefers_bfloat16": param.prefers_bfloat16}


def _total(total: ir.Total, own: Sequence[_Run], runs: Sequence[Sequence[_Run]]) -> float:
    counted = own if total.scope is ir.Scope.GROUP else [each for group in runs for each in group]
    terms = [
        machine.value(term.var)
        for param, variant, machine in counted
        for term in variant.terms
        if term.slot == total.name and param.value.size and machine.holds(term.guard)
    ]
    return float(REDUCTIONS[total.operator](np.array(terms), None))


def _store(block: ir.Program, param: Parameter, variant: ir.Variant, machine: Machine) -> None:
    stores = [store for store in variant.stores if machine.holds(store.guard)]
    if not block.advances:
        values = {statement.var: statement.value for statement in variant.body}
        stays = np.array_equal(machine.stored("param", machine.value(stores[0].var)), param.value, equal_nan=True)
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
    seen = seen_as(program, settings := settings_of(program, group.options), param.value.shape)
    variant = program.variant_for(len(seen.shape))
    for state in (each for each in variant.states if each.follows_mode) if variant else ():
        machine = Machine(settings, _givens(param), {}, (), seen)
        machine.run(ir.needed(variant.body if variant else (), (test.var for test in state.guard)))
        if not machine.holds(state.guard):
            param.state = {name: value for name, value in param.state.items() if name != state.name}

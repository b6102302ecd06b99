"""Splits a lowered variant at its calls of matrix routines, into parts that every back end can print.

Each call gets a scratch slot, of the parameter's shape and the working dtype. The part before the call stores the
routine's matrix there, and changes nothing else. The runtime replaces that with the result, which later parts
load. The last part is the whole update. So values are computed again from memory that still holds the old ones,
as they are in the sweeps of a schedule.
"""

from dataclasses import dataclass, replace

from optdsl.ir import Assign, Call, Const, Level, Load, State, Store, Variant
from optdsl.passes.fresh import Fresh
from optdsl.passes.prune import prune


@dataclass(frozen=True)
class RoutineCall:
    call: Call
    scratch: State
    before: Variant


def split(variant: Variant) -> tuple[list[RoutineCall], Variant]:
    """The calls in order, and the last part. Without a call, that is the variant itself."""
    calls = {each: each.value for each in variant.body if isinstance(each.value, Call)}
    if not calls:
        return [], variant
    scratches = {
        statement: State(f"<{call.name} {number}>", Level.ELEMENT, Const(0.0), statement.guard)
        for number, (statement, call) in enumerate(calls.items(), 1)
    }
    body, fresh = [], Fresh(variant.body)
    for statement in variant.body:
        # The slot has a variable of its own, since the result may be assigned to the name of another slot.
        if scratch := scratches.get(statement) if isinstance(statement.value, Call) else None:
            load = Load(scratch.name, Level.ELEMENT)
            body.append(Assign(fresh(scratch.name, load), load, statement.guard))
            statement = replace(statement, value=body[-1].var)
        body.append(statement)
    whole = replace(variant, states=(*variant.states, *scratches.values()), body=tuple(body))
    parted = []
    for number, (statement, call) in enumerate(calls.items(), 1):
        scratch = scratches[statement]
        store = Store(scratch.name, call.operands[0], scratch.guard)
        parted.append(RoutineCall(call, scratch, _part(whole, f"{variant.name}_before_{number}", [store])))
    return parted, _part(whole, variant.name, list(variant.stores))


def _part(whole: Variant, name: str, stores: list[Store]) -> Variant:
    """Every other slot stores what it loaded, which also keeps code that works in place from using it up."""
    body, fresh = list(whole.body), Fresh(whole.body)
    loads = {each.value.slot: each.var for each in body if isinstance(each.value, Load)}
    stored = {store.slot for store in stores}
    for slot in (State("param", Level.ELEMENT, Const(0.0)), *whole.states):
        if slot.name in stored:
            continue
        if slot.name not in loads:
            load = Load(slot.name, slot.level)
            loads[slot.name] = fresh(slot.name, load)
            body.append(Assign(loads[slot.name], load, slot.guard))
        stores.append(Store(slot.name, loads[slot.name], slot.guard))
    return prune(replace(whole, name=name, body=tuple(body), stores=tuple(stores)))

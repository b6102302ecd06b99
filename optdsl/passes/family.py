"""Takes a checked program apart into programs that share nothing between parameters, which any back end can run.

The host computes shared values, and gives them to a program as it gives options. Totals that need no other are made by
one program, a measure, which only reads the parameters and stores each one's terms. Later totals need further
measures. What is left of the block runs last. Each method is such a family too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from optdsl.ir import (
    Assign,
    Broadcast,
    Const,
    Expr,
    Field,
    IsNew,
    Level,
    Load,
    OptionValue,
    Program,
    Select,
    State,
    Store,
    Total,
    Type,
    Var,
    Variant,
    assigned,
    needed,
    op,
    shared_in,
    walk,
)
from optdsl.ir.sharing import SharedValues
from optdsl.passes.first_values import existence_flags
from optdsl.passes.fresh import Fresh
from optdsl.passes.states import described

_IDENTITIES = {"sum": 0.0, "amax": -float("inf"), "amin": float("inf")}


@dataclass(frozen=True)
class Family:
    checked: Program  # The block as the checker left it.
    program: Program
    # What the host computes: the values that `program` is given, and the shared states and modes that it leaves.
    host: Sequence[Assign]
    given: Mapping[str, Var]
    results: Mapping[str, Var]
    reads: Collection[str]  # The shared states whose old values matter to the block.
    totals: Sequence[Total] = ()  # Those whose terms it stores, if it is a measure.
    measures: Sequence[Family] = ()
    methods: Sequence[Family] = ()


def family_of(program: Program) -> Family:
    program = described(program)
    return replace(_block(program), methods=tuple(map(_block, program.methods)))


def _block(checked: Program) -> Family:
    values, totals = SharedValues(), {total.name: total for total in checked.totals}
    merged = [values.add(variant) for variant in checked.variants]
    names = {var: f"<{var.name} {var.version}>" for var in values.varying}

    outputs = ((each, each.stores + each.shared + each.terms) for each in checked.variants)
    reads = set().union(*(shared_in(each.body, (var for x in stores for var in x.reads)) for each, stores in outputs))

    def totals_in(variant: Variant, stores: Iterable[Store]) -> set[str]:
        return shared_in(variant.body, (var for store in stores for var in store.reads)) & totals.keys()

    @cache
    def earlier(total: str) -> set[str]:
        terms = ((each, [term for term in each.terms if term.slot == total]) for each in checked.variants)
        direct = set().union(*(totals_in(*each) for each in terms))
        return direct.union(*map(earlier, direct))

    @cache
    def phase(total: str) -> int:
        return max(map(phase, earlier(total)), default=0) + 1

    def member(made: Sequence[Total]) -> Family:
        """The measure for some totals, or with none the rest."""
        variants, given = [], dict[str, Var]()
        for variant, own in zip(checked.variants, merged, strict=True):
            exports = {var: names[each] for var, each in own.items() if each in names}
            variant = replace(variant, body=tuple(_given(each, exports) for each in variant.body))
            variant = _measure(variant, made) if made else replace(variant, shared=(), terms=())
            variants.append(variant := _trimmed(variant, keeps_states=checked.advances and not made))
            given |= {exports[each.var]: own[each.var] for each in variant.body if each.var in exports}
        advances = checked.advances and not made
        flags = [] if advances else [name for variant in variants for name in existence_flags(variant)]
        fields = *(Field(name, "float") for name in given), *(Field(name, "bool") for name in dict.fromkeys(flags))
        program = replace(checked, variants=tuple(variants), given=fields, advances=advances, methods=())
        if made:
            program = replace(program, requirements=(), reports=(), aliases=(), checks=(), opening=(), probe=())
            program = replace(program, peer=None, layers=(), defaults=(), formerly=())
        results = {} if made else {store.slot: merged[0][store.var] for store in checked.variants[0].shared}
        return Family(checked, program, values.body, given, results, reads, made)

    used = set().union(*(totals_in(each, each.stores + each.shared) for each in checked.variants))
    used = used.union(*map(earlier, used))
    numbers = sorted(set(map(phase, used)))
    measures = (
        member([total for name, total in totals.items() if name in used and phase(name) == at]) for at in numbers
    )
    return replace(member(()), measures=tuple(measures))


def _given(statement: Assign, exports: Mapping[Var, str]) -> Assign:
    if statement.var not in exports:
        return statement
    value: Expr = Broadcast(OptionValue(exports[statement.var]), Level.TENSOR)
    # A truth value would be a flag, for which kernels are compiled.
    return replace(
        statement, value=op("ne", value, Const(0.0)) if statement.var.type is Type.BOOL else value, comment=""
    )


def _measure(variant: Variant, made: Sequence[Total]) -> Variant:
    """It stores each term in a slot, with the reduction's identity where the term doesn't count."""
    body, fresh = list(variant.body), Fresh(variant.body)
    loads = {each.value.slot: each.var for each in body if isinstance(each.value, Load)}
    states, stores = list(variant.states), [replace(store, var=loads[store.slot]) for store in variant.stores]
    for total, term in ((total, term) for total in made for term in variant.terms if term.slot == total.name):
        var, identity = term.var, Const(_IDENTITIES[total.operator])
        for depth, test in reversed(list(enumerate(term.guard))):
            value = Select(test.var, *((var, identity) if test.holds else (identity, var)))
            body.append(Assign(var := fresh(var.name, value), value, term.guard[:depth]))
        states.append(State(total.name, Level.TENSOR, identity, is_term=True))
        stores.append(Store(total.name, var))
    return replace(
        variant, states=tuple(states), body=tuple(body), stores=tuple(stores), shared=(), terms=(), notices=()
    )


def _trimmed(variant: Variant, keeps_states: bool) -> Variant:
    """Without the statements that it doesn't need, nor, unless it is the update, the states."""
    states, stores = variant.states, variant.stores
    if not keeps_states:
        used = assigned(variant)
        work = needed(variant.body, (var for store in stores if store.slot in used for var in store.reads))
        used |= {each.value.slot for each in work if isinstance(each.value, Load)}
        used |= {node.state for each in work for node in walk(each.value) if isinstance(node, IsNew)}
        states = tuple(state for state in states if state.name in used)
        stores = tuple(store for store in stores if store.slot in (*used, "param"))
    kept = {store.slot for store in stores}
    wanted = [var for store in stores for var in store.reads] + [s.first for s in states if isinstance(s.first, Var)]
    wanted += [each.var for each in variant.body if isinstance(each.value, Load) and each.value.slot in kept]
    return replace(variant, states=states, stores=stores, body=needed(variant.body, wanted))

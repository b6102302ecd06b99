"""The stages for `shard_state=True`. They keep the state placed as the setting asks, and the ranks in step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, repeat
from operator import attrgetter, getitem, is_not, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.runtime.distributed import comparison, uneven
from optdsl.runtime.distributed.attendance import require_every_rank
from optdsl.runtime.distributed.transfer import replicas
from optdsl.runtime.formats import format_of
from optdsl.runtime.model import memory
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.placements import Placement, is_worth_cutting
from optdsl.runtime.plan.call import Call
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.state import saving
from optdsl.runtime.steps import selections

_SAMPLES = 16  # The most elements of one gradient that ranks compare.
_SETTING, _LAYOUT = methodcaller("get", "shard_state"), attrgetter("layout")
_ON_THE_HOST = Placement(torch.device("cpu"))


class _Layout(NamedTuple):
    """How the parameters of a call should be sharded. Each list has an item for each position."""

    made_for: Any
    among: list[Any]  # A process group, or None.
    is_shared: list[bool]  # Whether it has a process group.
    is_cut: list[bool]  # Whether it is large enough, too.
    samples: list[Any]  # The index of the elements that ranks compare, or None.
    facts: bytes  # What all ranks must agree in.


class Replicas:
    """The stage that follows the setting, and refuses ranks whose gradients differ. Without the setting it is idle."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._layout: _Layout | None = None

    def __call__(self, call: Call) -> None:
        given = call.given
        if not (given.resolved.shards_state or given.store.owners.sharding.is_in_use):
            return
        sharding = given.store.owners.sharding
        if (ranks := sharding.ranks()) is None and not sharding.is_in_use:
            return
        layout = self._layout
        if layout is None or layout.made_for != _outline(given, ranks, layout.is_shared) or _is_sparse(given, layout):
            layout = _layout_of(given, ranks)
        if ranks is not None and given.grads:
            _compare(given, layout, ranks)
        if layout is not self._layout:
            _move_state(self._rule, given, layout)
            self._layout = layout._replace(made_for=_outline(given, ranks, layout.is_shared))

    def require_ranks(self, name: str, called: str, call: Call) -> None:
        """The stage that refuses a method, `called` so by the user, if one rank would wait for the others in vain."""
        rule, sharding = self._rule.methods[name], call.given.store.owners.sharding
        if not (sharding.is_in_use and self._layout and call.selected and (rule.writes_weights or rule.measures)):
            return
        if not rule.measures:
            selections.changed_by(rule, call := replace(call))
        if call.selected and any(compress(self._layout.is_cut, call.selected.mask)):
            # All ranks have set the weights aside together, and may take very different times to evaluate them.
            reason, is_patient = "each rank has only a part of the state", call.selected.undoes
            require_every_rank([sharding.ranks()], f"{called}()", reason, is_patient=is_patient)


def _outline(inputs: Inputs, ranks: Any, is_shared: Sequence[bool]) -> Any:
    """All that a layout depends on, but for the gradients. A parameter that moves may come to overlap another."""
    sharding, params = inputs.store.owners.sharding, inputs.params
    groups = inputs.group_starts, list(map(_SETTING, inputs.groups))
    addresses = list(map(Tensor.data_ptr, compress(params, is_shared))) if len(is_shared) == len(params) else None
    return sharding, sharding.version, ranks, groups, inputs.ids, list(map(Tensor.size, params)), addresses


def _is_sparse(inputs: Inputs, layout: _Layout) -> bool:
    grads = compress(compress(inputs.grads, inputs.mask), compress(layout.is_shared, inputs.mask))
    return any(map(is_not, map(_LAYOUT, grads), repeat(torch.strided)))


def _layout_of(inputs: Inputs, ranks: Any) -> _Layout:
    sharding, params = inputs.store.owners.sharding, inputs.params
    # Rows of overlapping parameters would be written by several ranks, and gathering would make a sparse step dense.
    unfit = memory.overlapping(range(len(params)), params)
    unfit.update(at for at in inputs.positions if inputs.grads[at].layout != torch.strided)
    sharding.exempt.update(map(inputs.ids.__getitem__, unfit))
    among = [sharding.wanted(param, inputs.groups[inputs.group_of(at)]) for at, param in enumerate(params)]
    is_shared = [each is not None for each in among]
    is_cut = [shared and is_worth_cutting(x, ranks.size()) for x, shared in zip(params, is_shared, strict=True)]
    cut = list(compress(params, is_cut))
    count = max(1, min(_SAMPLES, comparison.ROOM // max(1, len(cut))))
    samples = [
        _sample_of(param.shape, count) if is_sampled and param.device == cut[0].device else None
        for param, is_sampled in zip(params, is_cut, strict=True)
    ]
    facts = repr([(each.shape, each.dtype) for each in compress(params, is_shared)]).encode()
    return _Layout(None, among, is_shared, is_cut, samples, facts)


def _sample_of(shape: Sequence[int], count: int) -> tuple[int | slice, ...]:
    """The index of at most `count` elements, spread along the longest axis."""
    along = shape.index(max(shape))
    return tuple(slice(None, None, -(-size // count)) if at == along else size // 2 for at, size in enumerate(shape))


def _compare(inputs: Inputs, layout: _Layout, ranks: Any) -> None:
    """Refuses ranks that would gather different tensors, or whose rows would follow different gradients."""
    first = next(compress(inputs.params, layout.is_cut), next(compress(inputs.params, layout.is_shared), None))
    if first is not None and memory.has_values(first):
        uneven.refuse_inside_join()
        sampled = list(map(all, zip(layout.samples, inputs.mask, strict=True)))
        samples: list[Any] = list(map(getitem, compress(inputs.grads, sampled), compress(layout.samples, sampled)))
        facts = layout.facts + bytes(compress(inputs.mask, layout.is_shared))
        comparison.require_alike(facts, samples, replicas(ranks, first.device), first.device)


def _move_state(rule: Rule, inputs: Inputs, layout: _Layout) -> None:
    """Makes whole the state of the parameters that are to be placed anew. Planning then cuts what should be cut."""
    store, wanted = inputs.store, dict(zip(inputs.ids, layout.among, strict=True))
    sharding = store.owners.sharding

    def moves(param: Tensor) -> bool:
        return sharding.among.get(id(param), wanted[id(param)]) is not wanted[id(param)] and bool(store.read(param))

    if any(map(moves, inputs.params)):
        groups = [{**group, "params": list(filter(moves, group["params"]))} for group in inputs.groups]
        for param, saved in saving.gather(rule, groups, store, "step() after a change of shard_state").items():
            for name, value in saved.items():
                store.visible[param][name] = format_of(name, value).live_form(value, _ON_THE_HOST, param, name)
    # A parameter that has been taken out of its group keeps its state, and may come back.
    sharding.update({key: sharding.among[key] for key in sharding.among.keys() & map(id, store.visible)} | wanted)

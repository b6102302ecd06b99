"""Finds what follows from a parameter's shape, dtype and layout: its variant, its formats and its back end."""

from collections.abc import Hashable
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from optdsl.common.views import Seen
from optdsl.runtime.formats import slots_for
from optdsl.runtime.model import memory
from optdsl.runtime.model.options import seen_as
from optdsl.runtime.model.rule import Rule, Variant
from optdsl.runtime.model.view import View
from optdsl.runtime.placements import Home, Placements
from optdsl.runtime.plan import routing, viewed
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.keys import BucketKey
from optdsl.runtime.plan.routing import Route


class Kind(NamedTuple):
    key: BucketKey  # The key before `with_flags`.
    seen: Seen
    view: View
    kernel_view: View  # The view with the strides of the parameter and its gradient, which kernels follow.
    viewed: "Kind | None" = None  # The kind that spares the matrix stage its work on rows and columns, if one does.


# Caches the kinds of plain tensors that kernels serve. Layers repeat their shapes, and so do optimizers.
KNOWN: dict[Hashable, Kind] = {}
_MOST_KNOWN = 4096
_FACTS = attrgetter("__class__", "dtype", "device", "shape")


class Kinds:
    """Finds the kinds of one call's parameters."""

    def __init__(self, rule: Rule, inputs: Inputs) -> None:
        self._rule, self._inputs = rule, inputs
        self._checked: set[BucketKey] = set()  # What can be built depends on the environment, so each call asks again.

    def of(self, position: int, number: int, is_shared: bool) -> Kind:
        """The kind of a parameter of group `number`. `is_shared` tells that its memory meets another's."""
        inputs = self._inputs
        param, settings = inputs.params[position], inputs.resolved.settings[number]
        chosen = inputs.settings_of(position).state_dtype if settings.keep_32bit else None
        owners, grad = inputs.store.owners, inputs.grads[position]
        arrays = owners.placements_of(param, inputs.groups[number])
        has_copies = (replicas := owners.replicas_of(param, inputs.groups[number])) is not None and replicas.size() > 1
        facts = self._rule, settings, chosen, arrays, is_shared, has_copies, inputs.waits, _facts(param), _facts(grad)
        if (kind := KNOWN.get(facts)) and (kind.key in self._checked or self._is_still_preferred(kind.key)):
            return kind
        kind = self._work_out(position, number, arrays, is_shared)
        if kind.key.route.backend.is_kernel and all(facts[-2:]) and not arrays.weights.opens:
            if len(KNOWN) >= _MOST_KNOWN:
                KNOWN.clear()
            # Kinds with equal keys share one object, which is quicker to compare.
            kind = KNOWN[facts] = kind._replace(key=KNOWN.setdefault(kind.key, kind).key)
        return kind

    def _is_still_preferred(self, key: BucketKey) -> bool:
        if key.route == routing.preferred(key.settings.backend, key.device):
            self._checked.add(key)
        return key in self._checked

    def _work_out(self, position: int, number: int, arrays: Placements, is_shared: bool) -> Kind:
        inputs, owners, label = self._inputs, self._inputs.store.owners, self._inputs.label(position)
        param, grad, group = inputs.params[position], inputs.grads[position], inputs.groups[number]
        variant = self._rule.variant_serving(seen := seen_as(self._rule, group, param, label), label)
        kind, form = self._kind(position, number, arrays, is_shared, variant, seen), variant.viewed
        if not (form and viewed.suits(form, seen, kind.view, kind.key.slots, grad, bool(owners.sharers(param, group)))):
            return kind
        arrays = owners.with_owned(arrays, (x for x in form.states if x.follows_views), group, seen, Home(seen), label)
        return kind._replace(viewed=self._kind(position, number, arrays, is_shared, form, seen))

    def _kind(
        self, position: int, number: int, arrays: Placements, is_shared: bool, variant: Variant, seen: Seen
    ) -> Kind:
        rule, inputs, label = self._rule, self._inputs, self._inputs.label(position)
        param, grad, settings = inputs.params[position], inputs.grads[position], inputs.resolved.settings[number]
        slots = slots_for(variant, param, grad, label, inputs.settings_of(position))
        view = arrays.weights.view(param, label)
        inputs.store.owners.check_gradient(param, grad, label, settings.differentiable)
        param, grad = arrays.weights.local(param), arrays.weights.local(grad)
        # All ranks agree on whether a shard pauses, though each may choose another route for it.
        pauses = bool(view.splits) and not variant.is_elementwise and 0 not in view.whole
        if pauses and is_shared:
            raise RuntimeError(f"{label} is sharded and shares memory with another parameter: pass each one once")
        route = routing.choose(param, grad, label, variant, slots, settings, is_shared)
        is_sparse = grad.layout != torch.strided
        if arrays.offloaded:
            route = routing.for_offloaded(route, param.device, label, settings)
        laid_out = view.laid_out(param, grad) if route.backend.is_kernel and not is_sparse else view
        if route.backend.is_kernel and not viewed.can_walk(variant, seen, laid_out, slots):
            route = Route(routing.fallback_on(param.device), "the rule's views would need a copy of its memory")
        is_ordinary = param.device.type in ("cpu", "cuda") and not settings.differentiable
        key = BucketKey(
            rule,
            variant,
            settings,
            route,
            param.device,
            slots,
            seen=seen if variant.reads_shape else Seen(((1,) * len(seen.shape) * variant.reads_ndim,)),
            is_sparse=is_sparse,
            is_empty=0 in view.whole,
            arrays=arrays,
            is_fake=not (param.is_meta or memory.has_values(param)),
            is_addressed=is_ordinary and memory.has_address(param) and (is_sparse or memory.has_address(grad)),
            pauses=pauses,
            waits=inputs.waits and param.is_cuda,
            in_rows=is_sparse,
            joins_rows=is_sparse and param.ndim == 1 and slots.block > 1,
        )
        return Kind(key, seen, view, laid_out if route.backend.is_kernel else view)


def _facts(tensor: Tensor) -> Hashable:
    """All that a kind depends on in a tensor in plain memory, or None for any other tensor."""
    if not memory.has_address(tensor):
        return None
    layout = tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return _FACTS(tensor), layout, tensor.is_neg(), tensor.is_conj()

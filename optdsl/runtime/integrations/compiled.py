"""The step under `torch.compile`: one opaque operator, which runs the eager step.

The kernels are already fused, so tracing them would gain nothing and cost time for every tensor. The graph sees the
parameters, the gradients and the float options, which is what orders the step among the work around it. The state
stays behind a handle. A graph with no other work needs none of them, so its cost is the same for any model.
"""

import ast
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor

from optdsl.common.settings import SETTINGS
from optdsl.runtime.integrations import compiled_graph
from optdsl.runtime.integrations.adapters.base import params_of
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.inputs import Inputs

Mode = Literal["eager", "in place", "on copies"]
GroupsWithRules = Sequence[tuple[Group, Rule]]

# Traced code always sees capturable=True, which Dynamo sets for every optimizer.
_LIVE_SETTINGS = [
    x.name for x in SETTINGS.values() if x.kept != "argument" and not x.is_option and x.name != "capturable"
]

_SEQUENCE = "sequence of "

_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_handles = itertools.count()

_library = torch.library.Library("optdsl", "DEF")
# Inductor's time grows as the parameters times the arguments, so `skipped` lists the few without a gradient.
_ARGUMENTS = "Tensor[] grads, int[] skipped, Tensor[] tensors, float[] numbers, str kinds, SymInt handle"
# The steps keep state that the graph can't see, so the graph's own capture must leave them out. Exact strides, the
# default, would have Inductor trace them twice.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_fixed_stride_order)


def register(optimizer: Any) -> int:
    """Gives an optimizer the number by which the operators find it."""
    handle = next(_handles)
    _optimizers[handle] = optimizer
    return handle


def outline(groups: GroupsWithRules) -> list[list[Any]]:
    """The parameters and settings that the operator takes from the live groups, which traced code changes too late."""
    return [
        [*map(id, group["params"]), *[_known(group.get(name)) for name in _LIVE_SETTINGS if name not in rule.own_keys]]
        for group, rule in groups
    ]


def _known(setting: Any) -> Any:
    """A setting's value. Dynamo may have made a symbol of an integer, and `index` has it guard on the value."""
    return operator.index(setting) if isinstance(setting, int) else setting


def _can_be_an_operator(optimizer: Any, graph_allows: Callable[[Any], bool]) -> bool:
    """Whether the step can go in the graph. If so, starts to build its kernels while torch's compiler works."""
    # A subclass that takes over dispatch, as DTensor does, may run the operator on other tensors, or twice.
    if any(type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__ for param in params_of(optimizer)):
        return False
    try:
        if any(group.get("differentiable") for group in optimizer.param_groups) or not graph_allows(optimizer):
            return False
    except (ImportError, AttributeError):  # This release of torch lacks the private hooks.
        return False
    for part in optimizer._optdsl_parts:
        part._optdsl.start_builds(Inputs(part.param_groups, part._optdsl.store({})))
    return True


def prepare_alone(optimizer: Any) -> bool:
    """Whether the step is all that the graph does, so that Dynamo need see no parameter."""
    return _can_be_an_operator(optimizer, compiled_graph.is_alone)


def prepare(optimizer: Any, traced: list[list[Any]]) -> Mode:
    """Chooses how the graph holds the step. `traced` is the outline of the groups that the traced code has."""
    is_live = traced == outline(optimizer._optdsl_groups_with_rules())
    if not (is_live and _can_be_an_operator(optimizer, compiled_graph.watch)):
        return "eager"
    return "on copies" if any(param.is_complex() for param in params_of(optimizer)) else "in place"


def trace_step(mode: Mode, groups: GroupsWithRules, handle: int) -> bool:
    """Puts the step in the graph, and tells whether it could. Dynamo traces this, so it does little for a parameter."""
    if mode == "eager":
        return False
    params: list[Tensor] = []
    grads: list[Tensor] = []
    skipped: list[int] = []
    for group, rule in groups:
        moves_idle_parameters = rule.moves_idle_parameters
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                if moves_idle_parameters:
                    return False
                skipped.append(len(params) + len(skipped))
            elif grad.is_sparse:
                return False
            else:
                params += [param]
                grads += [grad]
    # The traced code may have changed an option, and such a change reaches the group only after the graph has run.
    values = [x for group, rule in groups for each in rule.options_in_groups for x in _members(group[each.name])]
    kinds = [_kind(value) for value in values]
    tensors = [value for value, kind in zip(values, kinds, strict=True) if kind == "tensor"]
    numbers = [float(value) for value, kind in zip(values, kinds, strict=True) if kind == "number"]
    arguments = params, grads, skipped, tensors, numbers, "\n".join(kinds), handle
    with torch.no_grad():
        if mode == "on copies":
            for param, updated in zip(params, torch.ops.optdsl.stepped(*arguments), strict=True):
                param.copy_(updated)
        elif params:
            torch.ops.optdsl.step(*arguments)
    return True


def _kind(value: Any) -> str:
    """How an option reaches the operator: in one of its lists, as this literal, as members, or from the live group."""
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, (tuple, list)):
        return f"{_SEQUENCE}{len(value)}"
    return "tensor" if isinstance(value, Tensor) else "number" if isinstance(value, (int, float)) else "live"


def _members(option: Any) -> Sequence[Any]:
    """A value, and then its members at any depth."""
    members = option if isinstance(option, (tuple, list)) else ()
    return [option, *[each for member in members for each in _members(member)]]


def _traced_groups(optimizer: Any, tensors: list[Tensor], numbers: list[float], kinds: str) -> list[dict[str, Any]]:
    """Copies of the live groups, with the options that the graph has passed to the operator."""
    lists: dict[str, Iterator[Any]] = {"tensor": iter(tensors), "number": iter(numbers)}
    pending = iter(kinds.split("\n"))

    def as_traced(live: Any, *path: int) -> Any:
        kind = next(pending)
        if kind.startswith(_SEQUENCE):
            return tuple(as_traced(live, *path, at) for at in range(int(kind.removeprefix(_SEQUENCE))))
        if kind == "live":
            return reduce(operator.getitem, path, live)
        return next(lists[kind]) if kind in lists else ast.literal_eval(kind)

    copies = [(dict(group), rule) for group, rule in optimizer._optdsl_groups_with_rules()]
    for group, rule in copies:
        for name in (option.name for option in rule.options_in_groups):
            group[name] = as_traced(group[name])
    return [group for group, _ in copies]


def _run_in_place(params: list[Tensor], grads: list[Tensor], skipped: list[int], *rest: Any) -> None:
    *options, handle = rest
    optimizer = _optimizers[handle]
    live = params_of(optimizer)
    positions = sorted(set(range(len(live))).difference(skipped))
    grad_at = dict(zip(positions, grads, strict=True))
    # State is keyed by the live parameters, so each is pointed at any copy of it that the graph has handed over.
    swapped = [(live[at], live[at].data, x) for at, x in zip(positions, params, strict=True) if live[at] is not x]
    try:
        for param, _, copy in swapped:
            param.data = copy
        optimizer._optdsl_update(_traced_groups(optimizer, *options), list(map(grad_at.get, range(len(live)))))
    finally:
        for param, data, _ in swapped:
            param.data = data


def _run_on_copies(params: list[Tensor], *rest: Any) -> list[Tensor]:
    copies = list(map(_copy, params))
    _run_in_place(copies, *rest)
    return copies


def _run_alone(handle: int) -> None:
    optimizer = _optimizers[handle]
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise RuntimeError("this step was compiled before a group had differentiable=True: call torch.compiler.reset()")
    optimizer._optdsl_update()
    # torch's operations count no writes inside an operator, and the graph counts only the declared ones.
    torch.autograd.graph.increment_version([param for param in params_of(optimizer) if param.grad is not None])


def _copy(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor).copy_(tensor)


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> None:
    name = _library.define(schema, tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"optdsl::{name}", fake, lib=_library)


_define(f"step(Tensor(a!)[] params, {_ARGUMENTS}) -> ()", _run_in_place, lambda *_: None, *_TAGS)
# Inductor can't lower an operator that writes complex tensors in place, so `stepped` returns updated copies.
_STEPPED = f"stepped(Tensor[] params, {_ARGUMENTS}) -> Tensor[]"
_define(_STEPPED, _run_on_copies, lambda params, *_: list(map(torch.empty_like, params)), *_TAGS)
# `lone_step` takes no tensor, so it must be kept from being run as a constant by freezing, or dropped as dead code.
_define("lone_step(SymInt handle) -> ()", _run_alone, lambda _: None, *_TAGS, torch.Tag.nondeterministic_seeded)
torch.fx.has_side_effect(torch.ops.optdsl.lone_step.default)
_define("opaque_copy(Tensor tensor) -> Tensor", _copy, torch.empty_like)

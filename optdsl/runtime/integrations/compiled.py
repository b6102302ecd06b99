"""The step under `torch.compile`: one opaque operator, which runs the eager step.

The kernels are already fused, so tracing them would gain nothing and cost time for every tensor. The graph sees the
parameters, the gradients and the float options, which is what orders the step among the work around it. The state
stays behind a handle. A graph with no other work needs none of them, so its cost is the same for any model.
"""

import ast
import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from optdsl.common.settings import SETTINGS
from optdsl.runtime.integrations import compiled_graph
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.inputs import Inputs

Mode = Literal["eager", "in place", "on copies"]

# Traced code always sees capturable=True, which Dynamo sets for every optimizer.
_LIVE_SETTINGS = [
    x.name for x in SETTINGS.values() if x.kept != "argument" and not x.is_option and x.name != "capturable"
]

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


def outline(groups: Sequence[Group], rule: Rule) -> list[list[Any]]:
    """The parameters and settings that the operator takes from the live groups, which traced code changes too late."""
    names = [name for name in _LIVE_SETTINGS if name not in rule.own_keys]
    return [[*map(id, group["params"]), *[_known(group.get(name)) for name in names]] for group in groups]


def _known(setting: Any) -> Any:
    """A setting's value. Dynamo may have made a symbol of an integer, and `index` has it guard on the value."""
    return operator.index(setting) if isinstance(setting, int) else setting


def _suits_an_operator(inputs: Inputs) -> bool:
    return not (
        # A subclass that takes over dispatch, as DTensor does, may run the operator on other tensors, or twice.
        any(type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__ for param in inputs.params)
        # The operator has no derivative.
        or any(group.get("differentiable") for group in inputs.groups)
    )


def prepare_alone(optimizer: Any) -> bool:
    """Whether the step is all that the graph does, so that Dynamo need see no parameter. If so, starts its builds."""
    inputs = Inputs(optimizer.param_groups, optimizer._optdsl.store({}))
    if not (_suits_an_operator(inputs) and compiled_graph.is_alone(optimizer)):
        return False
    optimizer._optdsl.start_builds(inputs)
    return True


def prepare(optimizer: Any, traced: list[list[Any]]) -> Mode:
    """Chooses how the graph holds the step. `traced` is the outline of the groups that the traced code has."""
    inputs = Inputs(optimizer.param_groups, optimizer._optdsl.store({}))
    is_live = traced == outline(inputs.groups, optimizer._optdsl.rule)
    if not is_live or not (_suits_an_operator(inputs) and compiled_graph.watch(optimizer)):
        return "eager"
    # The C compiler works while torch's does.
    optimizer._optdsl.start_builds(inputs)
    return "on copies" if any(param.is_complex() for param in inputs.params) else "in place"


def trace_step(mode: Mode, rule: Rule, groups: Sequence[Group], handle: int) -> bool:
    """Puts the step in the graph, and tells whether it could. Dynamo traces this, so it does little for a parameter."""
    if mode == "eager":
        return False
    params: list[Tensor] = []
    grads: list[Tensor] = []
    skipped: list[int] = []
    for group in groups:
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                skipped.append(len(params) + len(skipped))
            elif grad.is_sparse:
                return False
            else:
                params += [param]
                grads += [grad]
    if skipped and rule.moves_idle_parameters:
        return False
    # The traced code may have changed an option, and such a change reaches the group only after the graph has run.
    values = [value for group in groups for each in rule.options_in_groups for value in _members(group[each.name])]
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
    """How an option reaches the operator: in one of its lists, as this literal, or from the live group."""
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    return "tensor" if isinstance(value, Tensor) else "number" if isinstance(value, (int, float)) else "live"


def _members(option: Any) -> Sequence[Any]:
    return option if isinstance(option, (tuple, list)) else (option,)


def _run(
    positions: Iterable[int], grads: list[Tensor], tensors: list[Tensor], numbers: list[float], kinds: str, handle: int
) -> None:
    """Steps the live parameters at `positions`, with the graph's gradients and options."""
    optimizer = _optimizers[handle]
    lists: dict[str, Iterator[Any]] = {"tensor": iter(tensors), "number": iter(numbers)}
    pending = iter(kinds.split("\n"))

    def as_traced(live: Any) -> Any:
        kind = next(pending)
        return next(lists[kind]) if kind in lists else live if kind == "live" else ast.literal_eval(kind)

    groups = [dict(group) for group in optimizer.param_groups]
    for group in groups:
        for name in (option.name for option in optimizer._optdsl.rule.options_in_groups):
            live = group[name]
            group[name] = tuple(map(as_traced, live)) if isinstance(live, tuple | list) else as_traced(live)

    count = sum(len(group["params"]) for group in groups)
    optimizer._optdsl_update(groups, list(map(dict(zip(positions, grads, strict=True)).get, range(count))))


def _stepped(handle: int, skipped: list[int]) -> dict[int, Tensor]:
    """The live parameters that have a gradient in the graph, by position."""
    groups = _optimizers[handle].param_groups
    params = dict(enumerate(itertools.chain.from_iterable(group["params"] for group in groups)))
    return {position: params[position] for position in sorted(params.keys() - skipped)}


def _run_in_place(params: list[Tensor], grads: list[Tensor], skipped: list[int], *rest: Any) -> None:
    stepped = _stepped(handle=rest[-1], skipped=skipped)
    with _standing_in(stepped.values(), params):
        _run(stepped.keys(), grads, *rest)


def _run_on_copies(params: list[Tensor], *rest: Any) -> list[Tensor]:
    copies = list(map(_copy, params))
    _run_in_place(copies, *rest)
    return copies


def _run_alone(handle: int) -> None:
    optimizer = _optimizers[handle]
    groups = optimizer.param_groups
    if any(group.get("differentiable") for group in groups):
        raise RuntimeError("this step was compiled before a group had differentiable=True: call torch.compiler.reset()")
    optimizer._optdsl_update(groups)
    # torch's operations count no writes inside an operator, and the graph counts only the declared ones.
    params = (param for group in groups for param in group["params"])
    torch.autograd.graph.increment_version([param for param in params if param.grad is not None])


def _copy(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor).copy_(tensor)


@contextlib.contextmanager
def _standing_in(own: Iterable[Tensor], given: list[Tensor]) -> Iterator[None]:
    """Points each parameter at the copy of it that the graph has handed over, since state is keyed by `own`."""
    swapped = [(param, param.data, copy) for param, copy in zip(own, given, strict=True) if param is not copy]
    try:
        for param, _, copy in swapped:
            param.data = copy
        yield
    finally:
        for param, data, _ in swapped:
            param.data = data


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

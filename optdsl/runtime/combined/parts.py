"""Checks that optimizers can be combined, and works out what they have in common."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor

from optdsl.common.interface import IDLE
from optdsl.runtime.integrations.adapters.base import params_of
from optdsl.runtime.model import memory
from optdsl.runtime.model.options import label_of
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import defaults_for, limit_of, max_grad_norm_of
from optdsl.runtime.optimizer import GeneratedOptimizer
from optdsl.runtime.plan.inputs import Inputs

Parts = Sequence[GeneratedOptimizer]

# A combined optimizer does the work of these itself, so it would pass over a subclass's.
_NOT_CALLED = ("step", "zero_grad", "load_state_dict", "train", "eval")


def name_of(parts: Parts, number: int) -> str:
    return f"part {number} ({parts[number]._optdsl.rule.name})"


def flattened(optimizers: Sequence[Any]) -> Iterator[GeneratedOptimizer]:
    """The parts that `combine`'s arguments stand for. A combined optimizer stands for its own."""
    for number, optimizer in enumerate(optimizers):
        if not hasattr(optimizer, "_optdsl_parts") or isinstance(optimizer, type):
            is_class, cls = isinstance(optimizer, type), type(optimizer)
            found = f"the class {optimizer.__name__}" if is_class else f"a {cls.__module__}.{cls.__qualname__}"
            raise TypeError(
                f"combine takes optimizers that optdsl built, each as an argument of its own, such as "
                f"optdsl.optim.AdamW(params), but argument {number} is {found.replace('builtins.', '')}"
            )
        for part in optimizer._optdsl_parts:
            _refuse_overrides(part)
            yield part


def _refuse_overrides(part: GeneratedOptimizer) -> None:
    cls = type(part)
    generated = next(each for each in cls.__mro__ if isinstance(vars(each).get("rule"), Rule))
    for name in (*_NOT_CALLED, *part._optdsl.rule.methods):
        own, inherited = (inspect.unwrap(getattr(each, name, None)) for each in (cls, generated))  # type: ignore[arg-type]
        if own is not inherited:
            raise TypeError(
                f"{cls.__name__} has a {name}() of its own, which a combined optimizer would not call, since it works "
                "on all its parts at once. Move that code to a hook, or to a wrapper's spec"
            )


def refuse_shared_parameters(parts: Parts) -> None:
    """Refuses a parameter that is in two parts, as itself or as another tensor on the same memory."""
    owners: dict[Hashable, int] = {}
    for number, part in enumerate(parts):
        members = ((group, *each) for group in part.param_groups for each in enumerate(group["params"]))
        for position, (group, index, param) in enumerate(members):
            if (owner := owners.setdefault(_identity(param), number)) != number:
                raise ValueError(
                    f"{label_of(group, index, position)} of {name_of(parts, number)} is in {name_of(parts, owner)} "
                    "too, and would be stepped twice. Give each parameter to one part, also if two layers share it"
                )


def _identity(param: Tensor) -> Hashable:
    address = memory.has_address(param) and param.numel() and not memory.lacks_memory(param) and param.data_ptr()
    return (param.device, address) if address else id(param)


def share_limit(parts: Parts, max_grad_norm: float | None) -> None:
    """Gives every group the one `max_grad_norm`, unless a part was given another."""
    limit = limit_of(max_grad_norm)
    takers = [at for at, part in enumerate(parts) if "max_grad_norm" in defaults_for(part._optdsl.rule)]
    own = {at: max_grad_norm_of(parts[at]._optdsl.rule, parts[at].param_groups) for at in takers}
    if max_grad_norm is None and len(set(own.values())) <= 1:
        return
    for number in (at for at in takers if own[at] not in (0, limit)):
        raise ValueError(
            f"{name_of(parts, number)} has max_grad_norm={own[number]}, but a combined optimizer has one norm, over "
            "all its parts. Pass max_grad_norm to combine(), and to none of them"
        )
    if limit and not takers:
        raise ValueError("combine can't take max_grad_norm here: each part's spec has its own option of that name")
    for number in takers:
        for group in (parts[number].defaults, *parts[number].param_groups):
            group["max_grad_norm"] = limit or None


def share_lock_and_clipping(parts: Parts) -> None:
    """Gives all parts the first one's lock, `grad_norm` and `skipped_steps`."""
    for part in parts[1:]:
        part._optdsl_lock = part._optdsl.lock = parts[0]._optdsl.lock
        if part._optdsl_clipping is not parts[0]._optdsl_clipping:
            part._optdsl_clipping = part._optdsl.plans.clipping = parts[0]._optdsl_clipping
            part._optdsl.plans.clear()


def check_shapes(parts: Parts, rule: Rule, _: Inputs) -> None:
    """Refuses to measure flat partitions, which any part may have been given in place of its parameters."""
    for part in parts:
        part._optdsl_adapters.shapes.check(rule, params_of(part), are_all=True)


def methods_of(parts: Parts) -> dict[str, Callable[..., Any]]:
    """The generated functions of the parts' methods, each of which only passes its name to `_optdsl_call`."""
    found = ((rule, name, type(part)) for part in parts for name, rule in part._optdsl.rule.methods.items())
    # One that reads gradients also takes `zero_grad`, so it wins.
    return {name: getattr(cls, name) for _, name, cls in sorted(found, key=lambda x: x[0].reads_grad) if name != IDLE}


def common_defaults(parts: Parts) -> dict[str, Any]:
    """The arguments that all parts have, with the first part's values."""
    defaults = {key: value for key, value in parts[0].defaults.items() if all(key in x.defaults for x in parts)}
    return defaults | {"differentiable": any(each.defaults.get("differentiable") for each in parts)}

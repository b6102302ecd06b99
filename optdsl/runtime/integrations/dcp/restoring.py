"""Has `set_state_dict` hand an optimizer its checkpoint whole, in each of the forms that torch's options give."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import state_dict as torchs
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.distributed.owners import replicas
from optdsl.runtime.integrations.dcp import flat
from optdsl.runtime.integrations.dcp.reading import blank
from optdsl.runtime.model.view import Shape


def allocate_state(original: Callable[..., None], optimizer: Any) -> None:
    """torch allocates no state for an optimizer that has gradients, so those are set aside meanwhile."""
    params = [param for group in optimizer.param_groups for param in group["params"]] if _is_ours(optimizer) else []
    aside = [(param, param.grad) for param in params if param.grad is not None and not optimizer.state]
    try:
        for param, _ in aside:
            param.grad = None
        original(optimizer)
    finally:
        for param, grad in aside:
            param.grad = grad


def load_state(original: Callable[..., None], model: Any, optimizers: Iterable[Any], saved: Any, info: Any) -> None:
    for optimizer in optimizers:
        if info.handle_optim and _is_ours(optimizer):
            _load(original, model, optimizer, saved, info)
        else:
            original(model, (optimizer,), saved, info)


def _is_ours(optimizer: Any) -> bool:
    """accelerate and Lightning pass a wrapper, which holds the optimizer under this name."""
    return hasattr(optimizer, "_optdsl") or hasattr(getattr(optimizer, "optimizer", None), "_optdsl")


def _load(original: Callable[..., None], model: Any, optimizer: Any, saved: Any, info: Any) -> None:
    torchs._init_optim_state(optimizer)
    names = [[info.fqn_param_mapping[param] for param in group["params"]] for group in optimizer.param_groups]
    if info.broadcast_from_rank0 and not info.fsdp_modules:
        saved = _broadcast(saved, names, model, optimizer)
    elif saved and "state" not in saved:
        saved = _nested(saved, names, optimizer)
    if info.fsdp_modules or not saved:  # FSDP1 shards the state in its own way.
        original(model, (optimizer,), saved, info)
    else:
        optimizer.load_state_dict(_own_part(model, optimizer, saved, info))


def _nested(saved: Mapping[str, Any], names: list[list[Any]], optimizer: Any) -> dict[str, Any]:
    """Flattening keeps nothing of a group without parameters, so that stays as it is."""
    nested = flat.nested(saved, names)
    pairs = zip(nested["param_groups"], optimizer.param_groups, strict=True)
    return nested | {"param_groups": [group if group["params"] else dict(live) for group, live in pairs]}


def _own_part(model: Any, optimizer: Any, saved: Mapping[str, Any], info: Any) -> dict[str, Any]:
    """A state dict may hold several optimizers' parameters. One that its groups list, with no state, had none."""
    state = {name: each for name, each in saved["state"].items() if each}
    listed = (name for group in saved["param_groups"] for name in group["params"])
    state = {name: {} for name in listed} | state
    own: dict[str, Any] = torchs._split_optim_state_dict(model, optimizer, {**saved, "state": state}, info)
    # torch leaves out the state of a parameter that is frozen now.
    own["state"] |= {name: state[name] for group in own["param_groups"] for name in group["params"] if name in state}
    return own


class _Outline(NamedTuple):
    """Stands for a tensor until its values have been sent."""

    shape: Shape
    dtype: torch.dtype


def _broadcast(saved: Any, names: list[list[Any]], model: Any, optimizer: Any) -> dict[str, Any]:
    """Sends rank 0's checkpoint one tensor at a time. Each rank keeps only its own shard of a full-size state."""

    def outline(tensor: Tensor) -> Any:
        return _Outline(tuple(tensor.shape), tensor.dtype) if tensor.ndim else tensor.cpu()

    is_sender = dist.get_rank() == 0
    dist.broadcast_object_list(sent := [tree_map_only(Tensor, outline, saved) if is_sender else None], src=0)
    outlines: Any = sent[0]
    if outlines and "state" not in outlines:
        outlines = _nested(outlines, names, optimizer)
        saved = _nested(saved, names, optimizer) if is_sender else saved
    live = torchs.get_optimizer_state_dict(model, optimizer)["state"]
    device = dtensors.local(next(param for group in optimizer.param_groups for param in group["params"])).device
    device_type = replicas(dist.group.WORLD, device).device_type

    def receive(value: Any, whole: Any, current: Any, siblings: list[Any]) -> Any:
        if not isinstance(value, _Outline):
            return value
        whole = whole.to(device_type) if is_sender else torch.empty(value.shape, dtype=value.dtype, device=device_type)
        dist.broadcast((whole := whole.contiguous()).view(torch.uint8) if whole.numel() else whole, src=0)
        if not dtensors.is_dtensor(target := blank(*value, current, siblings)):
            return whole.cpu()
        part = dtensors.view_of(target, "a state").part_of(whole).to(dtensors.local(target).device, copy=True)
        return dtensors.placed_like(target, part, value.shape)

    def received(value: Any, whole: Any, current: Any, siblings: list[Any]) -> Any:
        if not isinstance(value, Mapping):
            return tree_map(
                lambda a, b: receive(a, b, current, siblings), value, whole, is_leaf=lambda x: isinstance(x, _Outline)
            )
        current = current if isinstance(current, Mapping) else {}
        return {key: received(each, whole[key], current.get(key), siblings) for key, each in value.items()}

    source = saved if is_sender else outlines
    state = {
        name: received(each, source["state"][name], live.get(name), tree_leaves(live.get(name)))
        for name, each in outlines["state"].items()
    }
    return {"state": state, "param_groups": received(outlines["param_groups"], source["param_groups"], None, [])}

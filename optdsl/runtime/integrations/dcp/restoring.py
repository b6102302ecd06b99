"""Has `set_state_dict` hand an optimizer its checkpoint whole, in each of the forms that torch's options give."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import state_dict as torchs
from torch.utils._pytree import tree_leaves, tree_map_only

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.distributed.transfer import replicas
from optdsl.runtime.integrations.dcp import flat
from optdsl.runtime.integrations.dcp.reading import sharded_alike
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


@dataclass(frozen=True)
class _Outline:
    """Stands for a tensor until its values have been sent."""

    shape: Shape
    dtype: torch.dtype


def _broadcast(saved: Any, names: list[list[Any]], model: Any, optimizer: Any) -> Any:
    """Sends rank 0's checkpoint one tensor at a time. Each rank keeps only its own shard of a full-size state."""
    is_sender = dist.get_rank() == 0
    dist.broadcast_object_list(sent := [tree_map_only(Tensor, _outline, saved) if is_sender else None], src=0)
    if not (outlines := sent[0]):
        return {}
    if "state" not in outlines:
        outlines = _nested(outlines, names, optimizer)
    if not is_sender:
        saved = outlines
    elif "state" not in saved:
        saved = _nested(saved, names, optimizer)
    live: Any = torchs.get_optimizer_state_dict(model, optimizer)["state"]
    first = next(param for group in optimizer.param_groups for param in group["params"])
    device = replicas(dist.group.WORLD, dtensors.local(first).device).device_type
    state = {
        name: _received(each, saved["state"][name], live.get(name), tree_leaves(live.get(name)), device)
        for name, each in outlines["state"].items()
    }
    return {
        "state": state,
        "param_groups": _received(outlines["param_groups"], saved["param_groups"], None, [], device),
    }


def _outline(tensor: Tensor) -> Any:
    return _Outline(tuple(tensor.shape), tensor.dtype) if tensor.ndim else tensor.cpu()


def _received(outline: Any, whole: Any, current: Any, siblings: list[Any], device: str) -> Any:
    """`outline` with tensors again. `whole` has them on rank 0, and `current` is the live optimizer's counterpart."""
    if isinstance(outline, Mapping):
        current = current if isinstance(current, Mapping) else {}
        return {key: _received(each, whole[key], current.get(key), siblings, device) for key, each in outline.items()}
    if isinstance(outline, list | tuple):
        return type(outline)(_received(*pair, None, siblings, device) for pair in zip(outline, whole, strict=True))
    if not isinstance(outline, _Outline):
        return outline
    if isinstance(whole, Tensor):
        whole = whole.detach().to(device).contiguous()
    else:
        whole = torch.empty(outline.shape, dtype=outline.dtype, device=device)
    if whole.numel():
        dist.broadcast(whole.view(-1).view(torch.uint8), src=0)  # Not every dtype can be sent as it is.
    if (model := sharded_alike(outline.shape, outline.dtype, current, siblings)) is None:
        return whole.cpu()
    part = dtensors.own_part(whole, model.device_mesh, model.placements, "a state")
    return dtensors.placed_like(model, part.to(dtensors.local(model).device), outline.shape)

"""Names a model's weights as torch's distributed checkpoints do, and reads them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from optdsl.checkpoint.files import Files, joined
from optdsl.checkpoint.layout import listed
from optdsl.checkpoint.ranks import Ranks
from optdsl.runtime.distributed import dtensors
from optdsl.runtime.integrations.adapters.fsdp import is_from_fsdp1
from optdsl.runtime.model import memory
from optdsl.runtime.model.grouping import grouped

# The attributes under which torch.compile and activation checkpointing hold a module.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


class Weights:
    """A model's parameters and buffers, under the names that they would have without its wrappers."""

    def __init__(self, model: Module) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        if any(map(is_from_fsdp1, model.parameters())):
            raise TypeError("FSDP1 flattens the parameters: use FSDP2 (fully_shard), or torch's checkpoint functions")
        if any(hasattr(each, "ds_id") for each in model.parameters()):
            raise TypeError("DeepSpeed's ZeRO-3 takes the weights out of the model: use its save_checkpoint()")
        self._model: Any = vars(model)["_modules"].get("_original_module", model)  # This takes off Fabric's wrapper.
        self._state = self._model.state_dict()  # FSDP2 puts its shards back in the model for this.
        self.keys = {self._plain(key): key for key in self._state}
        self.params = {self._plain(key): each for key, each in self._model.named_parameters(remove_duplicate=False)}
        self.frozen = [name for name, each in self.params.items() if not each.requires_grad]
        self._names = grouped((id(each), name) for name, each in self.params.items())

    def _plain(self, key: str) -> str:
        kept, module = [], self._model
        for part in key.split("."):
            is_replica = part == "module" and isinstance(module, DistributedDataParallel | DataParallel)
            kept += [] if is_replica or part in _WRAPPED else [part]
            module = getattr(module, "_modules", {}).get(part)
        return ".".join(kept)

    def named(self) -> dict[str, Any]:
        return {name: self._state[key] for name, key in self.keys.items()}

    def names_of(self, param: Tensor) -> list[str]:
        """The names of one of the optimizer's parameters. A tied weight has several."""
        if id(param) not in self._names:
            raise ValueError(
                f"the optimizer has a parameter of shape {tuple(param.shape)} that is not in the model. Pass a module "
                "that holds them all, such as a ModuleDict. DeepSpeed's master copies need its own checkpoints"
            )
        return self._names[id(param)]

    def read(self, files: Files, prefix: str, ranks: Ranks) -> Callable[[], object]:
        """Checks and reads the weights under `prefix`, and returns the function that puts them in the model."""
        self._check_names(files, prefix, ranks.union(self.keys))
        for name, live in self.named().items():
            _check_shape(live, files.shape(joined(prefix, name)), name)
        read: dict[str, Any] = {}
        for name, key in self.keys.items():
            read[name] = files.tree(joined(prefix, name), partial(_read, files, self._state[key]))
            first = self.names_of(self.params[name])[0] if name in self.params else name
            if first != name and first in read:
                if _differ(read[name], read[first]):
                    raise ValueError(f"the model ties '{name}' to '{first}', but they differ in the checkpoint")
                read[name] = read[first]
        for name, key in self.keys.items():
            # bitsandbytes' 4-bit layers save their scales as "weight.absmax" and so on, but can't load them.
            weight = "".join(name.rpartition("weight.")[:2])[:-1]
            if weight not in read:
                self._state[key] = read[name]
            elif _differ(self._state.pop(key), read[name]):
                raise ValueError(f"'{weight}' was quantized from other values or in another way than the model's")
        return partial(self._model.load_state_dict, self._state)

    def _check_names(self, files: Files, prefix: str, known: set[str]) -> None:
        """`known` has the names of all ranks, which in a pipeline have different layers."""
        unknown = [rest for rest in files.under(prefix) if known.isdisjoint((rest, files.path(prefix, rest)[0]))]
        if not prefix:  # Weights without a section of their own lie among an optimizer's keys and plain values.
            unknown = [each for each in unknown if "." in each and files.path("", each) == (each,)]
            unknown = [each for each in unknown if not each.startswith(("state.", "param_groups."))]
        lacking = [name for name in self.keys if joined(prefix, name) not in files]
        if faults := [f"{verb} {listed(x)}" for verb, x in (("lacks", lacking), ("also has", unknown)) if x]:
            what = f"the checkpoint's '{prefix}'" if prefix else "the checkpoint"
            raise ValueError(f"{what} doesn't have this model's names: it {' and '.join(faults)}")


def _check_shape(live: Any, shape: tuple[int, ...] | None, name: str) -> None:
    if not isinstance(live, Tensor) or is_lazy(live):
        return
    if live.is_meta:
        raise ValueError(f"'{name}' is on the meta device: call the model's to_empty() before loading")
    if live.shape != shape and live.layout == torch.strided and not name.endswith("_extra_state"):
        raise ValueError(f"'{name}' has shape {shape} in the checkpoint, and {tuple(live.shape)} in the model")


def _differ(one: Tensor, other: Tensor) -> bool:
    one, other = (dtensors.local(each).cpu() for each in (one, other))
    return not (torch.equal(one, other) or torch.allclose(one, other.to(one.dtype), rtol=0, atol=0, equal_nan=True))


def _read(files: Files, live: Any, key: str) -> Any:
    is_subclass = isinstance(live, Tensor) and not (memory.is_plain(live) or dtensors.is_dtensor(live) or is_lazy(live))
    return files.read_into(key, live.clone()) if is_subclass else files.read(key, live)

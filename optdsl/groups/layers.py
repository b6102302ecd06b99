"""Lists a model's modules as they were written, seeing through the wrappers of torch and of PEFT."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn
from torch.nn.utils import parametrize

Path = tuple[str, ...]

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

# Where `checkpoint_wrapper`, `torch.compile`, FSDP1 and PEFT keep the module that they wrap.
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module", "base_layer", "original_module")
_REPLICATING = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclass(frozen=True, eq=False)
class Layer:
    """A module, and the place that it has in the model without its wrappers."""

    module: nn.Module
    name: str = ""  # As `named_modules` has it.
    path: Path = ()
    parent: "Layer | None" = None
    adapter: str = ""  # If it is part of what PEFT adds to the layer at `path`: that part's name, such as "lora_A".

    def parameters(self) -> Iterator[tuple[str, str, nn.Parameter]]:
        """Each of the layer's parameters, with its full name and the name of the attribute that it stands for."""
        prefix = f"{self.name}.".removeprefix(".")
        is_container = isinstance(self.module, nn.ParameterList | nn.ParameterDict) and self.path
        for own_name, param in nn.Module.named_parameters(self.module, recurse=False):
            yield prefix + own_name, self.adapter or (self.path[-1] if is_container else own_name), param
        for own_name, sources in _parametrizations(self.module).items():
            for name, param in sources.named_parameters(recurse=False):
                yield f"{prefix}parametrizations.{own_name}.{name}", own_name, param


def layers_of(model: nn.Module) -> list[Layer]:
    """All of a model's layers, parents first. A module that is used twice is listed twice."""
    return list(_walk(Layer(model)))


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in _children(module) if _is_wrapped(module, name)), None)
    return module if inner is None else unwrapped(inner)


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is Hugging Face's `Conv1D`, which is a linear layer, or the subclass that `fully_shard` makes."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def count_in(names: tuple[str, ...], *owners: object) -> int | None:
    """The first positive whole number that a module or a config has under one of these names."""
    found = (getattr(owner, name, None) for owner in owners for name in names)
    return next((each for each in found if isinstance(each, int) and each > 0), None)


def _walk(layer: Layer) -> Iterator[Layer]:
    yield layer
    module = layer.module
    for name, child in _children(module):
        same_place = replace(layer, module=child, name=f"{layer.name}.{name}".removeprefix("."))
        if layer.adapter or _is_wrapped(module, name):
            yield from _walk(same_place)
        elif name == "modules_to_save":  # PEFT's trainable copies, one for each adapter.
            for key, copy in _children(child):
                yield from _walk(replace(same_place, module=copy, name=f"{same_place.name}.{key}"))
        elif name == "parametrizations" and _is_parametrized(module):
            for key, sources in _children(child):
                for number, each in _children(sources):
                    yield from _walk(replace(layer, module=each, name=f"{same_place.name}.{key}.{number}", adapter=key))
        elif unwrapped(module) is not module:
            yield from _walk(replace(same_place, adapter=name))
        else:
            yield from _walk(replace(same_place, path=(*layer.path, name), parent=layer))


def _is_wrapped(module: nn.Module, child: str) -> bool:
    return child in _WRAPPED or (child == "module" and isinstance(module, _REPLICATING))


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A module's children, with the repeats that `named_children` would leave out."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def _parametrizations(module: nn.Module) -> dict[str, nn.Module]:
    return dict(_children(module.get_submodule("parametrizations"))) if _is_parametrized(module) else {}


def _is_parametrized(module: nn.Module) -> bool:
    """Whether the module itself is parametrized. torch's own test would also hold for a wrapper around it."""
    return "parametrizations" in module._modules and parametrize.is_parametrized(module)

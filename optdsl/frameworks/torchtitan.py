"""Configs for torchtitan's `optim.optimizer`, which take the place of its own container and optimizers."""

from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torchtitan.components import optim as titan
from torchtitan.components.optim import utils

from optdsl.creation import resolve
from optdsl.runtime.formats import weight_keys

__all__ = ["Optimizer", "OptimizersContainer"]

_FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
# torchtitan saves neither: the run decides on capture, and the pipeline's stages decide which names share a group.
_UNSAVED = (".capturable", ".param_names")


class Optimizer(titan.BaseOptimizer):  # type: ignore[misc]
    """Holds the config for any optdsl optimizer. That builds the optimizer's own class, and not this one."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.BaseOptimizer.Config):  # type: ignore[misc]
        """`name` and `options` are those of `optdsl.create`. They apply to all parameters that `pattern` matches."""

        name: str
        options: dict[str, Any] = field(default_factory=dict)
        pattern: str = ".*"

        def __post_init__(self) -> None:
            (recipe := resolve(self.name)).read(self.options)
            if recipe.row and recipe.row.in_backward:
                raise ValueError(f"{self.name!r} steps during the backward pass, before torchtitan clips the gradients")

        def build(self, *, params: list[dict[str, Any]], model: nn.Module | None = None) -> Any:
            if model is None:
                raise TypeError(
                    f"torchtitan's own container would load only part of {self.name!r}'s checkpoints: "
                    f"put this config in {__name__}.OptimizersContainer.Config"
                )
            return resolve(self.name).build(params, self.options, model=model)


class OptimizersContainer(titan.OptimizersContainer):  # type: ignore[misc]
    """A container for optdsl's optimizers and torchtitan's own, which loads checkpoints whole and uses averages.

    If an optimizer keeps an average, the model holds that from its `eval()` or `state_dict()` until `zero_grad()`,
    which begins torchtitan's next step.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(titan.OptimizersContainer.Config):  # type: ignore[misc]
        pass

    def __init__(self, config: Config, *, model_parts: list[nn.Module], **others: Any) -> None:
        # The part of the model that each optdsl optimizer serves.
        self._parts: dict[Any, nn.Module] = {}
        self._averages = _Averages()
        entries = [
            SimpleNamespace(pattern=x.pattern, build=partial(self._build, x)) if isinstance(x, Optimizer.Config) else x
            for x in config.optimizers
        ]
        super().__init__(titan.OptimizersContainer.Config(optimizers=entries), model_parts=model_parts, **others)
        for part in dict.fromkeys(map(self._parts.__getitem__, self._averages)):
            self._averages.watch(part)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self._averages:
            optimizer.train()
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        self._averages.use()
        flat: dict[str, Any] = {}
        for optimizer in self.optimizers:
            if (part := self._parts.get(optimizer)) is not None:
                own: dict[str, Any] = get_optimizer_state_dict(part, optimizer, options=_FLAT)
                flat |= {key: value for key, value in own.items() if not key.endswith(_UNSAVED)}
                if optimizer in self._averages:  # The low bits of exact weights change when the weights do.
                    flat |= {key: value.clone() for key, value in own.items() if key.endswith(tuple(weight_keys()))}
            else:
                utils.init_optim_state(optimizer)
                flat |= utils.get_flat_optim_state_dict(optimizer)
        return flat

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer in self.optimizers:
            if (part := self._parts.get(optimizer)) is not None:
                set_optimizer_state_dict(part, optimizer, state_dict, options=_FLAT)
            else:
                utils.init_optim_state(optimizer)
                utils.load_flat_optim_state_dict(optimizer, state_dict)

    def _build(self, config: Optimizer.Config, *, params: list[dict[str, Any]]) -> Any:
        first = params[0]["params"][0]
        part = next(each for each in self.model_parts if any(param is first for param in each.parameters()))
        optimizer = config.build(params=params, model=part)
        self._parts[optimizer] = part
        if hasattr(optimizer, "eval") and hasattr(optimizer, "train"):
            self._averages.append(optimizer)
        return optimizer


class _Averages(list[Any]):
    """The optimizers that keep an average."""

    def __reduce__(self) -> Any:
        """A copy of the model takes its hooks along. They then have no optimizers, and do nothing."""
        return _Averages, ()

    def watch(self, part: Any) -> None:
        """Puts the average in a part of the model when that is saved or validated. Neither tells the optimizers."""
        part.register_state_dict_pre_hook(self.use)
        part.register_state_dict_post_hook(partial(self.copy_weights))  # torch sets an attribute on this hook.
        part.eval = partial(self.evaluate, part)  # A forward hook would not run when validation replays a CUDA graph.

    def use(self, *_: Any) -> None:
        for optimizer in self:
            optimizer.eval()

    def evaluate(self, part: nn.Module) -> nn.Module:
        self.use()
        return type(part).eval(part)

    def copy_weights(self, part: nn.Module, state: dict[str, Any], *_: Any) -> None:
        """An asynchronous save may still be reading these when the next step puts the training weights back."""
        if self:
            state.update({key: value.clone() for key, value in state.items() if isinstance(value, Tensor)})

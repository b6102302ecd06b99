"""Adds optdsl's optimizers to timm's factory, under names such as "optdsl_adamw"."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from timm.optim import OptimInfo, OptimizerRegistry
from timm.optim._optim_factory import default_registry
from torch import nn

from optdsl.creation import Recipe, catalogue, resolve
from optdsl.creation.nearest import folded
from optdsl.runtime.model.patching import wrap

__all__ = ["register"]

_NAME = re.compile(r"(?P<lookahead>lookahead_)?optdsl_(?P<name>.+)", re.IGNORECASE)
# timm passes a momentum to its factory whether or not the user has chosen one.
_USUAL_MOMENTUM = inspect.signature(OptimizerRegistry.create_optimizer).parameters["momentum"].default


def register() -> None:
    """Has `create_optimizer_v2`, and so `--opt`, take "optdsl_" followed by any name that `optdsl.create` takes."""
    known = default_registry.list_optimizers()
    for name in catalogue():
        if f"optdsl_{name}" not in known:
            recipe = resolve(name)
            default_registry.register(_info(f"optdsl_{name}", recipe, recipe.cls))
    # The factory looks up only what follows a name's last underscore, and would take "optdsl_adamw" for its own AdamW.
    wrap(default_registry, "create_optimizer", _create)


def _create(original: Callable[..., Any], model_or_params: Any, opt: str, *args: Any, **kwargs: Any) -> Any:
    """Runs timm's factory, which makes the groups and the arguments, in a registry that has just this optimizer."""
    if not (parsed := _NAME.fullmatch(opt)):
        return original(model_or_params, opt, *args, **kwargs)
    recipe, registry = resolve(parsed["name"]), OptimizerRegistry()
    model = model_or_params if isinstance(model_or_params, nn.Module) else None
    is_chosen = kwargs.get("momentum", _USUAL_MOMENTUM) != _USUAL_MOMENTUM
    registry.register(_info("optdsl", recipe, partial(_build, recipe, model), has_chosen_momentum=is_chosen))
    return registry.create_optimizer(model_or_params, f"{parsed['lookahead'] or ''}optdsl", *args, **kwargs)


def _info(name: str, recipe: Recipe, build: Any, has_chosen_momentum: bool = False) -> OptimInfo:
    """An entry for timm's registry. It has the defaults of timm's entry of the same name, such as SGD's `nesterov`."""
    inner = folded(recipe.name.rpartition("[")[2].rstrip("]"))
    namesake = default_registry.get_optimizer_info(inner) if inner in default_registry.list_optimizers() else None
    defaults = (namesake and namesake.defaults) or {}
    betas = next((each for each in recipe.rule.options if each.name == _own_name(recipe, "betas")), None)
    return OptimInfo(
        name=name,
        opt_class=build,
        description=f"optdsl's {recipe.rule.name}",
        has_eps=_own_name(recipe, "eps") in recipe.accepts,
        has_momentum="momentum" in recipe.accepts and (has_chosen_momentum or bool(namesake and namesake.has_momentum)),
        has_betas=betas is not None,
        num_betas=len(betas.fields) if betas else 2,
        defaults={key: value for key, value in defaults.items() if key in recipe.accepts} or None,
    )


def _own_name(recipe: Recipe, option: str) -> str:
    """A Muon takes timm's `betas` and `eps` for the parameters that it leaves to AdamW."""
    return f"adamw_{option}" if option in ("betas", "eps") and f"adamw_{option}" in recipe.accepts else option


def _build(recipe: Recipe, model: nn.Module | None, params: Any, **given: Any) -> Any:
    options = {_own_name(recipe, name): value for name, value in given.items()}
    if "weight_decay" not in recipe.accepts and not options["weight_decay"]:
        del options["weight_decay"]
    items = list(params)
    # Without a model timm gives all parameters the same decay, so they stay in one group.
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]
    if "algorithm" in recipe.accepts:
        groups = [each | {"algorithm": "adamw"} if each.get("use_fallback") else each for each in groups]
    return recipe.build(groups, options, model=model)

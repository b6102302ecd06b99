"""Adds optdsl's optimizers to timm's factory, under names such as "optdsl_adamw"."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from timm.optim import OptimInfo, OptimizerRegistry
from timm.optim._optim_factory import default_registry
from torch import nn

from optdsl.common.nearest import folded
from optdsl.creation import Recipe, catalogue, resolve
from optdsl.runtime.model.patching import wrap

__all__ = ["register"]

_NAME = re.compile(r"(?P<lookahead>lookahead_)?optdsl_(?P<name>.+)", re.IGNORECASE)
# timm passes a momentum to its factory whether or not the user has chosen one.
_USUAL_MOMENTUM = inspect.signature(OptimizerRegistry.create_optimizer).parameters["momentum"].default
# The defaults of timm's classes that ours don't share, in our options. A rate that was tuned in timm assumes them.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "adopt": {"clip_exponent": 0.333},
    "lamb": {"max_grad_norm": 1.0},
    "mars": {"betas": (0.9, 0.99)},
    "muon": {"adjust_lr_fn": "match_rms_adamw", "nesterov": False, "adamw_betas": (0.9, 0.95), "adamw_eps": 1e-7},
}
# The options that timm's arguments stand for. A rule gets the first that it has: a Muon's `betas` are for its AdamW.
_OPTIONS = {"betas": ("adamw_betas", "betas"), "eps": ("adamw_eps", "eps"), "momentum": ("momentum", "b1", "beta1")}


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
    """An entry for timm's registry. It has the defaults of timm's optimizer of that name, such as SGD's `nesterov`."""
    inner = folded(recipe.name.rpartition("[")[2].rstrip("]"))
    namesake = default_registry.get_optimizer_info(inner) if inner in default_registry.list_optimizers() else None
    defaults = _CLASS_DEFAULTS.get(inner, {}) | ((namesake and namesake.defaults) or {})
    betas = next((each for each in recipe.rule.options if each.name == _own_name(recipe, "betas")), None)
    return OptimInfo(
        name=name,
        opt_class=build,
        description=f"optdsl's {recipe.rule.name}",
        has_eps=_own_name(recipe, "eps") in recipe.accepts,
        has_momentum=bool(namesake and namesake.has_momentum) or (has_chosen_momentum and "momentum" in recipe.accepts),
        has_betas=betas is not None,
        num_betas=len(betas.fields) if betas else 2,
        defaults={key: value for key, value in defaults.items() if key in recipe.accepts} or None,
    )


def _own_name(recipe: Recipe, argument: str) -> str:
    return next((each for each in _OPTIONS.get(argument, ()) if each in recipe.accepts), argument)


def _build(recipe: Recipe, model: nn.Module | None, params: Any, **given: Any) -> Any:
    # timm lists the user's arguments before its defaults, so the first of two names for one option wins.
    options = {_own_name(recipe, name): value for name, value in reversed(given.items())}
    if "weight_decay" not in recipe.accepts and not options["weight_decay"]:
        del options["weight_decay"]
    if "betas_1d" in recipe.accepts and "betas" in options:  # timm's MARS gives its vectors the same betas.
        options.setdefault("betas_1d", options["betas"])
    items = list(params)
    # Without a model timm gives all parameters the same decay, so they stay in one group.
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]
    if "algorithm" in recipe.accepts:
        groups = [each | {"algorithm": "adamw"} if each.get("use_fallback") else each for each in groups]
    return recipe.build(groups, options, model=model)

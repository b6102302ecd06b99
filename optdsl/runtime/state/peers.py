"""The keys that torch's optimizers and schedulers put in a checkpoint."""

import inspect
from functools import cache
from typing import Any

import torch

from optdsl.runtime.model.options import Group

SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
# The states of each class that needs no closure.
STATES = {
    "Adafactor": ("step", "row_var", "col_var"),
    "Adadelta": ("step", "square_avg", "acc_delta"),
    "Adagrad": ("step", "sum"),
    "Adam": ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    "Adamax": ("step", "exp_avg", "exp_inf"),
    "AdamW": ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    "ASGD": ("step", "eta", "mu", "ax"),
    "Muon": ("momentum_buffer",),
    "NAdam": ("step", "exp_avg", "exp_avg_sq", "mu_product"),
    "RAdam": ("step", "exp_avg", "exp_avg_sq"),
    "RMSprop": ("step", "square_avg", "momentum_buffer", "grad_avg"),
    "Rprop": ("step", "prev", "step_size"),
    "SGD": ("momentum_buffer",),
    "SparseAdam": ("step", "exp_avg", "exp_avg_sq"),
}
STATE_KEYS = frozenset().union(*STATES.values())


@cache
def defaults_of(name: str) -> dict[str, Any]:
    """The keys of a group of one of torch's classes, with their defaults: the arguments of its constructors."""
    bases = reversed(getattr(torch.optim, name).__mro__)
    arguments = (each for base in bases for each in inspect.signature(base.__init__).parameters.values())
    return {each.name: each.default for each in arguments if each.default is not each.empty}


def classes_that_saved(group: Group) -> list[str]:
    """The names of torch's classes whose groups have exactly this one's keys."""
    keys = group.keys() - {"params", "param_names", *SCHEDULER_KEYS}
    return [name for name in STATES if keys == defaults_of(name).keys()]

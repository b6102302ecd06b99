"""Refuses a key that no optimizer would read. A group takes any key, so a misspelt one would have no effect."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from functools import cache

from optdsl.runtime.model.settings import defaults_for
from optdsl.runtime.state.peers import SCHEDULER_KEYS

# The keys that torch's schedulers, timm's and the loggers of trainers read.
_OF_TRAINERS = (*SCHEDULER_KEYS, "lr_scale", "name")
# Arguments that give a group its first value of another key.
_OF_CONSTRUCTORS = {"adamw_lr": "lr", "adamw_wd": "weight_decay"}


def check_keys(keys: Iterable[str], whose: str, own_keys: Collection[str]) -> None:
    for key in keys:
        if key in _OF_CONSTRUCTORS:
            raise ValueError(f"{whose} sets {key!r}, which only a constructor reads: set {_OF_CONSTRUCTORS[key]!r}")
        if key not in own_keys and key not in _of_optimizers() and key not in _of_wrappers():
            close = get_close_matches(str(key), [*_of_optimizers(), *_of_wrappers(), *own_keys], n=1)
            advice = f"Did you mean {close[0]!r}? " if close else ""
            raise ValueError(
                f"{whose} sets {key!r}, which is no option of a matrix optimizer. "
                f"{advice}If the key is your own, pass own_keys=[{key!r}]"
            )


@cache
def _of_optimizers() -> frozenset[str]:
    """The keys of every bundled rule that can follow the groups."""
    from optdsl import optim

    rules = (getattr(getattr(optim, name), "rule", None) for name in optim.__all__)
    fitting = [rule for rule in rules if rule and "parts" in rule.own_keys]
    aliases = (alias.key for rule in fitting for alias in rule.aliases)
    options = (option.name for rule in fitting for option in rule.options)
    return frozenset([*options, *aliases, *_OF_TRAINERS]).union(*map(defaults_for, fitting))


@cache
def _of_wrappers() -> frozenset[str]:
    """The options of the bundled wrappers. Finding them imports the compiler, so ask for them last."""
    from optdsl import wrappers
    from optdsl.frontend import analyse

    programs = (analyse(getattr(wrappers, name).sources[0]).wrapper for name in wrappers.__all__)
    return frozenset(option.name for program in programs if program for option in program.arguments)

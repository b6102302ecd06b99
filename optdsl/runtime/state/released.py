"""Reads the keys by which a checkpoint is told if it is from a release that did not save its rule's name."""

import tomllib
from functools import cache
from typing import NamedTuple

from optdsl.common import resources


class Keys(NamedTuple):
    options: frozenset[str]
    states: frozenset[str]


class Released(NamedTuple):
    rules: dict[str, Keys]
    wrappers: dict[str, str]  # A key of each.


@cache
def released() -> Released:
    table = tomllib.loads((resources.folder("specs") / "released_keys.toml").read_text(encoding="utf-8"))
    rules = {name: Keys(frozenset(each["options"]), frozenset(each["states"])) for name, each in table["rules"].items()}
    return Released(rules, table["wrappers"])

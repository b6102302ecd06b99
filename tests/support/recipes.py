"""The recipes of docs/frameworks.md, as they stand there."""

import re

import optdsl.optim
from tests.support.catalogue import ROOT


def recipe(heading, number=0):
    page = (ROOT / "docs/frameworks.md").read_text(encoding="utf-8")
    return re.findall(r"^```\w+\n(.*?)^```", page.partition(f"\n## {heading}\n")[2], re.DOTALL | re.MULTILINE)[number]


def follow(heading, number=0, **names):
    """Runs one with these names, and returns all that it then has."""
    names["optdsl"] = optdsl
    exec(recipe(heading, number), names)
    return names

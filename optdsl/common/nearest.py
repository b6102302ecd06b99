"""Suggests what a misspelt name was meant to be."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


def folded(name: str) -> str:
    """A name without its case, underscores, hyphens and spaces, which is how names are compared."""
    return re.sub(r"[\s_-]", "", name).lower()


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the known names that are nearest to `name`, or with all of them if none is near."""
    names, key = {folded(each): each for each in known}, folded(name)
    initials = "".join(word[:1] for word in name.lower().split("_"))  # "learning_rate" is "lr".
    close = [initials] * (len(initials) > 1 and initials in names) + get_close_matches(key, names)
    close = close or [each for each in names if key and (key in each or each in key)][:3]
    if close:
        return f"Did you mean {' or '.join(repr(names[each]) for each in close)}?"
    return f"The choices are {', '.join(names.values())}."

"""Identifiers for generated code: the author's own where they are safe, and never two alike."""

import keyword
import re
import symtable
import unicodedata
from collections.abc import Iterable

# Beside the keywords: names that can't be assigned in Python, or that ruff refuses as ambiguous.
PYTHON_WORDS = frozenset({*keyword.kwlist, "__debug__", "l", "I", "O"})


class Namespace:
    """Hands out identifiers that are valid in Python, Triton and C, avoiding the `reserved` ones."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = set(reserved)
        self._numbers: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        base = name = identifier(wanted)
        while name in self._taken:
            self._numbers[base] = self._numbers.get(base, 1) + 1
            name = f"{base}_{self._numbers[base]}"
        self._taken.add(name)
        return name


def identifier(text: str) -> str:
    """ASCII that starts in lower case. Capitals and underscores in front belong to macros and to the targets."""
    name = re.sub(r"\W+", "_", "".join(map(_ascii, text.strip("<>"))))
    return name if name[:1].islower() else f"v_{name}"


def _ascii(character: str) -> str:
    if character.isascii():
        return character
    words = unicodedata.name(character, "").split()
    if "LETTER" in words[:-1]:
        return words[words.index("LETTER") + 1].lower().replace("lamda", "lambda")
    return f"u{ord(character):x}"


def names_read(lines: Iterable[str]) -> set[str]:
    """What some Python statements read and never assign, which is what has to be imported or defined for them."""
    module = symtable.symtable("\n".join(lines), "<generated>", "exec")
    scopes, names = [module], set()
    for scope in scopes:
        scopes += scope.get_children()
        names |= {each.get_name() for each in scope.get_symbols() if each.is_referenced() and each.is_global()}
    return names - {each.get_name() for each in module.get_symbols() if each.is_assigned()}

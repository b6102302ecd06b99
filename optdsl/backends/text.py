"""The author's words inside generated code. They stay text there, whatever they hold."""

import json
import math
import textwrap

WIDTH = 96


def printable(text: str) -> str:
    """Without the characters that could end a line or hide what follows."""
    return "".join(character if character.isprintable() else " " for character in text).rstrip()


def wrapped(text: str, width: int = WIDTH) -> list[str]:
    return [
        part
        for line in text.split("\n")
        for part in textwrap.wrap(printable(line), width, break_long_words=False) or [""]
    ]


def python_comment(text: str) -> list[str]:
    return [f"# {line}".rstrip() for line in wrapped(text)] if text else []


def c_comment(text: str) -> list[str]:
    # Block comments, because a line comment that ends in a backslash, or in its trigraph, swallows a line.
    lines = wrapped(text) if text else []
    return [f"/* {line.replace('*/', '* /').replace('/*', '/ *')} */" for line in lines]


def docstring_text(text: str) -> str:
    """What may stand between triple quotes."""
    escaped = "\n".join(wrapped(text)).replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    return f"{escaped} " if escaped.endswith('"') else escaped


def literal(value: object) -> str:
    """A Python expression for a number, a string, None or a tuple of them, in a module that imports `math`."""
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    return repr(value)

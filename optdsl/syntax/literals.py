"""The values of numbers, strings and comments."""

import math
import re
from inspect import cleandoc

from optdsl.diagnostics import error
from optdsl.diagnostics.source import Span

# Characters that some later reader would take for a line break, or that reorder the text around them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def plain_text(text: str) -> str:
    return _CONTROLS.sub(" ", text)


def comment(text: str) -> str:
    return plain_text(text.lstrip("#")).strip()


def number(text: str, span: Span) -> int | float:
    try:
        is_float = not text.lower().startswith("0x") and any(mark in text for mark in ".eE")
        value = float(text) if is_float else int(text, base=0)
        if math.isfinite(value):
            return value
    except OverflowError:
        pass
    except ValueError:
        product = re.fullmatch(r"([0-9.]+)([A-DF-Za-df-z]\w*|[eE][A-Za-z]\w*)", text)
        advice = f"to multiply, write {product[1]} * {product[2]}" if product else "write 12, 0.5 or 1e-8"
        raise error(span, f"'{text[:40]}' is not a number", advice) from None
    raise error(span, "this number is too large for float64", "for infinity, write 1 / 0")


def string(text: str) -> str:
    r"""Only quotes and backslashes can be escaped, so that `\beta` in a docstring stays as written."""
    is_raw = text[0] in "rR"
    quoted = text[1:] if is_raw else text
    quotes = 3 if quoted.startswith(('"""', "'''")) else 1
    body = quoted[quotes:-quotes]
    return plain_text(body if is_raw else re.sub(r"""\\([\\"'])""", r"\1", body))


def docstring(text: str) -> str:
    return "\n".join(line.rstrip() for line in cleandoc(text).split("\n")).strip()

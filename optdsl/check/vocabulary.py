"""The names that every spec has, and the names that none may take."""

import keyword
import math
from dataclasses import dataclass

from optdsl.common.settings import SETTINGS
from optdsl.diagnostics import error
from optdsl.ir import DECOMPOSITIONS, PRECISIONS, REDUCTIONS, Given
from optdsl.syntax import tree

TENSORS = ("param", "grad")
SCALARS = ("step", "machine_eps")
GIVEN = (*TENSORS, *SCALARS)
OWN_RANK = Given("own_ndim", is_static=True)
# A spec's own name hides one of these.
CONSTANTS = {"inf": math.inf, "pi": math.pi}


@dataclass(frozen=True)
class Signature:
    """A variadic function takes any number of arguments after those that it requires.

    `by_name` has the options and states of a function, which a call can give only by their names.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    is_variadic: bool = False
    by_name: tuple[str, ...] = ()

    def spelled(self, name: str) -> str:
        parts = [*self.required, *(f"{optional}=..." for optional in self.optional + self.by_name)]
        return f"{name}({', '.join(parts + ['...'] * self.is_variadic)})"


BUILTINS = {
    **dict.fromkeys(("abs", "sign", "floor", "sqrt", "rsqrt", "exp", "log", "tanh", "sin", "cos"), Signature(("x",))),
    **dict.fromkeys(("min", "max"), Signature(("a", "b"), is_variadic=True)),
    **dict.fromkeys(REDUCTIONS, Signature(("x",), ("axis", "per"))),
    "atan2": Signature(("y", "x")),
    "clamp": Signature(("x",), ("min", "max")),
    "lerp": Signature(("start", "end", "weight")),
    "where": Signature(("condition", "a", "b")),
    "is_new": Signature(("state",)),
    "randn": Signature(("x",), ("columns",)),
    "every": Signature(("n",)),
    "zeros": Signature(("x",), ("columns",)),
    "full": Signature(("x", "value")),
    "squeeze": Signature(("x",)),
    **dict.fromkeys((*PRECISIONS, *DECOMPOSITIONS), Signature(("x",))),
    "eye": Signature(("size",)),
    "first_columns": Signature(("x", "count")),
    "sort": Signature(("x", "by"), ("axis",)),
    "triu": Signature(("x",)),
    "solve_triangular": Signature(("x", "b"), ("upper",)),
}


def check_declarable(name: tree.Name, is_key: bool = False) -> None:
    """Refuses a name that a spec can't take. `is_key` is for a key of the groups, which may hide a setting."""
    text = name.text
    if keyword.iskeyword(text):  # The parser can't see a keyword that is spelled in other letters.
        raise error(name.span, f"'{text}' is a Python keyword, and can't be a name", "rename it")
    if text in GIVEN:
        advice = "remove this: it counts the updates by itself, from 1" if text == "step" else "use another name"
        raise error(name.span, f"'{text}' is given to every spec, and can't be redefined", advice)
    if (setting := SETTINGS.get(text)) and setting.reserved:
        raise error(name.span, f"'{text}' is a setting that no spec can hide", f"rename it: {setting.reserved}")
    if setting and setting.is_option and not is_key:
        message = f"'{text}' is a setting, which only an option or a shared state can hide"
        raise error(name.span, message, "use another name")
    if text.startswith("__"):
        raise error(name.span, "a name can't start with '__'", "Python gives such names a meaning of its own")

"""Recognises Python's and LaTeX's ways of writing in a line that the grammar refuses, and gives a spec's way."""

import re
from itertools import accumulate, pairwise

from lark import Token

from optdsl.syntax.lines import Line

Advice = tuple[str, str]

_NO_TYPE = "only options have types"
_ONE_PARAMETER = "the update runs for one parameter that has a gradient: put the lines to skip under an 'if'"
_FIRST_WORDS = {
    **{word: (f"a spec has no '{word}'", _ONE_PARAMETER) for word in ("continue", "break")},
    **{
        word: (f"a spec has no '{word}'", "nothing raises: a failure gives NaN, so test 'if norm(x) < inf:'")
        for word in ("try", "except", "finally")
    },
    **{
        word: (f"a spec has no '{word}'", "parameters share a number that is declared 'state name = 0 per optimizer'")
        for word in ("global", "nonlocal")
    },
    "while": ("a spec has no 'while'", "a function can repeat with 'for _ in range(count):'"),
    "import": ("a spec can't import Python modules", "to use another spec, write 'from common import name'"),
    "class": ("a spec has no classes", "write 'optimizer Name:'"),
    "raise": ("a spec has no 'raise'", "to check options, write 'require' and what must hold, beside them"),
    "with": ("a spec has no 'with'", "the update already runs without gradients"),
    "del": ("a spec has no 'del'", "remove the line: the compiler frees each value after its last use"),
    "@": ("a spec has no decorators", "remove the line: the update is compiled, and runs without gradients"),
}

# Each pattern is matched against the start of a line, and its groups may stand in the message and the advice.
_LINES = [
    (
        r"def \w+ ?\(([^()]*:|[^:]*\) ?->)",
        "a function has no types",
        f"leave them out, as in 'def name(a, b=1):'; {_NO_TYPE}",
    ),
    (r"(def .*|.*[(,] ?)\*\*?[\w,]", "a spec has no '*' for arguments", "name each argument"),
    (r"state (\w+) ?:[^=]*= ?(.+)", "a state has no type", r"write 'state \1 = \2'"),
    (r"state (\w+) ?,.*=", "a line declares one state", r"write 'state \1 = ...', and the next on a line of its own"),
    (r"(update|idle) ?\(", r"'\1' takes no arguments", r"write '\1:', and use 'param' and the declared names in it"),
    (r"method (\w+) ?\(", "a method takes no arguments", r"write 'method \1:'"),
    (r"(step|forward|apply|update_fn)( ?\(.*\))? ?:$", r"a spec has no '\1' block", "write 'update:'"),
    (r"(init|__init__|init_fn)\b.*:$", r"a spec has no '\1' block", "write 'state name = zeros(param)' for each state"),
    (r"return$", "'return' needs a value", _ONE_PARAMETER),
    (r"from (\w+) import \*", "an import names what it takes", r"write 'from \1 import name, other'"),
    (r"from \.+(\w+) import (.+)", "an import has no dots", r"write 'from \1 import \2'"),
    (r"from (\w+)\.", "a spec can't import Python modules", "a bundled spec goes by its file: 'from adam import Adam'"),
    (r"optimizer (\w+) ?\([\w.]+\.\w+\)", "an optimizer needs no Python base", r"write 'optimizer \1:'"),
    (
        r"optimizer (\w+) ?\((\w+)(?:\(|, ?)(\w+)\)",
        "a wrapper takes its rule in square brackets",
        r"write 'optimizer \1(\2[\3]):'",
    ),
    (r"optimizer \w+ ?\((\w+) ?[=:]", "an optimizer takes no arguments here", r"below, write 'option \1: float = ...'"),
    (r"(\w+) ?@= ?(.+)", "a spec has no '@='", r"write '\1 = \1 @ (\2)'"),
    (r"(\w+) ?:= ?(.+)", "a spec has no ':='", r"write '\1 = \2'"),
    (
        r"(?!else|update|idle)(\w+) ?: ?(float|int|bool)\b(.*=.*)",
        _NO_TYPE,
        r"write 'option \1: \2\3' among the declarations, or drop the type",
    ),
    (r"(?!else|update|idle)(\w+) ?:[^=]+= ?(.+)", _NO_TYPE, r"write '\1 = \2'"),
    (
        r"(\w+) ?= ?lambda ([\w, ]+): ?(.+)",
        "a spec has no 'lambda'",
        r"at the top level, write 'def \1(\2): return \3'",
    ),
]
# These may match anywhere, so they are not tried on a line that holds a string.
_NOTATION = [
    (
        r"(?:.*?[^\w'\"])?(\w\w+|[^\WrRfb])'(?!\w)",
        "a name can't have a prime",
        r"write \1_new, or for a transpose \1.T",
    ),
    (
        r".*?\\(frac|sqrt|odot|cdot|times|top|hat)\b",
        r"a spec is not LaTeX, and has no '\\\1'",
        "use / * @ .T and sqrt(x)",
    ),
    (r".*?\\([A-Za-z]{2,})", r"a spec is not LaTeX, and has no '\\\1'", r"leave out the backslash: \1"),
    (r".*?(\w+)_\{", "a name has no subscript", r"write \1: a state has its last step's value until it is assigned"),
    (r".*?[-+*/=(] ?\|\|([^|]+)\|\|", "a spec has no bars around a value", r"write norm(\1)"),
    (r".*?[-+*/=(] ?\|([^|]+)\|", "a spec has no bars around a value", r"write abs(\1)"),
]

_READS_TENSOR = r"\b(grad|step|param(?!\.(ndim|shape|numel))|norm|sum|mean|rms|amax|amin|is\w+(?=\())\b|\.(all|any)\("

_NO_SLICES = "a spec has no slices"
_ALL = r"(?::|\.\.\.)"
# The same for what stands between the square brackets. `{x}` is the value that they follow.
_INDICES = [
    (rf"{_ALL}, ?0?:([^-:,][^:]*)", _NO_SLICES, r"write first_columns({x}, \1)"),
    (r"(?:\.\.\., ?)?0?:([^-:,][^:]*), ?:", _NO_SLICES, r"write first_columns({x}.T, \1).T"),
    (r"0?:([^-:,][^:,]*)", _NO_SLICES, r"write first_columns({x}.T, \1).T, or for a row first_columns({x}, \1)"),
    (r".*\bNone\b.*", "a spec adds no axes", "leave out the brackets: a reduction keeps its axis, with size 1"),
    (_ALL, _NO_SLICES, "write {x}, which stands for all of it"),
    (r".*::-1", _NO_SLICES, "eigh and svd give the largest first; for another order, write sort(x, by=row)"),
    (r"(?:.*, ?)?-([^:,]+):", _NO_SLICES, r"eigh and svd give the largest first: write first_columns({x}, \1)"),
    (r"(?:\.\.\., ?)?::([^-:,]+)", _NO_SLICES, r"to take some elements, write where(every(\1), {x}, 0)"),
    (
        r".*[:,].*",
        "a value can't be sliced or indexed",
        "there are first_columns(x, count), and where(condition, x, 0)",
    ),
]


def habit_in(line: Line, token: Token) -> tuple[Token, Advice] | None:
    """The place to blame, and what to say there. `token` is the first that the grammar refuses."""
    first, text = line.tokens[0], _spelled(line.tokens)
    if first == "assert" and line.tokens[1:2] != ["="]:
        return first, _for_assert(line.tokens[1:])
    if first in _FIRST_WORDS and line.tokens[1:2] != ["="]:
        return first, _FIRST_WORDS[first]
    if found := _for_annotation(text) if first.type == "_OPTION" else None:
        return token, found
    if first.type not in ("_OPTION", "DEF", "_OPTIMIZER") and (found := _for_index(line.tokens, token)):
        return token, found
    has_string = any(each.type == "STRING" for each in line.tokens)
    found = _first_match(_LINES if has_string else _LINES + _NOTATION, text)
    return (token, found) if found else None


def _spelled(tokens: list[Token]) -> str:
    """The tokens on one line, up to the quote of a string that is never closed. A long line is cut short."""
    gaps = (" " * (before.end_pos != each.start_pos) for before, each in pairwise(tokens))
    words = (each[0] if each.type == "UNCLOSED" else each for each in tokens)
    return "".join(map("".join, zip(("", *gaps), words, strict=False)))[:300]


def _first_match(patterns: list[tuple[str, str, str]], text: str, is_whole: bool = False) -> Advice | None:
    for pattern, message, advice in patterns:
        if found := (re.fullmatch if is_whole else re.match)(pattern, text):
            return found.expand(message), found.expand(advice)
    return None


def _for_assert(tokens: list[Token]) -> Advice:
    test = _items(_spelled(tokens))[0]
    if test.startswith("(") and test.endswith(")") and _is_balanced(test[1:-1]):
        test = _items(test[1:-1])[0]
    test = re.sub(r"\bgrad\.(?=(ndim|shape|numel)\b)", "param.", test) or "..."
    test = re.sub(r"\b(?:len\((?:param|grad)\.shape\)|(?:param|grad)\.dim\(\))", "param.ndim", test)
    under_if = f"put the lines that need it under 'if {test}:'"
    if re.search(_READS_TENSOR, test):
        return "a step can't stop on what a tensor holds", under_if
    if re.search(r"\bparam\.(shape|numel)\b", test):
        return "a spec has no 'assert'", under_if
    return "a spec has no 'assert'", f"for options, write 'require {test}' beside them; a tensor takes an 'if'"


def _for_annotation(text: str) -> Advice | None:
    """Gives Python's type of an option in a spec's own terms."""
    found = re.match(r"option (\w+) ?: ?([^:=]*[\[(][^:=]*?) ?(?:=|$)", text)
    if not found:
        return None
    name, written = found.groups()
    if re.search(r"\b(list|sequence)\[|\.\.\.", written, re.IGNORECASE):
        return "a spec has no lists", f"write 'option {name}: table(x)', and the default in round brackets"
    if (own := _own_type(written, name)) == written or "[" in own:
        return None
    what = "a tuple's type names its members" if "(" in own else f"a spec has no '{written.partition('[')[0]}[...]'"
    if re.fullmatch(r"\(.*\) \| None", own):
        return (
            "a tuple can't be None",
            f"write 'option {name}: {own.removesuffix('None')}\"none\"', and test that with '=='",
        )
    return what, f"write 'option {name}: {own}'"


def _own_type(written: str, option: str) -> str:
    if len(choices := _items(written, "|")) > 1:
        return " | ".join(_own_type(each, option) for each in choices)
    if not (found := re.fullmatch(r"(?:\w+\.)?(\w*) ?[\[(](.+)[\])]", written)):
        return written
    kind, members = found[1].lower(), [_own_type(each, option) for each in _items(found[2]) if each]
    if kind in ("optional", "union", "literal"):
        return " | ".join(members + ["None"] * (kind == "optional"))
    if kind in ("tuple", ""):
        stem = (option.removesuffix("s") or option) + "_" * option[-1].isdigit()
        return f"({', '.join(f'{stem}{at}: {each}' for at, each in enumerate(members, 1))})"
    return written


def _items(text: str, separator: str = ",") -> list[str]:
    """Cuts a text at each separator that is outside all brackets."""
    items: list[str] = []
    for piece in text.split(separator):
        if items and not _is_balanced(items[-1]):
            items[-1] += separator + piece
        else:
            items.append(piece)
    return [each.strip() for each in items]


def _is_balanced(text: str) -> bool:
    depths = [0, *accumulate((each in "([") - (each in ")]") for each in text)]
    return min(depths) == depths[-1] == 0


def _for_index(tokens: list[Token], refused: Token) -> Advice | None:
    """For a token that stands in the square brackets after a value."""
    opened: list[int] = []
    start = None
    for at, token in enumerate(tokens):
        if token is refused and opened and opened[-1] and tokens[opened[-1]] == "[":
            start = opened[-1]
        if token in ("(", "["):
            opened.append(at)
        elif token in (")", "]") and opened and opened.pop() == start and start:
            before = tokens[start - 1]
            if before == "shape":
                return "a shape can't be sliced", "take each size alone: param.shape[-2], param.shape[-1]"
            is_name = before.type == "NAME" and (start < 2 or tokens[start - 2] != ".")
            found = _first_match(_INDICES, _spelled(tokens[start + 1 : at]).replace(": ", ":"), is_whole=True)
            if found and (before.type == "NAME" or before in (")", "]")):
                return found[0], found[1].replace("{x}", before if is_name else "x")
    return None

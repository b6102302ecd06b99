"""Says what is wrong with a line that the grammar refuses, in the author's terms."""

import keyword
import unicodedata

from lark import Token

from optdsl.diagnostics import did_you_mean
from optdsl.diagnostics.source import Source, Span
from optdsl.syntax.habits import habit_in
from optdsl.syntax.lines import CLOSERS, DECLARATIONS, HEADERS, Line, span_of

Explanation = tuple[Span, str, str]

# What to write for a sign that was pasted from a paper, or that another language has.
_SIGNS = {
    **dict.fromkeys("−–—‐‑", "write '-'"),
    **dict.fromkeys("×·⋅∙∗⊙∘", "write '*'"),
    **dict.fromkeys("÷∕⁄⊘", "write '/'"),
    **dict.fromkeys("“”„‘’`", 'write a plain quote, "'),
    **dict.fromkeys("←≔", "write '='"),
    **dict.fromkeys("~!¬", "write 'not'"),
    **dict.fromkeys("{}", "group with ( ), and mark a block by its indent"),
    **dict.fromkeys("‖∥", "write norm(x)"),
    **{power: f"write '** {unicodedata.digit(power)}'" for power in "⁰¹²³⁴⁵⁶⁷⁸⁹"},
    "≤": "write '<='",
    "≥": "write '>='",
    "≠": "write '!='",
    "√": "write sqrt(x)",
    "∑": "write sum(x)",
    "∇": "the gradient is called 'grad'",
    "∞": "write 'inf'",
    ";": "put each statement on its own line",
    "?": "write 'a if condition else b'",
    "\\": "nothing may follow a backslash that continues a line",
}

_FORMS = {
    "FROM": "from common import name, other",
    "DEF": "def name(a, b=1):",
    "RETURN": "return value",
    "IF": "if condition:",
    "ELIF": "elif condition:",
    "ELSE": "else:",
    "FOR": "for _ in range(count):",
    "_OPTIMIZER": "optimizer Name:",
    "_OPTION": "option name: float = 1.0",
    "_PIN": "pin name = value",
    "_REQUIRE": "require lr >= 0",
    "_EXPECT": "expect lr >= 0",
    "_ALIAS": "alias key = option",
    "_DEFAULT": "default option = value",
    "_FORMERLY": "formerly option = value",
    "_REPLACES": "replaces torch.optim.Name",
    "_STATE": "state name = zeros(param)",
    "_REPORT": "report name = value",
    "_ACCEPT": "accept sparse",
    "_UPDATE": "update:",
    "_MODE": "mode name = False",
    "_PREFER": "prefer exact_weights",
    "_PROBE": "probe method_name",
    "_METHOD": "method name:",
    "_IDLE": "idle:",
}


def explain(source: Source, line: Line, token: Token, expected: set[str]) -> Explanation:
    """`token` is the first that does not fit, and `expected` are the types of those that would."""
    first = line.tokens[0]
    if habit := habit_in(line, token):
        return span_of(source, habit[0]), *habit[1]
    if token.type == "STRAY" and not keyword.iskeyword(token):
        return _stray_character(source, token)
    if token.type == "UNCLOSED":
        return span_of(source, token), "this string is never closed", "end it with the quotes that open it"
    if line.unclosed:
        opener = line.unclosed[-1]
        return span_of(source, opener), f"this '{opener}' is never closed", f"add '{CLOSERS[opener]}'"
    if token.type == "_NEWLINE":
        return _ends_early(source, line, expected)
    if first.type == "NAME" and token is line.tokens[1] and token.type in ("NAME", "COLON"):
        advice = "write 'name = value'" + "; only options have types" * (token == ":")
        advice = did_you_mean(first, (*DECLARATIONS, "elif"), advice)
        return span_of(source, first), f"no statement starts with '{first}' like this", advice
    return span_of(source, token), *_out_of_place(line, token, expected)


def _stray_character(source: Source, token: Token) -> Explanation:
    text = str(token)
    offset = next(i for i, letter in enumerate(text) if not ("a" * bool(i) + letter).isidentifier())
    character, start = text[offset], span_of(source, token)
    span = Span(source, start.line, start.column + offset, start.line, start.column + offset + 1)
    plain = unicodedata.normalize("NFKC", character)
    if character in _SIGNS:
        advice = _SIGNS[character]
    elif character.isspace():
        advice = "write a plain space"
    else:
        advice = f"write '{plain}'" if plain != character and plain.isascii() else "remove it"
    code = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
    if not character.isprintable():
        return span, f"a spec can't use the invisible character {code}", advice
    return span, f"a spec can't use '{character}'" + ("" if character.isascii() else f" ({code})"), advice


def _ends_early(source: Source, line: Line, expected: set[str]) -> Explanation:
    last = span_of(source, line.tokens[-1])
    span = Span(source, last.end_line, last.end_column, last.end_line, last.end_column + 1)
    if "ELSE" in expected:
        return span, "this 'if' has no 'else'", "write 'a if condition else b'"
    if line.tokens[0].type in HEADERS and "COLON" in expected:
        return span, "a colon is missing at the end of this line", "add ':'"
    if "NUMBER" in expected and len(line.tokens) > 1:
        message = f"a value is missing after '{line.tokens[-1]}'"
        return span, message, "to go on to the next line, put the expression in brackets"
    return span, "this line ends too soon", _form(line)


def _out_of_place(line: Line, token: Token, expected: set[str]) -> tuple[str, str]:
    first = line.tokens[0]
    index = next(i for i, candidate in enumerate(line.tokens) if candidate is token)
    previous = line.tokens[index - 1] if index else None
    following = line.tokens[index + 1] if index + 1 < len(line.tokens) else None
    word = "string" if token.type == "STRING" else f"'{token}'"
    if index == 0 and token in ("else", "elif") and following != "=":
        return f"this {word} follows no 'if'", "line it up with its 'if'"
    if previous == "else" and token == "if":
        return "'else if' is one word here", "write 'elif'"
    is_meant_as_name = token.type == "STRAY" or following == "=" or "NUMBER" not in expected
    if keyword.iskeyword(token) and "NAME" in expected and is_meant_as_name:
        return f"{word} is a Python keyword, and can't be a name", f"rename it, say to '{token}_'"
    if (
        first.type in _FORMS
        and first.type not in ("IF", "ELIF", "_REQUIRE", "_EXPECT")
        and "=" not in line.tokens[:index]
    ):
        return f"this {word} does not belong here", _form(line)
    if token == "=" and first.type in ("IF", "ELIF", "_REQUIRE", "_EXPECT"):
        return "'=' assigns, and can't be in a condition", "to compare, write '=='"
    if token == "=":
        return "this '=' has no name to assign", "write one '=' on each line; to compare, write '=='"
    if previous == "," and first.type in ("_REQUIRE", "_EXPECT") and "STRING" in expected:
        return f"'{first}' takes one rule, and then only advice in quotes", "join rules with 'and'"
    if token == ",":
        return "this ',' does not belong here", "write decimals with '.'"
    if token == "[":
        return "a spec has no lists", "write a tuple: (a, b)"
    if token in ("&", "|") and previous == token:
        return f"a spec has no '{token}{token}'", "write 'and' or 'or'"
    if token == "//" and index == 0:
        return "'//' does not start a comment", "write '#'"
    if token in CLOSERS.values() and "NUMBER" not in expected:
        return f"this {word} closes nothing", "remove it, or add the bracket that it should close"
    if "NUMBER" in expected:
        return f"a value is missing before this {word}", ""
    if token.type in ("NAME", "NUMBER"):
        return f"an operator or a comma is missing before {word}", "to multiply, write '*'"
    return f"this {word} does not belong here", _form(line)


def _form(line: Line) -> str:
    form = _FORMS.get(line.tokens[0].type)
    if line.tokens[0].type == "_OPTION" and line.tokens[2:4] == [":", "("]:
        form = "option name: (a: float, b: float) = (1.0, 2.0)"
    return f"the form is '{form}'" if form else ""

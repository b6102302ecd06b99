"""Turns PTX into functions, each a list of instructions with its labels."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^;{]*\{")
_PARAMETER = re.compile(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)")
_LOCATION = re.compile(r"\.loc\s.*?(?://\s*(\S+).*)?$", re.MULTILINE)
_LABEL_OR_BRACE = re.compile(r"\s*(?:([\w$]+):(?!:)|[{}])")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s][^,]*")
_TYPE = re.compile(r"pred|(?:[bsuf]|bf)\d+(?:x2)?")
_NUMBER = re.compile(r"-?\d\w*")


class Address(NamedTuple):
    base: str
    offset: int


@dataclass(frozen=True, eq=False)
class Instruction:
    """`@!%p1 cvt.rn.f32.s32 %r1, %r2` has a negated guard, the name `cvt`, the modifier `rn` and two types.

    An operand is a name, a constant's bits as an int, an `Address`, or a list of names and constants.
    """

    guard: str | None
    is_negated: bool
    name: str
    modifiers: frozenset[str]
    types: tuple[str, ...]
    operands: tuple
    text: str
    source: str  # The line of Triton that it was compiled from.

    @property
    def type(self):
        return self.types[-1]

    def __str__(self):
        return f"`{self.text}`" + (f" ({self.source})" if self.source else "")


@dataclass
class Function:
    name: str
    results: list[str]
    parameters: list[str]
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    # Its variables, and the prefixes of its numbered registers.
    declared: set[str] = field(default_factory=set)


class Module(NamedTuple):
    kernel: Function
    functions: dict[str, Function]


def parse(ptx):
    # A location has no semicolon, and its comment is the readable part.
    text = _LOCATION.sub(lambda match: f".loc {match[1] or ''};", ptx)
    text = re.sub(r"//.*", "", text)
    functions = [(header[1], _function(header, _body(text, header.end()))) for header in _HEADER.finditer(text)]
    [kernel] = (function for kind, function in functions if kind == "entry")
    return Module(kernel, {function.name: function for _, function in functions})


def _body(text, start):
    """The text from `start` to the brace that closes the one before it."""
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : brace.start()]
    raise ValueError("a function of the PTX has no closing brace")


def _function(header, body):
    _, results, name, parameters = header.groups("")
    function, source = Function(name, _PARAMETER.findall(results), _PARAMETER.findall(parameters)), ""
    for statement in body.split(";"):
        while start := _LABEL_OR_BRACE.match(statement):
            if start[1]:
                function.labels[start[1]] = len(function.instructions)
            statement = statement[start.end() :]
        statement = " ".join(statement.split())
        if statement.partition(" ")[0] == ".loc":
            source = statement.removeprefix(".loc").strip()
        elif statement.startswith("."):
            function.declared.update(re.findall(r"[ ,]([%a-zA-Z_$][\w$]*)", statement))
        elif statement:
            function.instructions.append(_instruction(statement, source))
    return function


def _instruction(text, source):
    negation, guard, opcode, operands = _INSTRUCTION.fullmatch(text).groups()
    name, *suffixes = opcode.split(".")
    types = tuple(filter(_TYPE.fullmatch, suffixes))
    operands = tuple(map(_operand, _OPERAND.findall(operands)))
    return Instruction(
        guard, bool(negation), name, frozenset(suffixes).difference(types), types, operands, text, source
    )


def _operand(text):
    text = text.strip()
    if text[0] == "[" or "+" in text:
        base, *offsets = text.strip("[]").split("+")
        return Address(base.strip(), sum(int(offset, 0) for offset in offsets))
    if text[0] in "{(" or "|" in text:
        return [_operand(each) for each in re.findall(r"[^,|\s]+", text.strip("{}()"))]
    if _NUMBER.fullmatch(text):
        is_float = text[:2].lower() in ("0f", "0d")
        return int(text[2:], 16) if is_float else int(text.removesuffix("U"), 0) % 2**64
    return text

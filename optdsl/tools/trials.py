"""Chooses option values that between them reach the branches of a rule."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, count
from typing import Any

from optdsl import interpret
from optdsl.common.interface import IDLE
from optdsl.ir import Field, Option, Program

Options = dict[str, Any]
Change = tuple[str, Any]

# Large enough that a wrong update shows beside the parameter, even in 16 bits.
LARGE_LR = 0.05
_SWITCHED_ON = {"float": 0.3, "int": 3}
_SMALL_COUNT = 3


def objection(program: Program, options: Options, shape: interpret.Shape | None = None) -> str | None:
    """Why the optimizer would refuse these options, or under them a parameter of this shape."""
    for option in program.options:
        if option.name in options and not _fits(option, options[option.name]):
            return f"{option.name} can't be {options[option.name]!r}: its default is {option.default!r}"
    try:
        seen = None if shape is None else interpret.seen_as(program, interpret.settings_of(program, options), shape)
    except ValueError as misfit:
        return str(misfit)
    for requirement in program.requirements:
        if requirement.on_rank and seen is None:
            continue
        try:
            rank = len(seen.shapes[0 if requirement.before_views else -1]) if seen else 0
            holds = interpret.evaluate(program, requirement.holds, options, rank=rank)
        except ValueError:  # It computes with an option that is None.
            holds = False
        if not holds:
            return f"{program.name} requires {requirement.text}"
    return None


def changes(program: Program) -> list[Change]:
    """Departures from the defaults that are likely to take another branch."""
    free = (option for option in program.arguments if option.preset or not option.is_tuple)
    return [(option.name, value) for option in free for value in _other_values(option)]


def busiest(program: Program, start: Options, candidates: Sequence[Change]) -> Options:
    """`start` with as many of the changes as the requirements allow. Some are allowed only in pairs."""
    options = start
    for size in (1, 2, 1):
        for group in combinations([change for change in candidates if change[0] not in options], size):
            wider = options | {name: value for name, value in group if name not in options}
            options = options if objection(program, wider) else wider
    return options


def trials(program: Program, fixed: Options, only: Collection[str] | None = None) -> list[Options]:
    """`fixed`, then with each change alone, and then with as many as go together. `only` limits what changes.

    One change can hide another, as decoupled weight decay hides the L2 penalty, so the last is not enough.
    """
    free = changeable(program, only) - fixed.keys()
    candidates = [change for change in changes(program) if change[0] in free]
    large_lr = [change for change in candidates if change == ("lr", LARGE_LR)]
    found = [fixed]
    for change in candidates:
        starts = (fixed | dict([companion, change]) for companion in (change, *candidates))
        if start := next((each for each in starts if not objection(program, each)), None):
            found.append(busiest(program, start, large_lr))
    found.append(busiest(program, fixed, candidates))
    return [each for index, each in enumerate(found) if each not in found[:index] and not objection(program, each)]


def changeable(program: Program, peer_takes: Collection[str] | None = None) -> set[str]:
    """The options that a trial can set. A peer has no presets or tables."""
    plain = {each.name for each in program.arguments if not (each.preset or each.fields[0].columns)}
    return {each.name for each in program.arguments} if peer_takes is None else plain.intersection(peer_takes)


def switched_on(program: Program, options: Options, free: Collection[str], only_numbers: bool) -> Options:
    """`options` with as many of the other changes as go together, or with those that give an option a number."""
    candidates = [(name, x) for name, x in changes(program) if type(x) in (int, float) or not only_numbers]
    return busiest(program, options, [change for change in candidates if change[0] in free])


def counted_up(program: Program, options: Options, free: Collection[str]) -> Iterator[Options]:
    """`options` with each small whole number raised by one. That is often a choice in disguise, so it changes alone."""
    for option in (each for each in program.arguments if each.name in free and each.fields[0].kind == "int"):
        if type(value := option.default) is int and 0 < value <= _SMALL_COUNT:
            yield options | {option.name: value + 1}


def nudged(program: Program, options: Options, free: Collection[str]) -> Options:
    """`options` with each number moved a little, and each by another share, as far as the requirements allow."""
    shares = (0.1 / (1 + 0.13 * at) for at in count())
    for option in (each for each in program.arguments if each.name in free):
        for (at, field), share in zip(enumerate(option.fields), shares, strict=False):
            value = options.get(option.name, option.default)
            members: Any = value if option.is_tuple else (value,)
            if field.kind == "float" and members[at]:
                others = [float(f"{members[at] * (1 + sign * share):.3g}") for sign in (-1, 1)]
            elif field.kind == "float" and option.is_tuple:  # No other trial switches a member on.
                others = [_SWITCHED_ON["float"]]
            else:
                others = [members[at] - 1] if field.kind == "int" and (members[at] or 0) > _SMALL_COUNT else []
            values = ((*members[:at], each, *members[at + 1 :]) if option.is_tuple else each for each in others)
            moved = (options | {option.name: each} for each in values)
            options = next((each for each in moved if not objection(program, each)), options)
    return options


def calls_of(program: Program, steps: int) -> list[tuple[int, str | None]]:
    """A run as a trainer would make it: the number of each step, and a method or None for the step itself."""
    names = [str(each.method) for each in program.methods if each.method != IDLE]
    start = [name for name in names if name == "train"]
    others = [name for name in names if name not in (*start, *program.probe, *program.opening)]
    calls: list[tuple[int, str | None]] = [(1, name) for name in start]
    for step in range(1, steps + 1):
        calls += [(step, name) for name in (*program.probe, None)]
        calls += [(step, name) for other in others for name in (other, *start) if step == max(steps - 1, 1)]
    return calls


def spelled(options: Options) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items()) or "the default options"


def _other_values(option: Option) -> Iterator[Any]:
    [field] = (replace(option.preset, optional=False),) if option.preset else option.fields
    if field.kind == "table":
        yield from (each for each in field.choices if each != option.default)
        first = (0.5,) * len(field.columns) if isinstance(option.default, str) else field.rows_of(option.default)[0]
        yield tuple(tuple(factor * number for number in first) for factor in (0.5, 1, 0.75))
    elif field.kind in ("bool", "choice"):
        values = (True, False) if field.kind == "bool" else reversed(field.choices)
        yield from (value for value in values if value != option.default)
    elif option.name == "lr" and field.kind == "float":
        yield LARGE_LR
    elif not option.default:
        yield _SWITCHED_ON[field.kind]
    if field.optional and option.default is not None:
        yield None


def _fits(option: Option, value: Any) -> bool:
    if option.preset and isinstance(value, str):
        return value in option.preset.choices
    members = value if option.is_tuple else (value,)
    is_sized = isinstance(members, tuple | list) and len(members) == len(option.fields)
    return is_sized and all(map(_fits_field, option.fields, members))


def _fits_field(field: Field, value: Any) -> bool:
    if value is None:
        return field.optional
    if field.kind == "table" and isinstance(value, tuple | list):
        rows = value if len(field.columns) == 1 or any(isinstance(x, tuple | list) for x in value) else [value]
        rows = [row if isinstance(row, tuple | list) else [row] for row in rows]
        return bool(rows) and all(len(x) == len(field.columns) and {*map(type, x)} <= {float, int} for x in rows)
    if field.kind in ("choice", "table"):
        return value in field.choices
    return type(value) in {"float": (float, int), "int": (int,), "bool": (bool,)}[field.kind]

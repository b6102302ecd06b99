"""Writes what hovering over a name shows, as Markdown."""

from os.path import realpath

from optdsl.diagnostics import listing
from optdsl.diagnostics.source import Span
from optdsl.ir import Level, Program
from optdsl.lsp.symbols import Symbol


def described(symbol: Symbol, levels: str = "") -> str:
    return "\n\n".join(filter(None, [f"```optdsl\n{symbol.code}\n```", levels, symbol.doc]))


def levels_at(word: Span, program: Program | None) -> str:
    """The level of the name that is read or assigned there, for each rank that reaches it. A call may differ too."""
    found: dict[int, set[Level]] = {}
    variants = [each for block in (program, *program.methods) for each in block.variants] if program else []
    top = max((rank for each in variants for rank in each.bindings), default=0)
    for rank in range(top + 1):
        bindings = (x for each in variants if each.serves(rank) for x in each.bindings_at(rank))
        there = [each for each in bindings if each.kind not in ("result", "merged") and _is_same(each.span, word)]
        # In `x += y`, the name is read and then assigned.
        if there := [each for each in there if each.kind != "read"] or there:
            found[rank] = {each.level for each in there}
    ranks_of: dict[str, list[int]] = {}
    for rank, levels in found.items():
        ranks_of.setdefault(listing([f"**{each}**" for each in Level if each in levels], "or"), []).append(rank)
    if len(ranks_of) <= 1:
        return "".join(f"Level: {levels}" for levels in ranks_of)
    return "Level:\n" + "\n".join(f"- {levels} at rank {_ranks(ranks, top)}" for levels, ranks in ranks_of.items())


def _is_same(span: Span, word: Span) -> bool:
    """Only the places are compared, since the program may be that of a mended source."""
    is_there = (span.line, span.column, span.end_column) == (word.line, word.column, word.end_column)
    return is_there and realpath(span.source.path) == realpath(word.source.path)


def _ranks(ranks: list[int], top: int) -> str:
    and_above = ranks[-1] == top
    while and_above and ranks[-2:-1] == [ranks[-1] - 1]:
        ranks = ranks[:-1]
    return listing([*map(str, ranks), *["more"] * and_above], "or")

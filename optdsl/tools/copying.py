"""Makes an author's own copy of a spec, for `optdsl new --from`."""

from dataclasses import replace

from optdsl.compiler.header import without_header
from optdsl.diagnostics.source import Source, Span
from optdsl.frontend import find_on_disk
from optdsl.syntax import parse, tree
from optdsl.syntax.formatter import format_source
from optdsl.tools.naming import optimizer_in

# The text that replaces each of some places in one file.
_Edits = dict[Span, str]


def copy_of(source: Source, name: str) -> tuple[str, Source]:
    """The text of a spec under another name, and the file that it was taken from.

    A spec that only sets its base's options has no update to edit, so the base is copied, with those as its defaults.
    A copy is there to be changed, and so does not claim to replace a class of torch.
    """
    original = optimizer_in(_as_written(source))
    optimizer, edits = _as_defaults_of_base(original) or (original, {})
    edits[optimizer.name.span] = name
    for claim in (each.span for each in optimizer.body if isinstance(each, tree.Replaces)):
        lines = replace(claim, column=1, end_line=claim.end_line + 1, end_column=1)
        edits[lines] = "" if len(optimizer.body) > 1 else f"{' ' * (claim.column - 1)}pass\n"
    text = (copied := optimizer.span.source).text
    for span in sorted(edits, key=lambda each: (each.line, each.column), reverse=True):
        place = _offsets(span)
        text = text[: place.start] + edits[span] + text[place.stop :]
    return format_source(replace(copied, text=text)), copied


def _as_defaults_of_base(derived: tree.Optimizer) -> tuple[tree.Optimizer, _Edits] | None:
    """None unless the base has an update, and itself declares every option that `derived` sets."""
    if (base := _base_of(derived)) is None or base.base or base.inner:
        return None
    options = {each.name.text: each for each in base.body if isinstance(each, tree.Option)}
    edits = {}
    for change in (each for each in derived.body if not isinstance(each, tree.Replaces)):
        if not (isinstance(change, tree.Option | tree.Pin) and (option := options.get(change.name.text))):
            return None
        if value := change.value if isinstance(change, tree.Pin) else change.default:
            text, whole = value.span.source.text[_offsets(value.span)], option.span
            if option.default:
                edits[option.default.span] = text
            else:
                edits[replace(whole, line=whole.end_line, column=whole.end_column)] = f" = {text}"
    return base, edits


def _base_of(optimizer: tree.Optimizer) -> tree.Optimizer | None:
    source, base = optimizer.span.source, optimizer.base
    for each in parse(source):
        if base and isinstance(each, tree.Import) and base.text in (alias.text for alias in each.aliases):
            home = find_on_disk(each.module.text, source)
            return optimizer_in(_as_written(home)) if home else None
    return None


def _as_written(source: Source) -> Source:
    return replace(source, text=without_header(source.text))


def _offsets(span: Span) -> slice:
    lines = span.source.text.split("\n")

    def offset(line: int, column: int) -> int:
        return sum(len(each) + 1 for each in lines[: line - 1]) + column - 1

    return slice(offset(span.line, span.column), offset(span.end_line, span.end_column))

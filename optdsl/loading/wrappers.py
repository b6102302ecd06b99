"""Applies a wrapper to a generated class, by compiling the two specs as one."""

from __future__ import annotations

import hashlib
import inspect
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optdsl.diagnostics import Diagnostic, SpecError
from optdsl.diagnostics.source import Source, Span
from optdsl.loading.cache import compiled
from optdsl.loading.classes import class_in, finder_across, program_from, sources_in

if TYPE_CHECKING:
    from optdsl.ir import Program


@dataclass(frozen=True)
class Wrapper:
    """`Wrapper[AdamW]` is an optimizer class, which is compiled on first use."""

    name: str
    sources: tuple[Source, ...] = field(repr=False)

    def __getitem__(self, inner: type) -> Any:
        if derive := getattr(inner, "__dict__", {}).get("_optdsl_derive"):  # It has only a constructor of its own.
            return derive(self[inner.__mro__[1]])
        known = _applied.setdefault(inner, {}) if isinstance(inner, type) else {}
        if self not in known:
            known[self] = self._compile(inner)
        return known[self]

    def __call__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError(f"{self.name} wraps a class: write {self.name}[AdamW](params, ...)")

    def _compile(self, inner: Any) -> Any:
        sources, name = _sources_of(inner, self.name), inner.rule.name
        outer, wrapped = _importable(self.sources), _importable(sources)
        called, taken = (f"{name}_", f"{name} as {name}_") if name == self.name else (name, name)
        imports = f"from {outer[0].module} import {self.name}\nfrom {wrapped[0].module} import {taken}\n"
        text = f"{imports}\n\noptimizer {self.name}{name}({self.name}[{called}]):\n    pass\n"
        main = Source(f"{self.name}[{name}].opt", text)
        try:
            return class_in(compiled(main, finder_across(main, [outer, wrapped])))
        except SpecError as failure:
            raise SpecError(_in_own_files(each, main, outer[0]) for each in failure.diagnostics) from None


_applied: weakref.WeakKeyDictionary[type, dict[Wrapper, Any]] = weakref.WeakKeyDictionary()


def program_of(cls: type) -> Program:
    """The spec of a class that optdsl built."""
    return program_from(_sources_of(cls, "program_of"))


def _sources_of(cls: Any, wrapper: str) -> Sequence[Source]:
    own = vars(cls) if isinstance(cls, type) else {}
    if "_sources" in own:
        return tuple(own["_sources"])
    if not hasattr(own.get("rule"), "package"):
        advice = "subclass the result instead" if hasattr(cls, "rule") and own else "such as optdsl.optim.AdamW"
        raise TypeError(f"{wrapper} wraps a class that optdsl built from a spec, and not {cls!r}: {advice}")
    return sources_in(Path(inspect.getfile(cls)).parent)


def _in_own_files(diagnostic: Diagnostic, main: Source, wrapper: Source) -> Diagnostic:
    """Moves an error from `main`, which is in no file, to the wrapper's header."""
    from optdsl.syntax import parse, tree  # Only a faulty spec should pay for this import.

    def moved(span: Span) -> Span:
        if span.source == main:
            return next(each.name.span for each in parse(wrapper) if isinstance(each, tree.Optimizer))
        return span

    call, note = diagnostic.called_from, diagnostic.note
    span = moved(diagnostic.span)
    note = (moved(note[0]), note[1]) if note and moved(note[0]) != span else None
    return replace(diagnostic, span=span, called_from=call and moved(call), note=note)


def _importable(sources: Sequence[Source]) -> list[Source]:
    """The sources, with an alias for the first that is its alone, and that an import can spell."""
    main, *imported = sources
    return [main.imported_as(f"spec_{hashlib.sha256(main.text.encode()).hexdigest()[:8]}"), *imported]

"""Collects the declarations that parts add to one optimizer, and refuses two of one name."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from optdsl.check import options
from optdsl.check.parts import Calls, declared_again, declared_names, fields_of
from optdsl.diagnostics import Log, SpecError, error, limits
from optdsl.diagnostics.source import Span
from optdsl.syntax import tree


class _Owner(NamedTuple):
    """A declaration of a name. Those with one `origin` are the same declaration, reached by different calls."""

    span: Span
    origin: Hashable
    calls: Calls


class Additions:
    """`avoided` are the names that a member of a part's tuple can't have, and `earlier` is the last round's result.

    `shown` has the names of such members that the optimizer sees too.
    `fields` has those of the added options, and `states` the function behind each added state and mode.
    """

    def __init__(self, optimizer: tree.Optimizer, avoided: set[str], earlier: Additions | None, log: Log) -> None:
        self._avoided, self._earlier, self._log = avoided, earlier, log
        self._own = {x.name.text: x for x in optimizer.body[::-1] if isinstance(x, tree.Option | tree.Pin)}
        self._own_modes = {each.name.text for each in optimizer.body if isinstance(each, tree.Mode)}
        own = [name for each in tree.flatten(optimizer.body) for name in declared_names(each)]
        self.owners = {name.text: _Owner(name.span, name.span, ()) for name in own[::-1]}
        self.options = {name: each for name, each in self._own.items() if isinstance(each, tree.Option)}
        self.states: dict[str, tree.Function] = {}
        self.fields: set[str] = set()
        self._hidden: set[str] = set()
        self._plain: set[str] = set()
        self.shown: set[str] = set()
        self.early: list[tree.Statement] = []  # These see a parameter's own rank, so they go before the views.
        self.late: list[tree.Statement] = []
        self.checks: list[tree.Require] = []  # These open the update.
        self.seen: set[Hashable] = set()
        self.has_views = self.has_failed = False
        self._calls = 0
        self._placed: dict[tree.Statement, tree.Option] = {}

    @contextmanager
    def catching(self, called_from: Span | None = None) -> Iterator[None]:
        with self._log.catching(called_from):
            try:
                yield
            except SpecError:
                self.has_failed = True
                raise

    def count_call(self, call: Span, depth: int) -> None:
        self._calls += 1
        if self._calls > limits.STATEMENTS or depth > limits.NESTING:
            self._log.stop(call, "this spec is too large once its functions are inlined")

    def claim(self, name: tree.Name, calls: Calls = (), origin: Hashable = None, once: bool = False) -> bool:
        """Tells whether the declaration is new. With `once`, not even a second call may reach it."""
        new = _Owner(name.span, origin or name.span, calls)
        first = self.owners.setdefault(name.text, new)
        what = name.text if name.text.startswith("method ") else f"'{name.text}'"
        if first.origin != new.origin:
            advice = "rename one" + ", bind it in the call, or import a function 'as' a prefix" * bool(calls)
            raise error(name.span, f"{what} is declared twice", advice, (first.span, "it is also declared here"))
        if first is not new and once and calls and first.calls:
            raise declared_again(what, first.calls, calls)
        return first is new

    def add_option(self, option: tree.Option, prefix: str, calls: Calls) -> tree.Option:
        """Gives the option as the optimizer has it. `option` has its prefix, and its members don't."""
        name = option.name.text
        own = self._own.pop(name, None)
        if own:
            del self.owners[name]
        if self.claim(option.name, calls):
            if isinstance(own, tree.Option) and own.members:
                _check_alike(own, option)
                option = replace(option, members=own.members)
            elif option.is_tuple:
                members = (self._member(each, name, prefix, own is not None) for each in option.members)
                option = replace(option, members=tuple(members))
            else:
                option = replace(option, members=tuple(replace(each, name=option.name) for each in option.members))
            if own:
                default = own.value if isinstance(own, tree.Pin) else own.default or option.default
                changes = {"name": own.name, "default": default, "comment": own.comment or option.comment}
                self._placed[own] = option = replace(option, is_pinned=isinstance(own, tree.Pin), **changes)  # type: ignore[arg-type]
            else:
                self.late.append(option)
            self.options[name] = option
            self.fields.update(fields_of(option))
        return self.options[name]

    def add_mode(self, mode: tree.Mode, calls: Calls) -> None:
        """The optimizer may declare it too, to give it another first value."""
        if mode.name.text in self._own_modes:
            self._own_modes.remove(mode.name.text)
            del self.owners[mode.name.text]
        else:
            self.late.append(mode)
        self.claim(mode.name, calls, once=True)

    def hide(self, name: str, otherwise: str) -> str:
        """Takes a name for a function alone: one like these, which no declaration has and no optimizer uses."""
        while name in self._avoided or name in self.owners or name in self.shown:
            name, otherwise = otherwise, f"{otherwise}_"
        self._hidden.add(name)
        self._avoided.add(name)
        return name

    def is_state(self, name: str) -> bool:
        """Whether a name that the optimizer reads is a state or a mode of a part, as far as is known by now."""
        if name in self.states or (self._earlier and name in self._earlier.states):
            return True
        self._plain.add(name)
        return False

    def is_settled(self, declared: set[str]) -> bool:
        """Whether each choice about a name still holds, now that all optimizers have `declared` theirs."""
        pairs = (self._hidden, declared), (self.shown, self.owners), (self._plain, self.states)
        return all(chosen.isdisjoint(taken) for chosen, taken in pairs)

    @property
    def first_calls(self) -> dict[str, Span]:
        """The optimizer's own call behind each name that a part has declared."""
        return {name: owner.calls[0] for name, owner in self.owners.items() if owner.calls}

    def joined(self, body: Sequence[tree.Statement]) -> tree.Block:
        """The optimizer's own declarations, and then those of its parts."""
        own = (self._placed.get(each, each) for each in body)
        opened = (replace(x, body=(*self.checks, *x.body)) if isinstance(x, tree.Update) else x for x in own)
        return (*opened, *self.late)

    def _member(self, member: tree.Member, option: str, prefix: str, is_shown: bool) -> tree.Member:
        name = prefix + member.name.text
        declared = (self._earlier or self).owners
        if is_shown and not any(name in each for each in (declared, self.shown, self._hidden)):
            self.shown.add(name)
        else:
            name = self.hide(name, f"{option}_{name}")
        return replace(member, name=replace(member.name, text=name))


def _check_alike(own: tree.Option, other: tree.Option) -> None:
    def form(declaration: tree.Option) -> object:
        option = options.declare(replace(declaration, default=declaration.default or other.default))
        return option.is_tuple, option.preset, [replace(each, name="") for each in option.fields]

    if form(own) != form(other):
        advice = f"leave out the type: 'option {own.name.text} = ...'"
        note = (other.name.span, "the function declares it here")
        raise error(own.name.span, f"a function declares '{own.name.text}' with another type", advice, note)

"""A part is a function that has declarations, or calls one that has. This finds what each declares."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from optdsl.check.modules import Module
from optdsl.check.statics import Placed
from optdsl.check.vocabulary import Signature
from optdsl.diagnostics import SpecError, error, limits
from optdsl.diagnostics.source import Span
from optdsl.ir import Option
from optdsl.syntax import tree

# What lasts from one update to the next, or works on that. Only an update can call a function that has any.
LASTING = (tree.State, tree.Mode, tree.Method)
_KEPT = "kept "
# The calls that lead to a line of a part, from the optimizer's inwards.
Calls = tuple[Span, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Copy(tree.Function):
    """A part as one call runs it. Its bound options are parameters, and its states go by `key_in_function`.

    `options` has the optimizer's name for each of its other options. `reaches` has the optimizer's names that it uses,
    itself or through its calls.
    """

    options: Mapping[str, str]
    reaches: frozenset[str]
    states: Called | None


@dataclass(frozen=True, eq=False, repr=False)
class Called(tree.If):
    """Holds the states of the call at its span, in `then`. They exist only for the ranks that reach that call."""

    calls: Calls


class Around(tree.If):
    """A condition around a call. It guards the call's states if it proves static."""


@dataclass(frozen=True, eq=False, repr=False)
class StandIn(Placed):
    """In a first value, an argument that only the update computes. Its shape is all that can be read."""

    argument: str


def key_in_function(name: str) -> str:
    """Where a function's scope holds a state or a mode of the optimizer. No spec can spell it."""
    return _KEPT + name


def name_at(key: str) -> str:
    """The name that a key of a scope stands for."""
    return key.removeprefix(_KEPT)


def declared_names(statement: tree.Statement) -> list[tree.Name]:
    """The names that a declaration takes. A method's has the word before it, since methods have their own namespace."""
    match statement:
        case tree.Option(is_tuple=True):
            return [statement.name, *(each.name for each in statement.members)]
        case tree.Option() | tree.Pin() | tree.Mode() | tree.State():
            return [statement.name]
        case tree.Method(name=name):
            return [replace(name, text=f"method '{name.text}'")]
    return []


def declared_again(what: str, first: Calls, second: Calls) -> SpecError:
    """Shows the two calls at which the ways to one declaration part, and not a line that both go through."""
    earlier, later = next(((a, b) for a, b in zip(first, second, strict=False) if a != b), (first[-1], second[-1]))
    advice = "call it once, or import a second copy with names of its own: 'from file import function as name'"
    return error(later, f"this call declares {what} again", advice, (earlier, "the first call is here"))


def members_of(option: Option) -> dict[str, str]:
    """The name that each member of a tuple has, by the name that its part gave it. They differ if that was taken."""
    names = (each.name for each in option.fields if option.is_tuple)
    return {name.removeprefix(f"{option.name}_"): name for name in names}


def fields_of(option: tree.Option) -> list[str]:
    """The names by which code reads an option: its members' if it is a tuple, and its own unless it is only that."""
    members = [each.name.text for each in option.members] if option.is_tuple else []
    return members + [option.name.text] * (not members or bool(option.presets))


class Functions:
    """The functions of all of a spec's files. `copies` has the one that each call of a part runs, by its callee."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._modules = {module.source: module for module in modules}
        self._reached: dict[tree.Function, Collection[tree.Function]] = {}
        self._callees: dict[tree.Function, list[tuple[tree.Call, tree.Function]]] = {}
        self._offers: dict[tree.Function, dict[str, tree.Statement]] = {}
        self.copies: dict[tree.Expression, Copy] = {}

    def module_of(self, node: tree.Expression) -> Module:
        return self._modules[node.span.source]

    def written(self, call: tree.Call) -> tree.Function | None:
        """The function that a call names, as its file has it."""
        found = self.module_of(callee).definition(callee.text) if isinstance(callee := call.callee, tree.Name) else None
        return found if isinstance(found, tree.Function) else None

    def prefix(self, call: tree.Call) -> str:
        """What `import ... as` puts before the names that the call declares."""
        name = call.callee.text if isinstance(call.callee, tree.Name) else ""
        return f"{name}_" if name in self.module_of(call.callee).renamed else ""

    def reached(self, function: tree.Function) -> Collection[tree.Function]:
        """A function, and all that it calls, directly or not."""
        if function not in self._reached:
            found, pending = dict[tree.Function, None](), [function]
            while pending:
                if (each := pending.pop()) not in found:
                    found[each] = None
                    pending += (callee for _, callee in self._calls(each))
            self._reached[function] = found
        return self._reached[function]

    def declares(self, function: tree.Function, kinds: tuple[type, ...] = (tree.Statement,)) -> bool:
        return any(isinstance(x, kinds) for each in self.reached(function) for x in tree.flatten(each.declarations))

    def bindable(self, function: tree.Function) -> dict[str, tree.Option | tree.State]:
        """The options and states that a caller may name: its own, and those that its own calls leave alone."""
        return {name: x for name, x in self._offered(function).items() if isinstance(x, tree.Option | tree.State)}

    def conditions(self, function: tree.Function) -> dict[str, tree.Condition]:
        """Its own named conditions, and those that the calls among its declarations bring in."""
        return {name: each for name, each in self._offered(function).items() if isinstance(each, tree.Condition)}

    def _offered(self, function: tree.Function, depth: int = 0) -> dict[str, tree.Statement]:
        """Its named declarations, and its callees'. It stops short in a spec that is beyond the limits."""
        if depth > limits.NESTING:
            return {}
        if function not in self._offers:
            found = self._offers[function] = dict[str, tree.Statement]()
            for each in tree.flatten(function.declarations):
                if isinstance(each, tree.Option | tree.State | tree.Condition):
                    found.setdefault(each.name.text, each)
            own = {each.text for each in function.parameters}  # A keyword of such a name goes to the argument.
            for call, callee in self._calls(function):
                given, prefix = {keyword.text for keyword, _ in call.arguments if keyword}, self.prefix(call)
                for name, each in list(self._offered(callee, depth + 1).items())[: limits.STATEMENTS]:
                    is_offered = not callee.body if isinstance(each, tree.Condition) else prefix + name not in own
                    if is_offered and name not in given:
                        found.setdefault(prefix + name, each)
        return self._offers[function]

    def signature(self, function: tree.Function) -> Signature:
        names, count = [each.text for each in function.parameters], len(function.parameters) - len(function.defaults)
        by_name = () if isinstance(function, Copy) else tuple(x for x in self.bindable(function) if x not in names)
        return Signature(tuple(names[:count]), tuple(names[count:]), by_name=by_name)

    def _calls(self, function: tree.Function) -> list[tuple[tree.Call, tree.Function]]:
        if function not in self._callees:
            calls = (each for each in tree.walk(function.declarations + function.body) if isinstance(each, tree.Call))
            self._callees[function] = [(call, callee) for call in calls if (callee := self.written(call))]
        return self._callees[function]

"""What a name stands for: a class, the options that it accepts, and the way to build it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from optdsl.common.nearest import suggestion
from optdsl.common.settings import SETTINGS
from optdsl.creation import text
from optdsl.creation.groups import embeddings_in, groups_for
from optdsl.creation.implied import implied_by
from optdsl.creation.layouts import ADAMW_LR, sizes_of, to_adamw
from optdsl.creation.transformers_names import TARGETS, TRAINER_ARGUMENTS, Row
from optdsl.runtime import GeneratedOptimizer
from optdsl.runtime.integrations.in_backward import step_in_backward
from optdsl.runtime.model.options import OptionTypeError
from optdsl.runtime.model.rule import Field, Option, Rule

Options = Mapping[str, Any]

_NAME_LISTS = [name for name, setting in SETTINGS.items() if setting.kind == "names"]


@dataclass(frozen=True, eq=False)
class Recipe:
    """A name that has been resolved. `row` is set if the innermost name has transformers' meaning."""

    name: str
    cls: type[GeneratedOptimizer]
    row: Row | None = None

    @property
    def rule(self) -> Rule:
        return self.cls.rule

    @cached_property
    def accepts(self) -> frozenset[str]:
        """The names that may be given: the class's arguments, their members such as `beta2`, and the row's own."""
        return frozenset([*self._arguments, *self._members, *self._extras, *self._for_groups])

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that the name gives. Any that the caller gives replaces these."""
        return self.read()

    def read(self, *layers: Options) -> dict[str, Any]:
        """The class's arguments, from the name's own options and then from each layer. Text is read by its type."""
        if row := self.row:
            layers = row.options, row.projected, {name: TRAINER_ARGUMENTS[name].default for name in row.takes}, *layers
        options: dict[str, Any] = {}
        try:
            for layer in layers:
                self._add(options, layer)
        except OptionTypeError as fault:
            raise OptionTypeError(f"{self.name}: {fault}") from None
        return options

    def build(
        self, source: nn.Module | Iterable[Any], *layers: Options, model: nn.Module | None = None
    ) -> GeneratedOptimizer:
        """The optimizer for a model, for parameters with or without names, or for the groups that a framework made.

        Groups keep their options, and so their decay. They are only split where the rule needs that, as a Muon does.
        Pass their `model` if there is one, which tells each parameter's name and layer.
        """
        model = source if isinstance(source, nn.Module) else model
        options = sizes_of(model, self.rule) | self.read(*layers)
        options |= implied_by(self.rule, options)
        groups = groups_for(source, model, self.rule, self.row, options)
        if self.row and self.row.keeps_embeddings:
            options.setdefault("keep_32bit", embeddings_in(groups, model))
        apart = {*self._for_groups, *(self.row.projected if self.row else ())}
        construct: Callable[..., GeneratedOptimizer] = self.cls
        optimizer = construct(groups, **{name: value for name, value in options.items() if name not in apart})
        if self.row and self.row.in_backward:
            step_in_backward(optimizer)
        return optimizer

    def _add(self, options: dict[str, Any], layer: Options) -> None:
        """Puts one layer's options in `options`, as the class takes them."""
        if unknown := [name for name in layer if name not in self.accepts]:
            advice = suggestion(unknown[0], sorted(self.accepts - self.rule.pinned.keys()))
            raise OptionTypeError(f"there is no option {unknown[0]!r}. {advice}")
        extras = {name: text.read_field(field, layer[name]) for name, field in self._extras.items() if name in layer}
        given = {name: value for name, value in layer.items() if name not in extras}
        given = {**self.row.translate(**extras), **given} if self.row and extras else given
        for name in sorted(given, key=self._members.__contains__):  # A tuple comes before its members.
            if name in self._members:
                option, position = self._members[name]
                whole = options.get(option.name, self._arguments[option.name].default)
                members = list(option.default if isinstance(whole, str) else whole)
                members[position] = given[name]
                options[option.name] = text.read(option, members)
            elif name in _NAME_LISTS and name not in self.rule.own_keys:
                options[name] = text.read_names(given[name])
            else:
                declaration = self._declarations.get(name)
                options[name] = text.read(declaration, given[name]) if declaration else given[name]

    @property
    def _for_groups(self) -> list[str]:
        """The options that only shape the groups, and that the class doesn't take."""
        if self.row:
            return [TARGETS] * bool(self.row.projected)
        has_adamw_groups = bool(to_adamw(self.rule)) and "lr" in self._arguments
        return [ADAMW_LR] * (has_adamw_groups and ADAMW_LR not in self._arguments)

    @cached_property
    def _extras(self) -> dict[str, Field]:
        return {field.name: field for field in (self.row.extras if self.row else ())}

    @cached_property
    def _arguments(self) -> dict[str, inspect.Parameter]:
        """The constructor's arguments. One that takes `**others` is taken to pass them to its base class."""
        found: dict[str, inspect.Parameter] = {}
        for cls in (each for each in self.cls.__mro__ if "__init__" in vars(each)):
            _, _, *own = inspect.signature(vars(cls)["__init__"]).parameters.values()
            found = {x.name: x for x in own if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)} | found
            if all(each.kind != each.VAR_KEYWORD for each in own):
                break
        return {name: each for name, each in found.items() if name != "named_parameters"}

    @cached_property
    def _declarations(self) -> dict[str, Option]:
        """Each argument's type: as the spec or the table of settings declares it, or else that of its default."""
        options = {option.name: option for option in self.rule.options}
        aliases = {alias.key: options[alias.option] for alias in self.rule.aliases}
        known = {name: text.declared(each) for name, each in SETTINGS.items()}
        known |= {ADAMW_LR: text.single(Field(ADAMW_LR, "float", True))} | aliases | options
        kinds: dict[type, Any] = {bool: "bool", int: "int", float: "float"}
        for name, argument in self._arguments.items():
            if name not in known and type(argument.default) in kinds:
                known[name] = text.single(Field(name, kinds[type(argument.default)]))
        return known

    @cached_property
    def _members(self) -> dict[str, tuple[Option, int]]:
        """The members of tuple options, such as `beta2`, each with its option and its position there."""
        tuples = (each for each in self.rule.options if each.is_tuple and each.name in self._arguments)
        named = ((field.name, (option, at)) for option in tuples for at, field in enumerate(option.fields))
        return {name: place for name, place in named if name not in self._arguments}

"""What a wrapper may read of the rule that it wraps: its options, as `Inner.lr`."""

from itertools import takewhile

from optdsl.check.advice import Explanation
from optdsl.check.outline import Outline
from optdsl.check.parts import members_of
from optdsl.diagnostics import did_you_mean, error
from optdsl.ir.program import fields_of
from optdsl.syntax import tree


class InnerRule:
    """The layers inside a wrapper. There are none if the wrapper is checked alone."""

    def __init__(self, wrapper: tree.Optimizer, outline: Outline) -> None:
        assert wrapper.inner is not None
        self.name, self._outline = wrapper.inner.text, outline
        self._layers = list(takewhile(lambda layer: layer.optimizer is not wrapper, outline.layers))
        self._names = {name for layer in self._layers for name in layer.names}
        options = (each for each in outline.options.values() if each.name in self._names and not each.is_mode)
        self._options = {option.name: option for option in options}
        fields = {field.name: field for field in fields_of(self._options.values())}
        members = (member for option in reversed(self._options.values()) for member in members_of(option).items())
        self._fields = {written: fields[name] for written, name in members} | fields

    def why_hidden(self, name: str) -> Explanation:
        hint = (
            f"write {self.name}.{name}" if name in self._fields else "it sees param, grad and what it declares itself"
        )
        return f"a wrapper can't read '{name}' of the rule that it wraps", hint

    def option(self, node: tree.Attribute) -> str:
        """The name of the field that `Inner.name` reads. With no inner rule it is the whole text, dot included."""
        name = node.name.text
        if not self._layers:
            return f"{self.name}.{name}"
        rule, option, field = self._layers[0].optimizer.name.text, self._options.get(name), self._fields.get(name)
        if option and option.is_tuple:
            members = ", ".join(f"{self.name}.{each}" for each in members_of(option))
            raise error(node.span, f"'{name}' of {rule} is a tuple", f"use its members: {members}")
        if field is None:
            other = "a wrapper can read only options" if name in self._names else "wrap a rule that has one"
            raise error(node.span, f"{rule} has no option '{name}'", did_you_mean(name, self._fields, other))
        if field.optional and not (option and option.pinned and option.default is not None):
            advice = f"wrap a rule whose '{name}' always has a value"
            raise error(node.span, f"'{name}' of {rule} can be None, and this wrapper needs its value", advice)
        return field.name

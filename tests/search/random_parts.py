"""Random programs of parts that call each other. Arguments, options, states and locals all draw on a few names."""

from dataclasses import dataclass

NAMES = [*"abcdefgh", "lr", "per"]


@dataclass(frozen=True)
class _Part:
    """`options` and `states` are those that a caller can bind."""

    name: str
    options: list[str]
    states: list[str]


def files(rng):
    """The text of each file, by its stem. "main" has the optimizer, which is a descent. Some are not valid."""
    parts, texts = [], {}
    for name in ("first", "second", "third")[: rng.randint(1, 3)]:
        texts[name], part = _File(rng, parts, name).function()
        parts = [*parts, part]
    return texts | {"main": _File(rng, parts, "main").optimizer()}


class _File:
    def __init__(self, rng, parts, name):
        self.rng, self.parts, self.name = rng, parts, name
        self.imports, self.calls_left = [], 3 if name == "main" else 2
        self.static = []  # The names that hold one number.
        self.own_states, self.options, self.states = [], [], []

    def function(self):
        x, gain, option, state, low, high = self.rng.sample([*NAMES, "pi"], 6)
        lines, self.static = [], [gain]
        if self.chance(0.8):
            lines.append(f"option {option}: float = 0.6")
            self.static.append(option)
            self.options.append(option)
        if self.chance(0.3):
            lines.append(f"option pair: ({low}: float, {high}: float) = (0.25, 0.65)")
            self.static += [low, high]
            self.options.append("pair")
        lines += self.named_value()
        if self.chance(0.8):
            lines.append(f"state {state} = full(param, {option if option in self.options else 0.1})")
            self.own_states, self.states = [state], [state]
        names = [x, *self.static, *self.own_states]
        lines += self.block(names, 2)
        lines += [f"{each} = 0.5 * {each} + {self.expression(names, 1)}" for each in self.own_states]
        lines.append(f"return tanh({' + '.join([self.expression(names, 2), x, *self.own_states])})")
        offered = ([each for each in group if each not in (x, gain)] for group in (self.options, self.states))
        return self.text(f"def {self.name}({x}, {gain}=0.9):", lines), _Part(self.name, *offered)

    def optimizer(self):
        self.options = self.rng.sample([*NAMES, "pi"], 2)
        self.static = list(self.options)
        lines = [*(f"option {each}: float = 0.3" for each in self.options), *self.named_value()]
        names = ["param", "grad", *self.static]
        update = [*self.block(names, 2), f"param -= {self.call(names, 2)}"]
        return self.text("optimizer Main:", [*lines, "update:", *_indented(update)])

    def text(self, header, lines):
        return "\n".join([*self.imports, header, *_indented(lines), ""])

    def chance(self, share):
        return self.rng.random() < share

    def named_value(self):
        if not self.chance(0.3):
            return []
        line = f"named = 1.1 * {self.rng.choice(self.static)}"
        self.static.append("named")
        return [line]

    def number(self, names):
        return self.rng.choice([*(each for each in names if each in self.static), "0.7"])

    def condition(self, names):
        name = self.rng.choice(names)
        on_name = f"{name} > 0.43" if name in self.static else f"mean({name}) > 0.43"
        return self.rng.choice(["step > 1", "param.ndim > 1", "param.numel > 4", *[on_name] * 5])

    def expression(self, names, depth):
        if depth == 0 or self.chance(0.25):
            return self.rng.choice([*names, "0.5"])
        if self.parts and self.calls_left > 0 and self.chance(0.4):
            return self.call(names, depth)
        test = self.condition(names)
        forms = [f"({{}} if {test} else {{}})", f"({test} and {{}})", f"({test} or {{}})", "tanh({})"]
        form = self.rng.choice([*forms, "({} + {})", "({} - {})", "({} * {})"])
        return form.format(*(self.expression(names, depth - 1) for _ in range(form.count("{}"))))

    def call(self, names, depth):
        self.calls_left -= 1
        part, copy = self.rng.choice(self.parts), f"{self.name}{len(self.imports)}"
        plain = f"from {part.name} import {part.name}"
        name, prefix = (copy, f"{copy}_") if plain in self.imports or self.chance(0.4) else (part.name, "")
        self.imports.append(f"{plain} as {copy}" if prefix else plain)
        arguments = [self.expression(names, depth - 1), *[self.number(names)] * self.chance(0.6)]
        for each in (*part.options, *part.states):
            if prefix + each not in (*self.options, *self.states) and self.chance(0.7):
                (self.options if each in part.options else self.states).append(prefix + each)
            elif each in part.states:
                arguments.append(f'{each}="{copy}_key_{each}"')
            elif each.endswith("pair"):
                arguments.append(f"{each}=({self.number(names)}, {self.number(names)})")
            else:
                arguments.append(f"{each}={self.number(names)}")
        return f"{name}({', '.join(arguments)})"

    def block(self, names, depth):
        """Adds the names that it assigns to `names`."""
        return [line for _ in range(self.rng.randint(1, 3)) for line in self.statement(names, depth)]

    def statement(self, names, depth):
        if depth and self.chance(0.3):
            return self.branch(names, depth)
        if self.name == "main" and self.chance(0.3):
            return [f"param {self.rng.choice('*-+')}= {self.expression(names, 2)}"]
        is_static = self.chance(0.4)
        value = f"{self.number(names)} * {self.number(names)}" if is_static else self.expression(names, 2)
        of_parts = {*self.options, *self.states}.difference(names) if self.name == "main" else ()
        name = self.rng.choice([each for each in NAMES if each not in of_parts] + self.own_states * 3)
        if name in self.own_states:
            return [f"{name} = 0.5 * {name} + {value}"]
        if not is_static:
            self.static = [each for each in self.static if each != name]
        elif name not in names:
            self.static.append(name)
        names.append(name)
        return [f"{name} = {value}"]

    def branch(self, names, depth):
        before = list(self.static)
        lines = [f"if {self.condition(names)}:", *_indented(self.block(list(names), depth - 1))]
        if self.name != "main" and self.chance(0.4):
            lines.append(f"    return {self.expression(names, 2)}")
        elif self.chance(0.5):
            lines += ["else:", *_indented(self.block(list(names), depth - 1))]
        self.static = [each for each in self.static if each in before]
        return lines


def _indented(lines):
    return [f"    {line}" for line in lines]

"""A Hypothesis strategy for well-typed specs, with reductions, conditions and every kind of state.

The arithmetic is kept well conditioned, and thresholds are odd numbers, so that rounding flips no condition.
"""

from hypothesis import strategies as st

from optdsl.ir import Level, join

ARRAYS = (Level.ELEMENT, Level.ROW, Level.COLUMN, Level.MATRIX)
SHAPE_OF = {
    Level.ELEMENT: "param",
    Level.ROW: "mean(param, axis=-1)",
    Level.COLUMN: "mean(param, axis=-2)",
    Level.MATRIX: "mean(mean(param, axis=-1), axis=-2)",
}
STATIC = ("fast", "not fast", "decay != 0", "fast and decay > 0.2", "cap is not None", "mode == 'b' or fast")
UNARY = (
    "-({})",
    "abs({})",
    "tanh({})",
    "tanh({}) ** 2",
    "sign({} + 0.1237)",
    "floor({} + 0.3713)",
    "sqrt(abs({}) + 0.1)",
    "rsqrt(abs({}) + 0.5)",
    "exp(tanh({}))",
    "sin({})",
    "cos(pi * tanh({}))",
    "log(abs({}) + 1)",
    "1 / (abs({}) + 0.5)",
    "({} > 0.2371)",
    "clamp({}, -0.7, lr + 0.5)",
    "where({0} > 0.1173, sqrt({0}), 0.25)",
)
BINARY = (
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "({} - lr * {})",
    "({} / (abs({}) + 0.5))",
    "min({}, {})",
    "max({}, {})",
    "atan2({}, abs({}) + 0.5)",
    "(abs({}) + 0.5) ** tanh({})",
    "({} if fast else {})",
    "({} > 0.1371 and {} < 0.7113)",
    "(fast or {} > 0.1371 or not {} < 0.3113)",
)
TERNARY = ("lerp({}, {}, tanh({}))", "({} + lr * {} * {})", "({} - {} / (abs({}) + 1))", "where({} > 0.0713, {}, {})")

# Of element values. Each is a smooth function of its matrices, whatever basis a decomposition picks.
PRODUCTS = (
    "tanh({} @ ({}).T @ ({}) / 20)",
    "tanh(gram @ ({}) / 4)",
    "(({}) * tanh(mean(thin, axis=-1)))",
    "iterated({}, 2, fast)",
    "whitened({})",
    "squashed({})",
)
SIZES = ("param.numel > 12", "param.shape[-2] > param.shape[-1]", "fast and param.shape[-1] <= width")
GRAMS = ("zeros(param @ param.T)", "full(param @ param.T, lr)", "eye(param.shape[-2])")
VIEWS = (
    [],
    ["view param.T"],
    ["view (param.shape[0], -1)"],
    ["if param.shape[-2] % 2 == 0:", "    view (-1, param.shape[-2] / 2, param.shape[-1])"],
)
ROUTINES = """\
def iterated(x, rounds, turns):
    is_tall = turns and x.shape[-2] > x.shape[-1]
    y = x.T if is_tall else x
    for k in range(rounds):
        g = tanh(y) @ tanh(y).T / y.shape[-1]
        y = tanh(0.5 * y + (g + 0.1 * k * (g @ g)) @ y / y.shape[-2])
    return y.T if is_tall else y

def whitened(x):
    values, vectors = eigh(x @ x.T)
    return (vectors * rsqrt(abs(values) + 1)) @ vectors.T @ x

def squashed(x):
    u, values, v = svd(x)
    q, r = qr(x)
    return (u * tanh(values)) @ v.T + 0.1 * (q @ r)

"""
HEAD = """\
optimizer Random:
    option lr: float = 0.3
    option decay: float = 0
    option fast: bool = False
    option cap: float | None = None
    option mode: "a" | "b" = "a"
    option width: int = 3
"""
OPTIONS = st.fixed_dictionaries(
    {
        "decay": st.sampled_from([0, 0.1, 0.4]),
        "fast": st.booleans(),
        "cap": st.sampled_from([None, 0.5]),
        "mode": st.sampled_from("ab"),
        "maximize": st.booleans(),
    }
)


class _Writer:
    def __init__(self, draw, has_axes, is_sharing, has_matrices):
        self.draw, self.has_matrices = draw, has_matrices
        self.static = STATIC + SIZES * has_matrices
        self.levels = (*ARRAYS, Level.TENSOR) if has_axes else (Level.ELEMENT, Level.TENSOR)
        self.has_axes = has_axes
        # Every name keeps one level, so that each line can be typed without following the branches.
        self.names = {"param": Level.ELEMENT, "grad": Level.ELEMENT}
        self.guarded = {}
        self.is_sharing, self.shared = is_sharing, []

    def pick(self, choices):
        return self.draw(st.sampled_from(list(choices)))

    def expression(self, level, depth, floor):
        """One of exactly `level`. It reduces to nothing coarser than `floor`, the level of its conditions."""
        kind = self.pick(["name", "unary", "binary", "binary", "ternary", "reduce"] if depth else ["name"])
        if level is Level.GROUP:
            return self.pick(["lr", "decay", "0.7", "(1 - lr)", "param.ndim / 4", "(0.2 if cap is None else cap)"])
        if self.has_matrices and depth and self.pick(range(5)) == 0 and (found := self.product(level, depth, floor)):
            return found
        if kind in ("name", "reduce"):
            names = [name for name, own in self.names.items() if own is level]
            if level is Level.ELEMENT and self.is_sharing:
                names += ["randn(param)", "(1 * every(3))"]
            if level is Level.TENSOR:
                names += self.shared
                names += ["(step / 3)", "rsqrt(param.numel)"] + ["(1 / param.shape[-2])"] * self.has_axes
            can_reduce = level is not Level.ELEMENT and level.covers(floor)
            return (
                self.reduction(level, depth, floor)
                if can_reduce and (kind == "reduce" or not names)
                else self.pick(names)
            )
        forms = {"unary": UNARY, "binary": BINARY, "ternary": TERNARY}[kind]
        # Inside `if fast`, a choice by `fast` has the shape of one side, which a product can't take.
        form = self.pick(each for each in forms if not (self.has_matrices and "fast" in each))
        levels = [self.pick(self.usable(level, floor)) for _ in range(form.count("{}") or 1)]
        if join(*levels) is not level:
            levels[self.pick(range(len(levels)))] = level
        return f"({form.format(*(self.expression(each, depth - 1, floor) for each in levels))})"

    def product(self, level, depth, floor):
        form = self.pick(PRODUCTS)
        if level is not Level.ELEMENT:
            forms = {Level.ROW: "mean(gram * 2, axis=-1)", Level.COLUMN: "mean(({}).T @ grad, axis=-2)"}
            form = f"tanh({forms.get(level, 'rms(thin, axis=(-2, -1))' if level is Level.MATRIX else 'sum(gram) / 9')})"
        reduces_to = Level.TENSOR if level is Level.TENSOR else Level.MATRIX
        if (level is Level.ELEMENT and "mean" not in form) or reduces_to.covers(floor):
            return form.format(
                *(f"({self.expression(Level.ELEMENT, depth - 1, floor)})" for _ in range(form.count("{}")))
            )
        return None

    def usable(self, level, floor):
        named = {Level.GROUP, Level.TENSOR, *self.names.values()}
        return [
            each for each in (*self.levels, Level.GROUP) if level.covers(each) and (each in named or each.covers(floor))
        ]

    def reduction(self, level, depth, floor):
        ways = [
            (source, axis)
            for source in self.levels
            for axis in ((None, -1, -2) if self.has_axes else (None,))
            if source is not level and source.reduced(axis) is level
        ]
        source, axis = self.pick(ways)
        name, operand = (
            self.pick(["mean", "rms", "amax", "amin", "sum", "norm"]),
            self.expression(source, max(depth - 1, 0), floor),
        )
        per = self.pick(["", "", ", per=group", ", per=optimizer"]) if self.is_sharing else ""
        call = f"{name}({operand}{per if axis is None else f', axis={axis}'})"
        return f"tanh({call} / 50)" if name in ("sum", "norm") else call

    def state(self, name):
        level = self.pick(self.levels)
        if level is Level.TENSOR:
            first = self.pick(["0", "1.5", "lr", "rms(param)"])
        else:
            first = self.pick(["zeros({})", "full({}, 0.5)", "full({}, lr)", "abs({})"]).format(SHAPE_OF[level])
            first = f"squeeze({first})" if level in (Level.ROW, Level.COLUMN) and self.draw(st.booleans()) else first
        if self.pick(range(3)):
            self.names[name] = level
            return [f"state {name} = {first}"]
        guard = self.pick(self.static)
        self.guarded[name] = guard, level
        return [f"if {guard}:", f"    state {name} = {first}"]

    def shared_state(self, name):
        """Its declaration, and a line that assigns it."""
        scope, operand = self.pick(["group", "optimizer"]), self.expression(self.pick(self.levels), 1, Level.GROUP)
        self.shared.append(name)
        total = f"{self.pick(['mean', 'amax', 'amin', 'rms'])}({operand}, per={scope})"
        return f"state {name} = lr per {scope}", f"{name} = lerp({name}, tanh({total}), 0.5)"

    def assignment(self, floor):
        if self.has_matrices and Level.MATRIX.covers(floor) and self.pick(range(4)) == 0:
            forms = ["gram = 0.5 * gram + 0.1 * (grad @ grad.T)", "gram = tanh({} @ grad.T)", "gram = gram.T / 2"]
            return [
                self.pick([*forms, "thin = tanh(gram @ thin)"]).format(f"({self.expression(Level.ELEMENT, 1, floor)})")
            ]
        name = self.pick(name for name, level in self.names.items() if level.covers(floor))
        if self.pick(range(5)) == 0:
            # A plain copy, which tempts a back end to share memory.
            return [f"{name} = {self.expression(self.names[name], 0, floor)}"]
        return [f"{name} = {self.expression(self.names[name], 2, floor)}"]

    def statement(self, depth, floor):
        kind = self.pick(["assign", "assign", "static", "dynamic", "guarded"] if depth else ["assign"])
        if kind == "assign" or (kind == "guarded" and not self.guarded):
            return self.assignment(floor)
        if kind == "guarded":
            name, outside = self.pick(self.guarded), dict(self.names)
            guard, self.names[name] = self.guarded[name]
            lines = self.block(depth - 1, floor)
            if self.names[name].covers(floor):
                lines.append(f"    {name} = 0.5 * {name} + {self.expression(self.names[name], 1, floor)}")
            lines.append(f"    param = param - (0.2 if is_new({name}) else 0.1) * {name}")
            self.names = outside
            return [f"if {guard}:", *lines]
        level = Level.GROUP if kind == "static" else self.pick(self.usable(Level.ELEMENT, floor)[:-1])
        test = self.pick(self.static) if kind == "static" else f"{self.expression(level, 1, floor)} > 0.4137"
        lines = [f"if {test}:", *self.block(depth - 1, join(floor, level))]
        return [*lines, "else:", *self.block(depth - 1, join(floor, level))] if self.draw(st.booleans()) else lines

    def block(self, depth, floor):
        return [f"    {line}" for _ in range(self.pick([1, 2])) for line in self.statement(depth, floor)]


@st.composite
def specs(draw, is_sharing=False, has_matrices=False):
    """The text of a spec, and whether it needs two axes. One that `is_sharing` has totals, noise and a method."""
    writer = _Writer(draw, has_matrices or draw(st.sampled_from([True, True, False])), is_sharing, has_matrices)
    lines = ["require param.ndim >= 2"] * writer.has_axes
    if has_matrices:
        lines += [
            *writer.pick(VIEWS),
            f"state gram = {writer.pick(GRAMS)}",
        ]
        lines.append("state thin = full(zeros(param.shape[-2], width), 0.5)")
    lines += [line for number in range(draw(st.integers(1, 4))) for line in writer.state(f"s{number}")]
    update, method = [], []
    for number in range(draw(st.integers(1, 2)) if is_sharing else 0):
        declaration, assignment = writer.shared_state(f"c{number}")
        lines.append(declaration)
        update.append(assignment)
        method += writer.statement(1, Level.GROUP)
    for number in range(draw(st.integers(2, 6))):
        if draw(st.booleans()):
            level = writer.pick(writer.levels)
            update.append(f"t{number} = {writer.expression(level, 2, Level.GROUP)}")
            writer.names[f"t{number}"] = level
        update += writer.statement(2, Level.GROUP)
    update.append(f"param = tanh(param - lr * ({' + '.join(list(writer.names)[1:] + writer.shared)}))")
    lines += ["update:", *(f"    {line}" for line in update)]
    lines += ["method shake:", *(f"    {line}" for line in method)] * is_sharing
    return ROUTINES * has_matrices + HEAD + "".join(f"    {line}\n" for line in lines), writer.has_axes

"""Random well-typed expressions.

The arithmetic is kept well conditioned, and thresholds are odd numbers, so that rounding flips no condition.
"""

from optdsl.ir import Level, join

ARRAYS = (Level.ELEMENT, Level.ROW, Level.COLUMN, Level.MATRIX)
NUMBERS = ("lr", "decay", "0.7", "(1 - lr)", "param.ndim / 4", "(0.2 if cap is None else cap)", "(cap or 0.3)", "high")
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
    "clamp({}, max=high)",
    "(({} + 0.1237) // 0.77 / 2)",
    "(({} + 0.1237) % 0.77)",
    "(-0.3171 <= {} < 0.6173)",
    "(floor({} + 0.3713) in (0, 2))",
    "limited({}, limit=cap)",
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
    "(({} >= 0.2171) * 0.5 or {})",
    "max({}, low, {})",
    "mixed({}, {})",
)
TERNARY = ("lerp({}, {}, tanh({}))", "({} + lr * {} * {})", "({} - {} / (abs({}) + 1))", "where({} > 0.0713, {}, {})")

# Of element values, and so right at any rank and under any views. Only the last joins neurons.
NEURONS = (
    "({} - mean({}, per=neuron))",
    "({} / (rms({}, per=neuron) + 0.5))",
    "({} * tanh(norm({}, per=neuron) - sum({}, per=neuron)))",
    "({} if amax({}, per=neuron) > 1.2371 else amin({}, per=neuron))",
    "({} + tanh(mean(amax({}, per=neuron))))",
)
# Of element values. Each is a smooth function of its matrices, whatever basis a decomposition picks.
PRODUCTS = (
    "tanh({} @ ({}).T @ ({}) / 20)",
    "tanh(gram @ ({}) / 4)",
    "(({}) * tanh(mean(thin, axis=-1)))",
    "iterated({}, 2, fast)",
    "whitened({})",
    "squashed({})",
    "tabled({})",
    "by_rows({}, turns, width)",
    "by_rows({}, ((0.7, 0.1), (0.4, 0.3)), 3)",
    "narrowed({}, width)",
    "sketched({}, width)",
    "solved({})",
    "sort({}, by=mean(grad, axis=-2))",
)
FUNCTIONS = """\
def limited(x, limit):
    if limit is None:
        return x
    return min(x, limit, inf)

def halves(x, y):
    return (x + y) / 2, (x - y) / 2

def mixed(x, y):
    a, b = halves(x, y)
    a *= tanh(b)
    return a + b

"""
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

def tabled(x):
    for a, b in ((0.5, 0.2), (0.9, -0.1)):
        x = tanh(a * x + b * (x @ x.T @ x) / x.shape[-1])
    return x

def by_rows(x, rows, rounds):
    weights = (1, 0.8)
    for k in range(rounds):
        if rows == "even":
            a, b = 0.5, 0.5
        else:
            a, b = rows[k]
        x = tanh(a * x + weights[k] * b * (x @ x.T @ x) / x.shape[-1] + mean(x, per=tensor))
    return x

def narrowed(x, count):
    y = first_columns(tanh(x), count)
    return tanh(y @ y.T @ x / 9)

def sketched(x, count):
    y = randn(x.shape[-2], count)
    return tanh(y @ (y.T @ x) / 9 + 0.1 * randn(x.shape[-2], x.shape[-1]))

def solved(x):
    y = tanh(x @ x.T) / x.shape[-2] + 2 * eye(x.shape[-2])
    return solve_triangular(y, triu(x)) + solve_triangular(y, x, upper=False)

def in_bfloat16(x):
    return bfloat16(x) @ bfloat16(x).T @ bfloat16(x) / 20

def in_float16(x):
    return float16(x) @ float16(x).T @ float16(x) / (21 if param.prefers_bfloat16 else 20)

"""


class Values:
    def __init__(self, rng, has_axes, is_sharing, has_matrices, is_sparse):
        self.rng, self.has_axes, self.has_matrices = rng, has_axes, has_matrices
        self.is_sharing, self.is_sparse = is_sharing, is_sparse
        self.has_neurons = not is_sparse and self.one_in(3)
        self.levels = (*ARRAYS, Level.TENSOR) if has_axes else (Level.ELEMENT, Level.TENSOR)
        # Every name keeps one level, so that each line can be typed without following the branches.
        self.names = {"param": Level.ELEMENT, "grad": Level.ELEMENT}
        self.shared = []

    def pick(self, choices):
        return self.rng.choice(list(choices))

    def one_in(self, count):
        return self.rng.randrange(count) == 0

    def expression(self, level, depth, floor):
        """One of exactly `level`. It reduces to nothing coarser than `floor`, the level of its conditions."""
        kind = self.pick(["name", "unary", "binary", "binary", "ternary", "reduce"] if depth else ["name"])
        if level is Level.GROUP:
            return self.pick(NUMBERS)
        if self.has_matrices and depth and self.one_in(5) and (found := self.product(level, depth, floor)):
            return found
        if self.has_neurons and level is Level.ELEMENT and floor.is_scalar and depth and self.one_in(4):
            form = self.pick(NEURONS)
            return form.format(*(self.expression(level, depth - 1, floor) for _ in range(form.count("{}"))))
        if kind in ("name", "reduce"):
            names = [name for name, own in self.names.items() if own is level]
            if level is Level.ELEMENT and self.is_sharing:
                names += ["randn(param)", "(1 * every(3))", "(1 * every(width))"]
            if level is Level.TENSOR:
                names += self.shared
                names += ["(step / 3)", "rsqrt(param.numel)", "(machine_eps > 1e-10)"]
                names += ["(param.own_ndim / (step + 1))"]
                names += ["(1 / param.shape[-2])", "(1 / param.own_shape[0])"] * self.has_axes
            can_reduce = level is not Level.ELEMENT and level.covers(floor) and not self.is_sparse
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
        if "by_rows" in form and not floor.is_scalar:  # It reduces over the whole tensor.
            return None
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

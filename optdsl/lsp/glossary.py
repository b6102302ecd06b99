"""What the language's own words mean, in a sentence each. docs/language.md is the full reference."""

from optdsl.check.vocabulary import BUILTINS
from optdsl.lsp.symbols import Kind, Symbol, Symbols
from optdsl.syntax.lines import DECLARATIONS

_REDUCES = (
    " It covers all of `x`, or only `axis=-1`, `-2` or `(-2, -1)`. With `per=`, there is one result for each `neuron`,"
    " `tensor`, `group` or `optimizer`."
)
_FUNCTIONS = {
    "abs": "The absolute value.",
    "sign": "-1, 0 or 1. It is 0 for NaN.",
    "floor": "The largest whole number that is not above `x`.",
    "sqrt": "The square root.",
    "rsqrt": "`1 / sqrt(x)`.",
    "exp": "e to the power of `x`.",
    "log": "The natural logarithm.",
    "tanh": "The hyperbolic tangent.",
    "sin": "The sine of `x` radians.",
    "cos": "The cosine of `x` radians.",
    "atan2": "The angle of the point (x, y), from -π to π.",
    "min": "The smallest of the arguments, element by element. For the smallest element, use `amin`.",
    "max": "The largest of the arguments, element by element. For the largest element, use `amax`.",
    "clamp": "`x`, kept between the bounds. Either may be left out.",
    "lerp": "`start + weight * (end - start)`, exact at both ends.",
    "where": "`a if condition else b`, element by element.",
    "sum": f"The sum.{_REDUCES}",
    "mean": f"The mean.{_REDUCES}",
    "rms": f"The root mean square.{_REDUCES}",
    "norm": f"The Euclidean norm.{_REDUCES}",
    "amax": f"The largest element.{_REDUCES}",
    "amin": f"The smallest element.{_REDUCES}",
    "is_new": "Whether this update is the first to use the state, which then has its first value.",
    "randn": "Standard normal noise in the shape of `x`, or of `x` rows and `columns`. It is fresh in each update.",
    "every": "True for each element whose row-major index is a multiple of `n`.",
    "zeros": "Zeros in the shape of `x`, or a matrix of `x` rows and `columns`.",
    "full": "The shape of `x`, filled with `value`.",
    "squeeze": "Stores a state without its axes of size 1. In the update it keeps them.",
    "bfloat16": "`x`, rounded to bfloat16. Products of such matrices are rounded too.",
    "float16": "`x`, rounded to float16. Products of such matrices are rounded too.",
    "eigh": "`values, vectors` of a symmetric matrix. The values are one row, largest first, and vectors are columns.",
    "svd": "`u, values, v`, such that `x` is `(u * values) @ v.T`. The largest value is first.",
    "qr": "`q, r`, where `q` has orthonormal columns, and `r` is upper triangular with no negative on its diagonal.",
    "eye": "The identity matrix.",
    "first_columns": "The first `count` columns, or all if there are fewer.",
    "sort": "The columns, or with `axis=-2` the rows, in the order that puts the largest value of the row `by` first.",
    "triu": "`x`, with zeros below its diagonal.",
    "solve_triangular": "The `y` for which `triu(x) @ y` is `b`. With `upper=False`, the lower triangle is read.",
}


def _described(kind: Kind, prefix: str = "", /, **meanings: str) -> Symbols:
    return {name: Symbol(kind, prefix + name, meaning) for name, meaning in meanings.items()}


FUNCTIONS = {name: Symbol("function", each.spelled(name), _FUNCTIONS[name]) for name, each in BUILTINS.items()}
FUNCTIONS["range"] = Symbol("function", "range(start=0, stop)", "The counts of a `for` loop in a function.")

GIVEN = _described(
    "value",
    param="The parameter. The last value that is assigned to it is written back.",
    grad="The parameter's gradient. Assigning to it never changes `.grad`.",
    step="The number of this update: 1 on the parameter's first.",
) | _described("constant", machine_eps="2⁻⁵² for a float64 parameter, and otherwise 2⁻²³.", inf="Infinity.", pi="π.")
INNER = Symbol("function", "", "Runs the rule that this wrapper wraps. Unpacked, it gives `keep, move` instead.")

OF_MATRICES = _described(
    "constant", "x.", T="`x`, with its last two axes swapped.", shape="`x.shape[-2]` rows, and `x.shape[-1]` columns."
)
OF_PARAM = _described(
    "constant",
    "param.",
    ndim="The parameter's rank, after any view.",
    numel="The number of its elements.",
    shape="`param.shape[i]` is the size of an axis, after any view.",
    own_ndim="Its rank before any view.",
    own_shape="`param.own_shape[i]` is the size of an axis before any view, or NaN if there is no such axis.",
    prefers_bfloat16="Whether it is on a CPU that multiplies natively in bfloat16, but not in float16.",
    T="The parameter, with its last two axes swapped.",
)

TYPES = _described(
    "keyword",
    float="A number.",
    int="A whole number.",
    bool="`True` or `False`.",
    table="Rows of numbers. `table(a, b)` names what a row holds.",
) | _described("keyword", **{"None": "No value. Test for it with `is None`."})
STORAGE = _described(
    "keyword",
    wide="The state is float32 at least.",
    precise="The state is never stored in 8 bits.",
    flat="Another library's checkpoint may hold the state flattened.",
    per="`per group` or `per optimizer` makes the state one number that parameters share.",
)
AFTER = {
    "per": _described(
        "keyword",
        neuron="One for each slice along the parameter's first axis.",
        tensor="One for the whole parameter.",
        group="One for all the parameters of a group.",
        optimizer="One for all the parameters of the optimizer.",
    ),
    "accept": _described(
        "keyword",
        sparse="A sparse gradient gives the same result as the dense one.",
        lazy="Only the rows that a sparse gradient holds are updated.",
        partitions="Each rank has its own flat part of the parameters, so totals are over all ranks.",
    ),
    "prefer": _described("keyword", exact_weights="16-bit parameters keep float32 accuracy by default."),
}

KEYWORDS = _described(
    "keyword",
    optimizer="`optimizer Name:` starts a rule, `Name(Base)` derives one, and `Name[Inner]` starts a wrapper.",
    replaces="`replaces torch.optim.Name` makes the class a subclass of torch's.",
    option="`option name: type = default` is a constructor argument, and a key of each group.",
    pin="`pin name = value` is an option that can have only this value.",
    alias="`alias key = option` lets a group set the option under another key.",
    default="`default name = value` is what a group gets if it leaves that option out.",
    formerly="`formerly name = value` is what a checkpoint from before this option resumes with.",
    require="`require condition` validates the options of the constructor, and of each group.",
    expect="`expect condition` validates only the constructor's arguments.",
    view="`view (rows, columns)` or `view param.T` reshapes the parameter before the update sees it.",
    state="`state name = first_value` is kept for each parameter from one update to the next.",
    mode="`mode name = False` is a key of each group that only methods change.",
    report="`report name = value` is a number that `optimizer.report(param)` gives.",
    accept="`accept sparse` or `accept lazy` lets the rule take sparse gradients.",
    prefer="`prefer exact_weights` makes that setting the default for 16-bit parameters.",
    probe="`probe name` has a step evaluate its closure twice, and call that method in between.",
    update="`update:` holds the rule for one parameter.",
    method="`method name:` gives the optimizer a method, which works like the update.",
    idle="`idle:` runs after a step, on each parameter that has state and had no gradient.",
)
_BRANCHES = ("if", "elif", "else", "pass")
IN_FILES = ("from", "def", "optimizer")
IN_OPTIMIZERS = (*(each for each in DECLARATIONS if each not in IN_FILES), *_BRANCHES)
IN_BLOCKS = (*_BRANCHES, "require")
IN_FUNCTIONS = ("return", "for", *(x for x in IN_OPTIMIZERS if x not in ("replaces", "accept", "probe", "update")))
IN_EXPRESSIONS = ("if", "else", "and", "or", "not", "is", "in", "None", "True", "False")


def inner_option(inner: str, name: str) -> Symbol:
    return Symbol("option", f"{inner}.{name}", "An option of the rule that this wrapper wraps.")


def keywords(*words: str) -> Symbols:
    return {word: KEYWORDS.get(word, Symbol("keyword", word)) for word in words}

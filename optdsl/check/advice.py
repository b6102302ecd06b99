"""What to tell an author who writes Python or PyTorch out of habit."""

import re
from collections.abc import Collection, Iterable

from optdsl.check.bundled import import_of
from optdsl.check.vocabulary import BUILTINS
from optdsl.common.settings import SETTINGS
from optdsl.diagnostics import did_you_mean
from optdsl.syntax import tree

Explanation = tuple[str, str]

FOREIGN_OPERATORS: dict[str, Explanation] = {
    "^": ("'^' is not a power", "write '**'"),
    "&": ("a spec has no '&'", "write 'and', which works on every element"),
    "|": ("a spec has no '|' between values", "write 'or', which works on every element"),
}

PYTHON_MODULES = ("torch", "math", "np", "numpy", "scipy", "jnp", "jax", "lax", "optax", "tf", "F", "typing")

_NAMES = {
    **dict.fromkeys(("p", "w", "theta", "θ", "params"), "the parameter is called 'param'"),
    **dict.fromkeys(("g", "gradient", "grads"), "the gradient is called 'grad'"),
    **dict.fromkeys(("self", "group", "state"), "write an option or a state by its own name"),
    **dict.fromkeys(("t", "k", "count"), "the number of this update is called 'step'"),
    **dict.fromkeys(SETTINGS, "every optimizer has this argument, and a spec never reads it"),
    **dict.fromkeys(("pi", "π"), "write pi"),
    **dict.fromkeys(("inf", "infinity", "Inf"), "write inf"),
    **dict.fromkeys(("updates", "update"), "the gradient is called 'grad', and the update assigns the new 'param'"),
    "e": "write exp(1), and exp(x) for a power of it",
    "T": "a transpose is x.T",
    "nan": "to test for NaN, write x != x",
    "true": "write 'True'",
    "false": "write 'False'",
    "none": "write 'None'",
}

# Other libraries' functions in a spec's terms. A near name, such as `log` for `log1p`, would be another function.
FORMULAS = {
    "log1p": "log(1 + x)",
    "log2": "log(x) / log(2)",
    "log10": "log(x) / log(10)",
    "expm1": "exp(x) - 1",
    "exp2": "2 ** x",
    "sigmoid": "1 / (1 + exp(-x))",
    "softplus": "max(x, 0) + log(1 + exp(-abs(x)))",
    "relu": "max(x, 0)",
    "ceil": "-floor(-x)",
    "round": "floor(x + 0.5)",
    "reciprocal": "1 / x",
    "atan": "atan2(x, 1)",
    "arctan": "atan2(x, 1)",
    "tan": "sin(x) / cos(x)",
    "nan_to_num": "where(abs(x) < inf, x, 0)",
    "var": "mean((x - mean(x)) ** 2)",
    "std": "rms(x - mean(x))",
    "count_nonzero": "sum(x != 0)",
    "any": "amax(x != 0)",
    "all": "amin(x != 0)",
    "normalize": "x / max(norm(x, axis=-1), 1e-12)",
    "trace": "sum(x * eye(x.shape[-1]), axis=(-2, -1))",
    "dot": "sum(x * y)",
    "vdot": "sum(x * y)",
    "cosine_similarity": "sum(x * y) / (norm(x) * norm(y))",
}
_DIFFERENCES = {
    **dict.fromkeys(("var", "std"), ", which divides by n as NumPy does, where torch divides by n - 1"),
    "round": ", which rounds a half up, and not to even",
    "nan_to_num": ", which makes an infinity 0 too",
}


def definition_of(name: str) -> str:
    arguments = "x, y" if re.search(r"\by\b", FORMULAS[name]) else "x"
    return f"def {name}({arguments}): return {FORMULAS[name]}"


_FUNCTIONS = {
    **dict.fromkeys(("pow", "power", "square"), "write a power with '**'"),
    **dict.fromkeys(("add", "sub", "mul", "div", "addcmul", "addcdiv"), "write it with + - * /"),
    **dict.fromkeys(
        ("float", "double", "clone", "detach", "item", "to", "tensor", "type_as", "astype", "contiguous", "asarray"),
        "a value needs no conversion or copy",
    ),
    **dict.fromkeys(("clip", "clamp_min", "clamp_max"), "write clamp(x, min, max)"),
    "dim": "the parameter's rank is param.ndim",
    "len": "write param.shape[0]",
    "maximum": "write max(a, b)",
    "minimum": "write min(a, b)",
    "zeros_like": "write zeros(x)",
    "ones_like": "write full(x, 1)",
    "ones": "write full(x, 1)",
    "full_like": "write full(x, value)",
    "int": "write floor(x)",
    "numel": "write param.numel",
    "size": "write param.shape[i]",
    **dict.fromkeys(("matmul", "mm", "bmm"), "write a @ b"),
    **dict.fromkeys(("t", "transpose"), "write x.T"),
    "argsort": "write sort(x, by=values)",
    "diag": "to scale columns by a row of values, write x * values",
    "tril": "write triu(x.T).T",
    **dict.fromkeys(("solve", "triangular_solve"), "for a triangular matrix, write solve_triangular(x, b)"),
    "randn_like": "write randn(x)",
    "isfinite": "write abs(x) < inf",
    "isnan": "write x != x",
    **{name: f"define it: '{definition_of(name)}'{_DIFFERENCES.get(name, '')}" for name in FORMULAS},
    "ln": "write log(x)",
    **dict.fromkeys(
        ("vector_norm", "matrix_norm", "global_norm"), "write norm(x), with 'axis' or 'per' for its extent"
    ),
    **dict.fromkeys(
        ("view", "reshape", "flatten", "ravel"),
        "reshape the parameter, with 'view (param.shape[0], -1)' among the declarations",
    ),
    **dict.fromkeys(
        ("unsqueeze", "expand", "expand_as", "expand_dims", "view_as"),
        "leave it out: a reduction keeps its axis, and values broadcast",
    ),
    **dict.fromkeys(
        ("inv", "inverse", "pinv", "matrix_power", "sqrtm"),
        "for a symmetric x, take 'values, vectors = eigh(x)', then (vectors * values ** p) @ vectors.T",
    ),
    **dict.fromkeys(
        ("median", "quantile", "topk", "kthvalue", "cumsum"),
        "a spec has nothing like it: its reductions are sum, mean, rms, norm, amax and amin",
    ),
    **dict.fromkeys(("einsum", "tensordot"), "write it with @, .T and sum(x, axis=...)"),
    "outer": "a column times a row broadcasts, as in mean(x, axis=-1) * mean(x, axis=-2)",
    "masked_fill": "write where(mask, value, x)",
    "copy": "assign the value: 'name = value'",
    "finfo": "write machine_eps",
    "print": "to see values, call optimizer.trace(param)",
}

_DEFINE_IT = f"define it with 'def', or import it; the built-in ones are {', '.join(sorted(BUILTINS))}"

_KEYWORDS = {
    "dim": "write 'axis'",
    **dict.fromkeys(("keepdim", "keepdims"), "leave it out: a reduced axis is always kept"),
    **dict.fromkeys(("p", "ord"), "'norm' is Euclidean; the others are sum(abs(x)) and amax(abs(x))"),
    **dict.fromkeys(("full_matrices", "mode"), "leave it out: the factors are always the reduced ones"),
    **dict.fromkeys(("dtype", "device"), "leave it out: the optimizer chooses it"),
}
_USUAL_OPTIONS = ("lr", "eps", "weight_decay", "momentum", "beta1", "beta2")


def for_unknown_name(name: str, visible: Collection[str], inner: str | None = None) -> Explanation:
    """`inner` is what the wrapper at hand calls its rule."""
    advice = f"it is a function: write {BUILTINS[name].spelled(name)}" if name in BUILTINS else _NAMES.get(name)
    stem = re.sub(r"^(prev|old)_|_(t|k|tm1|prev|old)$", "", name)
    if inner and name in _USUAL_OPTIONS:
        advice = f"for the option of the rule that it wraps, write {inner}.{name}"
    elif stem != name and not advice:
        advice = f"write {stem}, which has its old value until it is assigned" if stem in visible else _NAMES.get(stem)
    advice = advice or did_you_mean(name, visible, "assign it first, or declare it as an 'option' or a 'state'")
    return f"unknown name '{name}'", advice


def for_name_of_the_optimizer(name: str, kind: str) -> Explanation:
    advice = f"add '{name}' to the function's arguments, and pass it in the call"
    advice += "; to change it, assign the result in the update" * (kind == "state")
    return f"a function can't see the optimizer's {kind} '{name}'", advice


def for_call(call: tree.Call, defined: Collection[str]) -> Explanation | None:
    """For a call whose function and argument are only wrong together. `defined` are the spec's own functions."""
    if not isinstance(call.callee, tree.Name) or call.callee.text in defined:
        return None
    match call.callee.text, *(value for _, value in call.arguments):
        case "zeros" | "ones" | "randn" | "len" | "max" | "min" as name, tree.Attribute(name=tree.Name(text="shape")):
            sides = f"{name}(param.shape[-2], param.shape[-1])"
            meant = {"len": "param.ndim", "ones": "full(param, 1)", "max": sides, "min": sides}.get(name)
            return "a shape is not a value", f"write {meant or f'{name}(param)'}"
        case "float", tree.Literal(value="inf" | "-inf" as number):
            return "unknown function 'float'", f"write {number}"
    return None


def for_unknown_function(name: str, visible: Iterable[str]) -> Explanation:
    advice = _FUNCTIONS.get(name) or to_import(name) or did_you_mean(name, visible, _DEFINE_IT)
    return f"unknown function '{name}'", advice


def to_import(name: str) -> str | None:
    """For a name that a bundled spec defines."""
    return (line := import_of(name)) and f"it is bundled: write '{line}' at the top of the file"


def for_unknown_keyword(function: str, keyword: str, form: str) -> str:
    if function in ("max", "min") and keyword in ("axis", "dim"):
        return f"'{function}' is elementwise; to reduce, write a{function}(x, axis=...)"
    return (function in BUILTINS and _KEYWORDS.get(keyword)) or f"the form is {form}"


def for_method(method: tree.Attribute) -> Explanation:
    """For `torch.sqrt(x)` and `x.sqrt()`."""
    name = method.name.text.rstrip("_")
    owner = _root(method)
    if owner in PYTHON_MODULES:
        known = f"write {BUILTINS[name].spelled(name)}" if name in BUILTINS else _FUNCTIONS.get(name, "")
        known += f", or over the elements of x, a{name}(x)" * (name in ("max", "min"))
        return f"a spec can't use '{owner}'", known or did_you_mean(name, BUILTINS)
    if name == "ndim":
        return "'ndim' is not a function", "write param.ndim"
    operand = method.owner.text if isinstance(method.owner, tree.Name) else "..."
    if name in BUILTINS:
        rest = ", ..." if len(BUILTINS[name].required) > 1 or name == "clamp" else ""
        reduction = {"max": "amax", "min": "amin"}.get(name)
        advice = f"write {reduction}({operand})" if reduction else f"write {name}({operand}{rest})"
    elif (line := import_of(name)) and line.startswith(f"from {owner} "):
        return "a spec imports names, and not whole files", f"write '{line}', and call {name}(...)"
    else:
        advice = _FUNCTIONS.get(name) or did_you_mean(name, BUILTINS, f"call a function by its name alone: {name}(...)")
    return f"a value has no methods, such as '{method.name.text}'", advice


def for_attribute(attribute: tree.Attribute) -> Explanation:
    name, owner = attribute.name.text, _root(attribute)
    if owner in PYTHON_MODULES:
        return f"a spec can't use '{owner}'", _NAMES.get(name, "write the number itself")
    if name in ("eps", "tiny") and isinstance(attribute.owner, tree.Call):
        return f"a value has no '{name}'", _FUNCTIONS["finfo"]
    if owner == "self":
        return "a spec has no 'self'", f"write {name}"
    if name == "mT":
        return "a value has no 'mT'", "write '.T', which swaps the last two axes"
    if (owner, name) == ("param", "shape"):
        return "'param.shape' needs an axis", "write param.shape[i]"
    if name in ("ndim", "numel", "shape", "prefers_bfloat16"):
        return f"only 'param' has '{name}'", f"write param.{name}" + "[i]" * (name == "shape")
    advice = {"grad": "write grad", "data": "leave out '.data'"}.get(name)
    return f"a value has no '{name}'", advice or "there are only param.ndim, param.numel and param.shape[i]"


def for_subscript(subscript: tree.Subscript) -> Explanation:
    index = subscript.index
    if isinstance(index, tree.Literal) and isinstance(index.value, str):
        return "options and state are not looked up by key", f"write {index.value}"
    return (
        "a value can't be indexed",
        "to take some elements, write where(condition, x, 0); only a table or a shape takes an index",
    )


def for_unused_value(value: tree.Expression) -> Explanation:
    match value:
        case tree.Call(callee=tree.Attribute(name=method)) if method.text.endswith("_"):
            return (
                "a spec changes nothing in place",
                "assign the new value, as in 'param = param - lr * grad'",
            )
        case tree.Call(callee=tree.Name(text="print")):
            return "a spec prints nothing", _FUNCTIONS["print"]
        case tree.Call(callee=tree.Name(text="Inner") | tree.Attribute(owner=tree.Name(text="Inner"))):
            return "this is no call of the inner rule", "write 'Inner()', which takes 'param' and 'grad' as they are"
        case tree.Comparison(operators=("<",), operands=(tree.Name(), _)):
            return "this comparison is not used", "to assign, write '=' and not '<-'"
        case tree.Comparison(operators=("==",)):
            return "this comparison is not used", "to assign, write '='"
    while isinstance(value, tree.Binary):
        value = value.left
    if isinstance(value, tree.Unary) and value.operator != "not":
        return "this value is not used", "to go on from the line above, put the expression in brackets"
    return "this value is not used", "assign it: 'name = value'"


def _root(node: tree.Expression) -> str | None:
    while isinstance(node, tree.Attribute):
        node = node.owner
    return node.text if isinstance(node, tree.Name) else None

"""What to tell an author who writes Python or PyTorch out of habit."""

from collections.abc import Iterable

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

_MODULES = ("torch", "math", "np", "numpy", "jnp", "jax", "tf", "F")

_NAMES = {
    **dict.fromkeys(("p", "w", "theta", "θ", "params"), "the parameter is called 'param'"),
    **dict.fromkeys(("g", "gradient", "grads"), "the gradient is called 'grad'"),
    **dict.fromkeys(("self", "group", "state"), "write an option or a state by its own name"),
    **dict.fromkeys(("t", "k"), "the number of this update is called 'step'"),
    **dict.fromkeys(SETTINGS, "every optimizer has this argument, and a spec never reads it"),
    **dict.fromkeys(("pi", "π"), "write pi"),
    **dict.fromkeys(("inf", "infinity", "Inf"), "write inf"),
    "true": "write 'True'",
    "false": "write 'False'",
    "none": "write 'None'",
}

_FUNCTIONS = {
    **dict.fromkeys(("pow", "square"), "write a power with '**'"),
    **dict.fromkeys(("add", "sub", "mul", "div", "addcmul", "addcdiv"), "write it with + - * /"),
    **dict.fromkeys(("float", "clone", "detach", "item", "to", "tensor"), "a value needs no conversion or copy"),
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
}

_DEFINE_IT = f"define it with 'def', or import it; the built-in ones are {', '.join(sorted(BUILTINS))}"

_KEYWORDS = {"dim": "write 'axis'", "keepdim": "a reduced axis is always kept", "p": "'norm' is Euclidean"}


def for_unknown_name(name: str, visible: Iterable[str]) -> Explanation:
    advice = f"it is a function: write {BUILTINS[name].spelled(name)}" if name in BUILTINS else _NAMES.get(name)
    return f"unknown name '{name}'", advice or did_you_mean(name, visible)


def for_unknown_function(name: str, visible: Iterable[str]) -> Explanation:
    advice = _FUNCTIONS.get(name) or did_you_mean(name, visible, _DEFINE_IT)
    return f"unknown function '{name}'", advice


def for_unknown_keyword(keyword: str, form: str) -> str:
    return _KEYWORDS.get(keyword, f"the form is {form}")


def for_method(method: tree.Attribute) -> Explanation:
    """For `torch.sqrt(x)` and `x.sqrt()`."""
    name = method.name.text.rstrip("_")
    owner = _root(method)
    if owner in _MODULES:
        known = f"write {BUILTINS[name].spelled(name)}" if name in BUILTINS else _FUNCTIONS.get(name, "")
        return f"a spec can't use '{owner}'", known or did_you_mean(name, BUILTINS)
    if name == "ndim":
        return "'ndim' is not a function", "write param.ndim"
    operand = method.owner.text if isinstance(method.owner, tree.Name) else "..."
    if name in BUILTINS:
        rest = ", ..." if len(BUILTINS[name].required) > 1 or name == "clamp" else ""
        reduction = {"max": "amax", "min": "amin"}.get(name)
        advice = f"write {reduction}({operand})" if reduction else f"write {name}({operand}{rest})"
    else:
        advice = _FUNCTIONS.get(name) or did_you_mean(name, BUILTINS)
    return f"a value has no methods, such as '{method.name.text}'", advice


def for_attribute(attribute: tree.Attribute) -> Explanation:
    name, owner = attribute.name.text, _root(attribute)
    if owner in _MODULES:
        return f"a spec can't use '{owner}'", _NAMES.get(name, "write the number itself")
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
    return "a value can't be indexed", "a rule treats all elements alike; only a table or a shape takes an index"


def for_unused_value(value: tree.Expression) -> Explanation:
    match value:
        case tree.Call(callee=tree.Attribute(name=method)) if method.text.endswith("_"):
            return (
                "a spec changes nothing in place",
                "assign the new value, as in 'param = param - lr * grad'",
            )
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

"""Mistakes that are made while porting an optimizer. Each gets its message, and following the advice mends the spec.

`«a¦b»` is `a` in the mistake, and `b` in the mended spec. Where a row names no words, the advice must spell out `b`.
"""

import re
from random import Random

import numpy as np
import pytest

from optdsl.check import advice, ranges
from optdsl.diagnostics import SpecError
from optdsl.frontend import analyse, source_from_text
from tests.frontend.support import checked, run, spec

USUAL = {
    "lr": "option lr: float = 1e-3",
    "beta": "option beta: float = 0.9",
    "eps": "option eps: float = 1e-8",
    "wd": "option wd: float = 0.1",
    "rank": "option rank: int = 4",
    "flag": "option flag: bool = False",
    "m": "state m = zeros(param)",
    "v": "state v = zeros(param)",
}
MATRIX = "require param.ndim == 2"
SGD = "\nparam -= lr * grad"
AVERAGE = "m = lerp(m, grad, 0.1)\n"
SVD = "u, _s, w = svd(grad)\n"
LEFT = "left += grad @ grad.T\nparam -= lr * left @ grad"
FACTORED = "r += mean(grad ** 2, {})\nparam -= lr * grad / sqrt(r)"
BETAS = "param -= beta1 * beta2 * grad"
PRESET = f'if betas != "none":\n  {BETAS}'
DERIVED = "from adamw import AdamW\nfrom cautious import Cautious\n"
EDIT = re.compile("«(.*?)¦(.*?)»", re.DOTALL)


def rule(update, declarations="", functions=""):
    """A spec that also declares the usual names that it uses."""
    usual = (line for name, line in USUAL.items() if re.search(rf"(?<!\.)\b{name}\b", update + " " + declarations))
    own = (line for line in usual if not re.search(rf"{line.split()[0]} {line.split()[1].strip(':')}\b", declarations))
    return spec(update, "\n".join([*own, declarations]), functions)


def step(direction, *rest):
    return rule(f"param -= lr * {direction}", *rest)


def wrapper(*lines):
    return "optimizer Mine[Inner]:\n    update:\n" + "".join(f"        {line}\n" for line in lines)


WARNINGS = [
    # Conditions on `step`.
    (rule("if «step == 0¦step == 1»:\n  m = grad\n" + AVERAGE + "param -= lr * m"), None),
    (rule("m = grad if «step < 1¦step == 1» else lerp(m, grad, 0.1)\nparam -= lr * m"), None),
    (rule("if «step > 0¦step > 1»:\n  grad = sign(grad)" + SGD), None),
    (rule("if «not step¦step == 1»:\n  grad = sign(grad)" + SGD), None),
    (rule("if step in («0¦1», 100):\n  grad = sign(grad)" + SGD), "counts from 1"),
    (rule("t = step«¦ - 1»\nif t == 0 or t % 9 == 8:\n  grad = sign(grad)" + SGD), "never true"),
    (step("f(grad, step«¦ - 1»)", "", "def f(x, count):\n  return sign(x) if count == 0 else x"), "never true"),
    (step("(grad if step / 10 > «0¦1» else 0)"), "counts from 1"),
    (step("(grad if step % 10 == «10¦0» else 0)"), "runs from 0 to n - 1"),
    (step("(grad if step % rank == «rank¦0» else 0)"), "runs from 0 to n - 1"),
    # Values that are lost.
    (rule("«¦grad += wd * param»" + SGD + "\n«grad += wd * param¦»"), "move it above"),
    (wrapper("«¦grad = sign(grad)»", "Inner()", "«grad = sign(grad)¦»"), "move it above"),
    (rule("u = grad / (abs(grad) + eps)\nu = 2 * «grad¦u»\nparam -= lr * u"), "without reading it"),
    (rule("param -= lr * grad\n«lr *= 0.99¦»"), "keep it in a 'state'"),
    (step("f(param, grad)", "", "def f(p, g):\n  p *= 0.1\n  return g«¦ + p»"), "return the value"),
    (step("f(grad, 2)", "", "def f(x, k):\n  return x«¦ * k»"), "argument 'k' is never used"),
    (rule("«m = zeros(param)¦»\n" + AVERAGE + "param -= lr * m"), "assigned before it is read"),
    (rule("«m = grad¦»\nparam -= lr * (2 * grad - m)\n«¦m = grad»"), "read it before you assign it"),
    (rule("«f¦_f» += grad ** 2" + SGD, "state «f¦_f» = zeros(param)"), None),
    (rule(AVERAGE + "param -= lr * «grad¦m»"), "kept up to date, but never used"),
    (rule(AVERAGE + "v += grad ** 2\nparam -= lr * m / (sqrt(«m¦v») + eps)"), "state 'v' is kept up to date"),
    (rule("«n¦m» = beta * m + grad\nparam -= lr * «n¦m»"), "never assigned"),
    (rule("«p = param¦»\n«p¦param» -= lr * grad"), "never changes 'param'"),
    # A size in place of a shape.
    (rule(FACTORED.format(""), MATRIX + "\nstate r = zeros(«param.shape[0]¦mean(param, axis=-1)»)"), None),
    (rule(FACTORED.format(""), "state r = full(«param.numel¦param», 1)"), "is one number"),
    # What becomes of the weights.
    (step("grad / (1 - beta ** «(step - 1)¦step»)"), "divides by zero in the first update"),
    (step("grad / bias_correction(beta, step« - 1¦»)", "", "from common import bias_correction"), "divides by zero"),
    (step("grad / log(step«¦ + 1»)"), "divides by zero"),
    (rule("«¦v += grad ** 2»\nparam -= lr * grad / sqrt(v)\n«v += grad ** 2¦»"), "its first value"),
    (rule(AVERAGE + "param «+=¦-=» lr * m / (1 - beta ** step) / (rms(grad) + eps)"), "up the gradient"),
    (rule("param «= -¦-= »lr * grad"), "not made from the old one"),
    (rule(AVERAGE + "v += grad ** 2\nparam «= -¦-= »lr * m / (sqrt(v) + eps)"), "not made from the old one"),
    (step("«param¦grad»"), "never uses 'grad'"),
    (step("(grad «-¦+» wd * param)"), "grows the weights"),
    (rule("param *= «¦1 - »lr * wd" + SGD), "erases the weights"),
    (rule("param «-=¦*=» decay(lr)" + SGD, "", "from parts import decay"), "erases the weights"),
    (rule("if param.ndim >= 2:\n  param -= lr * grad", "«¦require param.ndim >= 2»"), "a parameter of rank 0"),
    (rule("if flag:\n  grad = sign(grad)\n«  ¦»param -= lr * grad"), "indented too far"),
    (rule("m = lerp(m, grad, «beta¦1 - beta»)\nparam -= lr * m"), None),
    (rule(AVERAGE + "«m¦m_hat» = m / (1 - beta ** step)\nparam -= lr * «m¦m_hat»"), None),
    (step("beta * grad", "require 0 < beta < «0.5¦1»"), "defaults break"),
    # Expressions that mean something else.
    (step("grad / step ** «1/2¦(1 / 2)»"), None),
    (step("grad / «1 - beta ** step¦(1 - beta ** step)»"), "divisor in brackets"),
    (step("grad * («1 // 2¦1 / 2»)"), None),
    (step("clamp(grad, «1, -1¦-1, 1»)"), "lower bound first"),
    (step("grad / «max(abs(grad), -1)¦amax(abs(grad), axis=-1)»", MATRIX), "amax(x, axis=-1)"),
    (
        step('(grad if a «== "b" or "c"¦in ("b", "c")» else sign(grad))', 'option a: "b" | "c" | "d" = "b"'),
        "x in (a, b)",
    ),
    (rule("if param.ndim «>=¦==» 2:\n  grad *= 2\nelif param.ndim == 4:\n  grad *= 3" + SGD), "no such rank"),
    (
        rule(
            "s += grad @ grad.T\n«¦values, vectors = eigh(s)»\n"
            "param -= lr * «s ** -0.25¦(vectors * values ** -0.25) @ vectors.T» @ grad",
            MATRIX + "\nstate s = eye(param.shape[-2])",
        ),
        "power of each element",
    ),
    ("«from adam import Adam¦»\noptimizer Mine[Adam]:\n  update:\n    Adam()\n", "stands for any rule"),
]

ERRORS = [
    # Slices.
    (rule(SVD + "param -= lr * «u[:, :4]¦first_columns(u, 4)» @ first_columns(w, 4).T", MATRIX), None),
    (rule(SVD + "param -= lr * «u[..., :rank]¦first_columns(u, rank)» @ first_columns(w, rank).T", MATRIX), None),
    (step("grad * norm(«grad[:2, :]¦first_columns(grad.T, 2).T»)", MATRIX), None),
    (step("grad * norm(«grad[:, -2:]¦first_columns(grad, 2)»)", MATRIX), None),
    (step("«grad[::2]¦where(every(2), grad, 0)»"), None),
    (step("grad / norm(grad, axis=-1)«[:, None]¦»", MATRIX), "leave out the brackets"),
    (rule("«param[:]¦param» -= lr * grad"), None),
    (step("«grad[grad > 1]¦where(grad > 1, grad, 0)»"), "where(condition, x, 0)"),
    (step("grad * max(«param.shape[-2:]¦param.shape[-2], param.shape[-1]»)", MATRIX), None),
    (step("grad * «max(param.shape)¦max(param.shape[-2], param.shape[-1])»", MATRIX), None),
    (rule("a, b = «param.shape¦param.shape[-2], param.shape[-1]»\nparam -= a / b * grad", MATRIX), None),
    (step("grad * «len(param.shape)¦param.ndim»"), None),
    (rule(AVERAGE + "param -= m", "state m = «zeros(param.shape)¦zeros(param)»"), None),
    # Annotations.
    (rule(BETAS, "option betas: «tuple[float, float]¦(beta1: float, beta2: float)» = (0.9, 0.99)"), None),
    (rule(BETAS, "option betas: «typing.Tuple[float, float]¦(beta1: float, beta2: float)» = (0.9, 0.99)"), None),
    (rule(BETAS, "option betas: «(float, float)¦(beta1: float, beta2: float)» = (0.9, 0.99)"), None),
    (rule(BETAS, "option betas«¦: (beta1: float, beta2: float)» = (0.9, 0.99)"), None),
    (step("grad * (c or 1)", "option c: «Optional[float]¦float | None» = None"), None),
    (step("grad * (c or 1)", "option c: «Union[int, None]¦int | None» = None"), None),
    (
        rule(PRESET, 'option betas: «Optional[tuple[float, float]]¦(beta1: float, beta2: float) | "none"» = (1, 1)'),
        None,
    ),
    (rule(PRESET, 'option betas: «tuple[float, float] | None¦(beta1: float, beta2: float) | "none"» = (1, 1)'), None),
    (step('grad * (c == "a")', 'option c: «Optional[Literal["a", "b"]]¦"a" | "b" | None» = "a"'), None),
    (step('grad * (c == "a")', 'option c: «Literal["a", "b"]¦"a" | "b"» = "a"'), None),
    (step("grad * c[0]", "option c: «list[float]¦table(x)» = «[1, 2]¦(1, 2)»"), None),
    (step("grad * c", "«c: float = 0.1¦option c: float = 0.1»"), None),
    (step("grad * c", "option c: int = «1e3¦1000»"), None),
    (rule(AVERAGE + "param -= m", "«state m: Tensor = zeros(param)¦state m = zeros(param)»"), None),
    (rule("«x: Tensor = grad¦x = grad»\nparam -= x"), None),
    (step("f(grad)", "", "def f(x«: Tensor¦»)« -> Tensor¦»:\n  return x"), "no types"),
    # Python's statements.
    (rule("«assert norm(grad) > 0¦if norm(grad) > 0:»\n«¦  »param -= grad"), None),
    (rule("«assert abs(param) < inf, 'diverged'¦if abs(param) < inf:»\n«¦  »param -= grad"), None),
    (step("grad", "«assert lr >= 0¦require lr >= 0»"), None),
    (step("grad", "«assert lr >= 0, f'bad {lr}'¦require lr >= 0»"), "'require lr >= 0' beside"),
    (step("grad", "«assert (max(lr, 0) > 0, 'bad')¦require max(lr, 0) > 0»"), "'require max(lr, 0) > 0' beside"),
    (rule("«require¦if» norm(grad) > 0«¦:»\n«¦  »param -= grad"), "write an 'if'"),
    (step("f(grad)", "", "«f = lambda x: 2 * x¦def f(x): return 2 * x»"), None),
    (step("f(grad)", "", "«@torch.compile¦»\ndef f(x):\n  return x"), "no decorators"),
    (rule("if step «< 3¦>= 3»:\n  «continue¦param -= grad»"), "under an 'if'"),
    (rule("«del grad¦»" + SGD), "remove the line"),
    (rule("«print(grad)¦»" + SGD), "optimizer.trace(param)"),
    (rule("«grad @= grad.T @ grad¦grad = grad @ (grad.T @ grad)»" + SGD, MATRIX), None),
    (rule("«step += 1¦»" + SGD), "counts the updates by itself"),
    (step("grad * «0,9¦0.9»"), "decimals"),
    (rule(SGD, "«method eval(self):¦method eval:»\n  param *= 2"), None),
    ("optimizer Mine:\n  «update(param, grad):¦update:»\n    param -= grad\n", None),
    ("optimizer Mine:\n  «step:¦update:»\n    param -= grad\n", None),
    # A paper's notation.
    (step("«\\beta¦beta» * grad"), None),
    (rule("m = 0.9 * «m_{t-1}¦m» + grad\nparam -= m"), "write m"),
    (rule("m = 0.9 * «m_prev¦m» + grad\nparam -= m"), "write m"),
    (step("«g_t¦grad»"), None),
    (step("grad / «|grad|¦abs(grad)»"), None),
    (step("grad / «||grad||¦norm(grad)»"), None),
    (rule("«m := 0.9 * m + grad¦m = 0.9 * m + grad»\nparam -= m"), None),
    (rule("m «<-¦=» 0.9 * m + grad\nparam -= m"), "not '<-'"),
    (step("grad @ «grad'¦grad.T» @ grad", MATRIX), None),
    # Names and calls.
    (
        step("eps * f(grad«¦, eps»)", "", "def f(x«¦, eps»):\n  return x / (abs(x) + eps)"),
        "can't see the optimizer's option",
    ),
    (
        step("eps * f(grad«¦, eps»)", "", "def f(x«¦, eps»):\n  eps *= 2\n  return x * eps"),
        "add 'eps' to the function's",
    ),
    (rule("m = f(grad«¦, m»)\nparam -= m", "", "def f(x«¦, m»):\n  return x + m"), "can't see the optimizer's state"),
    (rule("if «m is None¦is_new(m)»:\n  m = grad\nparam -= m"), None),
    (rule(AVERAGE + "param -= m", "state m = «None¦zeros(param)»"), None),
    (step("grad / norm(grad, «axis=1¦axis=-1»)", MATRIX), None),
    (step("grad / norm(grad, «axis=0¦axis=-2»)", MATRIX), None),
    (step("grad / norm(grad«, 2¦»)"), "takes no order"),
    (step("grad / «norm(grad, 1)¦sum(abs(grad))»"), "sum(abs(x))"),
    (step("grad / «norm(grad, inf)¦amax(abs(grad))»"), "amax(abs(x))"),
    (step("grad / norm(grad«, 'fro'¦»)"), "takes no order"),
    (step("grad / rms(grad, «axis=(1, 2, 3)¦per=neuron»)"), None),
    (step("grad / rms(grad, «axis=(0, 1)¦axis=(-2, -1)»)", MATRIX), None),
    (rule("param«.data¦» -= lr * grad"), "leave out '.data'"),
    (rule("«self.¦»" + AVERAGE + "param -= lr * m"), "write m alone"),
    (
        rule("«beta1, beta2 = betas¦»\n" + BETAS, "option betas: (beta1: float, beta2: float) = (1, 1)"),
        "remove this line",
    ),
    (step("grad * flag", "option flag: bool = «false¦False»"), "write False"),
    (step("grad", "«assert grad.ndim == 2¦require param.ndim == 2»"), None),
    (step("grad", "«assert len(param.shape) == 2¦require param.ndim == 2»"), None),
    (step("grad", "«assert grad.dim() == 2¦require param.ndim == 2»"), None),
    (step("grad / rms(grad«, keepdims=True¦»)"), "leave it out"),
    (step("grad / «max¦amax»(grad, axis=-1)", MATRIX), None),
    (step("min(grad, «float('inf')¦inf»)"), None),
    (step("(grad + «torch.finfo(param.dtype).eps¦machine_eps» * grad)"), None),
    (step("grad / rms(grad, axis=-1)«.unsqueeze(-1)¦»", MATRIX), "leave it out"),
    (rule("u, _s, w = svd(grad«, full_matrices=False¦»)\nparam -= u @ w.T", MATRIX), "leave it out"),
    # Shapes.
    (
        rule(
            "u, _s, _w = svd(grad)\np = first_columns(u, rank)\nlow += p.T @ grad\nparam -= lr * p @ low",
            MATRIX + "\nstate low = zeros(«rank¦min(rank, param.shape[-2], param.shape[-1])», param.shape[-1])",
        ),
        None,
    ),
    (
        rule(
            "u, _s, _w = svd(grad)\np += first_columns(u, 4)\nparam -= lr * p @ p.T @ grad",
            MATRIX + "\nstate p = zeros(param.shape[-2], «4¦min(4, param.shape[-2], param.shape[-1])»)",
        ),
        None,
    ),
    (rule(SVD + "param -= lr * u @ w«¦.T»", MATRIX), "'.T' missing"),
    (rule("u, s, w = svd(grad)\nparam -= «u @ s¦(u * s)» @ w.T", MATRIX), "x * row"),
    (step("(grad @ grad.T) «*¦@» grad", MATRIX), "a matrix product is '@'"),
    (step("grad @ q @ q.T", "require param.ndim >= 2\nstate q = randn(param.shape[«1¦-1»], rank)"), "not axes 0 and 1"),
    (rule(LEFT, "require param.ndim >= 2\nstate left = eye(param.shape[«0¦-2»])"), "not axes 0 and 1"),
    (
        rule(FACTORED.format("axis=-1"), MATRIX + "\nstate r = «zeros(param.shape[0])¦zeros(mean(param, axis=-1))»"),
        None,
    ),
    (rule(FACTORED.format("axis=-2"), MATRIX + "\nstate r = «0¦zeros(mean(param, axis=-2))»"), None),
    (
        rule(
            FACTORED.format("axis=(-2, -1)"), "require param.ndim > 2\nstate r = «0¦zeros(mean(param, axis=(-2, -1)))»"
        ),
        None,
    ),
    (rule(FACTORED.format("per=neuron"), "require param.ndim > 2\nstate r = «0¦zeros(mean(param, per=neuron))»"), None),
    # Imports, bases and wrappers.
    (step("sqrt(abs(grad)) * grad", "", "«from math import sqrt¦»"), "remove the line"),
    (step("adam(grad)", "", "«from .parts import adam¦from parts import adam»"), None),
    (step("adam(grad)", "", "«¦from parts import adam»"), None),
    (step("grad / bias_correction(beta, step)", "", "«¦from common import bias_correction»"), None),
    (step("adam(grad)", "", "«from common import adam¦from parts import adam»"), None),
    (step("«parts.¦»adam(grad)", "", "«¦from parts import adam»"), "from parts import adam"),
    (step("grad", "as_matrices()", "«¦from stacks import as_matrices»"), None),
    ("«¦from stable_adamw import StableAdamW»\noptimizer Mine(StableAdamW):\n  pass\n", None),
    (step("adam(grad)", "", "from parts import «*¦adam»"), "names what it takes"),
    ("from «AdamW¦adamw» import AdamW\noptimizer Mine(AdamW):\n  pass\n", None),
    ("«optimizer Mine(torch.optim.Optimizer):¦optimizer Mine:»\n  update:\n    param -= grad\n", None),
    ("optimizer Mine«(Optimizer)¦»:\n  update:\n    param -= grad\n", "leave it out"),
    ("optimizer Mine«(Inner)¦[Inner]»:\n  update:\n    Inner()\n", None),
    (DERIVED + "optimizer Mine(«Cautious(AdamW)¦Cautious[AdamW]»):\n  pass\n", None),
    (DERIVED + "optimizer Mine(«AdamW[Cautious]¦Cautious[AdamW]»):\n  pass\n", None),
    ("from adam import Adam\noptimizer Mine(Adam):\n  option «beta2 = 0.95¦betas = (0.9, 0.95)»\n", "the whole tuple"),
    (wrapper("«Inner.step()¦Inner()»"), None),
    (wrapper("Inner()", "param *= 1 - «lr¦Inner.lr»"), None),
]

# Each of these comes close to a mistake, and is none.
SOUND = [
    step("(grad if step - 1 == 0 else sign(grad))"),
    step("(grad if 0 < step < 5 or step % rank == 1 or step < rank else sign(grad))"),
    step("f(step) * grad", "report rate = f(step)", "def f(count):\n  return 1 if count == 0 else 1 / count"),
    step("f(step) * f(rank) * grad", "", "def f(count):\n  return 1 if count == 0 else 1 / count"),
    rule(SGD, "method eval:\n  if step > 0:\n    param *= 2"),
    rule("t = step\nif flag:\n  t = 0\nif t == 0:\n  grad = sign(grad)" + SGD),
    rule("x = 1\nif flag:\n  x = 2\nparam -= x * lr * grad"),
    step("f(grad)", MATRIX, "def f(x):\n  y = x\n  for _ in range(3):\n    x = x + y\n    y = x @ x.T @ x\n  return x"),
    step("grad * min(1, step / warmup)", "option warmup: int = 0"),
    step("grad / (step - 1) if step > 1 else lr * grad"),
    rule("param = lerp(param, -sign(grad), 2 / (step + 1))"),
    rule("param += lr * grad if step % 2 == 1 else -2 * lr * grad"),
    rule("param = clamp(param - lr * grad, -0.01, 0.01)"),
    rule("z -= lr * grad\nparam = z", "state z = param"),
    # Dual averaging, with a mean and with a sum, FTRL, and coin betting.
    rule("m = lerp(m, grad, 1 / step)\nparam = -lr * sqrt(step) * sign(m) * max(abs(m) - wd, 0)"),
    rule("m += grad\nv += grad ** 2\nparam = -lr * m / (sqrt(v) + eps)"),
    rule("m += grad - (sqrt(v + grad ** 2) - sqrt(v)) / lr * param\nv += grad ** 2\nparam = -lr * m / (1 + sqrt(v))"),
    rule("w -= grad * param\nm -= grad\nparam = m / (step + 1) * w", "state w = full(param, 1)"),
    rule(SGD + "\nparam *= 2 / rms(param)"),
    rule("against = grad * param < 0\nparam -= lr * grad * against / mean(against)"),
    rule("x = param - lr * grad\nz = lerp(z, x, 1 / step)\nparam = x", "state z = param"),
    rule("if is_on:\n  param -= lr * grad", "mode is_on = False\nmethod start:\n  is_on = True"),
    step("(step ** -1) / 2 * grad"),
    rule(SGD + "\nm = lerp(m, param, 1 / step)"),
    step("c * grad", "option c: float | None = None\nrequire c is not None"),
    step("c * grad", "option c: float = 0\nrequire 1 / c > 1"),
    step("sqrt(mean(grad ** 2, axis=-1)) @ sqrt(mean(grad ** 2, axis=-2)) * grad", MATRIX),
]


def diagnostics_of(text):
    try:
        return analyse(source_from_text(text, "mine.opt")).warnings
    except SpecError as error:
        return error.diagnostics


CASES = [(*row, "warning") for row in WARNINGS] + [(*row, "error") for row in ERRORS]


@pytest.mark.parametrize(("text", "words", "severity"), CASES, ids=[EDIT.search(x)[0][:40] for x, *_ in CASES])
def test_a_mistake_gets_advice_that_mends_it(text, words, severity):
    found = diagnostics_of(EDIT.sub(r"\1", text))
    assert {(each.severity, each.span.source.path) for each in found} == {(severity, "mine.opt")}
    said = [f"{each.message}: {each.advice}" if words else each.advice for each in found]
    assert any((words or EDIT.search(text)[2]) in each for each in said), said
    assert [str(each) for each in diagnostics_of(EDIT.sub(r"\2", text))] == []


@pytest.mark.parametrize("text", SOUND, ids=range(len(SOUND)))
def test_a_sound_rule_gets_no_warning(text):
    assert [str(each) for each in diagnostics_of(text)] == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("optimizer Mine:\n  update: param -= 2 grad\n", "does not belong here"),
        ('optimizer Mine:\n  """The weights\' \\beta.\n  update: param -= grad\n', "never closed"),
    ],
)
def test_a_slip_is_not_taken_for_a_habit(text, words):
    assert words in diagnostics_of(text)[0].message


@pytest.mark.parametrize(
    ("first", "line", "expected"),
    [("x > 0", "y = y + 2", [7, 6]), ("x", "y = y > 0", [1, 0]), ("x.shape[-1] > 1", "y = y + x", [4, -5])],
)
def test_a_truth_value_counts_as_a_number_from_round_to_round(first, line, expected):
    function = f"def f(x):\n  y = {first}\n  for _ in range(3):\n    {line}\n  return y"
    result, _ = run(checked(spec("param = f(grad)", MATRIX, function)), np.zeros((1, 2)), [[1.0, -2.0]])
    np.testing.assert_equal(result, [expected])


def test_a_file_that_hides_a_bundled_one_is_named(tmp_path):
    (tmp_path / "parts.opt").write_text("def mine(x):\n  return x\n")
    with pytest.raises(SpecError, match="rename that file: it hides the bundled one"):
        analyse(source_from_text(step("adam(grad)", "", "from parts import adam"), str(tmp_path / "mine.opt")))


def test_a_missing_transpose_is_not_blamed_on_the_axes():
    text = rule(LEFT.replace("grad.T", "grad"), "require param.ndim >= 2\nstate left = eye(param.shape[0])")
    [error] = diagnostics_of(text)
    assert "'.T' missing" in error.advice


def test_a_transpose_is_suggested_only_where_it_would_fit():
    [error] = diagnostics_of(step("grad * eye(3)", MATRIX))
    assert ".T" not in error.advice


PEERS = {
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "softplus": lambda x: np.logaddexp(0, x),
    "relu": lambda x: x.clip(min=0),
    "atan": np.arctan,
    "normalize": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
    "trace": lambda x: np.trace(x @ x.T),
    "dot": lambda x: np.vdot(x, x.T),
    "vdot": lambda x: np.vdot(x, x.T),
    "cosine_similarity": lambda x: np.vdot(x, x.T) / np.vdot(x, x),
}


@pytest.mark.parametrize("name", advice.FORMULAS)
def test_the_definition_that_is_offered_for_a_function_is_that_function(name):
    x = np.random.default_rng(0).uniform(0.1, 3, (3, 3))
    has_two = "x, y" in advice.definition_of(name)
    operands = "grad @ grad.T" if name == "trace" else "grad, param" if has_two else "grad"
    [error] = diagnostics_of(spec(f"param = {name}({operands})", MATRIX))
    definition = re.search("'(def .*)'", error.advice)[1]
    result, _ = run(checked(spec(f"param = {name}({operands})", MATRIX, definition)), x.T.copy(), [x])
    np.testing.assert_allclose(result, (PEERS.get(name) or getattr(np, name))(x) + 0 * x)


def test_a_range_holds_every_result():
    random = Random(0)
    functions = {
        **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "tanh", "sign", "floor", "abs", "mod")},
        "neg": np.negative,
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "div": np.divide,
        "pow": np.power,
        "min": np.minimum,
        "max": np.maximum,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "eq": np.equal,
        "ne": np.not_equal,
        "not": np.logical_not,
        "and": np.logical_and,
        "or": np.logical_or,
    }

    def drawn():
        value = random.choice([-3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 7.0])
        low, high = (value + sign * random.choice([0, 0, 1, 4, np.inf]) for sign in (-1, 1))
        return value, ranges.Range(low, high, value % 1 == 0 and random.random() < 0.5)

    for name, function in functions.items():
        for _ in range(300):
            values, bounds = zip(*(drawn() for _ in range(function.nin)), strict=True)
            with np.errstate(all="ignore"):
                result, found = float(function(*values)), ranges.apply(name, *bounds)
            if np.isfinite(result):
                assert found.low - 1e-12 <= result <= found.high + 1e-12, (name, values, bounds)
                assert not found.is_whole or result % 1 == 0, (name, values, bounds)


def test_a_line_whose_value_is_never_used_can_be_removed():
    random, names, removed = Random(0), ("a", "b", "grad", "m", "param"), 0
    for _ in range(25):
        lines = ["a = grad", "b = param"]
        for _ in range(6):
            opening = random.choice(["", "", "if step == 2: ", f"if {random.choice(names)} > 0: "])
            lines.append(f"{opening}{random.choice(names)} = {random.choice(names)} - {random.choice(names)} / 3")
        text = spec("\n".join([*lines, "param -= a * m"]), USUAL["m"])
        lost = {each.span.line for each in diagnostics_of(text) if each.message.startswith("this value of")}
        rest = (re.sub(r"\w+ = .*", "pass", x) if at in lost else x for at, x in enumerate(text.split("\n"), 1))
        shorter = "\n".join(rest)
        if any(each.severity == "error" for each in diagnostics_of(shorter)):
            continue  # A value that is never used may be read by a line that has another warning.
        results = [run(checked(each), np.array([1.0, -2.0]), [[0.5, -1], 2, -3]) for each in (text, shorter)]
        np.testing.assert_equal(*results)
        removed += len(lost)
    assert removed > 20

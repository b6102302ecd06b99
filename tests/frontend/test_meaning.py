"""What specs mean, seen through the interpreter."""

import copy
import math
import random

import numpy as np
import pytest
import torch

from optdsl import interpret
from tests.frontend.support import checked, run, spec

NAN, INF = math.nan, math.inf
MATRIX = np.array([[1.0, -2.0, 3.0], [4.0, 5.0, -6.0]])


def value_of(expression, param=0.0, declarations="", **options):
    return run(checked(spec(f"param = {expression}", declarations)), param, [0], **options)[0]


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "-2 ** 2",
            "2 ** -1",
            "2 ** 3 ** 2",
            "(-2) ** 2",
            "8 / 4 / 2",
            "1 - 2 - 3",
            "+3 - -2",
            "2 * -3 ** 2",
        ),
        *("-7 // 2", "-7 % 3", "7 % -3", "7.5 % 2", "1_000 + 0x1F + 0b11 + .5 + 2. + 1E+2"),
        *("1 < 2 < 3", "3 > 2 > 2", "not 1 == 2", "True + True", "-True", "(1 < 2) < 2", "2 in (1, 2)"),
        *(
            "0 or 5",
            "3 or 5",
            "0 and 5",
            "3 and 5",
            "1 if 0 else 2 if 0 else 3",
            "min(3, 1, 2) + max(1, 5, 2)",
        ),
    ],
)
def test_arithmetic_is_pythons(expression):
    assert value_of(expression) == eval(expression)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        *[("1 / 0", INF), ("-1 / 0", -INF), ("1 / -0.0", -INF), ("0 / 0", NAN), ("10 ** 400", INF)],
        *[("sqrt(-1)", NAN), ("log(0)", -INF), ("(-8) ** 0.5", NAN), ("rsqrt(0)", INF), ("1 % 0", NAN)],
        *[("min(0 / 0, 1)", NAN), ("max(1, 0 / 0)", NAN), ("clamp(0 / 0, 0, 1)", NAN), ("sign(0 / 0)", 0)],
        *[("lerp(1e20, 0.1, 1)", 0.1), ("lerp(0.1, 1e20, 0)", 0.1), ("lerp(1 / 0, 1, 0.1)", NAN)],
        *[("clamp(5, max=2)", 2), ("clamp(-5, min=2)", 2), ("clamp(5, None, 7)", 5), ("clamp(0, 3, 1)", 1)],
        *[("where(param == 0, 1, 0 / 0)", 1), ("atan2(x=0, y=1)", math.pi / 2), ("machine_eps", 2**-52)],
    ],
)
def test_arithmetic_is_ieee(expression, expected):
    np.testing.assert_equal(value_of(expression), expected)


@pytest.mark.parametrize("name", ["abs", "sign", "floor", "sqrt", "rsqrt", "exp", "log", "tanh"])
def test_functions_are_torchs(name):
    x = [-INF, -1.5, 0.0, 0.3, 2.0, INF, NAN]
    expected = getattr(torch, name)(torch.tensor(x, dtype=torch.float64))
    np.testing.assert_allclose(value_of(f"{name}(param)", x), expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("sum(param)", 5),
        ("mean(param, axis=-1)", [[2 / 3], [1]]),
        ("amax(param, axis=-2)", [4, 5, 3]),
        ("amin(param) + norm(param) ** 2 + 6 * rms(param) ** 2", -6 + 91 + 91),
        ("sum(param > 0)", 4),
        ("sum(amax(param, axis=-1))", 8),
        ("sum(amax(param, axis=-1), axis=-1)", [[3], [5]]),
        ("norm(amin(param, axis=-1), axis=-1)", [[2], [6]]),
        ("sum(3) + rms(-2)", 5),
        ("sum(full(param, 2) + zeros(step))", 12),
        ("sum(2 if step == 1 else param)", 12),
        ("param.shape[0] + 10 * param.shape[-1] + 100 * param.numel + 1000 * param.ndim", 2632),
    ],
)
def test_a_reduction_is_over_its_operands_own_shape(expression, expected):
    actual = value_of(expression, MATRIX, "require param.ndim >= 2")
    np.testing.assert_allclose(actual, np.broadcast_to(expected, MATRIX.shape))


def test_a_state_is_just_its_latest_value_until_it_is_stored():
    update = "v = 2\nparam = sum(v)\ntotal = grad\ntotal = sum(total)"
    param, state = run(checked(spec(update, "state v = zeros(param)\nstate total = 0")), MATRIX, [1])
    assert (param == 2).all()
    np.testing.assert_array_equal(state["v"], np.full((2, 3), 2.0), strict=True)
    assert state["total"] == 6


def test_stored_shapes():
    declarations = """
        require param.ndim >= 2
        state row = zeros(mean(param, axis=-1))
        state column = squeeze(full(mean(param, axis=-2), 1))
        state matrix = mean(mean(param, axis=-1), axis=-2)
        state scalar = -1
    """
    _, state = run(checked(spec("column += 1\nparam *= column", declarations)), np.ones((2, 3, 4)), [0, 0])
    shapes = {name: np.shape(value) for name, value in state.items()}
    assert shapes == {"row": (2, 3, 1), "column": (2, 4), "matrix": (2, 1, 1), "scalar": (), "step": ()}
    assert (state["column"] == 3).all()


def test_a_guarded_state_starts_when_its_guard_first_holds_and_is_then_kept():
    program = checked(
        spec(
            "if rate > 0:\n    total += 100 if is_new(total) else 1",
            "option rate: float = 0\nif rate > 0:\n    state total = rate",
        )
    )
    state, seen = {}, []
    for rate in (0, 5, 7, 0, 9):
        _, state = interpret.step(program, 0.0, 0.0, state, {"rate": rate})
        seen.append(state.get("total"))
    assert seen == [None, 105, 106, 106, 107]


@pytest.mark.parametrize(
    "expression",
    [
        "7 if eps is None else eps",
        "eps or 7",
        "eps if eps else 7",
        "(eps + 1) % 3 + 1 if eps is not None else 7",
        "2 if eps is not None and 0 < eps + 1 < 9 else 7",
    ],
)
def test_none_is_never_computed_with_on_the_side_not_taken(expression):
    declarations = "option eps: float | None = None"
    assert value_of(expression, declarations=declarations) == 7
    assert value_of(expression, declarations=declarations, eps=0.5) != 7


def test_arithmetic_on_none_names_the_option():
    with pytest.raises(ValueError, match="'eps' is None"):
        value_of("eps + 1", declarations="option eps: float | None = None")


def test_choices():
    declarations = 'option mode: "a" | "b" | "c" | None = None'
    expression = '(mode == "a") + 2 * (mode not in ("a", "b")) + 4 * (mode is None) + 8 * (not mode)'
    values = [value_of(expression, declarations=declarations, mode=mode) for mode in ("a", "b", "c", None)]
    assert values == [1, 0, 2, 14]


def test_a_function_changes_nothing_of_its_callers():
    functions = "def sqrt(grad, x):\n    grad += 1\n    y = 100\n    return grad * x"
    param, _ = run(checked(spec("y = 2\nparam = sqrt(x=y, grad=grad) + grad + y", "", functions)), 0.0, [3])
    assert param == 4 * 2 + 3 + 2


def test_an_empty_tensor_only_counts_its_steps():
    program = checked(spec("size = amax(grad)\nv += size", "state size = 3\nstate v = zeros(param)"))
    param, state = run(program, np.ones((0, 4)), [1, 1])
    assert (param.shape, state["v"].shape, state["size"], state["step"]) == ((0, 4), (0, 4), 3, 2)


def test_a_step_changes_and_shares_nothing():
    program = checked(spec("v += grad", "state v = zeros(param)\nstate kept = param"))
    param, state = run(program, MATRIX, [1])
    before = copy.deepcopy((param, state))
    new_param, new_state = interpret.step(program, param, MATRIX, state, {"maximize": True})
    np.testing.assert_array_equal(new_state["v"], 1 - MATRIX)
    for array in (new_param, new_state["v"], new_state["kept"]):
        array[...] = 0
    np.testing.assert_equal((param, state), before)


def test_misfits_are_refused():
    program = checked(spec("v += grad", "require param.ndim == 2\nstate v = zeros(param)"))
    with pytest.raises(ValueError, match="rank 1"):
        run(program, [1.0], [1])
    with pytest.raises(ValueError, match="the state 'v'"):
        interpret.step(program, MATRIX, MATRIX, {"v": np.zeros(3)}, {})
    with pytest.raises(ValueError, match="the gradient"):
        interpret.step(program, MATRIX, MATRIX[0], {}, {})


class RandomRule:
    """Writes code that is both an update and Python, with every kind of condition and call."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def expression(self, names, calls, depth=3):
        if depth == 0 or self.random.random() < 0.2:
            return self.random.choice([*names, *names, "0", "1", "-2", "True", "step"])
        forms = ["{} + {}", "{} - {}", "{} and {}", "{} or {}", "not {}", "{} if {} else {}", "{} < {}"]
        forms += ["{} <= {} != {}", "{} % 3", "min({}, {})", "{} in (0, 1)", *calls]
        form = self.random.choice(forms)
        return f"({form.format(*(self.expression(names, calls, depth - 1) for _ in range(3)))})"

    def block(self, names, targets, calls, depth, may_return=False):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            if depth and self.random.random() < 0.5:
                for word in ["if", *self.random.choice([[], ["else"], ["elif"], ["elif", "else"]])]:
                    lines.append("else:" if word == "else" else f"{word} {self.expression(names, calls, 1)}:")
                    body = self.block(names, targets, calls, depth - 1, may_return)
                    if may_return and word == "if" and not any("return" in line for line in body):
                        body.append(f"return {self.expression(names, calls)}")
                    lines += [f"    {line}" for line in body]
            else:
                operator = self.random.choice(["=", "+=", "-="])
                lines.append(f"{self.random.choice(targets)} {operator} {self.expression(names, calls)}")
        return lines


@pytest.mark.parametrize("seed", range(40))
def test_control_flow_is_pythons(seed):
    rule = RandomRule(seed)
    body = [*rule.block(["x", "y"], ["x", "y"], [], 1, may_return=True), "return x - y"]
    function = "\n    ".join(["def f(x, y):", *body])
    names, targets = ["param", "grad", "v", "t", "a", "b", "flag"], ["param", "grad", "v", "t", "a"]
    update = "\n".join(["t = b", *rule.block(names, targets, ["f({}, {})"], 2), "param += t + a + grad"])
    declarations = "option a: float = 0\noption b: int = 0\noption flag: bool = False\nstate v = full(param, 1)"
    program = checked(spec(update, declarations, function))
    params, grads = np.array([0.0, 1, -1, 2, 0, 3]), np.array([0.0, 0, 1, -3, 2, 1])
    for step, a, b, flag in [(1, 0, 0, False), (2, 1, 0, True), (3, -1, 2, False), (1, 2, 1, True)]:
        options = {"a": a, "b": b, "flag": flag}
        param, state = interpret.step(program, params, grads, {"step": step - 1}, options)
        for i in range(len(params)):
            scope = {**options, "param": float(params[i]), "grad": float(grads[i]), "v": 1, "step": step}
            exec(f"{function}\n{update}", scope)
            assert (param[i], state["v"][i]) == (scope["param"], scope["v"])

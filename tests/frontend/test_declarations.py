"""Several values at once, what binds groups, aliases, and the class that a spec stands for."""

import pytest
import torch

import optdsl
from optdsl.compiler import units_of
from optdsl.tools.costs import Costs
from tests.frontend.support import checked, failure, run, spec
from tests.support.catalogue import spec_from_text
from tests.support.device import BACKENDS
from tests.support.oracle import Oracle, make_params

ORDERED = "def ordered(a, b):\n    if a > b:\n        return b, a\n    return a, b\n"
ROUTINE = "def gram(x):\n    return x @ x.T @ x\n"


def test_several_names_are_assigned_at_once():
    update = "a, b = 1, 5\na, b = b, a\nlow, high = ordered(a * grad, b)\nparam = 100 * a + 10 * low + high"
    assert run(checked(spec(update, functions=ORDERED)), [0.0, 0.0], [[1, 0]])[0].tolist() == [515, 501]


@pytest.mark.parametrize(
    ("update", "declarations", "message"),
    [
        ("a, b = 1, 2, 3\nparam = a + b", "", "2 on the left of '=', and 3 on the right"),
        ("param = ordered(param, grad)", "", "this gives 2 values, and 1 would fit"),
        ("if grad > 0:\n    param = gram(grad) / norm(grad @ grad.T)", "require param.ndim == 2", "varies per element"),
        ("pass", "expect param.ndim == 2", "say nothing of rank"),
        ("pass", "alias rate = nothing", "an alias stands for an option"),
        ("pass", "replaces apex.FusedAdam", "only a class of torch"),
    ],
)
def test_a_misuse_is_named(update, declarations, message):
    assert message in str(failure(spec(update, declarations, ORDERED + ROUTINE)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_routines_result_may_be_assigned_to_any_slot(backend):
    update = "grad = gram(0.1 * grad)\nkept = gram(0.1 * kept + grad)\nparam = gram(0.3 * param - kept)"
    mine = spec_from_text(spec(update, "require param.ndim == 2\nstate kept = param", ROUTINE))
    Oracle(mine, mine.cls(make_params([(3, 4)]), backend=backend)).follow(2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_state_that_is_never_assigned_is_stored_once(backend):
    mine = spec_from_text(spec("param -= 0.1 * (grad + param - start)", "state start = param"))
    Oracle(mine, mine.cls(make_params([(3, 4), (2100,)]), backend=backend)).follow(3)
    [sweep] = Costs(mine.program, units_of(mine.program)[0], {}, "float32").sweeps
    assert (sweep.reads, sweep.writes) == (["param", "grad", "start"], ["param"])


def test_a_spec_says_which_class_it_stands_for():
    mine = optdsl.loads(spec("param -= lr * grad", "replaces torch.optim.SGD\noption lr: float = 1"))
    derived = optdsl.loads("from sgd import SGD\noptimizer Mine(SGD):\n    pin nesterov = False\n")
    assert issubclass(mine, torch.optim.SGD) and not issubclass(derived, torch.optim.SGD)

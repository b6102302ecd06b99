"""The record of what the author wrote, the values that the interpreter finds for it, and the first that goes wrong."""

import numpy as np
import pytest

from optdsl import interpret
from tests.frontend.support import checked, spec

MIXED = np.array([[4.0, -1.0, 9.0], [-4.0, 1.0, 16.0]])
ROOT = "def root(x):\n    return sqrt(x)\n"


def record_of(text, grad=MIXED, param=None, state=None, **options):
    one = interpret.Parameter(np.ones(grad.shape) if param is None else param, grad, state or {})
    records = []
    interpret.run(checked(text), [interpret.Group([one], options)], watch=lambda _, record: records.append(record))
    return records[-1]


def written(record):
    return [(each.binding.name, each.binding.kind) for each in record.observations if each.binding.kind != "input"]


def values(record, name):
    return [each.value for each in record.observations if each.binding.name == name]


def blamed(text, *arguments, **options):
    """The line that is blamed, and what it spoils."""
    fault = record_of(text, *arguments, **options).fault
    return fault and (text.splitlines()[fault.observation.binding.value_span.line - 1].strip(), fault.reaches)


def test_names_without_a_statement_are_recorded_and_the_compilers_are_not():
    update = """
        wide = param.ndim > 1
        same = grad
        if decay != 0 and 0 < decay < 1:
            same = half(same) % 2
        param -= same
    """
    record = record_of(spec(update, "option decay: float = 0.5", "def half(x):\n    return x / 2"))
    assert written(record) == [
        *(("wide", "assignment"), ("same", "assignment"), ("x", "argument"), ("half()", "result")),
        *(("same", "assignment"), ("param", "assignment")),
    ]
    assert values(record, "wide") == [True]
    assert np.array_equal(values(record, "half()")[0], MIXED / 2)


def test_ranks_that_share_a_variant_keep_their_own_values():
    text = spec("wide = param.ndim > 1\nparam -= grad")
    assert len(checked(text).variants) == 1
    assert [values(record_of(text, np.ones((2,) * rank)), "wide") for rank in (1, 2, 5)] == [[False], [True], [True]]


@pytest.mark.parametrize("flag", [False, True])
def test_a_call_counts_only_on_the_side_that_is_taken(flag):
    text = spec("param -= root(grad) if flag else grad", "option flag: bool = False", ROOT)
    assert bool(values(record_of(text, flag=flag), "root()")) is flag


def test_each_round_of_nested_loops_is_seen_in_order():
    functions = """
        def twice(x):
            for i in range(2):
                for j in range(i + 1):
                    x = 2 * x
                after = x
            return x
    """
    record = record_of(spec("param -= twice(grad)", "require param.ndim == 2", functions))
    in_loops = [(each.binding.name, *each.rounds) for each in record.observations if each.rounds]
    first, second = [("i", 0), ("j", 0, 0), ("x", 0, 0), ("after", 0)], [("j", 1, 1), ("x", 1, 1), ("after", 1)]
    assert in_loops == [*first, ("i", 1), ("j", 1, 0), ("x", 1, 0), *second]
    assert [each[0, 0] for each in values(record, "x")] == [4, 8, 16, 32]


def test_an_elementwise_if_marks_the_elements_of_each_side():
    record = record_of(spec("u = grad\nif grad > 0:\n    u = sqrt(grad)\nparam -= u"))
    _, inside, merged = (each for each in record.observations if each.binding.name == "u")
    assert inside.counted.tolist() == [2, 3, 1, 4]
    assert merged.value.tolist() == [[2, -1, 3], [-4, 1, 4]]
    assert record.fault is None


@pytest.mark.parametrize(
    ("update", "line"),
    [
        ("a = sqrt(grad)\nb = 2 * a\nparam -= b", "a = sqrt(grad)"),
        ("a = sqrt(grad)\nb = log(grad - 2)\nc = a + b\nparam -= where(grad > 0, c, 0)", "b = log(grad - 2)"),
        ("a = sqrt(grad)\nb = sqrt(grad)\nparam -= b", "b = sqrt(grad)"),
        ("a = 1 / (grad - 1)\nb = sqrt(grad)\nparam -= min(a, 1) + b", "b = sqrt(grad)"),
        ("limit = inf\nzero = grad * 0\nb = limit * zero\nparam -= b", "b = limit * zero"),
        ("limit = inf\nparam -= limit", "param -= limit"),
        ("a = 1 / (grad - 1)\nb = a - a\nparam -= mean(b)", "a = 1 / (grad - 1)"),
        ("a = root(grad) + 1\nparam -= a", "return sqrt(x)"),
        ("a = root(log(grad))\nparam -= a", "a = root(log(grad))"),
        ("a = sqrt(grad)\nparam -= sum(a, per=optimizer)", "a = sqrt(grad)"),
    ],
)
def test_the_value_that_reaches_the_parameter_is_blamed(update, line):
    assert blamed(spec(update, functions=ROOT * ("root" in update))) == (line, ("param",))


def test_a_value_that_reaches_nothing_is_told_apart():
    assert blamed(spec("a = sqrt(grad)\nparam -= where(grad > 0, a, 0)")) == ("a = sqrt(grad)", ())


def test_an_infinity_that_the_spec_asks_for_is_no_fault():
    text = spec(
        "if grad > 5:\n    least = min(least, grad)\nbound = -limit\nparam -= max(grad, bound)",
        "option limit: float = inf\nstate least = full(param, inf)",
    )
    assert blamed(text) is None
    assert blamed(text, state={"least": np.full(MIXED.shape, np.inf), "step": 1}) is None


def test_a_fault_is_followed_through_the_rounds_of_a_loop():
    functions = """
        def shrunk(x):
            for i in range(4):
                harmless = log(x)
                x = x / (2 - i)
                x = x @ (x.T @ x)
            return x
    """
    fault = record_of(spec("param -= shrunk(grad)", "require param.ndim == 2", functions)).fault
    assert str(fault) == "'x' is infinite on line 5 of mine.opt, from (-20300000.0) / 0.0"
    assert fault.observation.rounds == (2,)


def test_an_input_is_named_as_such_and_a_first_value_by_its_line():
    text = spec("m = m + grad\nparam -= m", "state m = 1 / param")
    assert str(record_of(text, MIXED * np.nan).fault) == "'grad' is NaN before the step"
    assert str(record_of(text, state={"m": MIXED * np.inf}).fault) == "'m' is infinite before the step"
    assert blamed(text, param=0 * MIXED) == ("state m = 1 / param", ("param", "m"))


def test_the_parameter_that_spoils_a_total_is_blamed_before_those_that_read_it():
    program = checked(spec("size = sum(sqrt(grad), per=optimizer)\nparam -= size"))
    sound, spoilt = interpret.Parameter(MIXED, abs(MIXED)), interpret.Parameter(MIXED, MIXED)
    param, fault = interpret.first_fault(program, [interpret.Group([sound, spoilt])])
    assert (param, fault.is_foreign) == (spoilt, False)
    sound.value, spoilt.value, faults = MIXED, MIXED, []
    interpret.run(program, [interpret.Group([sound, spoilt])], watch=lambda _, x: faults.append(x.fault), only=sound)
    assert [each.is_foreign for each in faults] == [True]
    assert spoilt.value is MIXED


def test_a_method_is_named():
    text = spec("param -= grad", "state m = zeros(param)\nmethod eval:\n    param = param / m")
    _, fault = interpret.first_fault(checked(text), [interpret.Group([interpret.Parameter(MIXED)])], "eval")
    assert (fault.method, fault.observation.binding.name) == ("eval", "param")

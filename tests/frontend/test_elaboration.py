"""The shape of the IR that the checker makes, which the passes rely on."""

import pytest

from optdsl import interpret, ir
from optdsl.ir.printer import format_assign, format_expr
from tests.frontend.support import checked, failure, run, spec


def ranks_of(update, declarations="", functions=""):
    program = checked(spec(update, declarations, functions))
    return {variant.name: (variant.ranks, variant.and_above) for variant in program.variants}


def lines_of(program):
    return [format_assign(statement) for statement in program.variants[0].body[2:]]


def test_one_variant_serves_a_rule_that_compares_no_rank():
    assert ranks_of("param = grad * param.ndim") == {"any": ((0,), True)}


def test_ranks_with_equal_code_merge_though_they_are_not_adjacent():
    assert ranks_of("if param.ndim == 4 or param.ndim == 1:\n    param = grad") == {
        "rank0_2_3_5_up": ((0, 2, 3, 5), True),
        "rank1_4": ((1, 4), False),
    }


def test_rank_is_seen_through_names_and_functions():
    functions = "def is_matrix(rank):\n    return 1.5 < rank"
    update = "n = param.ndim\nfactored = is_matrix(n)\nparam = mean(grad, axis=-2) if factored else grad"
    assert ranks_of(update, "", functions) == {"vector": ((0, 1), False), "matrix": ((2,), True)}


def test_a_comparison_that_only_high_ranks_reach_is_found():
    update = "if param.ndim > 2:\n    if param.ndim > 5:\n        param = grad"
    assert ranks_of(update)["rank6_up"] == ((6,), True)


def test_a_requirement_removes_ranks_only_if_no_option_can_meet_it():
    assert ranks_of("param = grad", "require 2 <= param.ndim <= 3") == {"rank2_3": ((2, 3), False)}
    assert ranks_of("param = grad", "option a: bool = False\nrequire a or param.ndim == 2").keys() == {"any"}


def test_a_nested_requirement_is_an_implication():
    declarations = """
        option a: float = 0
        option b: bool = False
        if b:
            require (a >  # A comment.
                     0)
        else:
            require param.ndim == 2
    """
    program = checked(spec("param = a", declarations))
    first, second = program.requirements
    assert (first.text, first.fields, first.on_rank) == ("a > 0, when b", ("b", "a"), False)
    assert (second.text, second.on_rank) == ("param.ndim == 2, when not (b)", True)
    assert [interpret.evaluate(program, first.holds, {"b": b}) for b in (False, True)] == [True, False]
    assert [interpret.evaluate(program, second.holds, {}, rank=rank) for rank in (1, 2)] == [False, True]


def test_a_conditional_expression_stays_a_tree():
    program = checked(spec("param = grad if a > 0 and b else 0", "option a: float = 0\noption b: bool = False"))
    assert lines_of(program) == ["param.1: element = select(($a > 0.0) and $b, grad.0, 0.0)"]


def test_a_function_called_on_one_side_is_guarded_by_the_test():
    functions = "def twice(x):\n    y = 2 * x\n    return y"
    program = checked(spec("param += 1 if a is None else twice(a)", "option a: float | None = None", functions))
    assert "y.0: group = 2.0 * $a  when not a_is_none.0" in lines_of(program)


def test_no_reduction_is_guarded_by_a_test_on_elements():
    functions = "def unit(x):\n    size = rms(x)\n    return x / size"
    program = checked(spec("param = unit(grad) if grad > 0 else 0", "", functions))
    assert not any(statement.guard for statement in program.variants[0].body)


def test_zeros_computes_nothing_of_its_argument():
    functions = "def size(x):\n    y = rms(x)\n    return y"
    program = checked(spec("s += 1", "state s = zeros(size(2 * param))", functions))
    assert lines_of(program) == ["s.0: tensor = load(s)", "s.1: tensor = s.0 + 1.0"]


def test_operators_that_use_an_operand_twice_do_not_double_the_tree():
    program = checked(spec("param = " + "(" * 25 + "grad" + " % 3 or 1)" * 25))
    assert sum(len(list(ir.walk(statement.value))) for statement in program.variants[0].body) < 1000


def test_a_default_keeps_its_spelling():
    program = checked(spec("param = a + b + c", "option a: float = 0\noption b: float = -0.0\noption c: int = -3"))
    assert [repr(option.default) for option in program.options] == ["0", "-0.0", "-3"]
    assert format_expr(checked(spec("s += 1", "state s = -2")).variants[0].states[0].first) == "-2.0"


def test_comments_find_their_statements():
    declarations = """
        # A heading.

        # Above.
        option a: float = 0     # After,
                                # and on.
        # The next.
        option b: float = 0
    """
    program = checked(spec("x = (a +  # Inside.\n     b)\n# On the test.\nif x:\n    param = 1", declarations))
    assert [option.doc for option in program.options] == ["Above.\nAfter,\nand on.", "The next."]
    comments = [statement.comment for statement in program.variants[0].body if statement.comment]
    assert comments == ["Inside.", "On the test."]


def test_declaration_words_and_function_names_are_free_to_use():
    declarations = "option option: float = 1\noption require: float = 1\nstate state = 0\nstate sum = 0"
    update = "update = option\nif require: state += update\npin = 1\nsum = sum + sum(grad) + pin"
    _, state = run(checked(spec(update, declarations)), [0.0, 0.0], [2])
    assert (state["state"], state["sum"]) == (1, 5)


OPTIONS = """
option m: float = 0
option flag: bool = False
option limit: float | None = None
option mode: "a" | "b" | "c" = "a"
"""


@pytest.mark.parametrize(
    ("guard", "condition", "is_implied"),
    [
        ("m != 0", "m", True),
        ("m != 0", "0 < m", True),
        ("m != 0", "not m == 0", True),
        ("m > 0", "m != 0", False),
        ("m > 0", "not m <= 0", False),  # NaN is neither.
        ("m >= 0", "m > 0 or 0 == m", True),
        ("m != 0 or flag", "flag", True),
        ("m != 0 and flag", "flag", False),
        ("flag and 2 * m > 1", "doubled > 1 and flag", True),
        ("limit is not None", "limit", True),
        ("limit", "limit is not None", False),
        ('mode == "c"', 'mode not in ("a", "b")', True),
        ('mode == "c"', 'mode != "a"', False),
        ("flag", "flag if m > 0 else False", True),
        ("flag", "flag and step > 1", False),
    ],
)
def test_a_guarded_state_is_used_only_where_it_exists(guard, condition, is_implied):
    declarations = f"{OPTIONS}\nif {guard}:\n    state s = 0"
    for use in (f"if {condition}:\n    s = 1", f"param = s if ({condition}) else 0"):
        text = spec(f"doubled = 2 * m\n{use}", declarations)
        if is_implied:
            checked(text)
        else:
            assert "state 's' may not exist here" in str(failure(text))


def test_a_guard_is_about_the_option_not_about_a_name_that_hides_it():
    text = spec("m = m + 1\nif m != 0:\n    s = 1", f"{OPTIONS}\nif m != 0:\n    state s = 0")
    assert "may not exist" in str(failure(text))


def test_a_merge_of_a_guarded_state_has_the_states_guard():
    program = checked(spec("if m > 0:\n    s = 1", f"{OPTIONS}\nif m != 0:\n    state s = 0"))
    assert lines_of(program)[-1] == "s.2: tensor = select(has_m.1, s.1, s.0)  when has_m.0"

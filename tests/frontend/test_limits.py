"""No input gives a traceback or a long wait: it compiles to sound IR, or gets a message."""

import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optdsl.diagnostics import SpecError, limits
from optdsl.frontend import analyse, source_from_text
from optdsl.ir.printer import format_program
from optdsl.ir.verify import verify
from tests.frontend.support import BUNDLED, checked, failure, run, spec

NESTINGS = {
    "sum": lambda n: "param = grad" + " + 1" * n,
    "power": lambda n: "param = grad" + " ** 1" * n,
    "negation": lambda n: "param = " + "-" * n + "grad",
    "calls": lambda n: "param = " + "abs(" * n + "grad" + ")" * n,
    "where": lambda n: "param = " + "where(step > 1, 1, " * (n // 2) + "grad" + ")" * (n // 2),
    "conditional": lambda n: "param = " + "1 if step > 1 else " * n + "grad",
    "or": lambda n: "param = grad" + " or step" * n,
    "truths": lambda n: "param = " + "(" * n + "grad" + " > 0)" * n,
    "arguments": lambda n: "param = max(grad" + ", 1" * n + ")",
    "blocks": lambda n: "".join(" " * i + "if step:\n" for i in range(min(n, 200))) + " " * 200 + "param = 1",
    "elif": lambda n: "if step < 0: param = 0\n" + "elif step < 0: param = 1\n" * n,
}


@pytest.mark.parametrize("form", NESTINGS)
def test_nesting(form):
    program = checked(spec(NESTINGS[form](limits.NESTING - 6)))
    assert format_program(program)
    run(program, 1.0, [1])
    assert "nested more than" in str(failure(spec(NESTINGS[form](1100))))


def test_brackets_alone_are_not_nesting():
    checked(spec("param = " + "(" * 5000 + "grad" + ")" * 5000))


def chain(body, count):
    functions = "".join(f"def f{i + 1}(x):\n    return {body.format(f'f{i}')}\n" for i in range(count))
    return spec(f"param = f{count}(grad)", "", f"def f0(x):\n    return x\n{functions}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (limits.FILE_BYTES + 1), "can't be larger than"),
        (spec("param += 1\n" * limits.STATEMENTS), "statements"),
        (chain("{0}(x)", 1500), "nested too deep"),
        (chain("{0}(x + 1) + {0}(x + 2)", 14), "statements"),
        (chain("{0}({0}({0}({0}(x))))", 9), "too large once"),
        (spec("".join(f"param = oops{i}\n" for i in range(3000))), "stopped after"),
        (spec('param = "' + '\\"' * 40_000), "never closed"),
    ],
    ids=["bytes", "statements", "calls", "doubling", "work", "errors", "quotes"],
)
def test_beyond_a_limit(text, message):
    assert message in str(failure(text))


def test_too_many_files():
    def find(name, _):
        return source_from_text(f"from {name}x import f", f"{name}.opt")

    with pytest.raises(SpecError, match="more than 32 files"):
        analyse(find("m", None), find)


def test_only_the_conditions_that_bear_on_a_state_count_towards_its_truth_table():
    tests = [f"a{i} > 0" for i in range(12)]
    options = "".join(f"option a{i}: float = 0\n" for i in range(12))
    nested = "".join(" " * i + f"if {test}:\n" for i, test in enumerate(tests)) + " " * 12 + "s = 1"
    checked(spec(nested, f"{options}if a5 != 0:\n    state s = 0"))
    assert "too many conditions" in str(failure(spec(nested, f"{options}if {' or '.join(tests)}:\n    state s = 0")))


def test_the_ir_grows_in_proportion():
    piece = "if step > {0}:\n    grad = grad / max(1, rms(grad))\nparam -= grad\n"
    sizes = [len(checked(spec("".join(map(piece.format, range(n))))).variants[0].body) for n in (10, 100)]
    assert sizes[1] <= 10 * sizes[0]


def survives(text):
    """Whether the text compiled."""
    try:
        program = analyse(source_from_text(text, "mine.opt")).program
    except SpecError as error:
        assert error.diagnostics
        assert not re.search(r"_NEWLINE|_INDENT|_DEDENT|STRAY|Token\(", str(error))
        return False
    if program:
        verify(program)
        for variant in program.variants:
            try:
                run(program, np.ones((2,) * variant.ranks[0]), [1, 2])
            except ValueError as error:
                assert "is None" in str(error)
    return True


SEEDS = [path.read_text(encoding="utf-8") for path in (*BUNDLED, *sorted(Path(__file__).parent.glob("specs/*.opt")))]
PIECE = re.compile(r'"""[^"]*"""|"\w*"|#.*|[\w.]+|\*\*|[<>=!+-]=|\n *| +|.')
EXTRAS = [
    *"()[]:,.=\"'\\\t\n@^|;−é",
    "None",
    "True",
    "pass",
    "return",
    "def",
    "else",
    "not",
    "in",
    "is",
    "0",
    "-1",
]


def mutant(seed):
    """A real spec with a few of its words or lines changed. Most changes keep it well formed."""
    rng = random.Random(seed)
    text = rng.choice(SEEDS)
    for _ in range(rng.choice([1, 1, 2, 4])):
        kind = rng.choice(["word", "word", "word", "piece", "line"])
        pieces = text.splitlines(keepends=True) if kind == "line" else PIECE.findall(text)
        places = [i for i, piece in enumerate(pieces) if kind != "word" or piece[0].isalnum()]
        at, other = rng.choice(places), pieces[rng.choice(places)]
        other = rng.choice(EXTRAS) if kind != "line" and rng.random() < 0.3 else other
        pieces[at] = other if kind == "word" else rng.choice(["", other, other + pieces[at]])
        text = "".join(pieces)
    return text


def test_mutants_of_real_specs():
    compiled = sum(survives(mutant(seed)) for seed in range(150))
    assert 15 < compiled < 135


@pytest.mark.slow
@given(st.integers(min_value=150))
def test_more_mutants(seed):
    survives(mutant(seed))


@given(st.text() | st.lists(st.sampled_from([*EXTRAS, " ", "x", "if", "optimizer", "update"])).map("".join))
def test_any_text(text):
    survives(text)
    survives(spec(text))


def test_the_front_end_imports_neither_torch_nor_numpy():
    code = "import sys, optdsl.frontend; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

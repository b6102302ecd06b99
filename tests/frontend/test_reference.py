"""docs/language.md is true."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest

from optdsl.check.vocabulary import BUILTINS
from optdsl.common.settings import SETTINGS
from optdsl.diagnostics import SpecError, limits
from optdsl.frontend import analyse, find_on_disk, source_from_text
from optdsl.ir.verify import verify
from optdsl.loading import class_of
from tests.frontend.support import checked, failure, run, spec
from tests.support.catalogue import ROOT, Spec
from tests.support.device import BACKENDS, TORCH_BACKENDS
from tests.support.oracle import Oracle, make_params

PAGE = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```opt\n(.*?)```", PAGE, re.DOTALL)


def table_under(heading):
    """The cells of each row of the table whose first column has this heading."""
    _, _, *rows = PAGE[PAGE.index(f"| {heading} |") :].split("\n\n")[0].splitlines()
    return [row.strip("| ").split(" | ") for row in rows]


def quoted(cell):
    return re.findall(r"`(.*?)`", cell)


def find(module, importer):
    texts = [text for text in EXAMPLES if text.startswith(f"# {module}.opt")]
    return source_from_text(texts[0], f"{module}.opt") if texts else find_on_disk(module, importer)


@pytest.mark.parametrize("text", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_checks_and_descends(text):
    analysis = analyse(source_from_text(text, "example.opt"), find)
    assert not analysis.warnings
    if analysis.program:
        verify(analysis.program)
        for shape in [each for each in [(), (3,), (2, 3)] if analysis.program.variant_for(len(each))]:
            param, _ = run(analysis.program, np.ones(shape), [1, 2])
            assert ((param > 0.9) & (param < 1)).all()


@pytest.mark.quick(backend=[*TORCH_BACKENDS, "triton"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("page", ["README.md", "docs/language.md", "docs/tutorial.md"])
def test_every_example_is_stepped(page, backend):
    texts = re.findall(r"```opt\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    programs = []
    for text in texts:
        with contextlib.suppress(SpecError):  # The tutorial shows a mistake.
            programs += filter(None, [analyse(source_from_text(text, "example.opt"), find).program])
    assert programs
    for program in programs:
        example = Spec("example", program)
        example.__dict__["cls"] = class_of(program)
        Oracle(example, example.cls(make_params(example.shapes([(5,), (3, 4)])), backend=backend)).follow(2)


def test_the_shapes_of_state():
    for values, shape in table_under("First value"):
        for value in quoted(values):
            declarations = f"option lr: float = 1\noption rank: int = 5\nrequire param.ndim == 3\nstate s = {value}"
            _, state = run(checked(spec("pass", declarations)), np.ones((2, 3, 4)), [0])
            assert state["s"].shape == tuple(
                {"b": 2, "m": 3, "n": 4, "1": 1, "rank": 5}[axis] for axis in re.findall(r"\w+", shape)
            )


def test_the_levels():
    for level, _, examples in table_under("Level"):
        for example in quoted(examples):
            program = checked(spec(f"x = {example}", "option beta: float = 1\nrequire param.ndim == 3"))
            assert str(program.variants[0].body[-1].var.level) == level


def test_the_error():
    text = "optimizer Mine:\n    option beta1: float = 0.9\n    state exp_avg = zeros(param)\n    update:\n"
    assert f"```\n{failure(text + '        exp_avg = lerp(exp_avq, grad, 1 - beta1)')}\n```" in PAGE


def test_the_limits():
    values = [value for name, value in vars(limits).items() if name.isupper()]
    assert [most for _, most in table_under("What")] == [f"{value:,}" for value in values]


def test_every_name_is_described():
    assert [name for name in BUILTINS if not re.search(rf"(`|= ){name}\(", PAGE)] == []
    assert [name for name in SETTINGS if f"`{name}`" not in PAGE] == []

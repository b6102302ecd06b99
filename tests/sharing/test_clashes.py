"""A clash between a wrapper and its rule is shown in files that exist, on the lines that they have."""

from pathlib import Path

import pytest

import optdsl
from optdsl.frontend import analyse, read_source
from optdsl.loading.wrappers import program_of
from optdsl.optim import SGD

RULE = """\
from helper import average
optimizer Rule:
    option lr: float = 0.1
    report rate = lr
    require param.ndim < 2
    update:
        param -= lr * average(grad)
    method eval:
        param *= 2
"""
HELPER = "def average(x):\n    state mean = zeros(x)\n    mean += x\n    return mean\n"
TAKES_THE_STEP = "    update:\n        keep, move = Inner()\n        param *= keep\n        param -= move\n"
# What the wrapper declares, and the text that is marked in its file and in the rule's.
CLASHES = {
    "option": ("option lr: float = 1", ["lr", "lr"]),
    "state": ("state mean = param", ["mean", "average(grad)"]),
    "report": ("report rate = 1", ["rate", "rate"]),
    "method": ("method eval: param *= 3", ["keep, move = Inner()", "method eval:"]),
    "rank": ("require param.ndim >= 2", ["Outer"]),
}


def marked(error):
    """The text under each mark, as the file on disk has it."""
    spans = [span for each in error.diagnostics for span in (each.span, each.note and each.note[0]) if span]
    return [Path(x.source.path).read_text().split("\n")[x.line - 1][x.column - 1 : x.end_column - 1] for x in spans]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rule.opt").write_text(RULE)
    (tmp_path / "helper.opt").write_text(HELPER)
    return tmp_path


def wrapper(folder, declaration="", name="Outer"):
    (path := folder / "outer.opt").write_text(f"optimizer {name}[Inner]:\n    {declaration}\n{TAKES_THE_STEP}")
    return optdsl.load(path)


@pytest.mark.filterwarnings("ignore:.*never used")
@pytest.mark.parametrize("clash", CLASHES)
def test_a_clash_is_shown_in_both_files(clash, folder):
    declaration, marks = CLASHES[clash]
    outer = wrapper(folder, declaration)
    with pytest.raises(optdsl.SpecError) as in_python:
        outer[optdsl.load(folder / "rule.opt")]
    assert marked(in_python.value) == marks
    (path := folder / "both.opt").write_text(
        "from outer import Outer\nfrom rule import Rule\noptimizer Both(Outer[Rule]):\n    pass\n"
    )
    with pytest.raises(optdsl.SpecError) as in_a_spec:
        analyse(read_source(path))
    assert marked(in_a_spec.value) == (["Both"] if clash == "rank" else marks)


def test_a_wrapper_that_is_applied_twice_is_shown_in_its_own_file(folder):
    outer = wrapper(folder)
    with pytest.raises(optdsl.SpecError, match=r"outer\.opt:1:11: error: 'Outer' already wraps") as caught:
        outer[outer[SGD]]
    assert marked(caught.value) == ["Outer"]


def test_a_file_keeps_its_name_beside_another_of_that_name(folder):
    (other := folder / "other").mkdir()
    (other / "helper.opt").write_text("def half(x):\n    return x / 2\n")
    (other / "halved.opt").write_text(
        "from helper import half\noptimizer Halved[Inner]:\n    update:\n        grad = half(grad)\n        Inner()\n"
    )
    (folder / "helper.opt").write_text(HELPER.replace("    mean +=", "    method reset: param *= 0\n    mean +="))
    inner = optdsl.load(other / "halved.opt")[optdsl.load(folder / "rule.opt")]
    with pytest.raises(optdsl.SpecError) as caught:
        wrapper(folder, "method reset: param *= 3")[inner]
    assert marked(caught.value) == ["keep, move = Inner()", "method reset: param *= 0"]


def test_a_wrapper_may_have_the_name_of_its_rule(folder):
    assert [each.name for each in program_of(wrapper(folder, name="SGD")[SGD]).layers] == ["SGD", "SGD"]

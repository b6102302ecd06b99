"""A clash between a wrapper and its rule is shown in files that exist, on the lines that they have."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import optdsl
from optdsl.cli import main
from optdsl.frontend import analyse, read_source
from optdsl.loading.wrappers import program_of
from optdsl.optim import SGD
from tests.support.catalogue import ROOT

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


@pytest.mark.filterwarnings("ignore:.*never used")
def test_a_built_rule_is_shown_in_the_file_that_it_was_built_from(folder, monkeypatch):
    path = (folder / "rule.opt").rename(folder / "built_rule.opt")
    main(["build", str(path), "-o", str(folder / "out")])
    monkeypatch.syspath_prepend(folder / "out")
    built, outer = importlib.import_module("built_rule").Rule, wrapper(folder, "option lr: float = 1")

    def places(inner):
        with pytest.raises(optdsl.SpecError) as caught:
            outer[inner]
        [clash] = caught.value.diagnostics
        return {(each.source.path, each.line) for each in (clash.span, clash.note[0])}

    assert places(built) == {(str(folder / "outer.opt"), 2), (str(path), 3)}
    assert str(ROOT / "specs" / "sgd.opt") in dict(places(SGD))
    path.write_text("")
    assert ("built_rule.opt", 3) in places(built)


@pytest.mark.slow
def test_a_wrapped_class_knows_its_files_in_another_process(folder):
    cls = optdsl.wrappers.EMA[wrapper(folder)[SGD]]
    script = """
import pickle, sys, optdsl
program = optdsl.program_of(pickle.load(sys.stdin.buffer))
print(*(each.span.source.path for x in program.variants for own in x.bindings.values() for each in own), sep="\\n")
"""
    paths = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(cls)).decode().splitlines()
    assert {Path(each).name for each in paths if Path(each).is_file()} >= {"ema.opt", "outer.opt", "sgd.opt"}
    assert {each for each in paths if not Path(each).is_file()} <= {"EMA[OuterSGD].opt"}

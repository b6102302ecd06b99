"""Which cases run without `--slow`: how the mark `quick` chooses them, and those that CI must never lose."""

import os
import subprocess
import sys

from tests.support.catalogue import ROOT, SPECS

MARKED = """
import pytest

pytestmark = [pytest.mark.parametrize("size", [1, 2, 3]), pytest.mark.quick(size=[1])]

def test_inherits(size): ...

@pytest.mark.quick(size=[2])
@pytest.mark.quick(size=[3], colour=["red"])
@pytest.mark.parametrize("colour", ["red", "blue"])
def test_replaces(size, colour): ...
"""
MISMARKED = """
import pytest

@pytest.mark.quick({})
@pytest.mark.parametrize(("size", "colour"), [(1, "red"), (2, "blue")])
def test_it(size, colour): ...
"""
MISTAKES = {
    "size=[1, 7]": "fits no case with size=7",
    "size=[2], colour=['red']": "fits no case with size=2",
    "shape=[1]": "names `shape`, which is not a parameter",
    "colour='red'": "needs a list of values for `colour`",
    "size=[]": "needs a list of values for `size`",
    "'red'": "takes keywords",
}


def collect(*arguments):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "not slow", *map(str, arguments)]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def quick_cases(*arguments):
    result = collect(*arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return {line.partition("::")[2] for line in result.stdout.splitlines() if "::" in line}


def test_ci_holds_every_spec_to_the_interpreter():
    stems, native = [spec.stem for spec in SPECS], "test_the_native_kernels_in_the_dtypes_of_training"
    wanted = {f"{native}[torch.{dtype}-{stem}]" for dtype in ("float32", "bfloat16") for stem in stems}
    wanted |= {f"test_float64[busy-{backend}-{stem}]" for backend in ("single", "foreach", "triton") for stem in stems}
    assert wanted - quick_cases("tests/contract/test_meaning.py") == set()


def test_marks_add_up_and_replace_those_of_the_module(tmp_path):
    (tmp_path / "test_marked.py").write_text(MARKED)
    expected = {"test_inherits[1]", "test_replaces[red-2]", "test_replaces[blue-2]", "test_replaces[red-3]"}
    assert quick_cases("-p", "tests.support.marks", tmp_path) == expected


def test_a_mark_that_names_what_is_not_there_fails_the_collection(tmp_path):
    for number, mark in enumerate(MISTAKES):
        (tmp_path / f"test_{number}.py").write_text(MISMARKED.format(mark))
    printed = collect("-p", "tests.support.marks", tmp_path).stdout
    assert f"{len(MISTAKES)} errors during collection" in printed
    assert [message for message in MISTAKES.values() if f"test_it: the mark `quick` {message}" not in printed] == []

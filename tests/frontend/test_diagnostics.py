"""Every file in bad/ gives the messages that are kept beside it."""

import pickle
from pathlib import Path

import pytest

from optdsl.common import resources
from optdsl.diagnostics import SpecError
from optdsl.frontend import analyse, read_source
from tests.frontend.support import failure, spec

BAD = Path(__file__).parent / "bad"


@pytest.mark.parametrize("path", sorted(BAD.glob("*.opt")), ids=lambda path: path.stem)
def test_messages(path, golden, monkeypatch):
    monkeypatch.chdir(BAD)
    try:
        diagnostics = analyse(read_source(path.name)).warnings
    except SpecError as error:
        diagnostics = error.diagnostics
    assert diagnostics
    text = "".join(f"{diagnostic}\n" for diagnostic in diagnostics)
    bundled = resources.folder("specs")
    for file in bundled.glob("*.opt"):
        text = text.replace(str(file), f"specs/{file.name}")
    golden(path.with_suffix(".txt"), text)


def test_carets_line_up_after_tabs_and_wide_letters():
    error = failure("optimizer A:\n\tupdate:\n\t\t速さ = m̂\n")
    assert str(error).splitlines() == [
        "mine.opt:3:8: error: unknown name 'm̂'",
        "    3 |         速さ = m̂",
        "      |                ^ assign it first, or declare it as an 'option' or a 'state'",
    ]


def test_a_long_line_is_cut_around_the_fault():
    error = failure(spec("param = " + "grad + " * 40 + "oops" + " * 1.000000000" * 15))
    _, line, carets = str(error).splitlines()
    assert len(line) < 200
    assert line[carets.index("^") :].startswith("oops")


def test_colour_adds_only_escapes():
    error = failure(spec("param = oops"))
    coloured = error.render(colour=True)
    assert coloured != str(error)
    for code in ("1", "1;31", "0"):
        coloured = coloured.replace(f"\x1b[{code}m", "")
    assert coloured == str(error)


def test_a_spec_cannot_restyle_the_terminal():
    assert "\x1b" not in str(failure(spec("param = oops  # \x1b[2J")))


def test_an_error_survives_pickling():
    error = failure(spec("param = oops"))
    assert str(pickle.loads(pickle.dumps(error))) == str(error)

"""The one style, and what `optdsl fmt` does to files."""

import io
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from optdsl.backends.render import render
from optdsl.cli import main
from optdsl.diagnostics import SpecError, limits
from optdsl.diagnostics.source import Source
from optdsl.syntax import formatter
from tests.support.catalogue import ROOT

MESSY = "optimizer β:\n\tupdate:\n\t\tparam-=rate*grad#Not declared."
TIDY = "optimizer β:\n    update:\n        param -= rate * grad            # Not declared.\n"
A, B, C = "a" * 50, "b" * 50, "c" * 50

STYLE = {
    "nothing": ("\n\n", ""),
    "spaces": ("x=- a**-b [ 0 ] .T+f( y ,axis = - 1, )", "x = -a ** -b[0].T + f(y, axis=-1)\n"),
    "keywords": ("view(-1 , )\nrequire(not(a))in(1,2,)", "view (-1,)\nrequire (not (a)) in (1, 2)\n"),
    "a point": ("x = 1 .T", "x = 1 .T\n"),
    "types": ("option b:(p:float|None,)|'a'=(1,)", 'option b: (p: float | None) | "a" = (1,)\n'),
    "quotes": (r"""x = f('it\'s', 'a "b"', r'\'')""", """x = f("it's", 'a "b"', r"\\'")\n"""),
    "idle brackets": ("if ((a)):\n  a, b = (b, a)\n  t = ((1, 2))", "if a:\n    a, b = b, a\n    t = (1, 2)\n"),
    "imports": ("from a import (\n b as c,\n d,\n)\nfrom a import e,", "from a import b as c, d\nfrom a import e\n"),
    "last commas": ("a, b, = 1, 2,\na, = f(),", "a, b = 1, 2\na, = f(),\n"),
    "one line": ("if a: b = 1\n\nelse: b = 2", "if a:\n    b = 1\nelse:\n    b = 2\n"),
    "a comment of two statements": ("if a:b=1 #c", f"{'if a: b = 1':40}# c\n"),
    "a comment that goes on": ("x=1 #a\n    #b\n#c\ny=2", f"{'x = 1':40}# a\n{'':40}# b\n# c\ny = 2\n"),
    "loose comments": (
        "def f():\n\n  # a\n\n\n  return 1\n  # b\n\n# c\n\ndef g(): pass\n# d",
        "def f():\n    # a\n\n    return 1\n    # b\n\n\n# c\n\n\ndef g():\n    pass\n\n\n# d\n",
    ),
    "sections": (
        "from a import b\noptimizer A:\n 'Doc.'\n accept lazy\n idle: pass",
        'from a import b\n\n\noptimizer A:\n    """Doc."""\n\n    accept lazy\n\n    idle:\n        pass\n',
    ),
    "a docstring": ("if a:\n\t'''\n\tb \n\n\tc\n\t  d'''", 'if a:\n    """b\n\n    c\n      d\n    """\n'),
    "a hanging docstring": ('if a:\n """\n b\n   c"""', 'if a:\n    """\n    b\n      c\n    """\n'),
    "a docstring's last quote": ("'say \"a\"'", '"""say "a" """\n'),
    "a call": (f"x = f({A}, {B}, {'c' * 12})", f"x = f(\n    {A}, {B}, {'c' * 12}\n)\n"),
    "a longer call": (f"x = f({A}, {B}, {C})", f"x = f(\n    {A},\n    {B},\n    {C},\n)\n"),
    "a sum": (f"x = {A} * \\\n {B} + {C}", f"x = (\n    {A} * {B}\n    + {C}\n)\n"),
    "cases": (f"x = {A} if p else {B} if q else {C}", f"x = (\n    {A} if p\n    else {B} if q\n    else {C}\n)\n"),
    "words": (
        f'default x = 0 for "{A}", "{B}", "c"',
        f'default x = 0 for "{A}", \\\n    "{B}", "c"\n',
    ),
    "a message": (f'require x > 0, "{A} {B}123456789"', f'require x > 0, \\\n    "{A} {B}123456789"\n'),
    "comments in a table": (
        "t = ((1, 2), #a\n#b\n(3, 4))",
        f"t = (\n{'    (1, 2),':40}# a\n    # b\n    (3, 4),\n)\n",
    ),
    "a comment after an operator": ("x = (a + #c\nb)", f"x = (\n{'    a':40}# c\n    + b\n)\n"),
    "a combining mark": ("m\u0302=1#a\n    #b", f"{'m' + chr(0x302) + ' = 1':41}# a\n{'':41}# b\n"),
}


def formatted(text):
    return formatter.format_source(Source("mine.opt", text))


@pytest.mark.parametrize("case", STYLE)
def test_the_style(case):
    messy, tidy = STYLE[case]
    assert formatted(messy) == tidy == formatted(tidy)


def test_the_starter_spec_and_the_pages_are_in_the_style():
    specs = [render("new/spec.opt", name="Mine")]
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        specs += re.findall(r"^```opt\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert len(specs) > 20
    for text in specs:
        assert formatted(text) == text


@pytest.mark.parametrize("wrong", ["x = 1 # a\n", "x = 1.0 # a\n# b", "x = (", "x = 1\n# a\n# b"])
def test_a_result_that_means_something_else_is_refused(wrong, monkeypatch):
    monkeypatch.setattr(formatter, "_text", lambda entries: wrong)
    with pytest.raises(SpecError, match="would change this spec's meaning"):
        formatted("x=1 # a\n# b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"x = {'(' * 1000}1{')' * 1000}", "brackets are nested more than 64 deep"),
        (f"x = 1{' + 1' * 1000}", "nested more than 64 deep"),
        ("x=1#\n" + "   #\n" * (limits.FILE_BYTES // 40), "would be larger than 100,000 bytes"),
    ],
    ids=["brackets", "operators", "size"],
)
def test_a_limit_is_named(text, message):
    with pytest.raises(SpecError, match=message):
        formatted(text)


@pytest.fixture
def fmt(tmp_path, monkeypatch, capsysbinary):
    """Runs the command in a folder that holds messy.opt, and gives its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)
    Path("messy.opt").write_bytes(MESSY.encode())

    def run(*arguments, given=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given.encode())))
        status = main(["fmt", *arguments])
        return status, *(each.decode() for each in capsysbinary.readouterr())

    return run


def test_a_syntax_error_stops_only_its_own_file(fmt):
    Path("broken.opt").write_text("x=(1\n")
    status, out, err = fmt("broken.opt", "missing.opt", "messy.opt")
    assert (status, out) == (1, "formatted messy.opt\n3 specs: 1 formatted, 2 with errors\n")
    assert "broken.opt:1:" in err and "missing.opt: error: can't read" in err
    assert Path("broken.opt").read_text() == "x=(1\n"
    assert Path("messy.opt").read_bytes() == TIDY.encode()


def test_check_shows_a_diff_and_writes_nothing(fmt):
    status, out, _ = fmt("--check", ".")
    assert status == 1 and out.startswith("would format messy.opt\n") and "\n-\tupdate:\n" in out
    assert Path("messy.opt").read_bytes() == MESSY.encode()
    fmt(".")
    assert fmt("--check", ".") == (0, "1 spec: 1 unchanged\n", "")


def test_standard_input(fmt):
    assert fmt("-", given=MESSY) == (0, TIDY, "")
    assert fmt("--check", "-", given=TIDY) == (0, "", "")
    assert fmt("--check", "-", given=MESSY)[0] == 1
    status, out, err = fmt("-", given="x = (")
    assert (status, out) == (1, "") and err.startswith("<stdin>:1:")
    assert fmt("-", "messy.opt")[0] == 2


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_file_keeps_its_encoding_and_line_ends(fmt, encoding, newline):
    Path("messy.opt").write_bytes(f"\ufeff{MESSY}".replace("\n", newline).encode(encoding))
    fmt("messy.opt")
    assert Path("messy.opt").read_bytes() == f"\ufeff{TIDY}".replace("\n", newline).encode(encoding)


def test_a_link_a_mode_and_an_unchanged_time_are_kept(fmt):
    target, link = Path("messy.opt"), Path("link.opt")
    target.chmod(0o750)
    link.symlink_to(target)
    assert fmt("link.opt")[1] == "formatted link.opt\n1 spec: 1 formatted\n"
    assert link.is_symlink() and target.read_bytes() == TIDY.encode() and target.stat().st_mode & 0o777 == 0o750
    os.utime(target, (1, 1))
    assert fmt(".")[1] == "1 spec: 1 unchanged\n"
    assert target.stat().st_mtime == 1


def test_a_failed_write_leaves_the_file_whole(fmt, monkeypatch):
    def fail(handle):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    status, _, err = fmt("messy.opt")
    assert status == 1 and "messy.opt: error: can't write this file: No space left" in err
    assert os.listdir() == ["messy.opt"] and Path("messy.opt").read_bytes() == MESSY.encode()


def test_generated_copies_and_installed_specs_are_left_alone(fmt):
    Path("mine.opt").write_text("optimizer Mine:\n update: param-=grad\n")
    assert main(["build", "mine.opt"]) == 0
    for folder in (".hidden", "env/lib"):
        Path(folder).mkdir(parents=True)
        shutil.copy("messy.opt", folder)
    Path("env/pyvenv.cfg").touch()
    before = {path: path.read_bytes() for path in Path().rglob("*.opt")}
    assert len(before) == 5 and fmt(".")[0] == 0
    assert {str(path) for path, old in before.items() if path.read_bytes() != old} == {"messy.opt", "mine.opt"}


def test_a_comment_that_opens_with_a_mark_keeps_it():
    text = "#!/usr/bin/env optdsl\n\n#: About the file.\n"
    assert formatter.format_source(Source("marks.opt", text)) == text

"""The pages are true: their code runs, and their commands print what they show."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from optdsl.cli import main
from optdsl.tools.workloads import WORKLOADS
from tests.support.catalogue import ROOT

FILES = {
    path.stem: path for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md")))
}
PAGES = {name: path.read_text(encoding="utf-8") for name, path in FILES.items()}
# A `py` block is a fragment. tests/frontend/test_reference.py runs the language reference.
WITH_EXAMPLES = (
    "README",
    "tutorial",
    "cli",
    "architecture",
    "optimizers",
    "frameworks",
    "clipping-and-averaging",
    "memory",
)


def printed_by(command, capsys):
    """Standard error, and then standard output."""
    program, *arguments = shlex.split(command)
    if program != "optdsl":
        command = re.sub("^python", shlex.quote(sys.executable), command)
        return subprocess.check_output(command, shell=True, text=True)
    capsys.readouterr()
    status = main(arguments)
    out, err = capsys.readouterr()
    assert status == bool(re.search("error:|FAILED", err + out)), err + out
    return err + out


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("NO_COLOR", "1")
    blocks = re.findall(r"^```(opt|python|console)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    assert blocks
    names = {}
    for kind, text in blocks:
        if file := re.match(r"# (\w+\.(?:opt|py))\n", text):
            Path(file[1]).write_text(text, encoding="utf-8")
        elif kind == "python":
            exec(text, names)
        else:
            assert text.startswith("$ ")
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                printed = printed_by(command, capsys)
                pattern = ".*".join(map(re.escape, shown.split("...")))
                assert re.fullmatch(pattern, printed, re.DOTALL), f"$ {command}\n{printed}"


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_are_named_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    links = [FILES[page].parent / link for link in re.findall(r"\]\(([^#)]+)", prose)]
    paths = [ROOT / path for path in re.findall(r"`((?:optdsl|templates|tests|benchmarks)/[\w/.]*)`", PAGES[page])]
    assert [path for path in (*links, *paths) if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_sections_that_are_linked_exist(page):
    for target, anchor in re.findall(r"\]\(([^#)]*)#([^)]+)\)", PAGES[page]):
        headings = re.findall(r"^#+ (.*)", PAGES[Path(target).stem or page], re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_command_and_option_is_described(capsys):
    def help_of(*command):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        return capsys.readouterr().out

    commands = re.findall(r"^    (\w+) ", help_of(), re.MULTILINE)
    assert commands == re.findall(r"^## ([a-z]+)$", PAGES["cli"], re.MULTILINE)
    options = {option for command in commands for option in re.findall(r"--\w+", help_of(command))}
    assert options | {"--version"} == set(re.findall(r"--\w+", PAGES["cli"]))
    assert [name for name in WORKLOADS if f"| `{name}`" not in PAGES["cli"]] == []

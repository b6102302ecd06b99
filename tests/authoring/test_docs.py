"""The pages are true: their code runs, and their commands print what they show."""

import re
import shlex
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import optdsl
from optdsl.cli import main
from optdsl.tools.workloads import WORKLOADS
from tests.authoring.fragments import faults_in_command, faults_in_python
from tests.support.catalogue import ROOT

FILES = {
    path.stem: path for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md")))
}
PAGES = {name: path.read_text(encoding="utf-8") for name, path in FILES.items()}
BLOCKS = {name: re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE) for name, page in PAGES.items()}
# A `py` block is a fragment, which is checked and not run. tests/frontend/test_reference.py runs language.md.
RUNNABLE = ("opt", "python", "console")
WITH_EXAMPLES = [name for name in PAGES if name != "language" and any(kind in RUNNABLE for kind, _ in BLOCKS[name])]


def small_model():
    block = nn.Sequential(OrderedDict(wqkv=nn.Linear(8, 24), router=nn.Linear(24, 8)))
    return nn.Sequential(OrderedDict(embed=nn.Embedding(10, 8), blocks=nn.Sequential(block), head=nn.Linear(8, 10)))


@pytest.fixture
def names(page, tmp_path, monkeypatch):
    """What a page leaves to the reader's program."""
    monkeypatch.chdir(tmp_path)
    if page == "distributed":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = small_model()
        states = state_dict.get_state_dict(model, optdsl.optim.Adafactor(model.parameters()))
        dcp.save(dict(zip(("model", "optimizer"), states, strict=True)), checkpoint_id="saved")
        given = {"model": small_model(), "mesh": init_device_mesh("cpu", (1,)), "folder": "saved"}
        yield {**vars(state_dict), "torch": torch, "optdsl": optdsl, "dcp": dcp, "fully_shard": fully_shard, **given}
        dist.destroy_process_group()
    else:
        yield {"torch": torch, "optdsl": optdsl, "model": small_model()} if page == "matrix-optimizers" else {}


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
def test_the_examples_run(page, names, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("NO_COLOR", "1")
    for kind, text in (each for each in BLOCKS[page] if each[0] in RUNNABLE):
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
def test_the_code_that_is_not_run_names_what_exists(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    inline, own_methods = re.findall(r"`([^`]+)`", prose), re.findall(r"\bmethod (\w+):", PAGES[page])
    faults = [fault for text in inline for fault in faults_in_python(text, own_methods, may_be_prose=True)]
    commands = [text for text in inline if re.match(r"(optdsl|make|python -m) [a-z]", text)]
    for kind, text in BLOCKS[page]:
        faults += faults_in_python(text, own_methods) if kind == "py" else []
        commands += text.splitlines() if kind == "sh" else []
    assert faults + [fault for command in commands for fault in faults_in_command(command)] == []


@pytest.mark.parametrize(
    "text",
    [
        "optimizer.explain()",
        "AdamW(model.parameters()).explain()",
        "optdsl.optim.AdamV(params)",
        "optim.AdamW(params, state_type='int8')",
        "optdsl.muon_groups(model, adam={})",
        "torch.optim.lr_scheduler.OneCycle(optimizer)",
        "optimizer.step(",
    ],
)
def test_a_fault_in_a_fragment_is_found(text):
    assert faults_in_python(text)


@pytest.mark.parametrize(
    "line", ["optdsl bild x.opt", "optdsl build x.opt --kernel-set", "make tests", "python -m examples.t5"]
)
def test_a_fault_in_a_command_is_found(line):
    assert faults_in_command(line)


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

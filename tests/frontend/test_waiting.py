"""Specs are compiled once for all processes, and a terminal is told what is being compiled."""

import io
import os
import pty
import subprocess
import sys
import threading

import pytest
import torch

import optdsl
from optdsl.common import waiting
from optdsl.loading import cache, classes

FIRST_STEPS = """
import sys, torch
from optdsl import optim, wrappers
param = torch.ones(2)
param.grad = torch.ones(2)
optimizer = wrappers.EMA[optim.SGD]([param], lr=0.25, ema_decay=0.5)
optimizer.step()
optimizer.eval()
print(param[0].item(), sorted({"lark", "jinja2", "optdsl.check", "optdsl.ir"} & set(sys.modules)))
"""
RULE = "from rate import rate\n\noptimizer Mine:\n    update:\n        param -= rate(grad)\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTDSL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(waiting, "_said", {})
    for name in ("LOCAL_RANK", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "mine.opt").write_text(RULE)
    (tmp_path / "rate.opt").write_text("def rate(x):\n    return 0.25 * x\n")
    return tmp_path


@pytest.fixture
def checked(monkeypatch):
    """The paths of the specs that the compiler has been given."""
    paths, analyse = [], cache.analyse
    monkeypatch.setattr(cache, "analyse", lambda main, find: (paths.append(main.path), analyse(main, find))[1])
    return paths


def step_of(path):
    param = torch.zeros(1)
    param.grad = torch.ones(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(classes, "_classes", {})  # As in a new process.
        optdsl.load(path)([param], backend="single").step()
    return -param.item()


def on_a_terminal(script):
    """What a new process prints, and the lines that its terminal gets."""
    ours, theirs = pty.openpty()
    result = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=theirs, text=True)
    os.write(theirs, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    return result.stdout.strip(), shown.decode().splitlines()[:-1]


def test_the_first_run_says_what_it_compiles_and_the_next_needs_no_compiler():
    printed, said = on_a_terminal(FIRST_STEPS)
    assert printed.startswith("0.875 [")
    assert said == [
        f"optdsl: compiling {what} EMASGD (cached for later runs)" for what in ("the spec of", "C kernels for")
    ]
    assert on_a_terminal(FIRST_STEPS) == ("0.875 []", [])


def test_an_edited_import_is_compiled_again(folder, checked):
    assert [step_of(folder / "mine.opt"), step_of(folder / "mine.opt"), len(checked)] == [0.25, 0.25, 1]
    (folder / "rate.opt").write_text("def rate(x):\n    return 0.75 * x\n")
    assert step_of(folder / "mine.opt") == 0.75
    (folder / "rate.opt").unlink()
    with pytest.raises(optdsl.SpecError, match=r"there is no rate\.opt"):
        optdsl.load(folder / "mine.opt")


def test_a_new_file_that_hides_a_bundled_one_is_noticed(folder):
    (folder / "mine.opt").write_text("from sgd import SGD\n\noptimizer Mine(SGD):\n    pin lr = 0.5\n")
    assert step_of(folder / "mine.opt") == 0.5
    (folder / "sgd.opt").write_text(
        "optimizer SGD:\n    option lr: float = 1\n    update:\n        param -= 4 * lr * grad\n"
    )
    assert step_of(folder / "mine.opt") == 2


def test_another_compiler_does_not_use_an_entry_and_a_changing_one_stores_none(folder, checked, monkeypatch):
    optdsl.load(folder / "mine.opt")
    monkeypatch.setattr(cache, "_COMPILER", "the one that was here when the process began")
    optdsl.load(folder / "mine.opt")
    assert len(checked) == 2
    assert len(list(folder.glob("cache/spec-*"))) == 1


def test_a_compiler_that_changed_after_optdsl_was_imported_stores_no_entry(folder, monkeypatch):
    """Its digest is that of the new files, but the modules that were imported earlier are the old ones."""
    monkeypatch.setattr(cache, "IMPORTED_AT", os.stat(cache.__file__).st_ctime - 1)
    assert step_of(folder / "mine.opt") == 0.25
    assert not list(folder.glob("cache/spec-*"))


@pytest.mark.parametrize(
    "changed", ["package/passes/split.py", "templates/package/rule.py.j2", "grammars/optdsl.lark", "linked/a.py"]
)
def test_each_file_of_the_compiler_counts(folder, monkeypatch, changed):
    monkeypatch.setattr(cache, "__file__", str(folder / "package/loading/cache.py"))
    monkeypatch.setattr(cache.resources, "folder", folder.joinpath)
    (folder / changed).parent.mkdir(parents=True)
    (folder / "package").mkdir(exist_ok=True)
    (folder / "package/check").symlink_to(folder / "linked")  # Some installers link whole folders.
    (folder / changed).write_text("one")
    before = cache._compiler_digest()
    (folder / changed).write_text("two")
    assert cache._compiler_digest() != before


@pytest.mark.parametrize("damage", [lambda _: b"", lambda x: x[:-20], lambda x: x[:900] + bytes(9) + x[909:]])
def test_a_damaged_entry_is_made_again(folder, checked, damage):
    optdsl.load(folder / "mine.opt")
    (entry,) = folder.glob("cache/spec-*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [step_of(folder / "mine.opt"), step_of(folder / "mine.opt"), len(checked)] == [0.25, 0.25, 2]


def test_a_spec_loads_without_a_cache(folder, monkeypatch):
    monkeypatch.setenv("OPTDSL_CACHE_DIR", str(folder / "mine.opt" / "not a folder"))
    assert step_of(folder / "mine.opt") == 0.25


def test_warnings_come_from_the_cache_too(checked):
    for _ in range(2):
        with pytest.warns(UserWarning, match="idle_option"):
            optdsl.loads("optimizer Mine:\n    option idle_option: float = 1\n    update:\n        param -= grad\n")
    assert len(checked) == 1


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_text = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.has_text.set()


@pytest.mark.parametrize(("stream", "rank", "lines"), [(Terminal, "0", 1), (Terminal, "1", 0), (io.StringIO, "0", 0)])
def test_only_the_first_rank_speaks_and_only_to_a_terminal(monkeypatch, stream, rank, lines):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setenv("LOCAL_RANK", rank)
    waiting.announce("[bold]kernels")
    waiting.announce("[bold]kernels")
    assert sys.stderr.getvalue() == lines * "optdsl: compiling [bold]kernels (cached for later runs)\n"


def test_triton_is_announced_while_it_is_slow(monkeypatch):
    from optdsl.runtime.backends.triton.launch import Launch

    cls = optdsl.loads("optimizer Slow:\n    update:\n        param -= grad\n")
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(waiting, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(Launch, "load", lambda self, load=Launch.load: sys.stderr.has_text.wait(60) and load(self))
    param = torch.zeros(3)
    param.grad = torch.ones(3)
    cls([param], backend="triton").step()
    assert sys.stderr.getvalue() == "optdsl: compiling Triton kernels for Slow (cached for later runs)\n"

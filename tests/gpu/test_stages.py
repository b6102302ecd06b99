"""`make gpu-check` keeps its report and ends its processes, whatever happens. The stages here need no GPU."""

import dataclasses
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.gpu_check import report
from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.runner import run
from benchmarks.gpu_check.stages import Stage, stages
from tests.support.catalogue import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton, and so the check, needs Linux")

PRELUDE = "import os, subprocess, sys, time; from benchmarks.gpu_check.results import tell\n"
PASSES = "tell('a', 'passed')"
# Starts a process that leaves both its parent and its session, and writes the numbers of that one and of itself.
SPAWNS = """
script = 'sleep 600 & echo $! >> pids'
subprocess.run(['sh', '-c', script], start_new_session=True)
print(os.getpid(), file=open('pids', 'a'), flush=True)
"""
HANGS = f"""{SPAWNS}
tell('a', 'passed'), tell('b', 'failed', 'the first line\\nthe cause'), tell('d', 'waiting'), tell('c', 'running')
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    """Where the report goes. The stages run in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])))
    return tmp_path / "new folder" / "report.md"


def stage(name, code, **more):
    return Stage(name, f"All about {name}", (sys.executable, "-c", PRELUDE + code), **more)


def statuses(path):
    """As the table at the top gives them."""
    rows = [line.strip("| ").split(" | ") for line in path.read_text().splitlines() if line.startswith("| ")]
    return {name: status for name, _, status in rows[1:]}


def survivors():
    with open("pids") as file:
        pids = list(map(int, file))
    assert len(pids) == 2
    return list(filter(psutil.pid_exists, pids))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        (PASSES, "passed (1 passed)"),
        ("tell('a', 'timed', '3 ms'), tell('b', 'skipped', 'needs x')", "passed (1 timed, 1 skipped)"),
        ("tell('a', 'skipped', 'needs x')", "skipped (1 skipped)"),
        ("pass", "skipped (no results)"),
        (f"{PASSES}, tell('b', 'failed')", "failed (1 passed, 1 failed)"),
        (f"{PASSES}, 1 / 0", "failed, and exited with 1 (1 passed)"),
        ("tell('a', 'running'), os.kill(os.getpid(), 9)", "did not finish, and exited with 137 (1 unfinished)"),
    ],
)
def test_only_a_stage_that_checked_something_and_found_no_fault_passes(code, status, path):
    assert run([stage("one", code)], ["one"], path, "a card") == status.startswith("passed")
    assert statuses(path) == {"one": status}


def test_a_later_run_keeps_the_results_of_the_other_stages(path):
    noisy = r"print('## two: passed\r## two: passed'), tell('a\n## two: passed', 'failed', 'x\n## two: passed')"
    known = [stage("one", noisy), stage("two", PASSES), stage("three", "tell('a', 'timed', '3 ms')")]
    assert not run(known, ["one"], path, "a card")
    first = report.read(path)["one"]
    assert run(known, ["three"], path, "another card")
    assert statuses(path) == {"one": "failed (1 failed)", "two": "not run", "three": "passed (1 timed)"}
    assert report.read(path)["one"] == first
    assert "on a card" in first.body
    assert "- `a`: 3 ms" in report.read(path)["three"].body
    assert list(path.parent.iterdir()) == [path]


def test_a_stage_that_lacks_a_package_is_skipped_by_its_name(path):
    known = [stage("one", PASSES, needs=("pytest", "not_installed")), stage("two", PASSES)]
    assert not run(known, ["one", "two"], path, "a card")
    assert statuses(path) == {"one": "skipped, because it needs not_installed", "two": "passed (1 passed)"}


def test_a_stage_that_ends_leaves_no_process(path):
    assert run([stage("one", SPAWNS + PASSES)], ["one"], path, "a card")
    assert survivors() == []


def test_a_stage_is_stopped_at_its_limit_and_the_next_one_runs(path, monkeypatch):
    def clock():
        """It stands still until the stage has told all that it will, so a slow machine changes nothing."""
        return 100.0 if path.exists() and "- `c`" in path.read_text() else 0.0

    monkeypatch.setattr("benchmarks.gpu_check.runner.monotonic", clock)
    assert not run([stage("one", HANGS, limit=100), stage("two", PASSES)], ["one", "two"], path, "a card")
    assert statuses(path) == {
        "one": "did not finish in 100 s (1 passed, 1 failed, 1 unfinished, 1 not started)",
        "two": "passed (1 passed)",
    }
    assert survivors() == []


def test_a_silent_stage_is_stopped_at_its_limit(path):
    assert not run([stage("one", "time.sleep(600)", limit=0.2)], ["one"], path, "a card")
    assert statuses(path) == {"one": "did not finish in 0.2 s (no results)"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_a_run_that_is_killed_keeps_its_report_and_leaves_no_process(number, path):
    known = [stage("one", PASSES), stage("two", HANGS), stage("three", PASSES)]
    report.update(path, known, {"three": report.Section("passed in an earlier run", "Long ago.")})
    code = f"""
import signal
from pathlib import Path
from benchmarks.gpu_check.runner import Stage, run
signal.signal(signal.SIGINT, signal.default_int_handler)
run({known!r}, ["one", "two", "three"], Path({str(path)!r}), "a card")
"""
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True) as runner:
        try:
            wait_until(lambda: "- `c`" in path.read_text())
        finally:
            os.killpg(runner.pid, number)
    assert statuses(path) == {
        "one": "passed (1 passed)",
        "two": "did not finish (1 passed, 1 failed, 1 unfinished, 1 not started)",
        "three": "not run",
    }
    assert "the cause" in report.read(path)["two"].body
    wait_until(lambda: not survivors())


SUITE = """
import os, pytest

def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_lacks(): pytest.importorskip("not_installed")
def test_crashes(): os._exit(1)

@pytest.fixture
def dirty():
    yield
    raise OSError("it can't clean up")

def test_cannot_clean_up(dirty): pass
"""


def test_pytest_tells_each_result(path, tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    real = stages()[0]
    words = [each for each in real.command if each not in ("--gpu", "--slow") and not each.startswith("tests/")]
    plugins = "-m", "", "--disable-plugin-autoload", "-p", "xdist.plugin"
    assert not run([dataclasses.replace(real, command=(*words, *plugins))], [real.name], path, "a card")
    status, body = report.read(path)[real.name]
    assert status == "failed (1 passed, 3 failed, 1 skipped)"
    assert [
        each for each in ("assert (1 + 1) == 3", "crashed", "can't clean up", "not_installed") if each not in body
    ] == []


def test_each_file_with_a_test_for_a_gpu_is_in_a_stage():
    chosen = [ROOT / word for each in stages() if "gpu and not slow" in each.command for word in each.command]
    files = [each for each in (ROOT / "tests").rglob("test_*.py") if each.name != "test_stages.py"]
    marked = [each for each in files if each.parent.name == "gpu" or "pytest.mark.gpu" in each.read_text()]
    assert [each for each in marked if each not in chosen and each.parent not in chosen] == []
    assert all(each.limit <= 8 * 60 - 30 for each in stages())


@pytest.mark.slow
def test_a_row_of_the_benchmark_that_lacks_its_peer_does_not_stop_the_others(path):
    code = """
import dataclasses, importlib
from benchmarks.gpu_check import speed
row = next(each for each in speed.rows_of(["fused"]) if each.workload == "tiny")
peers = {"missing": lambda params: importlib.import_module("not_installed"), "broken": lambda params: 1 / 0}
speed.time_each([*(dataclasses.replace(row, peers={name: peers[name]}) for name in peers), row], "cpu", 0)
"""
    run([stage("one", code)], ["one"], path, "a card")
    status, body = report.read(path)["one"]
    assert status == "failed (1 timed, 1 failed, 1 skipped)"
    assert [each for each in ("needs not_installed", "ZeroDivisionError", "optdsl, ms") if each not in body] == []


@pytest.mark.slow
def test_each_section_that_a_stage_times_has_rows_with_names_of_their_own():
    from benchmarks.gpu_check import speed

    sections = [word for each in stages() if speed.__name__ in each.command for word in each.command[3:]]
    rows = speed.rows_of(sections)
    assert {row.section for row in rows} == set(sections) != set()
    assert len(set(map(speed.name_of, rows))) == len(rows)


@pytest.mark.parametrize(("words", "message"), [(["nope"], "there is no stage nope"), (["muon"], "needs a GPU")])
def test_a_run_that_cannot_start_leaves_the_report_alone(words, message, path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_check", *words, "--report", str(path)])
    with pytest.raises(SystemExit):
        main()
    assert message in capsys.readouterr().err
    assert not path.exists()


def test_the_stages_are_listed_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--list"])
    assert main() == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [each.name for each in stages()]

"""Runs stages one after another, each within its limit, and writes their results to the report as they come."""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Generator, Iterator, Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from time import monotonic

from benchmarks.gpu_check import report
from benchmarks.gpu_check.report import NOT_RUN, Section
from benchmarks.gpu_check.results import Result, parsed
from benchmarks.gpu_check.stages import Stage

_GUARD = sys.executable, "-m", "benchmarks.gpu_check.guard"
_SECONDS_TO_CLEAN_UP = 10
_OUTPUT_LINES_KEPT = 40


def run(stages: Sequence[Stage], names: Sequence[str], path: Path, machine: str) -> bool:
    """Runs the stages that are named, in that order, and tells whether they all passed."""
    # If this run is cut short, an earlier one's results must not pass for its own.
    report.update(path, stages, dict.fromkeys(names, NOT_RUN))
    known, statuses = {stage.name: stage for stage in stages}, {}
    for name in dict.fromkeys(names):
        print(f"{name}: {known[name].covers}", flush=True)
        with contextlib.closing(_sections(known[name], machine)) as sections:
            for section in sections:
                report.update(path, stages, {name: section})
        statuses[name] = section.status
        print(f"{name}: {section.status}\n", flush=True)
    print(*(f"{name:10}{status}" for name, status in statuses.items()), f"wrote {path}", sep="\n")
    return all(status.startswith("passed") for status in statuses.values())


class _Progress:
    """What a stage has told so far."""

    def __init__(self, machine: str) -> None:
        self._heading, self._start = f"Started {datetime.now(UTC):%Y-%m-%d %H:%M} UTC on {machine}", monotonic()
        self._results: dict[str, Result] = {}
        self._output: list[str] = []
        self._rest = b""

    @property
    def seconds(self) -> float:
        return monotonic() - self._start

    def take(self, printed: bytes) -> None:
        *lines, self._rest = (self._rest + printed).split(b"\n")
        for line in (each.decode(errors="replace") for each in lines if each.strip()):
            if not (result := parsed(line)):
                self._output = [*self._output, line][-_OUTPUT_LINES_KEPT:]
                print(line, flush=True)
            else:
                self._results[result.check] = result
                if result.detail:
                    print(f"{result.outcome}: {result.check}\n{result.detail}", flush=True)

    def verdict(self, exit_status: int) -> str:
        outcomes = {result.outcome for result in self._results.values()}
        if outcomes & {"waiting", "running"}:
            return f"did not finish, and exited with {exit_status}"
        if exit_status or "failed" in outcomes:
            return "failed" if "failed" in outcomes else f"failed, and exited with {exit_status}"
        return "passed" if outcomes & {"passed", "timed"} else "skipped"

    def section(self, verdict: str) -> Section:
        results = self._results.values()
        output = "\n".join([*self._output, self._rest.decode(errors="replace")]).rstrip()
        paragraphs = [f"{self._heading}. It ran for {self.seconds:.0f} s.", *report.described(results, output)]
        return Section(f"{verdict} ({report.counted(results)})", "\n\n".join(paragraphs))


def _sections(stage: Stage, machine: str) -> Generator[Section, None, None]:
    """The stage's section of the report, each time that it changes. All but the last say that it did not finish."""
    if missing := [module for module in ("psutil", *stage.needs) if find_spec(module) is None]:
        yield Section(f"skipped, because it needs {', '.join(missing)}", "Install what is missing, and run it again.")
        return
    progress = _Progress(machine)
    yield progress.section("did not finish")
    with _guarded(stage.command) as guard:
        assert guard.stdout
        while (left := stage.limit - progress.seconds) > 0 and select.select([guard.stdout], [], [], left)[0]:
            # The guard is the last to let go of the pipe, so its end means that the whole stage has ended.
            if not (printed := guard.stdout.read(1 << 16)):
                yield progress.section(progress.verdict(guard.wait()))
                return
            progress.take(printed)
            yield progress.section("did not finish")
        yield progress.section(f"did not finish in {stage.limit:g} s")


@contextlib.contextmanager
def _guarded(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """The guard has a session of its own, so that what kills the runner's process group leaves it to clean up."""
    pipe, guard_command = subprocess.PIPE, [*_GUARD, *command]
    guard = subprocess.Popen(
        guard_command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
    )
    assert guard.stdin and guard.stdout
    with guard.stdout:
        try:
            yield guard
        finally:
            guard.stdin.close()
            # A process that is stuck in the GPU's driver can't be killed, and must not hold up the other stages.
            with contextlib.suppress(subprocess.TimeoutExpired):
                guard.wait(_SECONDS_TO_CLEAN_UP)
            # The guard may have been killed itself.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(guard.pid, signal.SIGKILL)

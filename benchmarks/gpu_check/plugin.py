"""A plugin for pytest that tells each result at once. pytest itself explains failures only at the end of a run."""

from collections.abc import Sequence

import pytest

from benchmarks.gpu_check.results import tell


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # A worker's reports reach the main process.
        config.option.no_summary = True
        config.pluginmanager.register(_Teller())


class _Teller:
    def __init__(self) -> None:
        self._is_announced = False

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        """Every worker collects the same tests."""
        for test in () if self._is_announced else ids:
            tell(test, "waiting")
        self._is_announced = True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._tell_if_not_passed(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        tell(nodeid, "running")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when == "call":
            tell(report.nodeid, "passed")
        self._tell_if_not_passed(report)

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Leaves out pytest's dots."""
        return (report.outcome, "", "") if report.when == "call" else None

    def _tell_if_not_passed(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed:
            tell(report.nodeid, "failed", report.longreprtext)
        elif report.skipped:
            reason = report.longrepr[-1] if isinstance(report.longrepr, tuple) else "it is expected to fail"
            tell(report.nodeid, "skipped", reason.removeprefix("Skipped: "))

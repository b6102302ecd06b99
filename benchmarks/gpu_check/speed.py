"""A stage that times AdamW's and Adafactor's rows in the sections of the step benchmark that its arguments name."""

import gc
import sys
import traceback
from collections.abc import Sequence

from benchmarks import report
from benchmarks.cases import Case, all_cases
from benchmarks.gpu_check.results import tell
from benchmarks.steps import measure

_OPTIMIZERS = ("AdamW", "Adafactor", "EMA[AdamW]")


def rows_of(sections: Sequence[str]) -> list[Case]:
    cases = [case for case in all_cases(on_gpu=True) if case.name in _OPTIMIZERS]
    return [case for section in sections for case in cases if case.section == section]


def name_of(case: Case) -> str:
    workload = ", ".join(filter(None, (case.workload, case.detail)))
    return f"{case.section}: {case.name} on {workload}, beside {', '.join(case.peers)}"


def time_each(cases: Sequence[Case], device: str, seconds: float) -> None:
    """A row that fails, or whose peer is not installed, does not stop the others."""
    for case in cases:
        tell(name_of(case), "waiting")
    for case in cases:
        tell(name := name_of(case), "running")
        try:
            tell(name, "timed", report.line(measure(case, device, seconds)).partition(" | ")[2])
        except ModuleNotFoundError as error:
            tell(name, "skipped", f"needs {error.name}")
        except Exception:
            tell(name, "failed", traceback.format_exc())
        # Optimizers and their bound steps form cycles, and each holds up to a few gigabytes.
        gc.collect()


if __name__ == "__main__":
    time_each(rows_of(sys.argv[1:]), "cuda", seconds=1)

"""Checks the GPU back ends on real hardware: parity, graph capture and replay, and then speed. Writes a report."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.cases import all_cases
from benchmarks.steps import measure_each

REPORT = Path("reports/gpu-check.md")
# Most of the tests' time is Triton's compiler. Each process takes about a gigabyte on the card.
MOST_PROCESSES = 8


def main() -> int:
    if not torch.cuda.is_available():
        print("gpu-check needs a GPU, and a build of torch that can use it", file=sys.stderr)
        return 1
    processes = min(os.cpu_count() or 1, MOST_PROCESSES)
    command = [sys.executable, "-m", "pytest", "-q", "--gpu", "-m", "gpu", f"-n{processes}", "--dist=worksteal"]
    tests = subprocess.run([*command, "tests/gpu", "tests/triton", "tests/distributed"], capture_output=True, text=True)
    print(tests.stdout, tests.stderr)
    summary = f"\n## Tests\n\n```\n{tests.stdout.strip()[-20000:]}\n```\n"
    # Written now, so that a crash in the benchmark does not lose it.
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text(summary, encoding="utf-8")

    cases = [case for case in all_cases(on_gpu=True) if case.name in ("Adafactor", "AdamW") and case.section != "paths"]
    # These libraries are not needed for anything else here.
    cases = [case for case in cases if case.peers.keys().isdisjoint({"bitsandbytes", "torchao"})]
    report.write(REPORT, measure_each(cases, "cuda", 1), "cuda")
    with REPORT.open("a", encoding="utf-8") as file:
        file.write(summary)
    print(f"wrote {REPORT}")
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())

"""Checks the GPU back ends on real hardware: parity, graph capture and replay, and then speed. Writes a report."""

import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.cases import all_cases
from benchmarks.steps import measure
from optdsl.tools import timing

REPORT = Path("reports/gpu-check.md")


def copy_rate() -> float:
    """The bytes that the card moves in a second when it only copies, which is as near its limit as code gets."""
    source, target = (torch.zeros(1 << 28, device="cuda") for _ in range(2))
    return 2 * source.nbytes / timing.time_steps({"copy": lambda: target.copy_(source)}, "cuda", 0.5)["copy"]


def main() -> int:
    if not torch.cuda.is_available():
        print("gpu-check needs a GPU, and a build of torch that can use it", file=sys.stderr)
        return 1
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu", "tests/triton"], capture_output=True, text=True
    )
    print(tests.stdout, tests.stderr)
    summary = f"\n## Tests\n\n```\n{tests.stdout.strip()[-20000:]}\n```\n"
    # Written now, so that a crash in the benchmark does not lose it.
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text(summary, encoding="utf-8")

    results = []
    for case in all_cases(on_gpu=True):
        if case.name in ("Adafactor", "AdamW") and case.section != "paths":
            results.append(measure(case, "cuda", 1))
            print(report.line(results[-1]), flush=True)
    report.write(REPORT, results, "cuda")
    rate = copy_rate()
    shares = [
        f"- {each.case.name} on gpt2: {each.bytes_moved / each.times['optdsl'] / rate:.0%}\n"
        for each in results
        if each.case.workload == "gpt2" and each.case.dtype == torch.float32
    ]
    with REPORT.open("a", encoding="utf-8") as file:
        file.write(f"\n## Share of the card's bandwidth\n\nA copy moves {rate / 1e9:.0f} GB/s. The target is 80%.\n\n")
        file.writelines([*shares, summary])
    print(f"wrote {REPORT}")
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())

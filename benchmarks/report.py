"""The step benchmark's results, as Markdown and as a chart."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.cases import Case

SECTIONS = {
    "adafactor": "Adafactor",
    "fused": "Beside torch's fused kernels",
    "changing": "With a new rate, and gradients at new addresses, in every step",
    "layouts": "Other layouts, beside optdsl's own step on row-major tensors",
    "neurons": "Reductions over a convolution's filters, beside the same on plain matrices",
    "irregular": "Missing gradients, and many groups",
    "host": "Host time, on the six tensors of a 4-64-64-2 network",
    "whole": "Clipping, averaging, Prodigy and Schedule-Free",
    "wrappers": "Wrappers, beside the rule alone or a rule that has them built in",
    "formats": "8-bit state and exact weights",
    "sparse": "Sparse gradients for 4,096 rows of a table of a million, with 64 columns",
    "functions": "Rules that call costly functions",
    "catalogue": "The rest of the catalogue",
    "bfloat16": "bfloat16 with stochastic rounding, beside optdsl's own float32",
    "rounding": "bfloat16 with stochastic rounding, beside bfloat16 rounded to nearest",
    "paths": "The single and foreach back ends, beside torch's loop and foreach",
}
BANDWIDTH_TARGET = 0.8
_CHARTED = ("adafactor", "fused", "whole", "catalogue")

METHOD = """\
Each time is the median of a whole `step()`, over at least five steps after a warm-up, in float32 and with default
arguments unless the table says otherwise. The implementations in a row take turns in one process.
[Performance](performance.md) explains the slow rows, and has the matrix optimizers.

| Column | Meaning |
|---|---|
| Optimizer | `PerNeuron`, `ViewedRows` and `Functions` are small rules that only the benchmark has |
| Workload | A [set of parameter shapes](cli.md#bench) |
| Peers | What optdsl is compared with: other libraries, or another of its own steps |
| Speed | The fastest peer's time, divided by optdsl's |
{limits}
| Extra | The peak of torch's allocator during a step, beyond the state, as a share of the parameters |
| Target | The speed (×), floors or bandwidth (%) that the project aims for, compared with the unrounded figure |"""
CPU_LIMITS = (
    "| Floors | optdsl's time, divided by that of the least that any optimizer does: "
    "`torch._foreach_add_(params, grads, alpha=-lr)` in float32, which moves 12 bytes for each element |\n"
    "| Bandwidth | The bytes that the step reads and writes in a second, as a share of the floor's. "
    "It passes 100% where a tensor stays in the cache between two passes. |"
)
GPU_LIMITS = (
    "| optdsl | A step starts on an idle GPU and ends when that has finished, so it counts the host's work too |\n"
    "| Queued | The time between two events behind other work, where the host runs ahead as it does in training, "
    "and the speed by that measure |\n"
    "| Bandwidth | The bytes that the step reads and writes in a second of that time, as a share of a large copy's |"
)


@dataclass(frozen=True)
class Result:
    case: Case
    times: dict[str, float]
    queued: dict[str, float]  # Only on a GPU.
    floor: float
    bytes_moved: float
    limit: float  # The bytes in a second that the bandwidth is a share of.
    extra: dict[str, float]

    @property
    def speed(self) -> float | None:
        return _speed(self.times)

    @property
    def bandwidth(self) -> float:
        return self.bytes_moved / (self.queued or self.times)["optdsl"] / self.limit

    @property
    def verdict(self) -> str:
        if self.case.target is not None and self.speed is not None:
            return f"{self.case.target:.3g}×: {'met' if self.speed >= self.case.target else '**missed**'}"
        if self.case.most_floors is not None and not self.queued:
            is_met = self.times["optdsl"] <= self.case.most_floors * self.floor
            return f"{self.case.most_floors:.3g} floors: {'met' if is_met else '**missed**'}"
        if self.case.section == "catalogue":
            return f"{BANDWIDTH_TARGET:.0%}: {'met' if self.bandwidth >= BANDWIDTH_TARGET else '**missed**'}"
        return ""


def _speed(times: dict[str, float]) -> float | None:
    peers = [seconds for label, seconds in times.items() if label != "optdsl"]
    return min(peers) / times["optdsl"] if peers else None


def _milliseconds(seconds: float) -> str:
    decimals = sum(seconds < limit for limit in (0.1, 0.01, 0.0002))
    return f"{1e3 * seconds:,.{decimals}f}"


def _cells(result: Result) -> dict[str, str]:
    case, ours = result.case, result.times["optdsl"]
    peers = [
        f"{label} {_milliseconds(seconds)}" + (f" ({result.extra[label]:.0%} extra)" if label in result.extra else "")
        for label, seconds in result.times.items()
        if label != "optdsl"
    ]
    if result.queued:
        speed = _speed(result.queued)
        detail = {"Queued, ms": _milliseconds(result.queued["optdsl"]) + (f", {speed:.2f}×" if speed else "")}
    else:
        detail = {} if case.section == "sparse" else {"Floors": f"{ours / result.floor:.2f}"}
    # These two describe a sweep over whole tensors, which is not where these sections' time goes.
    if case.section not in ("host", "sparse"):
        rate = result.bandwidth * result.limit / 1e9
        detail["Bandwidth"] = f"{rate:,.{0 if rate >= 100 else 1}f} GB/s, {result.bandwidth:.0%}"
        detail["Extra"] = f"{result.extra['optdsl']:.1%}"
    return {
        "Optimizer": f"{case.name} {case.options.get('backend', '')}".strip(),
        "Workload": ", ".join(filter(None, (case.workload, case.detail))),
        "optdsl, ms": _milliseconds(ours),
        "Peers, ms": ", ".join(peers),
        "Speed": f"{result.speed:.2f}×" if result.speed else "",
        **detail,
        "Target": result.verdict,
    }


def line(result: Result) -> str:
    (_, name), (_, workload), *cells = _cells(result).items()
    return f"{name} on {workload} | " + " | ".join(f"{column}: {cell}" for column, cell in cells if cell)


def hardware(device: str) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = model[1] if model else platform.machine()
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device)} (host: {processor})"
    return f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def write(path: Path, results: Sequence[Result], device: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    chart = path.with_suffix(".png")
    _plot(chart, results, hardware(device))
    on_gpu = device != "cpu"
    command = "python -m benchmarks.steps" + f" --device {device}" * on_gpu
    versions = f"torch {torch.__version__}" + (f" and Triton {version('triton')}" if on_gpu else "")
    lines = ["# Step times" + " on a GPU" * on_gpu, ""]
    lines += [f"Written by `{command}` on {hardware(device)}, with {versions}.", ""]
    lines += [f"![Speed relative to the fastest other implementation]({chart.name})", ""]
    lines += [METHOD.format(limits=GPU_LIMITS if on_gpu else CPU_LIMITS)]
    for section, title in SECTIONS.items():
        if rows := [_cells(result) for result in results if result.case.section == section]:
            lines += ["", f"## {title}", ""]
            lines += [f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *map(dict.values, rows))]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _plot(path: Path, results: Sequence[Result], machine: str) -> None:
    import matplotlib.pyplot as plt

    shown = [each for each in results if each.speed and each.case.section in _CHARTED]
    shown = [each for each in shown if each.case.workload == "gpt2" or each.case.name in ("Adafactor", "AdamW")]
    labels = [", ".join(filter(None, (each.case.name, each.case.workload, each.case.detail))) for each in shown]
    figure, axes = plt.subplots(figsize=(7.5, 1.2 + 0.24 * len(shown)), layout="constrained")
    for is_fused, colour, peer in (
        (False, "#2b6cb0", "torch has no fused kernel"),
        (True, "#90b8e0", "torch has one"),
    ):
        rows = [
            row
            for row, each in enumerate(shown)
            if (each.case.section == "fused" or "max_grad_norm" in each.case.options) == is_fused
        ]
        if rows:
            bars = axes.barh(rows, [shown[row].speed or 0 for row in rows], color=colour, label=peer)
            axes.bar_label(bars, fmt="%.1f×", padding=3)
            axes.legend(frameon=False)
    axes.set_yticks(range(len(shown)), labels)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"speed of step(), relative to the fastest other implementation\n{machine}")
    figure.savefig(path, dpi=110)

"""A stage that times the sections that its arguments name: those of the step benchmark, and two of its own."""

import sys
from collections.abc import Sequence
from functools import partial

import torch

from benchmarks import report
from benchmarks.cases import Case, Factory, all_cases, installed
from benchmarks.gpu_check.results import tell_timings
from benchmarks.steps import measure

_OPTIMIZERS = ("AdamW", "Adafactor", "EMA[AdamW]")


def _own_rows() -> list[Case]:
    """The formats and the rule that people train with, beside peers in the same format."""
    fused: dict[str, Factory] = {"torch fused": partial(installed, "torch.optim:AdamW", fused=True)}
    adamw = partial(Case, "adamw", "AdamW", "gpt2")
    coded = partial(adamw, options={"state_dtype": torch.int8}, detail="8-bit")
    muon = partial(Case, "muon", "Muon", "hidden", {"torch": partial(installed, "torch.optim:Muon")})
    return [
        adamw(fused, dtype=torch.bfloat16, peer_dtype=torch.bfloat16, detail="bfloat16"),
        coded({"bitsandbytes": partial(installed, "bitsandbytes.optim:AdamW8bit")}),
        coded({"torchao": partial(installed, "torchao.optim:AdamW8bit")}),
        coded(fused, detail="8-bit, with the peer in float32"),
        muon(),
        muon(options={"ns_method": "gram"}, detail='ns_method="gram"'),
    ]


def rows_of(sections: Sequence[str]) -> list[Case]:
    cases = [case for case in all_cases(on_gpu=True) if case.name in _OPTIMIZERS] + _own_rows()
    return [case for section in sections for case in cases if case.section == section]


def name_of(case: Case) -> str:
    workload = ", ".join(filter(None, (case.workload, case.detail)))
    return f"{case.section}: {case.name} on {workload}, beside {', '.join(case.peers)}"


def time_each(cases: Sequence[Case], device: str, seconds: float) -> None:
    def timed(case: Case) -> str:
        return report.line(measure(case, device, seconds)).partition(" | ")[2]

    tell_timings([(name_of(case), partial(timed, case)) for case in cases])


if __name__ == "__main__":
    time_each(rows_of(sys.argv[1:]), "cuda", seconds=1)

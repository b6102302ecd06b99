"""Goldens show what changed. Update them with `pytest --update-goldens`."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from optdsl import interpret
from optdsl.compiler import generate, units_of
from optdsl.ir.printer import format_program
from optdsl.passes import lower
from optdsl.passes.family import family_of
from optdsl.schedule.printer import format_schedule
from tests.support.catalogue import BY_STEM, ROOT, SPECS

GOLDENS = Path(__file__).with_name("goldens")
each_spec = pytest.mark.parametrize("spec", SPECS, ids=repr)


@each_spec
def test_lowered_ir(spec, golden):
    golden(GOLDENS / f"{spec.stem}.ir", format_program(lower(family_of(spec.program).program)))


@each_spec
def test_schedule(spec, golden):
    parts = (f"variant {unit.name}\n{format_schedule(unit.schedule)}" for unit in units_of(spec.program))
    golden(GOLDENS / f"{spec.stem}.schedule", "\n".join(parts))


@each_spec
def test_emitted_code(spec, golden):
    """The committed output is its own golden."""
    for name, text in generate(spec.program, f"specs/{spec.stem}.opt").items():
        golden(ROOT / "generated/optdsl_generated" / spec.stem / name, text)


@each_spec
def test_trajectory(spec, golden):
    lines = []
    # A longer vector's first statistic has a repeated eigenvalue, whose vectors differ between processors.
    decomposes = "eigh(" in (ROOT / "specs" / f"{spec.stem}.opt").read_text(encoding="utf-8")
    for shape in spec.shapes([(2,) if decomposes else (3,), (2, 2)]):
        index = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
        param, state = np.cos(index), {}
        for step in range(1, 9):
            param, state = interpret.step(spec.program, param, np.sin(step * index), state, spec.busy_options)
            lines.append(f"{shape} step {step}: {' '.join(f'{value:.8g}' for value in param.ravel())}")
    golden(GOLDENS / f"{spec.stem}.trajectory", "\n".join(lines) + "\n")


def test_adafactor_takes_three_sweeps_and_adamw_one():
    def traffic(stem, rank):
        unit = next(unit for unit in units_of(BY_STEM[stem].program) if unit.variant.serves(rank))
        return [(sorted(loop.loads), sorted(store.slot for store in loop.stores)) for loop in unit.schedule.sweeps]

    assert traffic("adafactor", 2) == [(["grad"], []), (["grad", "param"], []), (["grad", "param"], ["param"])]
    assert len(traffic("adamw", 2)) == 1


def test_the_catalogue_page_is_current(golden):
    script = runpy.run_path(str(ROOT / "docs/catalogue.py"))
    golden(script["PAGE"], script["page"]())

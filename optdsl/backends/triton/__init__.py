"""Prints the schedule as Triton: a kernel for each loop, over a table of tensors."""

import re
from collections.abc import Sequence

from optdsl.backends.render import render
from optdsl.backends.triton.description import describe
from optdsl.backends.triton.kernel import print_kernel
from optdsl.backends.triton.pipeline import pipelines_of
from optdsl.backends.unit import Unit
from optdsl.backends.wrap import wrap
from optdsl.ir import Program

__all__ = ["print_triton"]

_HELPERS = ("device", "reductions", "memory", "ops", "rounding", "tiles")
_TERMS = ("Reduced", "Kept", "Kernel", "Pipeline", "Pipelines")


def print_triton(program: Program, units: Sequence[Unit]) -> str:
    variants = {unit.name: pipelines_of(unit) for unit in units}
    pipelines = [pipeline for each in variants.values() for pipeline in each]
    kernels = [print_kernel(pipeline, kernel) for pipeline in pipelines for kernel in pipeline.kernels]
    description = "\n".join(wrap(describe(variants)))
    code = "\n".join(line.partition("#")[0] for kernel in kernels for line in kernel.body)
    return render(
        "triton/kernels.py",
        name=program.name,
        kernels=kernels,
        description=description,
        helpers=[helper for helper in _HELPERS if re.search(rf"(?<![\w.]){helper}\.", code)],
        terms=[term for term in _TERMS if f"{term}(" in description],
    )

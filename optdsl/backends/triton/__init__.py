"""Prints the schedule as Triton: a kernel for each loop, over a table of tensors."""

from collections.abc import Sequence

from optdsl.backends.names import names_read
from optdsl.backends.render import render
from optdsl.backends.triton.description import define, describe
from optdsl.backends.triton.kernel import print_kernel
from optdsl.backends.triton.pipeline import pipelines_of
from optdsl.backends.unit import Unit
from optdsl.backends.wrap import wrap
from optdsl.ir import Program

__all__ = ["print_triton"]

_HELPERS = {"device", "memory", "ops", "reductions", "rounding", "tiles"}
_TERMS = {"Buffer", "Kernel", "Numbering", "Pipeline", "Pipelines"}


def print_triton(program: Program, units: Sequence[Unit]) -> str:
    parts = {unit.name: pipelines_of(unit) for unit in units}
    pipelines = [pipeline for each in parts.values() for pipeline in each]
    kernels = [print_kernel(pipeline, kernel) for pipeline in pipelines for kernel in pipeline.kernels]
    description = wrap(describe(parts))
    code = [*(line for kernel in kernels for line in kernel.body), *description]
    defined = {each.name: define(each) for pipeline in pipelines for each in (pipeline.numbers, pipeline.fields)}
    read = names_read(code)
    numberings = wrap(line for name, line in defined.items() if name in read)
    uses = read | names_read(numberings)
    return render(
        "triton/kernels.py",
        name=program.name,
        numberings="\n".join(numberings),
        kernels=kernels,
        description="\n".join(description),
        helpers=sorted(uses & _HELPERS),
        uses_library="library" in uses,
        terms=sorted(uses & _TERMS),
    )

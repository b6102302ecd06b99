"""Short ways to write, check and run a spec."""

from textwrap import dedent, indent

import numpy as np
import pytest

from optdsl import interpret
from optdsl.common import resources
from optdsl.diagnostics import SpecError
from optdsl.frontend import analyse, read_source, source_from_text
from optdsl.ir import Program
from optdsl.ir.verify import verify

BUNDLED = sorted(resources.folder("specs").glob("*.opt"))


def spec(update: str, declarations: str = "", functions: str = "") -> str:
    body = f"{dedent(declarations)}\nupdate:\n{indent(dedent(update), '    ')}\n"
    return f"{dedent(functions)}\noptimizer Mine:\n{indent(body, '    ')}"


def checked(text: str) -> Program:
    program = analyse(source_from_text(text, "mine.opt")).program
    verify(program)
    return program


def bundled(stem: str) -> Program:
    return analyse(read_source(resources.folder("specs") / f"{stem}.opt")).program


def failure(text: str) -> SpecError:
    with pytest.raises(SpecError) as caught:
        checked(text)
    return caught.value


def run(program: Program, param, grads, **options):
    """The parameter and the state after one update for each gradient."""
    state = {}
    for grad in grads:
        param, state = interpret.step(program, param, np.broadcast_to(grad, np.shape(param)), state, options)
    return param, state

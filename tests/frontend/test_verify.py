"""The verifier finds each kind of fault that is planted in sound IR."""

from dataclasses import replace

import pytest

from optdsl import ir
from optdsl.ir import Const, Level, op
from optdsl.ir.verify import MalformedIR, verify
from tests.frontend.support import checked, spec

PROGRAM = checked(spec("if m != 0:\n    s += grad", "option m: float = 0\nif m != 0:\n    state s = zeros(param)"))
(VARIANT,) = PROGRAM.variants
PARAM, _, CONDITION, STATE = (statement.var for statement in VARIANT.body[:4])


def changed(**changes):
    return replace(PROGRAM, variants=(replace(VARIANT, **changes),))


def with_value(value, level=None):
    var = ir.Var("x", 0, level or value.level, ir.Type.REAL)
    return changed(body=(*VARIANT.body, ir.Assign(var, value)))


FAULTS = {
    "not assigned earlier": with_value(replace(PARAM, version=9)),
    "guard may not hold": with_value(STATE),
    "state s is read where": with_value(op("real", ir.IsNew("s"))),
    "differs from its value": with_value(PARAM, Level.ROW),
    "wrong operands": with_value(op("add", PARAM, CONDITION)),
    "no operator": with_value(op("cube", PARAM)),
    "not a float": with_value(Const(1)),
    "no option": with_value(ir.OptionValue("lr")),
    "option's type": with_value(op("real", ir.OptionIs("m", None))),
    "not a fact": with_value(ir.Given("shape")),
    "whole statement": with_value(op("neg", ir.Load("grad", Level.ELEMENT))),
    "sides differ": with_value(ir.Select(CONDITION, PARAM, CONDITION)),
    "coarser level": with_value(ir.Broadcast(PARAM, Level.ROW)),
    "nothing to reduce": with_value(ir.Reduce("sum", ir.Given("step"), None)),
    "axis -1 may not exist": with_value(ir.Reduce("sum", PARAM, -1)),
    "variables have one name": changed(body=(*VARIANT.body, VARIANT.body[0])),
    "one store per slot": changed(stores=VARIANT.stores[:1]),
    "store of s": changed(stores=tuple(replace(store, guard=()) for store in VARIANT.stores)),
    "can't be squeezed": changed(states=(replace(VARIANT.states[0], squeezed=True),)),
    "serve rank 3": replace(PROGRAM, variants=(VARIANT, replace(VARIANT, name="other", ranks=(3,)))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_finds(fault):
    with pytest.raises(MalformedIR, match=fault):
        verify(FAULTS[fault])


def test_allows_what_the_passes_add():
    sign = op("real", ir.OptionValue("maximize", ir.Type.BOOL))
    verify(with_value(op("mul", sign, op("square", ir.Given("rows")))))
    verify(with_value(ir.Select(CONDITION, STATE, PARAM)))

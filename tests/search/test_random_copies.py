"""Specs that mostly copy, swap and choose values agree with the interpreter, though generated code drops copies."""

import os
from random import Random

import pytest

from tests.support.catalogue import spec_from_text
from tests.support.device import KERNELS
from tests.support.oracle import Oracle, random

IS_LONG = os.environ.get("OPTDSL_SEARCH") == "long"
SPEC = """
def mixed(a, b, c, x, y, z, one, two, rounds, count):
{function}
    return a, b, c, x, y, z

optimizer Copies:
    option one: bool = True
    option two: bool = True
    option rounds: int = 2
    require param.ndim == 2
    state m = zeros(param)
    state v = abs(param)
    update:
        a, b, c, count = grad, m, param, step
{update}
        a, b, c, m, v, param = mixed(a, b, c, m, v, param, one, two, rounds, count)
        param += 0.1 * a - 0.2 * b + 0.3 * c
"""
TESTS = ["one", "two", "not one", "count > 1", "count == 2", "sum(a) > 0"]
FORMS = [{"backend": "single"}, {"backend": "foreach"}, {"backend": "single", "differentiable": True}]


def block(rng, names, has_loops, depth=0, tests=TESTS):
    for _ in range(rng.randint(1, 3) if depth else 4):
        x, y, z = rng.sample(names, 3)
        if depth < 3 and (roll := rng.random()) < 0.4:
            is_loop = has_loops and roll < 0.18
            headers = [f"if {rng.choice(tests)}:", "else:"][: rng.randint(1, 2)]
            for header in [f"for i{depth} in range(rounds):"] if is_loop else headers:
                inner = ["one", "two", f"i{depth} == 0", f"i{depth} > 0"] if is_loop else tests
                yield from (header, *(f"    {line}" for line in block(rng, names, has_loops, depth + 1, inner)))
        else:
            copies = [f"{x} = {y}", f"{x}, {y} = {y}, {x}", f"{x} = {y} if {rng.choice(tests)} else {z}"]
            yield rng.choice([*copies, f"{x} = 0.5 * {x} + 0.3 * {y}", f"{x} = tanh({y}) - {z} * 0.7", f"{x} *= 0.9"])


@pytest.mark.filterwarnings("ignore:<spec>")  # Some names are never used.
@pytest.mark.parametrize("seed", range(300 if IS_LONG else 2))
@pytest.mark.parametrize("has_loops", [False, True])
def test_random_copies(has_loops, seed):
    rng = Random(f"{has_loops} {seed}")
    function = "\n".join(f"    {line}" for line in block(rng, "abcxyz", has_loops))
    update = "\n".join(f"        {line}" for line in block(rng, ["a", "b", "c", "m", "v", "param"], has_loops=False))
    print(text := SPEC.format(function=function, update=update))
    spec = spec_from_text(text)
    kernels = [{"backend": name} for name in KERNELS if IS_LONG and seed % 10 == 0]
    for form in (*FORMS, *kernels):
        choices = [{"one": rng.random() < 0.5, "two": rng.random() < 0.5, "rounds": rounds} for rounds in (0, 2, 3)]
        groups = [{"params": [random((3, 4), seed)], **each} for each in choices[-1 if form in kernels else 0 :]]
        Oracle(spec, spec.cls(groups, **form)).follow(3)


DELAYED = """
def delayed(newer, older, x, rounds):
    for _ in range(rounds):
        older, newer = newer, x @ x.T @ x
    return older

optimizer Delayed:
    option rounds: int = 2
    require param.ndim == 2
    update:
        param = delayed(grad, param, 0.5 * grad, rounds)
"""


def test_a_loop_keeps_apart_a_value_that_no_round_reads():
    spec = spec_from_text(DELAYED)
    groups = [{"params": [random((3, 4), 0)], "rounds": rounds} for rounds in range(3)]
    Oracle(spec, spec.cls(groups, backend="single")).follow(2)


HANDING_ON = """
def handed_on(a, b, c, one, rounds):
    for _ in range(rounds):
{body}
    return {result}

optimizer HandingOn:
    option one: bool = True
    option rounds: int = 2
    require param.ndim == 2
    update:
        param = handed_on(grad, param, grad * param, one, rounds)
"""


def handovers(rng, depth=0):
    for _ in range(rng.randint(1, 2)):
        x, y, z = rng.sample("abc", 3)
        if depth < 2 and rng.random() < 0.2:
            yield rng.choice(["if one:", f"for i{depth} in range(rounds):"])
            yield from (f"    {line}" for line in handovers(rng, depth + 1))
        else:
            yield rng.choice([f"{x} = {y}", f"{x}, {y} = {y}, tanh({z})", f"{x}, {y}, {z} = {y}, {z}, {x}"])


@pytest.mark.filterwarnings("ignore:<spec>")
@pytest.mark.parametrize("seed", range(300 if IS_LONG else 8))
def test_random_loops_of_which_only_one_result_is_used(seed):
    rng = Random(seed)
    body = "\n".join(f"        {line}" for line in handovers(rng))
    print(text := HANDING_ON.format(body=body, result=rng.choice("abc")))
    spec = spec_from_text(text)
    groups = [{"params": [random((3, 4), seed)], "one": x, "rounds": n} for x in (False, True) for n in (0, 1, 3)]
    Oracle(spec, spec.cls(groups, backend="single")).follow(1)

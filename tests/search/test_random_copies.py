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

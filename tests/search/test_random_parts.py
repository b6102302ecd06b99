"""A program of parts means what it would in Python. The reference runs its syntax tree, without the checker."""

import operator
import os
from dataclasses import dataclass, field
from random import Random

import numpy as np
import pytest

from optdsl import interpret
from optdsl.diagnostics import SpecError
from optdsl.frontend import analyse, read_source
from optdsl.ir.verify import verify
from optdsl.syntax import parse, tree
from tests.search import random_parts

BATCH, BATCHES = 25, 80 if os.environ.get("OPTDSL_SEARCH") == "long" else 1
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# It takes the step apart and puts it together again, and its names are those of the rule's.
WRAPPED = {
    "whole": "optimizer Whole[Inner]:\n    update:\n        a, b = Inner()\n        param *= a\n        param -= b\n",
    "wrapped": "from main import Main\nfrom whole import Whole\noptimizer Wrapped(Whole[Main]):\n    pass\n",
}


@dataclass
class Frame:
    """`keys` has the key of each state that it declares. `bound` has what its caller has bound for its own calls."""

    file: str
    values: dict
    prefix: str = ""
    bound: dict = field(default_factory=dict)
    keys: dict = field(default_factory=dict)


class Reference:
    """One parameter, and the states that its updates have reached."""

    def __init__(self, trees, options, param):
        self.trees, self.options, self.param, self.state, self.step = trees, options, param, {}, 0

    def update(self, grad):
        self.step += 1
        *declarations, update = self.trees["main"][-1].body
        frame = Frame("main", {"param": self.param, "grad": grad})
        self.declare(declarations, frame)
        self.run(update.body, frame)
        self.param = frame.values["param"]

    def declare(self, declarations, frame):
        for each in declarations:
            name = each.name.text
            match each:
                case tree.Option():
                    value = frame.bound.pop(name) if name in frame.bound else self.options[frame.prefix + name]
                    members = (member.name.text for member in each.members)
                    frame.values |= zip(members, value if each.is_tuple else [value], strict=True)
                case tree.State():
                    frame.keys[name] = frame.bound.pop(name, frame.prefix + name)
                    first = self.value(each.value.arguments[1][1], frame)
                    self.state.setdefault(frame.keys[name], np.full(self.param.shape, first))
                case tree.Condition():
                    frame.values[name] = self.value(each.value, frame)

    def run(self, block, frame):
        """Gives what the block returns, if it does."""
        for each in block:
            match each:
                case tree.Return():
                    return self.value(each.value, frame)
                case tree.If():
                    result = self.run(each.then if self.value(each.test, frame) else each.otherwise, frame)
                    if result is not None:
                        return result
                case tree.Assign(name=tree.Name(text=name)) if name in frame.keys:
                    self.state[frame.keys[name]] = self.value(each.value, frame)
                case tree.Assign(name=tree.Name(text=name)):
                    frame.values[name] = self.value(each.value, frame)
        return None

    def value(self, node, frame):
        def of(part):
            return self.value(part, frame)

        match node:
            case tree.Name(text="step"):
                return self.step
            case tree.Name(text=name):
                return self.state[frame.keys[name]] if name in frame.keys else frame.values[name]
            case tree.Literal():
                return node.value
            case tree.Tuple():
                return tuple(map(of, node.items))
            case tree.Attribute():
                return self.param.ndim if node.name.text == "ndim" else self.param.size
            case tree.Conditional():
                return of(node.then) if of(node.test) else of(node.otherwise)
            case tree.Comparison(operands=(left, right)):
                return float(of(left) > of(right))
            case tree.Binary(operator="and"):
                return of(node.left) and of(node.right)
            case tree.Binary(operator="or"):
                return of(node.left) or of(node.right)
            case tree.Binary():
                return OPERATORS[node.operator](of(node.left), of(node.right))
        given = [of(value) for keyword, value in node.arguments if not keyword]
        if node.callee.text in ("tanh", "mean"):
            return getattr(np, node.callee.text)(*given)
        return self.call(node.callee.text, given, {key.text: of(value) for key, value in node.arguments if key}, frame)

    def call(self, name, given, keywords, caller):
        file = next(each.module.text for each in self.trees[caller.file][:-1] if each.aliases[0].text == name)
        function, prefix = self.trees[file][-1], "" if name == file else f"{name}_"
        values = dict(zip((each.text for each in function.parameters), [*given, 0.9], strict=False))
        bound = {key.removeprefix(prefix): value for key, value in caller.bound.items() if key.startswith(prefix)}
        bound |= {key: caller.prefix + value if isinstance(value, str) else value for key, value in keywords.items()}
        frame = Frame(file, values, caller.prefix + prefix, bound)
        self.declare(function.declarations, frame)
        return self.run(function.body, frame)


def is_accepted_and_right(seed, folder):
    rng = Random(seed)
    texts = random_parts.files(rng)
    for stem, text in (texts | WRAPPED).items():
        (folder / f"{stem}.opt").write_text(text)
    try:
        program = analyse(read_source(folder / rng.choice(["main.opt", "main.opt", "wrapped.opt"]))).program
    except SpecError:
        return False
    verify(program)
    trees = {stem: parse(read_source(folder / f"{stem}.opt")) for stem in texts}
    options = {x.name: (rng.random(), rng.random()) if x.is_tuple else rng.random() for x in program.options}
    shown = "\n".join([f"Seed {seed}, with {options}", *texts.values()])
    for shape in [(3,), (2, 3)]:
        param, *grads = np.random.default_rng(seed).normal(size=(4, *shape))
        reference, state = Reference(trees, options, param), {}
        for grad in grads:
            reference.update(grad)
            param, state = interpret.step(program, param, grad, state, options)
            for key, expected in {"param": reference.param, **reference.state}.items():
                found = {"param": param, **state}[key]
                np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12, err_msg=shown)
    return True


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_parts(batch, tmp_path):
    seeds = range(batch * BATCH, (batch + 1) * BATCH)
    assert sum(is_accepted_and_right(seed, tmp_path) for seed in seeds) > BATCH / 2

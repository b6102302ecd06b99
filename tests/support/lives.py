"""An optimizer's life on a device: steps, its methods and a checkpoint. The same life on a CPU shows what is right."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import NamedTuple

import torch

from optdsl import optim, wrappers
from optdsl.loading.wrappers import program_of
from optdsl.tools.trials import calls_of
from tests.support.catalogue import BY_STEM, in_training, spec_of
from tests.support.oracle import make_params, params_of, resume, set_grads, snapshot

# The name of every bundled optimizer, and of each wrapper around one.
RULES = [*BY_STEM, *(f"{name}[AdamW]" for name in wrappers.__all__)]
# The wrappers that only change a step, each around AdamW, and then all of them in one rule.
_NESTING = (
    "Monitor ScheduleFree Accumulate Hyperball Cautious CorrectedDecay CautiousDecay AdaptiveClip Centralized Lazy"
)
RECIPES = [f"{name}[AdamW]" for name in _NESTING.split()]
WHOLE_RECIPE = "[".join([*_NESTING.split(), "AdamW"]) + "]" * len(RECIPES)


@cache
def rule_named(name):
    """The spec of a bundled file, or of a class such as `EMA[Lookahead[AdamW]]`."""
    if name in BY_STEM:
        return BY_STEM[name]
    *outer, inner = name.rstrip("]").split("[")
    cls = getattr(optim, inner)
    for wrapper in reversed(outer):
        cls = getattr(wrappers, wrapper)[cls]
    # Like the bundled Schedule-Free rules, it is in training from the start.
    return spec_of(in_training(cls), program_of(cls)) if "ScheduleFree" in outer else spec_of(cls)


class Call(NamedTuple):
    name: str
    is_first: bool  # Whether this optimizer has not had a call of this name before, and so has to plan one.
    waits: list
    replaced: list  # The keys of the states that are other tensors than before.


@dataclass
class Life:
    """`shapes` lists those of each dtype's parameters. `options` add to the ones that keep the rule busy."""

    spec: object
    shapes: dict
    options: dict
    device: object = "cpu"
    watching: object = lambda: nullcontext([])
    calls: list = field(default_factory=list)

    def live(self):
        """Trains until each method has been called again, moves to a new optimizer by way of a file, and trains on."""
        self.optimizer, self._seeds = self._new(), count()
        self.start = self.weights()
        self._make([*calls_of(self.spec.program, 2), *calls_of(self.spec.program, 1)])
        self.optimizer = resume(self._new(), self.optimizer)
        self._make(calls_of(self.spec.program, 2))
        return self

    def weights(self):
        return [each.to("cpu", copy=True).double() for each in self.optimizer.float32_weights().values()]

    def _new(self):
        params = [
            param
            for dtype, shapes in self.shapes.items()
            for param in make_params(self.spec.shapes(shapes), dtype, self.device)
        ]
        return self.spec.cls(params, **self.spec.busy_options | self.options)

    def _make(self, calls):
        called = set()
        for _, method in calls:
            set_grads(params_of(self.optimizer), next(self._seeds))
            name, before = method or "step", self._states()
            with self.watching() as waits:
                getattr(self.optimizer, name)()
            replaced = [key for key, state in self._states().items() if before.get(key, state) is not state]
            self.calls.append(Call(name, name not in called, waits, replaced))
            called.add(name)

    def _states(self):
        states = (self.optimizer.state.get(param, {}) for param in params_of(self.optimizer))
        return {(index, key): value for index, state in enumerate(states) for key, value in state.items()}

    def check_against(self, reference):
        """Holds each weight to a share of how far it has moved, and each state to that share of its size."""
        weights = zip(self.weights(), reference.weights(), reference.start, strict=True)
        states = zip(snapshot(self.optimizer), snapshot(reference.optimizer), strict=True)
        for index, ((weight, right, start), (state, expected)) in enumerate(zip(weights, states, strict=True)):
            share = _SHARE[expected["param"].dtype]
            _assert_within(weight - start, right - start, share, f"the move of parameter {index}")
            assert state.keys() == expected.keys()
            # A remainder is the low bits of a weight, which has been judged whole.
            for key in (key for key in expected if expected[key].is_floating_point()):
                assert (type(state[key]), state[key].dtype) == (type(expected[key]), expected[key].dtype), key
                _assert_within(state[key].double(), expected[key].double(), share, f"'{key}' of parameter {index}")


# Where the last bits of a sum differ, a few of the values that are stored in 8 or 16 bits round the other way.
_SHARE = {torch.float64: 1e-8, torch.float32: 1e-3, torch.bfloat16: 3e-2, torch.float16: 3e-2}


def _assert_within(found, expected, share, what):
    error, size = (found - expected).norm(), expected.norm()
    assert error <= share * size, f"{what} is wrong by {error:.3g}, and its size is {size:.3g}"

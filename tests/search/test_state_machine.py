"""Random wrappers, formats and sequences of calls. After any of them, the training weights are a plain model's."""

import functools
import io
import itertools
import math
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from optdsl import optim, wrappers
from optdsl.runtime.steps import nesting
from tests.support.interrupts import interrupted
from tests.support.oracle import assert_identical, make_params, params_of, random, snapshot

pytestmark = pytest.mark.filterwarnings("error:.*written after", "ignore:.*steps in a row")

SHAPES = [(64, 64), (5,)]  # The first is large enough for 8-bit state.
LR, MOMENTUM, DECAY, RHO = 0.25, 0.5, 0.75, 8.0
OPTIONS = {
    "SGD": {"lr": LR, "momentum": MOMENTUM},
    "SGDScheduleFree": {"lr": LR, "momentum": MOMENTUM},
    "EMA": {"ema_decay": DECAY},
    "Lookahead": {"lookahead_steps": 2},
    "SAM": {"sam_rho": RHO},
}
# A dtype, the settings, and the error that rounding explains. A step moves a weight by about 0.25.
FORMATS = {
    "float64": (torch.float64, {}, 1e-12),
    "float32": (torch.float32, {}, 1e-5),
    "exact": (torch.bfloat16, {"exact_weights": True}, 1e-5),
    "bfloat16": (torch.bfloat16, {"exact_weights": False}, 0.03),
    "float16": (torch.float16, {"exact_weights": False}, 0.005),
    "8-bit": (torch.float32, {"state_dtype": torch.int8}, 0.03),
}
# Most of a call is planning, so half of the interrupts are timed from the first stage that writes.
MOMENTS = st.none() | st.tuples(st.integers(1, 1500), st.none()) | st.tuples(st.integers(1, 60), st.just("_advance"))


def interrupted_at(moment, call):
    count, since = moment or (None, None)
    return interrupted(call, count, since=since)


class PlainModel:
    """The rules as their papers give them, in float64. `layers` has the outermost first."""

    def __init__(self, layers, weights):
        self.layers, self.count, self.weights = layers, 0, weights
        self.velocity, self.z, self.slow, self.ema = 0, weights, weights, weights

    def step(self, grad):
        self.count += 1
        for layer in reversed(self.layers):
            if layer == "SGD":
                self.velocity = MOMENTUM * self.velocity + grad
                self.weights = self.weights - LR * self.velocity
            elif layer == "SGDScheduleFree":
                average, self.z = self._average_of_z(), self.z - LR * grad
                self.weights = self.z.lerp(average.lerp(self.z, 1 / self.count), MOMENTUM)
            elif layer == "Lookahead" and self.count % 2 == 0:
                self.weights = self.slow = self.slow.lerp(self.weights, 0.5)
            elif layer == "EMA":
                self.ema = self.ema.lerp(self.weights, 1 - DECAY)

    def _average_of_z(self):
        return self.z + (self.weights - self.z) / MOMENTUM

    @property
    def average(self):
        return self.ema if "EMA" in self.layers else self._average_of_z()


class Training(RuleBasedStateMachine):
    """`place` is where the model's weights are: "training", "average" or "uphill"."""

    def __init__(self, layers, backends):
        super().__init__()
        self.layers, self.backends = layers, backends
        self.has_average, self.has_sam = bool({"EMA", "SGDScheduleFree"} & {*layers}), "SAM" in layers

    def new(self):
        *outer, inner = self.layers
        cls = functools.reduce(lambda cls, name: getattr(wrappers, name)[cls], reversed(outer), getattr(optim, inner))
        options = {key: value for layer in self.layers for key, value in OPTIONS[layer].items()}
        optimizer = cls([{"params": [each]} for each in make_params(SHAPES, self.dtype)], **options, **self.settings)
        getattr(optimizer, "train", list)()
        return optimizer

    @initialize(name=st.sampled_from(list(FORMATS)), clips=st.booleans(), data=st.data())
    def start(self, name, clips, data):
        self.dtype, storage, self.tolerance = FORMATS[name]
        backend, limit = data.draw(st.sampled_from(self.backends)), math.inf if clips else None
        self.settings = storage | {"backend": backend, "max_grad_norm": limit}
        # `straight` takes the same steps, and nothing else ever happens to it.
        self.optimizer, self.straight, self.place = self.new(), self.new(), "training"
        self.model = PlainModel(self.layers, self.weights())

    def weights(self, optimizer=None):
        optimizer = optimizer or self.optimizer
        values = params_of(optimizer) if self.dtype == torch.float64 else optimizer.float32_weights().values()
        return torch.cat([each.detach().double().flatten() for each in values])

    def set_grads(self, optimizer, scale=1.0):
        for index, param in enumerate(params_of(optimizer)):
            param.grad = scale * random(param.shape, 10 * self.model.count + index, self.dtype)

    def observed(self):
        groups = self.optimizer.param_groups
        [(is_uphill, is_average)] = {
            (each.get("sam_perturbed"), each.get("ema_in_model") or not each.get("train_mode", True)) for each in groups
        }
        assert not (is_uphill and is_average)
        return "uphill" if is_uphill else "average" if is_average else "training"

    def attempt(self, call, moment, is_allowed, ends_in):
        """An interrupted call has either ended or changed nothing, and a refused one has changed nothing."""
        before = snapshot(self.optimizer)
        if not is_allowed:
            with pytest.raises(RuntimeError, match=r"call .*\(\)"):
                call()
            assert_identical(snapshot(self.optimizer), before)
            return
        _, was_interrupted = interrupted_at(moment, call)
        assert self.observed() in ({self.place, ends_in} if was_interrupted else {ends_in})
        self.place = self.observed()
        counts = {float(self.optimizer.state.get(each, {}).get("step", 0)) for each in params_of(self.optimizer)}
        assert counts in ({self.model.count}, {self.model.count + 1})
        if counts != {self.model.count}:
            self.straight.step(lambda: self.set_grads(self.straight))
            self.model.step(torch.cat([each.grad.double().flatten() for each in params_of(self.straight)]))

    @rule(moment=MOMENTS, has_closure=st.booleans())
    def step(self, moment, has_closure):
        set_grads, count = functools.partial(self.set_grads, self.optimizer), self.model.count
        set_grads()
        is_allowed = self.place == "uphill" or (self.place == "training" and (has_closure or not self.has_sam))
        self.attempt(lambda: self.optimizer.step(set_grads if has_closure else None), moment, is_allowed, "training")
        assert moment is not None or self.model.count == count + is_allowed

    @precondition(lambda self: self.settings["max_grad_norm"] and self.place != "average")
    @rule()
    def skipped_step(self):
        count, spoil = self.model.count, functools.partial(self.set_grads, self.optimizer, math.nan)
        self.attempt(lambda: self.optimizer.step(spoil), None, True, "training")
        assert self.model.count == count

    @precondition(lambda self: self.place == "training")
    @rule()
    def step_with_a_bad_option(self):
        group = self.optimizer.param_groups[-1]
        group["lr"] = "fast"
        with pytest.raises(TypeError, match="lr must be"):
            self.optimizer.step(functools.partial(self.set_grads, self.optimizer))
        group["lr"] = LR

    @precondition(lambda self: self.has_average)
    @rule(moment=MOMENTS, goes=st.booleans())
    def eval_or_train(self, moment, goes):
        ends_in = "average" if goes else "training" if self.place == "average" else self.place
        call = self.optimizer.eval if goes else self.optimizer.train
        self.attempt(call, moment, not (goes and self.place == "uphill"), ends_in)

    @precondition(lambda self: self.has_average)
    @rule(moment=MOMENTS, goes=st.booleans())
    def eval_weights(self, moment, goes):
        """It gives the average from any place, and changes nothing even if it is interrupted."""
        before = snapshot(self.optimizer)
        interrupted_at(moment, self.optimizer.eval_weights)
        values = list(self.optimizer.eval_weights().values())
        assert_identical(snapshot(self.optimizer), before)
        if goes:
            getattr(self.optimizer, "restore", list)()
            self.optimizer.eval()
            self.place = "average"
            assert_identical(values, params_of(self.optimizer))

    @precondition(lambda self: self.settings["backend"] != "c")
    @rule(backend=st.sampled_from(["single", "foreach"]))
    def change_the_back_end(self, backend):
        for optimizer in (self.optimizer, self.straight):
            optimizer.param_groups[0]["backend"] = backend

    @precondition(lambda self: self.has_sam)
    @rule(moment=MOMENTS, goes=st.booleans())
    def first_step_or_restore(self, moment, goes):
        self.set_grads(self.optimizer)
        ends_in = "uphill" if goes else "training" if self.place == "uphill" else self.place
        call = self.optimizer.first_step if goes else self.optimizer.restore
        self.attempt(call, moment, not goes or self.place == "training", ends_in)

    @rule(way=st.sampled_from(["pickle", "model first", "optimizer first"]), moment=MOMENTS)
    def save_and_load(self, way, moment):
        if way == "pickle":
            self.optimizer = pickle.loads(pickle.dumps(self.optimizer))
            return
        torch.save([params_of(self.optimizer), self.optimizer.state_dict()], file := io.BytesIO())
        weights, saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        self.optimizer = self.new()
        load_model = functools.partial(torch._foreach_copy_, [x.detach() for x in params_of(self.optimizer)], weights)
        with torch.no_grad():
            if way == "model first":
                load_model()
            interrupted_at(moment, lambda: self.optimizer.load_state_dict(saved))
            if moment is not None and not self.optimizer.state:
                self.optimizer.load_state_dict(saved)
            load_model()

    @invariant()
    def the_model_holds_the_right_weights(self):
        assert self.observed() == self.place
        found, slack = self.weights(), self.tolerance * math.sqrt(1 + self.model.count)
        expected = self.model.average if self.place == "average" else self.model.weights
        distance = (found - expected).square().mean().sqrt().item()
        assert distance == pytest.approx(RHO / math.sqrt(len(found)) * (self.place == "uphill"), abs=slack)
        # Schedule-Free computes its way back from the average, and so may differ in the last bits.
        if self.place == "training" and "SGDScheduleFree" not in self.layers:
            assert_identical(found, self.weights(self.straight))

    def teardown(self):
        if hasattr(self, "model"):
            for back in ("restore", "train"):
                getattr(self.optimizer, back, list)()
            self.place = "training"
            self.the_model_holds_the_right_weights()


def search(layers, backends, examples):
    chosen = settings(max_examples=examples, stateful_step_count=25)
    run_state_machine_as_test(lambda: Training(layers.split(), backends), settings=chosen)


QUICK = ["EMA SAM SGD", "SAM EMA Lookahead SGD", "SAM SGDScheduleFree"]
NESTINGS = [
    " ".join([*outer, inner])
    for inner in ("SGD", "SGDScheduleFree")
    for count in range(4)
    for outer in itertools.permutations(["EMA", "Lookahead", "SAM"], count)
]


@pytest.mark.parametrize("layers", QUICK)
def test_any_sequence(layers):
    search(layers, ["single", "foreach"], settings().max_examples // 2)


@pytest.mark.slow
@pytest.mark.parametrize("layers", NESTINGS)
def test_any_sequence_for_every_nesting(layers):
    search(layers, ["single", "foreach", *["c"] * (layers in QUICK)], 2 * settings().max_examples)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["signals are not deferred", "methods nest in any order"])
def test_a_planted_fault_is_found(fault, monkeypatch):
    if fault == "signals are not deferred":
        monkeypatch.setattr("optdsl.runtime.interrupts.Interrupts.defer", lambda self: None)
    else:
        monkeypatch.setattr(nesting, "checked_move", lambda *arguments: (nesting.Move.ONWARD, ()))
    with pytest.raises((AssertionError, ValueError, pytest.fail.Exception)):
        run_state_machine_as_test(
            lambda: Training(QUICK[0].split(), ["foreach"]),
            settings=settings(max_examples=300, phases=["generate"], report_multiple_bugs=False),
        )

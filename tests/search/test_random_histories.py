"""Random lives of an optimizer. After each step it must agree with the interpreter."""

import copy
import pickle

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.support.catalogue import SPECS
from tests.support.device import BACKENDS
from tests.support.oracle import Oracle, params_of, random

ANY_BACKEND = st.sampled_from(BACKENDS)
INDEX = st.integers(0, 5)


class History(RuleBasedStateMachine):
    @initialize(spec=st.sampled_from(SPECS), backend=ANY_BACKEND, busy=st.booleans())
    def start(self, spec, backend, busy):
        self.spec, self.seed = spec, 0
        self.oracle = Oracle(spec, spec.cls(self.new_params(), **(spec.busy_options if busy else {}), backend=backend))

    @property
    def optimizer(self):
        return self.oracle.optimizer

    def new_params(self):
        return [torch.nn.Parameter(self.values(shape)) for shape in self.spec.shapes([(3, 4), (5,)])]

    def values(self, shape, dtype=torch.float64):
        self.seed += 1
        return random(shape, self.seed, dtype)

    def param(self, index):
        params = params_of(self.optimizer)
        return params[index % len(params)]

    @rule(skipped=st.none() | INDEX)
    def step(self, skipped):
        for param in params_of(self.optimizer):
            param.grad = self.values(param.shape, param.dtype)
        if skipped is not None:
            self.param(skipped).grad = None
        self.oracle.resync()
        self.oracle.step()
        self.oracle.check()

    @rule()
    def add_a_group(self):
        if len(self.optimizer.param_groups) < 3:
            self.optimizer.add_param_group({"params": self.new_params()})

    @rule(index=INDEX, busy=st.booleans())
    def change_options(self, index, busy):
        defaults = {option.name: option.default for option in self.spec.program.options}
        groups = self.optimizer.param_groups
        groups[index % len(groups)].update(defaults | (self.spec.busy_options if busy else {}))
        self.step(None)

    @rule(index=INDEX, dtype=st.sampled_from([torch.float64, torch.float32]), transposed=st.booleans())
    def move_or_cast(self, index, dtype, transposed):
        param = self.param(index)
        param.grad = None
        moved = param.data.to(dtype, copy=True)
        param.data = moved.t().contiguous().t() if transposed else moved.contiguous()
        self.step(None)

    @rule(backend=ANY_BACKEND, capturable=st.booleans())
    def switch_back_end(self, backend, capturable):
        self.optimizer.param_groups[0].update(backend=backend, capturable=capturable and self.spec.can_capture)

    @rule()
    def preinitialize(self):
        self.optimizer.preinitialize()

    @rule(backend=ANY_BACKEND)
    def save_and_load(self, backend):
        fresh = self.spec.cls([{"params": group["params"]} for group in self.optimizer.param_groups], backend=backend)
        fresh.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        self.oracle.optimizer = fresh
        self.step(None)

    @rule()
    def pickle_whole(self):
        twin = pickle.loads(pickle.dumps(self.optimizer))
        for old, new in zip(params_of(self.optimizer), params_of(twin), strict=True):
            self.oracle.states[new] = self.oracle.states.pop(old, {})
        self.oracle.optimizer = twin


TestHistories = History.TestCase
TestHistories.settings = settings(stateful_step_count=12)

"""Seeded tensors, and the float64 interpreter following an optimizer step by step."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from optdsl import interpret
from optdsl.interpret import Array, Shape
from optdsl.ir import PRECISIONS, Matrix, Program, walk, with_loops
from optdsl.runtime.optimizer import GeneratedOptimizer
from optdsl.tools.choices import Choices
from optdsl.tracing.arrays import as_array, facts_of, named_by, on_host

# The error that arithmetic in each dtype is allowed, as a share of a tensor's largest value.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5}
# That may be more than a whole update. So a call may also add no more error to a weight than this share of the
# tensor's largest move, and a few of the weight's own last places.
_SHARE_OF_A_MOVE, _LAST_PLACES = 0.01, 4
_NOISY_RUNS = 4  # Runs on noisy inputs, which sample how far rounding can move a result.
_COARSE_NOISE = 0.01  # Over one step of bfloat16, so that each run has 16-bit rounding errors of its own.

_Results = list[interpret.Parameter]


def random(shape: Sequence[int], seed: int, dtype: torch.dtype = torch.float64) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, generator=generator, dtype=wide, device="cpu").to(dtype)


def make_params(
    shapes: Iterable[Shape], dtype: torch.dtype = torch.float64, device: torch.device | str = "cpu"
) -> list[Parameter]:
    return [Parameter(random(shape, seed, dtype).to(device)) for seed, shape in enumerate(shapes)]


def set_grads(params: Iterable[Tensor], step: int) -> None:
    for index, param in enumerate(params):
        param.grad = random(param.shape, 1000 * (step + 1) + index, param.dtype).to(param.device)


def set_grads_of_a_loss(params: Iterable[Tensor], step: int) -> None:
    """Least squares with noisy targets. These gradients agree from step to step, which a rule may adapt to."""
    for index, param in enumerate(params):
        target = random(param.shape, 500 + index) + 0.3 * random(param.shape, 1000 * (step + 1) + index)
        param.grad = param.detach() - target.to(param)


def set_sparse_grads(params: Iterable[Tensor], step: int) -> None:
    """Gradients as an embedding gives them: some rows, out of order and with repeats. One row is all zeros."""
    for index, param in enumerate(params):
        param.grad = _sparse_like(param, seed=1000 * (step + 1) + index).to(param.device)


def _sparse_like(param: Tensor, seed: int) -> Tensor:
    if not (param.ndim and len(param)):
        return random(param.shape, seed, param.dtype).to_sparse()
    generator = torch.Generator().manual_seed(seed)
    named = torch.randint(len(param), (len(param) // 2 + 1,), generator=generator, device="cpu")
    named = torch.cat([named, named[1:3]])
    values = random((len(named), *param.shape[1:]), seed, param.dtype)
    values[named == named[0]] = 0
    return torch.sparse_coo_tensor(named[None], values, param.shape, device="cpu", check_invariants=True)


def params_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def scale_of(expected: Array) -> float:
    """The size that errors are measured against: the largest value, since sums of mixed sign cancel."""
    return float(np.abs(np.asarray(expected))[np.isfinite(expected)].max(initial=0.0))


def _sizes(values: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(values), posinf=0.0))


def error_allowed(expected: Array, tolerance: float) -> Array:
    """The error that each element may have."""
    return np.asarray(tolerance * (scale_of(expected) + _sizes(expected)))


class _Call(NamedTuple):
    method: str | None
    before: list[interpret.Group]
    choices: Choices
    results: _Results


class Oracle:
    """Keeps the interpreter's own trajectory beside an optimizer's.

    The interpreter takes its options from each parameter group, unless `options` gives them. `watch` sees its runs.
    """

    def __init__(
        self,
        program: Program,
        optimizer: torch.optim.Optimizer,
        options: Mapping[str, Any] | None = None,
        watch: interpret.Watch | None = None,
    ) -> None:
        self.program, self.optimizer, self._options, self._watch = program, optimizer, options, watch
        self._lowers_precision = has_matrix_work(program, PRECISIONS)
        self._generator = np.random.default_rng(0)
        self.values: dict[Tensor, Array] = {}
        self.states: dict[Tensor, dict[str, Any]] = {}
        self.shared: dict[int, dict[str, Any]] = {}  # Each group's shared states and modes.
        # How far a parameter's "param", or a state of it, may stray because of 16-bit work or of noise.
        self.slack: dict[tuple[Tensor, str], float] = defaultdict(float)
        # The error that each weight's moves since the last `resync` can account for.
        self.leeway: dict[Tensor, Any] = defaultdict(float)

    def weights(self) -> dict[Tensor, Array]:
        """The optimizer's weights, with the extra bits of exact weights."""
        optimizer = self.optimizer
        in_full = optimizer.float32_weights() if isinstance(optimizer, GeneratedOptimizer) else {}
        return {param: as_array(in_full.get(param, param)) for param in params_of(optimizer)}

    def weight_error_allowed(self, param: Tensor, tolerance: float) -> Array:
        """The error that each weight may have: far less than its update, however small that is beside the weight."""
        return np.asarray(np.minimum(error_allowed(self.values[param], tolerance), self.leeway[param]))

    def resync(self) -> None:
        """Starts again from what the optimizer has stored, so that rounding doesn't build up."""
        self.slack.clear()
        self.shared.clear()
        self.leeway.clear()
        self.values = self.weights()
        for param in self.values:
            if self.states.get(param):
                self.states[param] = {key: as_array(self.optimizer.state[param][key]) for key in self.states[param]}

    def skip_steps(self, count: int) -> None:
        """Moves the optimizer's step counts on, as a later checkpoint would. `resync` then takes them over."""
        for state in filter(None, self.optimizer.state.values()):
            state["step"] = state["step"] + count

    def halve_lr(self) -> None:
        """As a scheduler would."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"] / 2
        if self._options is not None:
            self._options = {**self._options, "lr": self._options["lr"] / 2}

    def step(self) -> None:
        self._follow(None)

    def call(self, method: str) -> None:
        self._follow(method)

    def _follow(self, method: str | None) -> None:
        params, program = params_of(self.optimizer), self.program
        if missing := [param for param in params if param not in self.values]:
            weights = self.weights()
            self.values |= {param: weights[param] for param in missing}
        groups, before = self._groups(), self._groups()
        with (choices := Choices()).recording():
            getattr(self.optimizer, method or "step")()
        interpret.run(program, groups, method, manner=interpret.Manner(choose=choices), watch=self._watch)
        results = _members(groups)
        for param, result in zip(params, results, strict=True):
            self._allow_for_move(param, result)
            self.values[param] = result.value
            if result.state or param in self.states:
                self.states[param] = result.state
        keys = [each.name for each in program.shared] + [each.name for each in program.options if each.is_mode]
        for number, group in enumerate(groups):
            settings = interpret.settings_of(program, group.options)
            self.shared[number] = {key: settings[key] for key in keys}
        self._last_call = _Call(method, before, choices, results)
        if self._lowers_precision:
            self._allow_between([(results, self._rerun(before, exact=True))])

    def allow_for_noise(self, share: float) -> None:
        """Lets the last call's results stray as far as the rule takes them from inputs that are off by this share."""
        before, results, runs = self._last_call.before, self._last_call.results, range(_NOISY_RUNS)
        self._allow_between([(results, self._rerun(self._noisy(before, share))) for _ in runs])
        if self._lowers_precision:
            nearby = (self._noisy(before, _COARSE_NOISE) for _ in runs)
            self._allow_between([(self._rerun(each), self._rerun(each, exact=True)) for each in nearby])

    def _rerun(self, start: list[interpret.Group], exact: bool = False) -> _Results:
        copies = [interpret.Group(list(map(replace, each.params)), dict(each.options)) for each in start]
        manner = interpret.Manner(exact=exact, choose=self._last_call.choices)
        interpret.run(self.program, copies, self._last_call.method, manner=manner)
        return _members(copies)

    def _noisy(self, groups: list[interpret.Group], share: float) -> list[interpret.Group]:
        """With noise on the gradients, and on the states that are arrays."""

        def noisy(x: Any) -> Any:
            return x * self._generator.normal(1, share, x.shape) if np.ndim(x) else x

        def member(param: interpret.Parameter) -> interpret.Parameter:
            return replace(param, grad=noisy(param.grad), state={key: noisy(x) for key, x in param.state.items()})

        return [replace(group, params=list(map(member, group.params))) for group in groups]

    def _groups(self) -> list[interpret.Group]:
        groups, positions = [], count()
        for number, group in enumerate(self.optimizer.param_groups):
            options = {key: on_host(value) for key, value in group.items() if key != "params"}
            options = {**(options if self._options is None else self._options), **self.shared.get(number, {})}
            members = [self._parameter(param, next(positions), options) for param in group["params"]]
            groups.append(interpret.Group(members, options))
        return groups

    def _parameter(self, param: Tensor, position: int, options: Mapping[str, Any]) -> interpret.Parameter:
        seed = 0 if "rounding_seed" in self.program.own_keys else options.get("rounding_seed", 0)
        arrays = self.values[param], as_array(param.grad), self.states.get(param, {})
        return interpret.Parameter(*arrays, named=named_by(param.grad), **facts_of(param, seed, position))

    def _allow_for_move(self, param: Tensor, result: interpret.Parameter) -> None:
        old, new = self.values[param], result.value
        with np.errstate(invalid="ignore"):
            move = scale_of(new - old)
        last_place = result.machine_eps * np.maximum(_sizes(old), _sizes(new))
        self.leeway[param] = self.leeway[param] + _SHARE_OF_A_MOVE * move + _LAST_PLACES * last_place

    def _allow_between(self, pairs: Sequence[tuple[_Results, _Results]]) -> None:
        """Allows twice the most that results differ by through rounding, which another order of a sum may flip."""
        for at, param in enumerate(params_of(self.optimizer)):
            values = [[{"param": each[at].value, **each[at].state} for each in pair] for pair in pairs]
            for key in values[0][0]:
                with np.errstate(invalid="ignore"):
                    self.slack[param, key] += 2 * max(scale_of(np.asarray(a[key]) - b[key]) for a, b in values)


def _members(groups: list[interpret.Group]) -> _Results:
    return [each for group in groups for each in group.params]


def has_matrix_work(program: Program, names: Collection[str]) -> bool:
    """Whether the update or a method has a matrix operation with one of these names."""
    bodies = (variant.body for block in (program, *program.methods) for variant in block.variants)
    nodes = (node for body in bodies for statement in with_loops(body) for node in walk(statement.value))
    return any(isinstance(node, Matrix) and node.name in names for node in nodes)

"""An optimizer on shards beside the same one on whole tensors, and a count of collectives."""

import functools
import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.distributed.world import MESHES
from tests.support.catalogue import BY_STEM, spec_from_text
from tests.support.oracle import params_of, random

BACKENDS = ("single", "foreach", "c")

# Every operator of a reduction, along every axis, from every level, with sizes and guarded state of each level.
EVERY_REDUCTION = """
optimizer EveryReduction:
    option lr: float = 0.1
    option wide: bool = False

    require param.ndim >= 2

    state peaks = squeeze(zeros(amax(param, axis=-1)))
    state lows = zeros(amin(param, axis=-2))
    state matrices = zeros(sum(sum(param, axis=-1), axis=-2))
    state seen = 0
    if wide:
        state trace = zeros(param)

    update:
        change = grad + 0.1 * peaks
        peaks = max(peaks, amax(grad - 5, axis=-1) + 6)
        lows = 0.5 * lows + amin(grad + 5, axis=-2)
        matrices = 0.5 * matrices + amax(lows, axis=-1) + amin(peaks, axis=-2) + sum(lows, axis=-1)
        seen = seen + mean(peaks) + sum(lows) / param.numel + mean(matrices) + amin(grad + 5) + amax(param - 5)
        if wide:
            trace = 0.5 * trace + grad * amax(lows) + sum(grad, axis=-1)
            change = change + 0.01 * trace
        param = param - lr * (change + 0.01 * (lows + matrices + seen)) * param.shape[0] / param.shape[-1]
"""


@functools.cache
def spec_named(stem):
    return spec_from_text(EVERY_REDUCTION) if stem == "every_reduction" else BY_STEM[stem]


class Placed(NamedTuple):
    """A tensor's shape and where it lies. With no mesh it is a plain tensor."""

    shape: tuple[int, ...]
    mesh: str | None = None
    placements: tuple = ()
    dtype: torch.dtype | None = None

    def place(self, whole):
        if self.mesh is None:
            return whole.clone()
        return distribute_tensor(whole.clone(), MESHES[self.mesh], self.placements, src_data_rank=None)


def on(mesh, shape, *placements):
    return Placed(shape, mesh, placements)


def is_in(mesh):
    return MESHES[mesh].get_coordinate() is not None


def shard_like(whole, like):
    """What this rank would hold of `whole` if it were placed as `like` is. It takes no collective."""
    if not isinstance(like, DTensor):
        return whole
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to_local()


def held(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


class Twins:
    """`sharded` and `whole` start alike, and get the same gradients."""

    def __init__(self, cls, layouts, dtype=torch.float64, groups=1, replicas=None, **options):
        self.layouts = layouts
        values = [random(each.shape, seed, each.dtype or dtype) for seed, each in enumerate(layouts)]

        def optimizer(tensors, **more):
            params = list(map(torch.nn.Parameter, tensors))
            return cls([{"params": params[number::groups]} for number in range(groups)], **options, **more), params

        self.sharded, self.params = optimizer(map(Placed.place, layouts, values), process_group=replicas)
        self.whole, self.whole_params = optimizer(map(torch.clone, values))

    def set_grads(self, step, change=lambda grad: grad):
        for index, (layout, param) in enumerate(zip(self.layouts, self.whole_params, strict=True)):
            param.grad = change(random(param.shape, 1000 * (step + 1) + index, param.dtype))
            self.params[index].grad = layout.place(param.grad)

    def step(self):
        self.whole.step()
        self.sharded.step()

    def train(self, steps, start=0):
        for step in range(start, start + steps):
            self.set_grads(step)
            self.step()
        return self

    def check(self, tolerance=1e-12):
        pairs = zip(params_of(self.sharded), params_of(self.whole), strict=True)
        owned = {state.name for variant in self.whole.rule.variants for state in variant.states if state.is_owned}
        saved = self.sharded.state_dict()["state"] if owned else {}
        for index, (param, twin) in enumerate(pairs):
            actual, expected = {"param": param, **self.sharded.state[param]}, {"param": twin, **self.whole.state[twin]}
            assert actual.keys() == expected.keys()
            actual |= {key: saved[index][key] for key in owned & actual.keys() if param.numel()}
            for key, value in actual.items():
                what = f"{key} of parameter {index}, {getattr(param, 'placements', 'plain')} of {tuple(param.shape)}"
                assert value.shape == expected[key].shape, what
                torch.testing.assert_close(
                    held(value),
                    shard_like(expected[key].detach(), value),
                    rtol=tolerance,
                    atol=tolerance,
                    equal_nan=True,
                    msg=lambda text, what=what: f"{what}: {text}",
                )


def first_on_rank_zero(action):
    """So that one rank builds the kernels, and the others find them in the cache."""
    if dist.get_rank() == 0:
        action()
    dist.barrier()
    if dist.get_rank() != 0:
        action()


class Collectives(TorchDispatchMode):
    """Records every collective that reaches torch's dispatcher, with the bytes of its first operand."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented
        if "c10d" in function.namespace and "wait" not in function.__name__:
            self.sizes.append((args[0][0] if isinstance(args[0], list) else args[0]).nbytes)
        return function(*args, **(kwargs or {}))


class LiveBytes(TorchDispatchMode):
    """The most that new tensors hold at once. torch's profiler would miss those that gloo's threads free."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view and not function._schema.is_mutable:
            self._live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(each.nbytes() for each in self._live))
        return result

"""A format and a placement that are defined outside the runtime, each as one class, work like those inside it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import pytest
import torch

from optdsl.optim import SGD, Adafactor, AdamW
from optdsl.runtime.formats import Format
from optdsl.runtime.formats.choice import FOR_STATES
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.placements import Placement
from optdsl.runtime.placements.owners import PLACEMENTS
from tests.support.oracle import assert_identical

BACKENDS = ["single", "foreach"]


@dataclass(frozen=True)
class FixedPoint(Format):
    """The state of matrices, as multiples of 2**-10 in int16. A checkpoint holds them in a dict, as int32."""

    dtype: torch.dtype = torch.int16

    @classmethod
    def suits(cls, param, settings):
        return param.ndim == 2 and settings.state_dtype is None

    @classmethod
    def recognises(cls, key, value):
        return "fixed" in value if isinstance(value, Mapping) else getattr(value, "dtype", None) == torch.int16

    def load(self, stored, extra, work):
        return stored.to(work) / 1024

    def store(self, stored, extra, value, noise, number):
        stored.copy_((value * 1024).round())

    @classmethod
    def fill(cls, held, value):
        super().fill(held, round(value * 1024))

    @classmethod
    def saved_form(cls, value, placement):
        return {"fixed": value.int()}

    @classmethod
    def live_form(cls, saved, placement, param, what):
        return saved["fixed"].short() if isinstance(saved, Mapping) else saved


@dataclass(frozen=True)
class InSlab(Placement):
    """The arrays of a group that has a `slab`, carved out of that one allocation, as pinned memory would be."""

    slab: object

    @classmethod
    def chosen(cls, so_far, param, group, process_group):
        return so_far._replace(states=cls(param.device, group["slab"])) if "slab" in group else so_far

    def empty(self, likes, dtype, shapes=None):
        return [self.slab.take(shape, dtype) for shape in shapes or [like.shape for like in likes]]

    def saved_form(self, param, state, value):
        return value.clone()


class Slab:
    def __init__(self):
        self.memory, self.used = torch.empty(1 << 18, dtype=torch.uint8), 0

    def __deepcopy__(self, memo):
        return self

    def take(self, shape, dtype):
        start, size = self.used, torch.Size(shape).numel() * dtype.itemsize
        self.used += -(-size // 64) * 64
        return self.memory[start : start + size].view(dtype).view(shape)

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() == self.memory.data_ptr()


@pytest.fixture
def fixed_point():
    FOR_STATES.insert(0, FixedPoint)
    yield
    FOR_STATES.remove(FixedPoint)


@pytest.fixture
def in_slab():
    PLACEMENTS.append(InSlab)
    yield
    PLACEMENTS.remove(InSlab)


def made(cls, group=(), dtype=torch.float32, **options):
    params = [torch.ones(shape, dtype=dtype, requires_grad=True) for shape in ((64, 70), (5,), (3, 4))]
    return cls([{"params": params, **dict(group)}], **options)


def weights(optimizer):
    return optimizer.param_groups[0]["params"]


def trained(optimizer, steps):
    """The gradients are multiples of 1/8, so that a few steps with a momentum of 1/2 are exact in fixed point."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in weights(optimizer):
            param.grad = (torch.randint(-16, 16, param.shape, generator=generator) / 8).to(param.dtype)
        optimizer.step()
    return optimizer


def resumed(optimizer, fresh):
    fresh.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with torch.no_grad():
        torch._foreach_copy_(weights(fresh), weights(optimizer))
    return fresh


@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
def test_a_new_format_steps_saves_and_loads(fixed_point, backend):
    options = {"lr": 0.25, "momentum": 0.5, "backend": backend}
    first = trained(made(SGD, **options), range(2))
    assert [state["momentum_buffer"].dtype for state in first.state.values()] == [
        torch.int16,
        torch.float32,
        torch.int16,
    ]
    assert first.state_dict()["state"][0]["momentum_buffer"]["fixed"].dtype == torch.int32
    second = trained(resumed(first, made(SGD, **options)), range(2, 4))
    assert_identical(weights(second), weights(trained(made(torch.optim.SGD, lr=0.25, momentum=0.5), range(4))))


def test_the_integers_of_a_format_are_never_taken_for_floats(fixed_point):
    floats, fixed = (trained(made(SGD, momentum=0.5, foreach=True, state_dtype=x), [0]) for x in (torch.float32, None))
    with pytest.raises(StateError, match=r"has dtype torch\.int16, where torch\.float32 is needed"):
        floats.load_state_dict(fixed.state_dict())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Adafactor, {}),
        (AdamW, {}),
        (AdamW, {"dtype": torch.bfloat16, "state_dtype": torch.int8, "exact_weights": True}),
    ],
)
def test_a_new_placement_steps_saves_and_loads_in_every_format(in_slab, backend, cls, options):
    slab = Slab()
    first = trained(made(cls, {"slab": slab}, backend=backend, **options), range(2))
    second = trained(resumed(first, made(cls, {"slab": slab}, backend=backend, **options)), range(2, 4))
    arrays = [value for state in second.state.values() for key, value in state.items() if key != "step"]
    assert arrays
    assert all(slab.holds(getattr(each, "codes", each)) for each in arrays)
    assert not any(map(slab.holds, torch.utils._pytree.tree_leaves(second.state_dict()["state"])))
    assert_identical(weights(second), weights(trained(made(cls, backend=backend, **options), range(4))))


def test_a_new_format_and_a_new_placement_combine(fixed_point, in_slab):
    slab = Slab()
    ours = trained(made(SGD, {"slab": slab}, lr=0.25, momentum=0.5, foreach=True), range(3))
    buffer = ours.state[weights(ours)[0]]["momentum_buffer"]
    assert (buffer.dtype, slab.holds(buffer)) == (torch.int16, True)
    assert_identical(weights(ours), weights(trained(made(torch.optim.SGD, lr=0.25, momentum=0.5), range(3))))

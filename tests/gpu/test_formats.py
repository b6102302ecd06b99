"""8-bit state, exact weights and stochastic rounding on a GPU."""

import pytest
import torch

from optdsl.optim import SGD, AdamW
from tests.gpu.support import capturable, load_step, rehearsed
from tests.support.catalogue import BY_STEM
from tests.support.oracle import Oracle, assert_identical, backends_of, params_of, resume, set_grads, snapshot, train
from tests.triton.support import params_on

BOTH = {"state_dtype": torch.int8, "exact_weights": True}
FORMATS = {
    "8-bit": (torch.float32, {"state_dtype": torch.int8}),
    "stochastic float16": (torch.float16, {"rounding": "stochastic", "state_dtype": torch.float32}),
    "exact float16": (torch.float16, {"exact_weights": True, "state_dtype": torch.float32}),
    "8-bit and exact bfloat16": (torch.bfloat16, BOTH),
}


def shapes_for(gpu):
    """Rows of whole blocks of codes, rows that end inside one, and a tensor that is too small for codes."""
    return gpu.shapes([(520, 256), (133, 301), (5,)], [(64, 70)])


def build(cls, gpu, dtype=torch.bfloat16, device=None, backend="triton", **options):
    return cls(params_on(device or gpu.device, shapes_for(gpu), dtype), backend=backend, **options)


def decoded(optimizer):
    """A snapshot with the values of the 8-bit states, which differ wherever their codes or scales do."""
    return [{key: value.double() for key, value in tensors.items()} for tensors in snapshot(optimizer)]


@rehearsed()
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("stem", "backend"), [("adamw", "triton"), ("adamw", "foreach"), ("came", "triton"), ("muon", "triton")]
)
def test_a_format_follows_the_interpreter(stem, backend, name, gpu):
    spec, (dtype, options) = BY_STEM[stem], FORMATS[name]
    params = params_on(gpu.device, spec.shapes(shapes_for(gpu)), dtype)
    optimizer = spec.cls(params, **spec.with_lr, **options, backend=backend)
    assert backends_of(optimizer) == {backend}
    Oracle(spec, optimizer).follow(3 if gpu.is_real else 1, resync=True)


@rehearsed()
@pytest.mark.parametrize("name", ["stochastic float16", "exact float16"])
def test_16_bit_weights_get_the_bits_that_they_get_on_the_cpu(name, gpu):
    """Halving is exact, so every back end has the same float32 value before it rounds."""
    dtype, options = FORMATS[name]
    ours = build(SGD, gpu, dtype, lr=0.5, momentum=0.5, **options)
    reference = build(SGD, gpu, dtype, "cpu", "single", lr=0.5, momentum=0.5, **options)
    assert_identical(snapshot(train(ours, 2)), snapshot(train(reference, 2)))


@rehearsed()
def test_exact_weights_equal_a_float32_run(gpu):
    ours = build(AdamW, gpu, lr=1e-4, **BOTH)
    twin = AdamW([each.detach().float() for each in params_of(ours)], lr=1e-4, state_dtype=torch.int8, backend="triton")
    for step in range(50 if gpu.is_real else 2):
        set_grads(params_of(ours), step)
        for param, other in zip(params_of(ours), params_of(twin), strict=True):
            other.grad = param.grad.float()
        ours.step()
        twin.step()
    torch.testing.assert_close(list(ours.float32_weights().values()), params_of(twin), rtol=2**-23, atol=1e-10)


@rehearsed()
def test_a_checkpoint_passes_through_the_cpu_bit_for_bit(gpu):
    first = train(build(AdamW, gpu, **BOTH), 1)
    second = resume(build(AdamW, gpu, **BOTH), resume(build(AdamW, gpu, device="cpu", backend="single", **BOTH), first))
    assert_identical(decoded(train(second, 1, start=1)), decoded(train(first, 1, start=1)))


@rehearsed()
@pytest.mark.parametrize("backend", ["triton", "foreach"])
def test_a_step_never_waits_and_each_replay_draws_new_bits(backend, gpu):
    captured, eager = (
        capturable(BY_STEM["adamw"], backend, gpu.device, torch.bfloat16, shapes_for(gpu), **BOTH) for _ in range(2)
    )
    eager.step()
    replay = gpu.capture(captured.step)
    for step in range(1, 5 if gpu.is_real else 2):
        load_step(eager, step)
        load_step(captured, step)
        with gpu.never_waits():
            eager.step()
        replay()
    assert_identical(decoded(captured), decoded(eager))

"""`per=neuron` reduces over every axis but the parameter's first."""

import pytest
import torch

from tests.support.catalogue import spec_from_text
from tests.support.device import BACKENDS, QUICK_BACKENDS
from tests.support.neurons import KINDS, neuron_spec
from tests.support.oracle import (
    Oracle,
    assert_identical,
    backends_of,
    make_params,
    resume,
    set_grads,
    snapshot,
    train,
)

SHAPES = [(5, 6), (3, 4, 5), (4, 2, 3, 3), (3, 2, 1, 1), (1, 2, 2, 1, 3), (0, 2, 3)]
REDUCTIONS = {
    "sum": lambda rows: rows.sum(1),
    "mean": lambda rows: rows.mean(1),
    "rms": lambda rows: rows.square().mean(1).sqrt(),
    "norm": lambda rows: rows.norm(dim=1),
    "amax": lambda rows: rows.amax(1),
    "amin": lambda rows: rows.amin(1),
}


def laid_out(shape, order, dtype=torch.float64):
    """A parameter whose axes lie in memory in this order."""
    [param] = make_params([shape], dtype)
    param.data = param.data.permute(order).contiguous().permute([order.index(at) for at in range(len(order))])
    return param


@pytest.mark.parametrize("view", ["", "view (-1,)", "view (1, -1)\n    view param.T"])
def test_each_reduction_gives_one_value_for_each_slice_of_the_first_axis(view):
    states = "".join(f"    state of_{name} = zeros({name}(param, per=neuron))\n" for name in REDUCTIONS)
    update = "".join(f"        of_{name} += {name}(grad, per=neuron)\n" for name in REDUCTIONS)
    spec = spec_from_text(f"optimizer Each:\n    {view}\n{states}    update:\n{update}        param -= grad\n")
    params = make_params([(), (5,), *SHAPES[:-1]])
    optimizer = spec.cls(params, backend="single")
    Oracle(spec, optimizer).follow(1)
    for param in params:
        rows = param.grad.reshape(*param.shape[:1] or (1,), -1)
        for name, reduce in REDUCTIONS.items():
            expected = reduce(rows).reshape(param.shape[:1] + (1,) * (param.ndim - 1))
            torch.testing.assert_close(optimizer.state[param][f"of_{name}"], expected)


@pytest.mark.quick(kind=["alone"])
@pytest.mark.quick(form=["single", "differentiable"])
@pytest.mark.parametrize("form", [*BACKENDS, "capturable", "differentiable"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_form_follows_the_interpreter(kind, form):
    shapes = SHAPES[2:4] if form in ("c", "triton") else SHAPES + [(), (5,)] * (kind == "alone")
    spec, options = neuron_spec(kind), {"backend": form} if form in BACKENDS else {form: True, "backend": "single"}
    optimizer = spec.cls([param.detach() for param in make_params(shapes)], **options)
    Oracle(spec, optimizer).follow(2)
    assert options["backend"] in backends_of(optimizer)


@pytest.mark.quick(kind=["alone"], backend=["foreach", "c"], dtype=[torch.float64])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_any_layout_of_the_parameter_and_of_its_gradient(kind, backend, dtype):
    orders = [(0, 2, 3, 1), (2, 3, 1, 0), (1, 0, 2, 3), (0, 1, 2, 3)]
    params = [laid_out((5, 4, 3, 2), order, dtype) for order in orders] + [laid_out((3, 4, 1, 1), orders[0], dtype)]
    oracle = Oracle(spec := neuron_spec(kind), spec.cls(params, backend=backend))
    for step in range(2):
        set_grads(params, step)
        for param in params:
            param.grad = param.grad.contiguous(memory_format=[torch.channels_last, torch.contiguous_format][step])
        oracle.step()
        oracle.check()
    assert backends_of(oracle.optimizer) == {backend}


@pytest.mark.quick(backend=["foreach", "c"], state_dtype=[torch.int8])
@pytest.mark.parametrize("state_dtype", [torch.int8, None], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_exact_weights_and_8_bit_state_stay_in_the_kernels(backend, state_dtype):
    params = [laid_out((30, 16, 3, 3), order, torch.bfloat16) for order in [(0, 1, 2, 3), (0, 2, 3, 1)]]
    optimizer = (spec := neuron_spec("alone")).cls(params, backend=backend, state_dtype=state_dtype, exact_weights=True)
    Oracle(spec, optimizer).follow(2)
    assert backends_of(optimizer) == {backend}


def test_work_on_neurons_alone_needs_no_matrix_stage():
    assert not any(variant.stage for variant in neuron_spec("alone").cls.rule.variants)


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("kind", KINDS[1:])
def test_states_keep_the_first_axis_and_resume(kind, backend):
    def made():
        return neuron_spec(kind).cls(make_params([(4, 2, 3, 3)]), backend=backend)

    optimizer = train(made(), 2)
    [state] = optimizer.state.values()
    assert (state["square"].shape, state["peaks"].shape) == ((4, 1, 1, 1), (4,))
    resumed = resume(made(), optimizer)
    assert_identical(snapshot(train(resumed, 1, start=2)), snapshot(train(optimizer, 1, start=2)))


def test_in_a_routine_a_method_and_a_total():
    spec = spec_from_text("""
def settled(x):
    for _ in range(2):
        x = x @ (x.T @ x) / norm(x, per=neuron)
    return x


optimizer Settled:
    require param.ndim >= 2
    state size = zeros(mean(param, per=neuron))

    update:
        size += norm(grad, per=neuron) / mean(norm(param, per=neuron), per=optimizer)
        param -= 0.01 * settled(grad) / size

    method shrink:
        size /= 2
        param /= 1 + size
""")
    oracle = Oracle(spec, spec.cls(make_params(SHAPES[:4]), backend="foreach"))
    oracle.follow(2)
    oracle.call("shrink")
    oracle.check()


def test_a_view_may_change_under_the_state_of_neurons():
    spec = spec_from_text("""
optimizer Turning:
    option transposed: bool = False
    require param.ndim == 2
    if transposed:
        view param.T
    state size = zeros(mean(param, per=neuron))

    update:
        size += norm(grad, per=neuron)
        param -= grad / size / norm(grad, axis=-1)
""")
    oracle = Oracle(spec, spec.cls(make_params([(4, 6)]), backend="single"))
    for transposed in (False, True):
        oracle.optimizer.param_groups[0]["transposed"] = transposed
        oracle.follow(1)

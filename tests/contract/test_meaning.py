"""Every back end computes what the interpreter does, for every spec."""

import pytest
import torch

from optdsl.runtime.state.layouts import deciding_options
from tests.support.catalogue import ABOVE_THE_NOISE, BY_STEM, ONE_OF_EACH, SPECS
from tests.support.device import BACKENDS, NATIVE, QUICK_BACKENDS, TORCH_BACKENDS
from tests.support.oracle import SHAPES, Oracle, backends_of, make_params, params_of, set_grads

pytestmark = [pytest.mark.parametrize("spec", SPECS, ids=repr), pytest.mark.quick(spec=ONE_OF_EACH)]

FORMS = {backend: {"backend": backend} for backend in BACKENDS} | {
    "single-capturable": {"backend": "single", "capturable": True},
    "foreach-capturable": {"backend": "foreach", "capturable": True},
}
# More than one tile, band, strip and block of small matrices, and rows of each short width.
LARGE_SHAPES = [
    (70001,),
    (300, 700),
    (3, 9001),
    (130, 4100),
    (9000, 8),
    (2, 700, 6),
    (40, 200, 3, 3),
    (70000, 1, 1),
]


def skip_unless_it_takes(spec, form):
    if FORMS[form].get("capturable") and not spec.can_capture:
        pytest.skip("it refuses capturable=True")


@pytest.mark.quick(spec=ONE_OF_EACH, form=[form for form in FORMS if form != "triton"])
@pytest.mark.quick(busy=[True], form=[*TORCH_BACKENDS, "triton"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("busy", [False, True], ids=["default", "busy"])
def test_float64(spec, form, busy):
    skip_unless_it_takes(spec, form)
    options = {**spec.busy_options, "maximize": True} if busy else {}
    optimizer = spec.cls(make_params(spec.shapes(SHAPES)), **options, **FORMS[form])
    assert backends_of(optimizer) == {FORMS[form]["backend"]}
    Oracle(spec, optimizer).follow(2 if form == "triton" else 8)


@pytest.mark.quick(spec=SPECS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_native_kernels_in_the_dtypes_of_training(spec, dtype):
    """Float64 would not show a constant that underflows in float32, or a fault in how 16 bits are loaded and stored."""
    params = make_params(spec.shapes(SHAPES), dtype)
    options = spec.busy_options | ABOVE_THE_NOISE.get(spec.stem, {})
    optimizer = spec.cls(params, **options, maximize=True, backend=NATIVE)
    assert backends_of(optimizer) == {NATIVE}
    Oracle(spec, optimizer).follow(8, resync=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_dtype_in_one_group(spec, backend):
    shapes = spec.shapes([(), (37,), (5, 19)])
    dtypes = (torch.bfloat16, torch.float32, torch.float16)
    params = [param for dtype in dtypes for param in make_params(shapes, dtype)]
    optimizer = spec.cls(params, **spec.with_lr, backend=backend)
    assert backends_of(optimizer) == {backend}
    Oracle(spec, optimizer).follow(2, resync=True)


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_large_shapes(spec, backend):
    shapes = spec.shapes(LARGE_SHAPES[:2] if spec.is_elementwise or spec.has_matrix_stage else LARGE_SHAPES)
    Oracle(spec, spec.cls(make_params(shapes, torch.float32), **spec.with_lr, backend=backend)).follow(2, resync=True)


def test_the_differentiable_form(spec):
    params = [param.detach() for param in make_params(spec.shapes(SHAPES))]
    Oracle(spec, spec.cls(params, **spec.busy_options, differentiable=True)).follow(8)


@pytest.mark.quick(spec=ONE_OF_EACH, form=[form for form in FORMS if form != "triton"])
@pytest.mark.quick(spec=[BY_STEM["adafactor"]])
@pytest.mark.parametrize("form", FORMS)
def test_gradients_that_come_and_go(spec, form):
    skip_unless_it_takes(spec, form)
    optimizer = spec.cls(make_params(spec.shapes([(3, 4), (3, 4), (5,)])), **spec.busy_options, **FORMS[form])
    oracle = Oracle(spec, optimizer)
    for step, missing in enumerate([1, None, 0, None]):
        set_grads(params_of(optimizer), step)
        if missing is not None:
            params_of(optimizer)[missing].grad = None
        oracle.step()
        oracle.check()


@pytest.mark.parametrize("form", [form for form in FORMS if form != "triton"])
def test_options_are_read_at_every_step(spec, form):
    skip_unless_it_takes(spec, form)
    # A change of the options that decide the shapes of states is refused.
    fixed = {name: value for name, value in spec.busy_options.items() if name in deciding_options(spec.cls.rule)}
    optimizer = spec.cls(make_params(spec.shapes([(3, 4), (5,)])), **fixed, **FORMS[form])
    group, oracle = optimizer.param_groups[0], Oracle(spec, optimizer)
    defaults = {name: group[name] for name in spec.busy_options}
    for step, options in enumerate([defaults, spec.busy_options, spec.busy_options, defaults, spec.busy_options]):
        group.update(options)
        set_grads(group["params"], step)
        oracle.step()
        oracle.check()


@pytest.mark.parametrize("backend", BACKENDS)
def test_complex_parameters(spec, backend):
    params = make_params(spec.shapes([(), (7,), (3, 4)]), torch.complex128)
    optimizer = spec.cls(params, **spec.busy_options, maximize=True, backend=backend)
    if spec.is_elementwise or spec.busy_options.get("algorithm") == "adamw":
        assert backends_of(optimizer) == {backend}
        Oracle(spec, optimizer).follow(2)
    else:
        set_grads(params, 0)
        rule = (*spec.cls.rule.measures, spec.cls.rule)[0]
        first = [rule.variant_for(param.ndim).is_elementwise for param in params].index(False)
        with pytest.raises(RuntimeError, match=f"parameter {first} is complex"):
            optimizer.step()

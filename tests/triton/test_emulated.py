"""The compiled PTX gives the interpreter's results, with no misaligned or stray access, stuck barrier or race."""

import pytest
import torch

from tests.support.catalogue import SPECS
from tests.triton import emulated, test_arithmetic, test_kernels
from tests.triton.cases import CASES, CODED, FAMILIES, FLOATS, IN_BLOCKS, IN_METHODS, Case, Layout, Shapes

slow = pytest.mark.slow


@pytest.mark.quick(name=["flat-float32", "flat blocks-8-bit, exact", "folded-bfloat16", "sparse-bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_tiles_and_formats(name, apart):
    case = CASES[name]
    ran = apart(emulated.follow, case)
    assert (ran.tiles, ran.formats) == (case.tiles, case.format.names)


@slow
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_every_spec(spec, apart):
    # A decomposition in float32 can err by more than the oracle allows, on any back end.
    format_ = FLOATS["float64" if spec.has_matrix_stage else "float32"]
    shapes = Shapes(spec.stem, [(31, 64), (47, 64)], set())
    ran = apart(emulated.follow, Case(shapes, format_, options=spec.busy_options))
    assert ran.tiles <= {"flat+", "16x64+"} and ran.formats == format_.names


@pytest.mark.quick(name=["SAM"])
@pytest.mark.parametrize("name", IN_METHODS)
def test_methods_and_measures(name, apart):
    case = IN_METHODS[name]
    ran = apart(emulated.follow, case)
    assert (ran.tiles, ran.formats) == (case.tiles, case.format.names)


@slow
@pytest.mark.parametrize("format_", ["float32", "float64"])
def test_every_reduction(format_, apart):
    layouts = [(2, 15, 504), (2, 381, 8), (441, 7), (19, 7, 8), (130, 2, 3), Layout((248, 23), order=(1, 0))]
    case = Case(Shapes("reductions", layouts, set()), FLOATS[format_], options={"num_warps": True})
    assert apart(emulated.follow, case).tiles >= {"4x256+", "128x8+", "small 8x8+", "thread, exchanged", "transposed"}


@slow
@pytest.mark.parametrize("rule", ["lazy_levels", "CautiousDecay[sparse_adam]"])
def test_all_that_a_sparse_gradient_leads_to(rule, apart):
    shapes = Shapes(rule, [Layout(shape, is_sparse=True) for shape in ((9, 3, 5), (5, 15, 70))], set())
    assert "sparse" in apart(emulated.follow, Case(shapes, FLOATS["float32"])).tiles


@slow
@pytest.mark.parametrize(
    ("rule", "options"),
    [("Centralized[sgd]", {}), ("nor_muon", {"flatten": True, "transposed": True, "parts": 2, "ns_bfloat16": False})],
    ids=["neurons", "views"],
)
def test_rows_that_are_not_the_parameters_own(rule, options, apart):
    channels_last = Layout((10, 6, 3, 3), order=(0, 2, 3, 1), grad_order=(0, 1, 2, 3))
    shapes = Shapes(rule, [(10, 6, 3, 3), channels_last], set())
    assert "strided gradient" in apart(emulated.follow, Case(shapes, FLOATS["float64"], options=options)).tiles


@slow
def test_strides_that_are_counted_in_64_bits(apart):
    """They are for tensors of 2³² elements, so the kernels are compiled for them by force."""
    assert "strided index" in apart(emulated.follow_with_wide_counters, CASES["strided-bfloat16"]).tiles


def test_a_kernel_that_spills_is_compiled_once_more_with_all_registers(apart):
    assert apart(emulated.follow_with_spills, CASES["flat-float32"]) == {("255",)}


def clipped(shapes, format_):
    return Case(shapes, format_, options={"max_grad_norm": 0.5})


@pytest.mark.quick(format_=["float32"])
@pytest.mark.parametrize("format_", ["float32", "float64", "exact float16"])
def test_clipping(format_, apart):
    ran, norm = apart(emulated.clip, clipped(FAMILIES["flat"], FLOATS[format_]))
    assert norm > 100 and "combine" in ran.kernels and FLOATS[format_].names <= ran.formats


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(clipped(FAMILIES["flat"], FLOATS["float32"]), id="flat"),
        pytest.param(clipped(FAMILIES["by matrix"], FLOATS["bfloat16"]), id="by matrix", marks=slow),
        pytest.param(clipped(FAMILIES["small"], FLOATS["float32"]), id="small", marks=slow),
        pytest.param(clipped(IN_BLOCKS["flat blocks"], CODED["8-bit, exact"]), id="blocks", marks=slow),
        pytest.param(clipped(FAMILIES["flat"]._replace(rule="prodigy"), FLOATS["float32"]), id="totals", marks=slow),
    ],
)
def test_a_step_is_skipped_by_its_kernels(case, apart):
    normal, skipped = apart(emulated.skip, case)
    assert skipped == normal


@slow
@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        (test_arithmetic.test_operators, [torch.float32]),
        (test_arithmetic.test_operators, [torch.float64]),
        (test_arithmetic.test_subnormals_are_not_flushed, []),
        (test_arithmetic.test_a_power_of_the_step_is_float64, [2**24 + 1]),
        (test_arithmetic.test_rounding_to_nearest, [torch.bfloat16]),
        (test_arithmetic.test_rounding_to_nearest, [torch.float16]),
        (test_arithmetic.test_every_bfloat16_is_loaded_exactly, []),
        (test_arithmetic.test_stochastic_bits_are_those_of_the_reference, ["first = grad", (503, 10)]),
        (test_kernels.test_reductions_pass_on_what_is_not_finite, [(9, 300), float("nan")]),
        (test_kernels.test_partials_are_combined_in_float64, ["amin", 300, 1]),
        (test_kernels.test_more_tensors_than_one_program_has_lanes, []),
        (test_kernels.test_each_slot_has_its_own_dtype, [torch.float16, torch.float64, torch.float16]),
    ],
    ids=lambda each: each.__name__.removeprefix("test_") if callable(each) else "-".join(map(str, each)),
)
def test_special_values(test, arguments, apart):
    """Here the vendor's math library runs, where Triton's interpreter calls NumPy."""
    apart(emulated.run_test, test, *arguments)

"""The kernels compile for real GPUs, with wide loads and no spills. Nothing here runs them."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.catalogue import BY_STEM, ROOT, SPECS
from tests.triton.support import SPEC_FOLDER

TARGETS = ("sm_80", "sm_90", "sm_100", "gfx942")
ALIGNED = [(768,), (64, 512)]
# With these, every tile for large matrices, the commonest for small ones, and the path without vectors.
OTHERS = [(769,), (33, 301), (128, 96), (512, 8), (1024, 4), (1, 4096), (8, 8, 3, 3), (8, 8, 1, 1), (8, 16, 16)]


def case(path, target, shapes, dtype="float32", **options):
    return {"spec": str(path), "target": target, "shapes": shapes, "dtype": dtype, "options": options}


def bundled(spec, target, shapes, dtype="float32", **options):
    return case(ROOT / "specs" / f"{spec.stem}.opt", target, spec.shapes(shapes), dtype, **options)


def check(cases, tmp_path, fits_in_registers=True):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", "tests.triton.compiling"],
        input=json.dumps(cases),
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    for each, kernels in zip(cases, json.loads(result.stdout), strict=True):
        assert any(kernel["vector"] > 1 for kernel in kernels), each
        for kernel in kernels:
            where = f"{kernel} of {each}"
            assert kernel["spilled"] == 0 or not fits_in_registers, where
            assert not kernel["atomics"] and not kernel["inexact"], where
            assert set(kernel["offset_types"]) <= {"i64"}, where
            if kernel["vector"] > 1:
                assert kernel["wide_loads"] > 0 and not kernel["moves_bytes"], where
        last_sweep = [kernel for kernel in kernels if kernel["vector"] > 1][-1]
        assert last_sweep["wide_stores"] > 0, f"{last_sweep} of {each}"


def test_adafactor_and_adamw(tmp_path):
    adafactor, adamw = BY_STEM["adafactor"], BY_STEM["adamw"]
    cases = [bundled(spec, target, [(64, 512)]) for spec in (adafactor, adamw) for target in TARGETS]
    check([*cases, bundled(adamw, "sm_90", [(768,), (769,)], "bfloat16")], tmp_path)


def test_clipping_and_totals(tmp_path):
    cases = [bundled(BY_STEM["prodigy"], "sm_90", [(64, 512)], "bfloat16", max_grad_norm=1, slice_p=3)]
    check([*cases, bundled(BY_STEM["adamw_schedule_free"], "gfx942", [(64, 512)])], tmp_path)


def test_8_bit_state_and_exact_weights(tmp_path):
    both = {"state_dtype": "int8", "exact_weights": True}
    cases = [bundled(BY_STEM["adamw"], "sm_90", [(64, 512), (64, 72)], "bfloat16", **both)]
    check([*cases, bundled(BY_STEM["lion"], "gfx942", [(64, 512)], "float16", **both)], tmp_path)


def test_other_layouts(tmp_path):
    channels_last = bundled(BY_STEM["adamw"], "sm_90", [(64, 32, 3, 3)], "bfloat16") | {"order": [0, 2, 3, 1]}
    transposed = bundled(BY_STEM["adafactor"], "gfx942", [(64, 512)]) | {"order": [1, 0]}
    check([channels_last | {"row_major_gradient": True}, transposed], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_every_spec(spec, tmp_path):
    cases = [bundled(spec, target, ALIGNED, **spec.busy_options) for target in TARGETS]
    check([*cases, bundled(spec, "sm_90", [*ALIGNED, (769,)], "bfloat16")], tmp_path)
    check([bundled(spec, "sm_90", ALIGNED, "bfloat16", state_dtype="int8", exact_weights=True)], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
def test_every_tile_and_dtype(target, dtype, tmp_path):
    check([bundled(BY_STEM[stem], target, ALIGNED + OTHERS, dtype) for stem in ("adafactor", "adamw")], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_every_operator_and_reduction(target, dtype, tmp_path):
    reductions = case(SPEC_FOLDER / "reductions.opt", target, [(64, 512), (8, 3, 3)], dtype, num_warps=True)
    check([reductions], tmp_path)
    # A thread's 4 elements of 18 float64 states take 144 registers, and each of 512 threads has 128.
    check([case(SPEC_FOLDER / "operators.opt", target, [(768,)], dtype)], tmp_path, dtype != "float64")

"""Each check of the emulated steps can fail: a fault that is planted in a real kernel is found."""

import re
from functools import partial

import pytest

from tests.support.ptx.errors import Divergence, Misaligned, OutOfBounds, Race, Unsupported
from tests.triton import emulated
from tests.triton.cases import CASES


def replaced(pattern, replacement, ptx):
    return re.sub(pattern, replacement, ptx)


FLAT, FOLDED = "flat-float32", "folded-bfloat16"
BARRIER = r"bar\.sync\s+0;"
# A case, an edit of its PTX, and the error that it must cause.
FAULTS = {
    "no barrier between reading and advancing the step": (FLAT, BARRIER, "", Race, r"\.global.*no barrier"),
    "no barrier after a store to shared memory": (
        FOLDED,
        rf"(?s)(st\.shared[^;]*;(?:(?!\.global).)*?){BARRIER}",
        r"\1",
        Race,
        r"\.shared.*no barrier",
    ),
    "a barrier that one warp skips": (
        FLAT,
        BARRIER,
        "{ .reg .pred late; setp.ge.u32 late, %tid.x, 32; @late bar.sync 0; }",
        Divergence,
        "never come",
    ),
    "two programs on one strip": (
        FLAT,
        r"(mov\.u32\s+(%r\d+), %ctaid\.x;)",
        r"\1 and.b32 \2, \2, -2;",
        Race,
        "programs",
    ),
    "a load without its mask": (FLAT, r"@%p\d+ (ld\.global\.(v4\.)?b32)", r"\1", OutOfBounds, "ld.global"),
    "a store without its mask": (FLAT, r"@%p\d+ (st\.global\.(v4\.)?b32)", r"\1", OutOfBounds, "st.global"),
    "shared memory that starts too late": (FOLDED, r"(mov\.b32\s+%r\d+, global_smem)", r"\1+64", OutOfBounds, "shared"),
    "a wrong instruction": (FLAT, r"sqrt\.rn\.f32", "abs.f32", AssertionError, "are wrong"),
    "totals that are never written": (FOLDED, r"\.entry combine\([^{]*\{", r"\g<0> ret;", AssertionError, r"\[nan"),
    "an unknown instruction": (FLAT, r"sqrt\.rn\.f32", "cbrt.rn.f32", Unsupported, "the instruction cbrt"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_code_is_found(fault, apart):
    case, pattern, replacement, error, words = FAULTS[fault]
    with pytest.raises(error, match=words):
        apart(emulated.follow, CASES[case], partial(replaced, pattern, replacement))


def test_a_false_promise_of_alignment_is_found(apart):
    with pytest.raises(Misaligned, match=r"ld\.global\.v4.*not a multiple of 16"):
        apart(emulated.follow, CASES[FLAT], vector=4)


@pytest.mark.slow
def test_rounding_without_its_random_bits_is_found(apart):
    with pytest.raises(AssertionError, match="are wrong"):
        apart(emulated.follow, CASES["flat-bfloat16"], stochastic=False)

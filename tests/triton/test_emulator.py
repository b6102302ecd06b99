"""The emulator itself, on small kernels that are written by hand."""

import math
import struct
from fractions import Fraction

import numpy as np
import pytest

from tests.support.ptx import machine
from tests.support.ptx.errors import Divergence, Misaligned, OutOfBounds, Race, Unsupported
from tests.support.ptx.parsing import parse

# `%out` is the address of a word for each thread, and `%first` that of the first of them.
KERNEL = """
.func (.param .b64 result) twice(.param .b64 x) {
    .reg .b64 %rd<2>;
    ld.param.b64 %rd1, [x];
    add.s64 %rd1, %rd1, %rd1;
    st.param.b64 [result+0], %rd1;
    ret;
}
.visible .entry kernel(.param .u64 .ptr .global .align 1 words) .reqntid 64 {
    .reg .pred %p<4>;
    .reg .b32 %r<9>, %thread;
    .reg .b64 %rd<4>, %first, %out;
    .loc 1 7 3  // rule.py:7:3
    ld.param.b64 %first, [words];
    mad.lo.s32 %thread, %ctaid.x, 64, %tid.x;
    mad.wide.u32 %out, %thread, 8, %first;
    BODY
    ret;
}
"""
THREADS = np.arange(64)
STORE = "st.global.b32 [%out], %r1;"


def run(body, programs=1, words=None):
    words = np.zeros(64 * programs, np.uint64) if words is None else words
    start = words.ctypes.data
    machine.launch(parse(KERNEL.replace("BODY", body)), programs, 64, 1024, [start], [(start, start + words.nbytes)])
    return words


def f32(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def single(value):
    return f"0f{f32(value):08X}"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("div.s32 %r1, -7, 2", -3),
        ("rem.s32 %r1, -7, 2", -1),
        ("mul.hi.s32 %r1, -2, 0x7FFFFFFF", -1),
        ("mul.hi.u32 %r1, -2, 0x7FFFFFFF", 0x7FFFFFFE),
        ("mul.hi.u64 %rd1, -1, 5; cvt.u32.u64 %r1, %rd1", 4),
        ("mad.wide.s32 %rd1, -3, 4, 0x100000000; mov.b64 {%r1, _}, %rd1", -12),
        ("shl.b32 %r1, 1, 32", 0),
        ("shr.u32 %r1, -1, 300", 0),
        ("shr.s32 %r1, -8, 300", -1),
        ("shf.l.wrap.b32 %r1, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r1, 5, 9, 40", 9),
        ("bfe.u32 %r1, 0xABCD, 4, 8", 0xBC),
        ("bfe.s32 %r1, 0xABCD, 4, 8", 0xBC - 256),
        ("bfe.s32 %r1, -1, 4, 0", 0),
        ("bfi.b32 %r1, 0x1FF, 0xA00B, 4, 8", 0xAFFB),
        ("prmt.b32 %r1, 0x33221180, 0x77665544, 0x8710", 0xFF771180),
        ("lop3.b32 %r1, 0xF0, 0xCC, 0xAA, 0x68", 0x68),
        ("mov.b32 %r1, {0x1111, 0x2222}", 0x22221111),
        ("cvt.s32.s8 %r1, 0x180", -128),
        (f"cvt.rzi.s32.f32 %r1, {single(-2.9)}", -2),
        (f"cvt.rzi.s32.f32 %r1, {single(1e20)}", 2**31 - 1),
        (f"cvt.rzi.s32.f32 %r1, {single(math.nan)}", 0),
        (f"cvt.rni.f32.f32 %r1, {single(2.5)}", f32(2)),
        (f"cvt.sat.f32.f32 %r1, {single(math.inf)}", f32(1)),
        (f"cvt.rn.f16x2.f32 %r1, {single(1)}, {single(-2)}", 0x3C00C000),
        ("add.rn.f16x2 %r1, 0x3C00C000, 0x3C003C00", 0x4000BC00),
        (f"copysign.f32 %r1, {single(-1)}, {single(3)}", f32(-3)),
        (f"min.f32 %r1, {single(math.nan)}, {single(3)}", f32(3)),
        (f"min.NaN.f32 %r1, {single(math.nan)}, {single(3)}", f32(math.nan)),
        (f"mul.rn.f32 %r1, 0f00000001, {single(2)}", 2),
        (f"mul.rn.ftz.f32 %r1, 0f00000001, {single(2**30)}", 0),
        (f"fma.rm.f32 %r1, {single(2**-50)}, {single(-(2**-50))}, {single(1)}", f32(1) - 1),
        # The exact sum is just below a tie, and in float64 it is that tie.
        (f"fma.rn.f32 %r1, {single(1 + 2**-23)}, {single(1 - 2**-23)}, {single(2**24 + 2)}", f32(2**24 + 2)),
        (f"setp.ne.f32 %p1, {single(math.nan)}, {single(1)}; selp.b32 %r1, 1, 0, %p1", 0),
        (f"setp.ltu.f32 %p1, {single(math.nan)}, {single(1)}; selp.b32 %r1, 1, 0, %p1", 1),
        ("setp.lt.u32 %p1, -1, 0; selp.b32 %r1, 1, 0, %p1", 0),
        ("setp.gt.f16x2 %p1|%p2, 0x3C00C000, 0; selp.b32 %r2, 1, 0, %p1; selp.b32 %r1, %r2, 7, %p2", 0),
    ],
)
def test_an_instruction(code, expected):
    assert (run(f"{code}; {STORE}") == expected % 2**32).all()


def test_a_fused_multiply_and_add_rounds_once():
    x = np.random.default_rng(0).standard_normal(64)
    code = "ld.global.b64 %rd1, [%out]; mul.rn.f64 %rd2, %rd1, %rd1; neg.f64 %rd2, %rd2;"
    errors = run(f"{code} fma.rn.f64 %rd2, %rd1, %rd1, %rd2; st.global.b64 [%out], %rd2;", words=x.copy())
    assert errors.tolist() == [float(Fraction(each) ** 2 - Fraction(each * each)) for each in x]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.bfly.b32 %r1, %tid.x, 5, 31, -1", THREADS ^ 5),
        ("shfl.sync.idx.b32 %r1, %tid.x, 3, 31, -1", THREADS // 32 * 32 + 3),
        ("redux.sync.add.s32 %r1, %tid.x, -1", THREADS.reshape(2, 32).sum(1).repeat(32)),
        ("and.b32 %r2, %tid.x, 16; shl.b32 %r2, 0xFFFF, %r2; redux.sync.max.s32 %r1, %tid.x, %r2", THREADS | 15),
        ("elect.sync _|%p1, -1; selp.b32 %r1, 1, 0, %p1", THREADS % 32 == 0),
        # Each thread leaves the loop at another turn, and all meet again at the barrier.
        (
            "mov.b32 %r1, 0; $top: add.s32 %r1, %r1, 3; setp.le.s32 %p1, %r1, %tid.x; @%p1 bra $top; bar.sync 0",
            THREADS // 3 * 3 + 3,
        ),
        (
            "{ .param .b64 a; .param .b64 b; st.param.b64 [a], %tid.x; call.uni (b), twice, (a); }"
            "ld.param.b32 %r1, [b]",
            2 * THREADS,
        ),
    ],
)
def test_threads_together(code, expected):
    assert run(f"{code}; {STORE}").tolist() == expected.tolist()


@pytest.mark.parametrize("modifier", ["", ".trans"])
def test_matrices_in_shared_memory(modifier):
    """Each warp stores the numbers of its threads as two 8×8 matrices, and loads the second."""
    start = "and.b32 %r2, %tid.x, 47; shl.b32 %r2, %r2, 4; mad.lo.s32 %r3, %tid.x, 0x20002, 0x10000;"
    store = "stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r2], {0, %r3}; bar.warp.sync -1;"
    load = f"ldmatrix.sync.aligned.m8n8.x1{modifier}.shared.b16 {{%r1}}, [%r2+128];"
    matrices = np.arange(128, dtype=np.uint16).reshape(2, 8, 8)
    expected = (matrices.mT if modifier else matrices).flatten().view(np.uint32)
    assert run(start + store + load + STORE).tolist() == expected.tolist()


def exchange(space, distance, barrier):
    """Each thread stores its number, and loads that of the thread whose number differs by the bits of `distance`."""
    base = "%first" if space == "global" else "global_smem"
    return f"""
        xor.b32 %r2, %thread, {distance};
        mad.wide.u32 %rd1, %thread, 8, {base};
        mad.wide.u32 %rd2, %r2, 8, {base};
        st.{space}.b32 [%rd1+4], %thread;
        {barrier}
        ld.{space}.b32 %r1, [%rd2+4];
        {STORE}"""


@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize(("distance", "barrier"), [(0, ""), (1, "bar.warp.sync -1;"), (32, "bar.sync 0;")])
def test_a_barrier_orders_accesses(space, distance, barrier):
    assert run(exchange(space, distance, barrier)).astype(np.uint32).tolist() == (THREADS ^ distance).tolist()


@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize(("distance", "barrier"), [(1, ""), (32, "bar.warp.sync -1;")])
def test_too_weak_a_barrier_is_a_race(space, distance, barrier):
    with pytest.raises(Race, match=rf"thread 0 of program 0 in `st.{space}.* and thread {distance} .* in `ld.{space}"):
        run(exchange(space, distance, barrier))


def test_no_barrier_orders_programs():
    with pytest.raises(Race, match="in different programs"):
        run(exchange("global", 64, "bar.sync 0;"), programs=2)


def test_threads_may_store_in_one_place_only_if_they_agree():
    assert run("st.global.b32 [%first], 7;", programs=2)[0] == 7
    with pytest.raises(Race):
        run("st.global.b32 [%first], %ctaid.x;", programs=2)


def test_accesses_of_different_sizes_race_only_where_they_overlap():
    code = "setp.eq.b32 %p1, %tid.x, 0; @%p1 st.global.b8 [%first+{}], 1; @!%p1 ld.global.b32 %r1, [%first];"
    assert run(code.format(4))[0] == 2**32
    with pytest.raises(Race):
        run(code.format(3))


def test_what_was_never_written_is_a_nan():
    assert np.isnan(run("st.global.b64 [%out], %rd3;").view(np.float64)).all()
    assert np.isnan(run("ld.shared.b64 %rd1, [global_smem]; st.global.b64 [%out], %rd1;").view(np.float64)).all()


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("ld.global.b32 %r1, [%out+2];", Misaligned, r"\(rule.py:7:3\), thread 0 .* not a multiple of 4"),
        ("ld.shared.v2.b32 {%r1, %r2}, [global_smem+4];", Misaligned, "not a multiple of 8"),
        ("st.global.b8 [%out+8], 1;", OutOfBounds, "thread 63 .* outside every live tensor"),
        ("ld.global.b8 %r1, [%out+-1];", OutOfBounds, "thread 0 "),
        ("ld.global.b8 %r1, [%rd3+0];", OutOfBounds, "outside every live tensor"),
        ("st.shared.b32 [global_smem+1024], 1;", OutOfBounds, "outside its shared memory"),
        ("setp.eq.b32 %p1, %tid.x, 40; @%p1 ret; bar.sync 0;", Divergence, "waits at `bar.sync 0`"),
        ("setp.ne.b32 %p1, %tid.x, 40; @%p1 shfl.sync.bfly.b32 %r1, 1, 1, 31, -1;", Divergence, "thread 32 "),
        ("atom.global.add.u32 %r1, [%out], 1;", Unsupported, "doesn't know the instruction atom\nin `atom.global"),
        ("add.sat.s32 %r1, 1, 2;", Unsupported, r"the modifier \.sat"),
        ("add.rn.bf16 %r1, 1, 2;", Unsupported, r"the type \.bf16"),
        ("mov.u32 %r1, %clock;", Unsupported, "the operand %clock"),
        ("bar.sync 1, 32;", Unsupported, "a barrier for some threads"),
    ],
)
def test_a_fault_is_named(code, error, words):
    memory = np.zeros(64, np.uint64)
    with pytest.raises(error, match=words):
        run(code, words=memory)
    assert not memory.any()

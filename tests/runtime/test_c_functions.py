"""exp, log, tanh, sin, cos, atan2 and powers in the C kernels: their accuracy, their bits, and their vector code."""

import ctypes
import os
import re
import shutil
from functools import cache

import numpy as np
import pytest
import torch

import optdsl
from optdsl.optim import MADGRAD
from optdsl.runtime.backends.c import libraries, toolchain
from optdsl.tools import kernels

# Each formula of `grad` and `param`, with the most ulps by which float32 may miss it.
FORMULAS = {
    **{f"{name}(grad)": 1 for name in ("exp", "log", "sin", "cos")},
    "tanh(grad)": 3.5,
    "atan2(grad, param)": 3.5,
    "grad ** param": 1,
    "grad ** 1.7": 1,
    "where(param > 0, exp(param), 0)": 1,
    "grad ** (1 / 3)": 1,
    "grad ** (-1 / 3)": 2.5,
    "grad ** (2 / 3)": 3,
    "grad ** -(2 / 3)": 4,
    **{f"grad ** {exponent}": 2.5 for exponent in ("0.25", "1.5", "-0.25", "-0.5")},
    # Each rounding may add an ulp, and a root halves what came before it.
    "grad ** (3 / 4)": 3.5,
    "grad ** -0.75": 4.5,
    "grad ** -1.5": 3,
}
SPECIAL = [0, 1, 2, 3, 0.5, 8, 27, 124.99, 125, 1e14, 88.7, 103.9, 1e-45, 1e-40, 2**-126, 3.4028234e38, np.inf, np.nan]

needs_gcc = pytest.mark.skipif(not libraries.HAS_LEVELS or not shutil.which("gcc"), reason="needs gcc on x86-64")


@cache
def rule(formulas=tuple(FORMULAS)):
    states = "".join(f"    state s{at} = zeros(param)\n" for at in range(len(formulas)))
    updates = "".join(f"        s{at} = {formula}\n" for at, formula in enumerate(formulas))
    total = " + ".join(f"s{at}" for at in range(len(formulas)))
    return optdsl.loads(f"optimizer Functions:\n{states}    update:\n{updates}        param -= {total}\n")


@cache
def inputs(dtype):
    """Gradients and parameters: every pair of special values, random bits, and values of ordinary size, shuffled."""
    random, special = np.random.default_rng(0), np.array([*SPECIAL, *np.negative(SPECIAL)], dtype)
    pairs = np.stack(np.meshgrid(special, special)).reshape(2, -1)
    anything = np.frombuffer(random.bytes(2 * 30_000 * special.itemsize), dtype).reshape(2, -1)
    anything = np.where(np.isnan(anything), np.nan, anything)  # No arithmetic gives a signalling NaN.
    ordinary = [random.normal(0, size, (2, 10_000)).astype(dtype) for size in (1, 30)]
    return random.permutation(np.concatenate([pairs, anything, *ordinary], axis=1), axis=1)


def computed(pieces):
    """The formulas' values, a row for each, after a step on one tensor for each piece of the inputs."""
    params = [torch.tensor(piece[1]) for piece in pieces]
    for param, piece in zip(params, pieces, strict=True):
        param.grad = torch.tensor(piece[0])
    optimizer = rule()(params, backend="c")
    optimizer.step()
    return np.stack([torch.cat([optimizer.state[x][f"s{at}"] for x in params]) for at in range(len(FORMULAS))])


def exact(formula, values):
    wider = np.float64 if values.dtype == np.float32 else np.longdouble
    names = {"grad": values[0].astype(wider), "param": values[1].astype(wider), "atan2": np.arctan2}
    # float32 holds an exponent of 1.7 only roughly. NumPy's `**` takes a root for some exponents, and `power` doesn't.
    formula = formula.replace("1.7", str(float(values.dtype.type(1.7))))
    return eval(re.sub(r"grad \*\* (.*)", r"power(grad, zeros_like(grad) + \1)", formula), vars(np) | names)


def assert_accurate(dtype):
    values = inputs(dtype)
    for (formula, limit), found in zip(FORMULAS.items(), computed([values]), strict=True):
        with np.errstate(all="ignore"):
            expected = exact(formula, values)
            rounded = expected.astype(dtype)
            ulps = np.abs(found - expected) / np.spacing(np.nextafter(np.abs(rounded), 0, dtype=dtype))
        same = (found == rounded) | np.isnan(found) & np.isnan(rounded)
        wrong = ~(same | (ulps <= limit)) | (np.signbit(found) != np.signbit(rounded)) & ~np.isnan(rounded)
        assert not wrong.any(), (formula, values[:, wrong][:, :4], found[wrong][:4], ulps[wrong][:4], wrong.sum())


def assert_alike_everywhere(dtype):
    values = inputs(dtype)
    whole = computed([values])
    order = np.argsort(np.abs(values[0]))  # Gives each value other neighbours, and another lane.
    np.testing.assert_array_equal(computed([values[:, order]]), whole[:, order])
    *pieces, _ = np.split(values, np.cumsum([*range(1, 70), *[1, 2, 3] * 50]), axis=1)
    short = computed(pieces)
    np.testing.assert_array_equal(short, whole[:, : short.shape[1]])


DTYPES = [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_they_are_accurate_over_the_whole_range(dtype):
    assert_accurate(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_elements_place_and_neighbours_change_no_bit(dtype):
    assert_alike_everywhere(dtype)


@pytest.mark.slow
@needs_gcc
@pytest.mark.parametrize("way", ["without SLEEF", "without AVX", "unoptimised", "clang"])
def test_other_builds_are_right(way, monkeypatch, tmp_path):
    if way == "clang" and not shutil.which("clang"):
        pytest.skip("needs clang")
    usual = computed([inputs(np.float32)])
    (hiding := tmp_path / "hiding.h").write_text("#include <dlfcn.h>\n#define dlsym(library, name) (void *)0\n")
    flags = {"without SLEEF": f"-include {hiding}", "without AVX": "-mno-avx", "unoptimised": "-O0"}
    monkeypatch.setenv("CC", "clang" if way == "clang" else "gcc")
    monkeypatch.setenv("OPTDSL_CFLAGS", flags.get(way, ""))
    assert_accurate(np.float32)
    assert_alike_everywhere(np.float32)
    if way == "without SLEEF" and torch.backends.cpu.get_cpu_capability() != "DEFAULT":
        assert not np.array_equal(computed([inputs(np.float32)]), usual, equal_nan=True), "SLEEF is never used"


def assembly(cls, dtype, level, monkeypatch, tmp_path):
    """The loops over elements of a rule's library for a level of x86-64, and all of that library."""
    recipes = []
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setattr(libraries, "start", lambda recipe, *_, **__: recipes.append(recipe) or kernels._fail)
    param = torch.ones(4096, dtype=dtype)
    param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match="only being listed"):
        cls([param], backend="c").step()
    (recipe,) = {each for each in recipes if each.defines}
    tools = kernels._for_level(toolchain.find(), level)
    toolchain.compile_to(tools, [*recipe.defines, "-S"], recipe.source, output := tmp_path / "kernels.s")
    text = output.read_text()
    return "".join(re.findall(r"^each_element\w*:.*?\.cfi_endproc", text, re.MULTILINE | re.DOTALL)), text


LEVELS = ["avx2", pytest.param("avx512", marks=pytest.mark.slow)]
STORED = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]


@needs_gcc
@pytest.mark.parametrize("dtype", STORED)
@pytest.mark.parametrize("level", LEVELS)
def test_loops_call_the_widest_forms_of_torchs_sleef(level, dtype, monkeypatch, tmp_path):
    formulas = ("sin(grad) * cos(grad)", "where(param > 0, log(param), tanh(grad))", "atan2(exp(grad), grad ** param)")
    loops, library = assembly(rule(formulas), dtype, level, monkeypatch, tmp_path)
    form = {"avx2": "_ZGVdN8", "avx512": "_ZGVeN16"}[level]
    called = set(re.findall(rf"call\s+{form}v+_vectorised_(\w+)", loops))
    assert called == {"exp", "log", "tanh", "sin", "cos", "pow", "atan2"}
    # A release of torch that hid or renamed one would leave the kernels right, but slow.
    names, loaded = re.findall(r'"(Sleef_\w+)"', library), ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
    assert [hasattr(loaded, name) for name in names] == [True] * len(called)


@needs_gcc
@pytest.mark.parametrize("dtype", STORED)
@pytest.mark.parametrize("level", LEVELS)
def test_a_cube_root_is_inline_vector_code(level, dtype, monkeypatch, tmp_path):
    loops, library = assembly(MADGRAD, dtype, level, monkeypatch, tmp_path)
    assert re.search({"avx2": "vdivps.*ymm", "avx512": "vdivps.*zmm"}[level], loops)
    assert not re.search("pow|dlopen", library)

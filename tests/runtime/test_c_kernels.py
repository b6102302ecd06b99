"""The C kernels: their threads, their stages and their memory."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from optdsl.optim import SGD, Adafactor, AdamW
from optdsl.runtime.backends.c import toolchain
from optdsl.runtime.backends.c.backend import Library
from optdsl.runtime.plan import apply
from optdsl.tools.timing import peak_bytes
from optdsl.tools.workloads import WORKLOADS
from tests.support.catalogue import ROOT
from tests.support.oracle import assert_identical, make_params, params_of, set_grads, snapshot, train

SHAPES = [(700, 900), (200001,), (5, 9001), (9000, 8), (90, 100, 3, 3), (70000, 1, 1), (3, 40, 50), (10,)]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def run(cls=Adafactor, dtype=torch.float32):
    return snapshot(train(cls(make_params(SHAPES, dtype), backend="c"), 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_number_of_threads_changes_no_bit(threads, dtype):
    threads(1)
    expected = run(dtype=dtype)
    for count in (2, 3, 16):
        threads(count)
        assert_identical(run(dtype=dtype), expected)


def test_addresses_change_no_bit():
    def at_offset(offset):
        param = torch.zeros(300 * 500 + offset)[offset:].view(300, 500).copy_(make_params([(300, 500)])[0].data)
        return snapshot(train(Adafactor([param], backend="c"), 2))

    assert_identical(at_offset(1), at_offset(0))


@pytest.mark.skipif(sys.platform != "linux", reason="torch's OpenMP runtime is known only on Linux")
def test_it_finds_torchs_threads():
    assert toolchain.parallel_entry()


def test_each_pass_can_run_alone(monkeypatch):
    def one_at_a_time(self):
        call = self._call
        call.shared, call.threads = call.count, 2
        scratch = torch.empty(self._code.optdsl_scratch_bytes(ctypes.byref(call)), dtype=torch.uint8)
        call.scratch = scratch.data_ptr()
        for call.first_pass in range(self._code.optdsl_passes()):
            call.end_pass = call.first_pass + 1
            self._code.optdsl_run(ctypes.byref(call))
        passes.append(call.end_pass)

    expected, passes = run(), []
    monkeypatch.setattr(apply.Apply, "__del__", lambda self: None)  # Its altered calls must not become a spare.
    monkeypatch.setattr(Library, "command", property(lambda self: lambda: one_at_a_time(self)))
    assert_identical(run(), expected)
    assert max(passes) > 1


def test_two_optimizers_on_two_threads():
    classes = [Adafactor, AdamW, Adafactor, AdamW]
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(run, classes)), list(map(run, classes)))


class Stepping(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return run()[0]["param"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_steps_beside_and_inside_forked_workers(threads):
    threads(2)
    expected = run()[0]["param"]
    loader = torch.utils.data.DataLoader(Stepping(), None, num_workers=2, multiprocessing_context="fork", timeout=120)
    for from_worker in loader:
        assert_identical([from_worker, run()[0]["param"]], [expected, expected])


@pytest.mark.parametrize(
    "shapes", [WORKLOADS["gpt2"][1:14], [(512, 512, 1, 1), (256, 256, 3, 3)] * 4], ids=["transformer", "convolutions"]
)
def test_extra_memory_is_under_two_percent(shapes):
    optimizer = Adafactor([torch.ones(shape) for shape in shapes], backend="c")
    optimizer.preinitialize()
    set_grads(params_of(optimizer), 0)
    assert 0 < peak_bytes(optimizer.step, "cpu") < 0.02 * sum(param.nbytes for param in params_of(optimizer))


def test_the_peak_counts_scratch_that_an_earlier_optimizer_has_left():
    def peak():
        optimizer = Adafactor(make_params([(64, 64)], torch.float32), backend="c")
        optimizer.preinitialize()
        set_grads(params_of(optimizer), 0)
        return peak_bytes(optimizer.step, "cpu")

    assert peak() == peak() > 0


def test_foreach_memory_does_not_grow_with_the_model():
    def peak(count):
        optimizer = train(Adafactor(make_params([(256, 256)] * count, torch.float32), backend="foreach"), 1)
        return peak_bytes(optimizer.step, "cpu")

    assert peak(80) < 1.1 * peak(8)


UNDER_SANITIZERS = """
import torch, optdsl.optim
from tests.support.catalogue import SPECS
from tests.support.oracle import make_params, set_sparse_grads, train

shapes = [(), (17,), (66000,), (1, 1), (131, 1030), (3, 9001), (2100, 7), (500, 6), (70, 30, 3, 3), (1500, 1, 1)]
shapes += [(7300, 3, 3), (66000, 1, 1)]
for spec in SPECS:
    if {chosen}:
        for dtype in {dtypes}:
            params = make_params(spec.shapes(shapes), dtype)
            # The same again, with their axes in memory in the opposite order.
            params += [each.detach().transpose(0, -1).contiguous().transpose(0, -1) for each in params[4:9:2]]
            optimizer = train(spec.cls(params, **spec.busy_options, **{settings}, backend="c"), 2)
            if spec.program.is_lazy:
                set_sparse_grads(params, 0)
                optimizer.step()
print("clean")
"""
CODED = "dict(state_dtype=torch.int8, exact_weights=True)"


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc's sanitizers")
@pytest.mark.parametrize(
    ("chosen", "dtypes", "settings"),
    [
        ("spec.stem == 'adafactor'", "[torch.bfloat16]", "{}"),
        pytest.param("spec.stem in ('adamw', 'came')", "[torch.bfloat16]", CODED, marks=pytest.mark.slow),
        pytest.param("spec.program.is_lazy", "[torch.bfloat16]", "{}", marks=pytest.mark.slow),
        pytest.param(
            "True", "[torch.float32, torch.float64, torch.float16, torch.bfloat16]", "{}", marks=pytest.mark.slow
        ),
    ],
)
def test_the_sanitizers_find_nothing(tmp_path, chosen, dtypes, settings):
    # The sanitizer needs C++'s library at once if anything throws, as a GPU build of torch does when it is imported.
    names = ("libasan.so", "libstdc++.so.6")
    runtime = " ".join(
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip() for name in names
    )
    environment = os.environ | {
        "CC": "gcc",
        "OPTDSL_CFLAGS": "-O1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
        "OPTDSL_CACHE_DIR": str(tmp_path),
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    script = UNDER_SANITIZERS.format(chosen=chosen, dtypes=dtypes, settings=settings)
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "clean\n"), result.stderr[-4000:]
    assert any(b"__asan_report" in entry.read_bytes() for entry in tmp_path.glob("*.so"))


needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
STRICT_CLANG = "clang -Wall -Werror -Wno-pass-failed -Wno-unused-variable -Wno-unused-but-set-variable"


@needs_clang
def test_clang_builds_them_without_warnings(monkeypatch):
    expected = run()
    monkeypatch.setenv("CC", STRICT_CLANG)
    torch.testing.assert_close(run(), expected)


@pytest.mark.slow
@needs_clang
@pytest.mark.parametrize("settings", [{}, {"state_dtype": torch.int8, "exact_weights": True}], ids=["pairs", "coded"])
def test_clang_gives_narrow_formats_the_same_bits(monkeypatch, settings):
    def weights():
        return params_of(train(AdamW(make_params(SHAPES, torch.bfloat16), lr=0.1, backend="c", **settings), 3))

    expected = weights()
    monkeypatch.setenv("CC", STRICT_CLANG)
    assert_identical(weights(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("cls", "shape"), [(SGD, (2**31 + 4099,)), (Adafactor, (2**16 + 3, 2**15))])
def test_more_than_2_to_the_31_elements(cls, shape):
    param = torch.ones(shape, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    param.grad.view(-1)[-1] = -1
    cls([param], lr=0.5, rounding="nearest", backend="c").step()
    flat = param.view(-1)
    assert (flat[:-1].amin(), flat[:-1].amax(), flat[-1]) == (0.5, 0.5, 1.5)

"""`optdsl build --kernels` leaves libraries in a package, and a step needs no compiler for those."""

import importlib
import shutil
from pathlib import Path

import pytest
import torch

import optdsl
from optdsl.cli import main
from optdsl.runtime.backends.c import libraries, toolchain
from optdsl.runtime.plan import routing
from optdsl.tools import kernels
from tests.support.oracle import make_params, params_of, train

pytestmark = pytest.mark.skipif(not libraries.HAS_LEVELS, reason="kernels are built ahead for Linux on x86-64")

LEVEL = torch.backends.cpu.get_cpu_capability().lower()
PLAIN = """
optimizer Ahead:
    option lr: float = 0.1
    option squared: bool = False
    update:
        param = param - lr * (grad ** 2 if squared else grad)
"""
BY_ROWS = """
optimizer Ahead:
    option lr: float = 0.1
    require param.ndim >= 2
    update:
        param = param - lr * mean(grad, axis=-1)
"""


@pytest.fixture
def build(tmp_path, monkeypatch, request):
    """Builds a spec for float32, and for this processor's level unless told otherwise. It returns the class."""
    name = f"ahead_{abs(hash(request.node.name))}"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "_folders", {})
    monkeypatch.setattr(kernels, "_DTYPES", (torch.float32,))
    every_level = libraries.LEVELS

    def run(text, *arguments, levels=(LEVEL,)):
        monkeypatch.setattr(libraries, "LEVELS", {level: every_level[level] for level in levels})
        (spec := tmp_path / f"{name}.opt").write_text(text)
        assert main(["build", str(spec), "-o", str(tmp_path), "--kernels", *arguments]) == 0
        importlib.invalidate_caches()
        return importlib.import_module(name).Ahead

    return run


@pytest.fixture
def drop_compiler(tmp_path, monkeypatch):
    def drop():
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.setenv("OPTDSL_CACHE_DIR", str(tmp_path / "empty cache"))
        toolchain._search.cache_clear()
        routing.warn_once.cache_clear()

    yield drop
    toolchain._search.cache_clear()


def check(cls, shapes, backend="c", **options):
    ours, plain = (train(cls(make_params(shapes, torch.float32), backend=x, **options), 2) for x in (backend, "single"))
    torch.testing.assert_close(params_of(ours), params_of(plain))


def test_every_shape_has_a_library(build, drop_compiler):
    cls = build(BY_ROWS)
    drop_compiler()
    # The last is large enough for a library of its own, which is not among them.
    check(cls, [(9, 7), (3, 500), (5, 2, 1, 1), (5, 2, 3, 3), (256, 32, 3, 3), (96, 48, 5, 5)])


def test_the_processor_decides_the_level(build, drop_compiler, monkeypatch, tmp_path):
    cls = build(PLAIN, levels=list(libraries.LEVELS))
    built = {
        level: {each.read_bytes() for each in tmp_path.glob(f"*/prebuilt/{level}/*")} for level in libraries.LEVELS
    }
    assert len(set().union(*built.values())) >= 4  # The reader of fingerprints may be alike in all three.
    drop_compiler()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    check(cls, [(37,)])
    assert [folder.name for folder in libraries._folders] == ["default"]


@pytest.mark.slow
def test_a_library_that_calls_sleef_names_no_path(build, drop_compiler, tmp_path):
    cls = build(PLAIN.replace("else grad", "else tanh(grad)"), levels=list(libraries.LEVELS))
    built = {
        level: b"".join(map(Path.read_bytes, tmp_path.glob(f"*/prebuilt/{level}/*"))) for level in libraries.LEVELS
    }
    assert [level for level, code in built.items() if b"Sleef_tanh" in code] == ["avx2", "avx512"]
    assert torch.__path__[0].encode() not in b"".join(built.values())
    drop_compiler()
    check(cls, [(37,)])


def test_other_options_need_a_compiler_or_their_own_kernels(build, drop_compiler, tmp_path):
    cls = build(PLAIN, "--set", "max_grad_norm=1")
    drop_compiler()
    check(cls, [(37,)], max_grad_norm=1.0)
    with pytest.warns(UserWarning, match="'no-such-compiler' was not found"):
        check(cls, [(37,)], backend="auto", squared=True)
    with pytest.raises(RuntimeError, match=r"don't cover this step.*'no-such-compiler' was not found.*--set"):
        check(cls, [(37,)], squared=True)


def test_a_library_that_is_outdated_or_cut_short_is_never_run(build, tmp_path):
    build(PLAIN.replace("param - lr", "param + lr"))([torch.ones(1)])
    (folder,) = tmp_path.glob(f"*/prebuilt/{LEVEL}")
    outdated = shutil.copytree(folder, tmp_path / "outdated")
    build(PLAIN)
    assert len(list(folder.iterdir())) == 2
    for library in folder.iterdir():
        library.write_bytes(library.read_bytes()[:999])
    shutil.copytree(outdated, folder, dirs_exist_ok=True)
    check(optdsl.load(next(tmp_path.glob("*.opt"))), [(37,)])


@pytest.mark.parametrize(
    ("arguments", "compiler", "status", "message"),
    [
        (["--kernels", "--set", "sqared=True"], "", 2, "sqared"),
        (["--kernels", "--set", "squared=3.5"], "", 2, "squared can't be 3.5"),
        (["--set", "squared=True"], "", 2, "needs --kernels"),
        (["--kernels"], "no-such-compiler", 1, "--kernels needs"),
    ],
)
def test_a_refused_build_writes_nothing(arguments, compiler, status, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CC", compiler)
    (spec := tmp_path / "ahead.opt").write_text(PLAIN)
    assert main(["build", str(spec), "-o", str(tmp_path / "out"), *arguments]) == status
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()

"""Comments, docstrings, choices and file names stay text in generated code, and output grows in proportion."""

import importlib
import inspect
import json

import pytest

from benchmarks.build_scaling import built_bytes, stacked_adafactor
from optdsl.cli import main
from optdsl.frontend import analyse, read_source
from tests.support.catalogue import Spec
from tests.support.device import BACKENDS
from tests.support.oracle import Oracle, make_params

# If any of this were run or compiled, it would leave a file or fail.
RUN = "open('ran', 'w')"
AWKWARD = {
    "quotes": f'""" + str({RUN}) + """ \'\'\' "',
    "comment closers": "*/ #error /* **// *??/",
    "braces": "{{ 1 / 0 }} {% include 'nothing' %} {# {0} %s",
    "escapes": r"\N{nothing} \u12 \x \0",
    "a last backslash": "C:\\",
    "a last trigraph": "what??/",
    "an encoding": "-*- coding: nothing -*-",
    "line ends of other kinds": f"a\x0c{RUN}\x0b{RUN}\x1c{RUN}\x85{RUN}\u2028{RUN}\u202e",
    "code": "math.inf ops.x each.y torch.z tiles.w -> Any: Reduced( (, [",
}
SPEC = """# {text}
def halved(x):
    {string}
    for _ in range(1):  # {text}
        # {text}
        x = x.T.T  # {text}
    return x / 2  # {text}

optimizer Wordy:
    {string}

    option lr: float = 0.1  # {text}
    option mode: {string} | "plain" = {string}
    require mode == {string} or lr > 0  # {text}
    require param.ndim >= 2
    state seen = zeros(param)  # {text}
    report rate = lr  # {text}

    update:
        rate = lr * 2  # {text}
        size = rate / step  # {text}
        rows = rms(grad, axis=-1)  # {text}
        # {text}
        seen = seen + halved(grad) / rows
        if mode == {string}:  # {text}
            param = param - size * seen  # {text}
"""


def built(path, monkeypatch):
    """The spec, with the class that `optdsl build` writes for it."""
    out = path.parent / "out put é"
    assert main(["build", str(path), "-o", str(out)]) == main(["build", "--check", str(path), "-o", str(out)]) == 0
    monkeypatch.syspath_prepend(out)
    spec = Spec(path.stem, analyse(read_source(path)).program)
    spec.__dict__["cls"] = getattr(importlib.import_module(path.stem), spec.program.name)
    return spec


def assert_runs(spec):
    for backend in BACKENDS:
        Oracle(spec, spec.cls(make_params([(3, 5)]), backend=backend)).follow(2)


@pytest.mark.quick(kind=["code", "braces", "a last trigraph"])
@pytest.mark.filterwarnings("error::SyntaxWarning", "error:invalid escape")
@pytest.mark.parametrize("kind", AWKWARD)
def test_words_stay_words(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = AWKWARD[kind]
    string = '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    # A folder can have any name, and in a project it shows in each file's header.
    (tmp_path / "pyproject.toml").touch()
    path = tmp_path / f"x {text}\n{RUN}*" / f"wordy {kind}.opt"
    path.parent.mkdir(parents=True)
    path.write_text(SPEC.format(text=text, string=string), encoding="utf-8")
    spec = built(path, monkeypatch)
    assert_runs(spec)
    if text.isprintable():
        assert inspect.signature(spec.cls).parameters["mode"].default == text
        assert spec.cls.__doc__.startswith(text)
    assert not list(tmp_path.rglob("ran"))


def test_spaces_and_accents_in_paths(tmp_path, monkeypatch):
    path = tmp_path / "mes spécifications" / "pas à pas.opt"
    path.parent.mkdir()
    (path.parent / "moitié.opt").write_text("def moitié(x):\n    return x / 2\n", encoding="utf-8")
    text = "from moitié import moitié\noptimizer Pas:\n    update:\n        param -= moitié(grad)\n"
    path.write_text(text, encoding="utf-8")
    assert_runs(built(path, monkeypatch))


@pytest.mark.parametrize("code", [RUN, f"eval({json.dumps(RUN)})", "__import__('os').mkdir('ran')"])
@pytest.mark.parametrize("line", ["option a: float = {}", "require {}", "state s = {}", "update: param = {}"])
def test_python_in_a_spec_is_refused_and_not_run(code, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.opt").write_text(f"optimizer A:\n    {line.format(code)}\n    update: param -= grad\n")
    assert main(["build", "a.opt"]) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.opt"]


def test_an_import_never_reaches_a_python_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "helpers.py").write_text(RUN)
    (tmp_path / "a.opt").write_text("from helpers import f\noptimizer A:\n    update: param -= f(grad)\n")
    assert main(["build", "a.opt"]) == 1
    assert not (tmp_path / "ran").exists()


def test_output_grows_in_proportion():
    one, five, ten = (built_bytes(stacked_adafactor(copies)) for copies in (1, 5, 10))
    assert ten < 10 * one
    # The second five copies add about as much each as the first.
    assert (ten - five) / 5 < 1.15 * (five - one) / 4

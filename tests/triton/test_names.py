"""Generated kernels reach every field, number and map by a name, and no name of a user's can disturb one."""

import ast

import pytest
import triton

from benchmarks.kernels.cases import Case
from benchmarks.kernels.offline import compile_apart
from optdsl.runtime.backends.triton.pipeline import Numbering
from tests.support.catalogue import ROOT, SPECS
from tests.support.oracle import Oracle
from tests.triton.support import SPEC_FOLDER, each_device, local_spec, params_on

Fields = Numbering("first", "second")


def unnamed_integers(code):
    """The lines with an integer that is neither a keyword's value nor compared. A rule's own numbers are floats."""
    lines, nodes = [], [ast.parse(code)]
    for node in nodes:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            lines.append(node.lineno)
        elif isinstance(node, ast.Compare):
            nodes += [each for each in (node.left, *node.comparators) if not isinstance(each, ast.Constant)]
        elif not (isinstance(node, ast.keyword) and isinstance(node.value, ast.Constant | ast.UnaryOp)):
            nodes += ast.iter_child_nodes(node)
    return lines


def test_no_kernel_of_the_catalogue_has_a_bare_position():
    assert unnamed_integers("f(entry, 3) != 0\nf(axis=-1) != 0\nf(dtype=config.dtypes[2])") == [1, 3]
    paths = list((ROOT / "generated").rglob("triton_kernels.py"))
    assert len(paths) >= len(SPECS)
    assert {path: lines for path in paths if (lines := unnamed_integers(path.read_text(encoding="utf-8")))} == {}


@each_device
def test_a_rule_may_use_the_names_that_a_numbering_does(device):
    spec = local_spec("clashes")
    Oracle(spec, spec.cls(params_on(device, [(5,)]), backend="triton")).follow(3)


@pytest.mark.slow
def test_a_rule_with_those_names_compiles():
    [kernels] = compile_apart([Case(str(SPEC_FOLDER / "clashes.opt"), [(5,)])])
    assert kernels and all(kernel.stores for kernel in kernels)


def test_tritons_cache_tells_apart_kernels_that_differ_only_in_a_numbering(monkeypatch):
    def kernel():
        return Fields.first

    def key_with(*names):
        monkeypatch.setitem(globals(), "Fields", Numbering(*names))
        return triton.JITFunction(kernel).cache_key

    assert key_with("first", "second") == key_with("first", "second") != key_with("second", "first")

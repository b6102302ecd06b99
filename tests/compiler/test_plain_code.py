"""Generated code reads as a person's would: no name only passes a value on, and a chain of conditions uses `elif`."""

import ast
import re
from itertools import pairwise
from pathlib import Path

import pytest

GENERATED = Path(__file__).parents[2] / "generated" / "optdsl_generated"
FILES = ["routines.py", "single.py", "foreach.py", "general.py", "sharded.py", "triton_kernels.py"]


def is_copy(node):
    return isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and isinstance(node.value, ast.Name)


def names_in(nodes, context):
    found = (node for each in nodes for node in ast.walk(each))
    return [node.id for node in found if isinstance(node, ast.Name) and isinstance(node.ctx, context)]


def copies_of_copies(block):
    copies = set()
    for node in block:
        if is_copy(node) and node.value.id in {node.targets[0].id, *copies}:
            yield node
        if isinstance(node, ast.Assign):
            copies = copies | {node.targets[0].id} if is_copy(node) else copies - {*names_in(node.targets, ast.Store)}


def passed_on(block, function):
    """The copies of a name that the line before them assigns, and that nothing else reads."""
    for made, copy in pairwise(block):
        is_pair = is_copy(copy) and isinstance(made, ast.Assign) and copy.value.id in names_in(made.targets, ast.Store)
        if is_pair and names_in([function], ast.Load).count(copy.value.id) == 1:
            yield copy


def faults(source, spreads_by_copying=False):
    """In a kernel a copy may also give a value a finer level, and that one has a name of its own."""
    for function in (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)):
        pending = [function]
        while pending:
            node = pending.pop()
            for block in (node.body, getattr(node, "orelse", [])):
                pending += (each for each in block if isinstance(each, ast.If | ast.For))
                yield from (("a copy of a copy", each.lineno) for each in copies_of_copies(block))
                if not spreads_by_copying:
                    yield from (("a name passes a value on", each.lineno) for each in passed_on(block, function))
            match node:
                case ast.If(orelse=[ast.If() as inner]) if inner.col_offset > node.col_offset:
                    yield "an else holds only an if", inner.lineno


@pytest.mark.parametrize("name", FILES)
def test_the_catalogues_python_is_plain(name):
    paths = sorted(GENERATED.rglob(name))
    found = [(path, *fault) for path in paths for fault in faults(path.read_text(), name.startswith("triton"))]
    assert paths
    assert not found


def test_the_catalogues_c_has_no_else_that_holds_only_an_if():
    nested = re.compile(r"^( *)} else {\n\1    if .*{\n(?:\1    [ }].*\n)*\1}$", re.MULTILINE)
    assert nested.search("} else {\n    if (a) {\n        b = c;\n    }\n}")
    assert not [path for path in GENERATED.rglob("kernels.c") if nested.search(path.read_text())]


@pytest.mark.parametrize(
    ("lines", "fault"),
    [
        (["a = a"], "a copy of a copy"),
        (["a = b", "f(a)", "c = a"], "a copy of a copy"),
        (["a = f()", "b = a"], "a name passes a value on"),
        (["if a:", "    f()", "else:", "    if b:", "        g()"], "an else holds only an if"),
    ],
)
def test_each_fault_is_found(lines, fault):
    assert [kind for kind, _ in faults("\n    ".join(["def update():", *lines]))] == [fault]

"""What the language server says about each kind of name, in specs that are whole and in ones that are being typed."""

import random
from pathlib import Path

import pytest

from optdsl.check import draft
from optdsl.diagnostics import Log
from optdsl.diagnostics.source import Source
from optdsl.frontend import find_on_disk, read_source
from optdsl.lsp.checking import Checker, OutdatedError
from optdsl.lsp.cursor import cursor_at
from optdsl.lsp.files import Files
from optdsl.lsp.hover import described, levels_at
from optdsl.lsp.lookup import completions_at, symbol_at
from optdsl.lsp.mending import mended
from optdsl.syntax import parse, tree
from optdsl.syntax.unfinished import statements_of
from tests.editors.editor import CURSOR
from tests.support.catalogue import ROOT

FILES, CHECKER = Files({}), Checker()
SPEC = '''from parts import adam, average as slow, decay
from stacks import as_matrices


def limited(x, limit=1):
    """No larger than the limit."""
    size = rms(x)
    return x / max(1, size / limit)


optimizer Rule:
    option lr: float = 1e-2  # Step size.
    option kind: "a" | "b" | None = "a"
    option weight_decay = 0.1
    is_wide = param.ndim >= 2

    state largest = 0  # So far.

    update:
        param *= decay(lr)
        scale = lr
        if is_wide:
            scale = rms(grad, axis=-1)
            grad = grad / scale
        elif kind == "a":
            grad = grad * scale
        largest = max(largest, limited(norm(grad)))
        param -= scale * limited(
            adam(grad, debias=False),
            limit=2,
        ) + slow(grad, 0.99) * exp_avg

    method reset:
        zero = 0
        largest = zero
'''
WRAPPER = """optimizer Half[Inner]:
    update:
        keep, move = Inner()
        param = param * keep - move * Inner.lr
"""
DERIVED = """from adamw import AdamW as Base
from cautious import Cautious

optimizer Mine(Cautious[Base]):
    option eps = 1e-6
    require beta1 > weight_decay
"""


def cursor_in(marked, spec=SPEC):
    """`marked` is a piece of the spec, or `old => new`."""
    old, _, new = marked.partition(" => ") if " => " in marked else (marked.replace(CURSOR, ""), "", marked)
    assert spec.count(old) == 1
    before, after = spec.replace(old, new).split(CURSOR)
    source = Source(str(ROOT / "rule.opt"), before + after)
    return cursor_at(source, before.count("\n") + 1, len(before) - before.rfind("\n"))


def levels(cursor):
    source = cursor.word.span.source
    return levels_at(cursor.word.span, CHECKER.program_of(source, source.text, FILES)).replace("*", "")


@pytest.mark.parametrize(
    ("marked", "shown"),
    [
        ("decay(‸lr)", ["option lr: float = 0.01", "Step size."]),
        ("elif ki‸nd", ['option kind: "a" | "b" | None = "a"']),
        ("option ‸weight_decay", ["option weight_decay: float = 0.1", "shrinks the parameter"]),
        ("max(largest‸", ["state largest = 0", "So far."]),
        ("* ‸exp_avg", ["state exp_avg = zeros(x)"]),
        ("if ‸is_wide", ["is_wide = param.ndim >= 2"]),
        ("‸limited(norm", ["def limited(x, limit=1)", "No larger than the limit."]),
        ("‸adam(grad", ["def adam(x, lr=1, debias=True, betas=..., eps=..., exp_avg=..., exp_avg_sq=...)"]),
        ("‸limit=2", ["limit=1", "An argument of `limited`"]),
        ("‸rms(x)", ["rms(x, axis=..., per=...)", "root mean square"]),
        ("param.‸ndim", ["param.ndim", "rank"]),
        ("‸state largest", ["kept for each parameter"]),
        ("= ‸zero", ["zero"]),
    ],
)
def test_hover_describes_a_name(marked, shown):
    text = described(symbol_at(cursor_in(marked), FILES))
    assert [each for each in shown if each not in text] == []


@pytest.mark.parametrize(
    ("spec", "marked", "expected"),
    [
        (SPEC, "‸scale = lr", "Level: group"),
        (SPEC, "grad / ‸scale", "Level: row"),
        (SPEC, "grad * ‸scale", "Level: group"),
        (SPEC, "-= ‸scale", "Level:\n- group at rank 0 or 1\n- row at rank 2 or more"),
        (SPEC, "‸size = ", "Level: tensor"),
        (SPEC, "return ‸x", "Level: tensor or element"),
        (SPEC, "state ‸largest", "Level: tensor"),
        (SPEC, "* ‸exp_avg", "Level: element"),
        (SPEC, "= ‸zero", "Level: group"),
        (WRAPPER, "- ‸move", "Level: element"),
    ],
    ids=lambda each: each[:16],
)
def test_a_level_is_that_of_the_value_at_that_place(spec, marked, expected):
    assert levels(cursor_in(marked, spec)) == expected


@pytest.mark.parametrize("fault", ["decay(lr", "decay(lr) *", "decai(lr)", '"decay(lr)', "decay(lr))"])
def test_an_error_elsewhere_changes_no_answer(fault):
    cursor = cursor_in("grad / ‸scale", SPEC.replace("decay(lr)", fault).replace("weight_decay =", "more: float ="))
    assert levels(cursor) == "Level: row"
    assert [each.line for each in symbol_at(cursor, FILES).places] == [23]


def test_a_check_stops_at_an_edit_and_leaves_no_result(monkeypatch):
    files, checker = Files({}), Checker()
    monkeypatch.setattr(files, "find", lambda *arguments: files.edited.set() or FILES.find(*arguments))
    with pytest.raises(OutdatedError):
        checker.check("mine.opt", DERIVED, files)
    assert checker.check("mine.opt", DERIVED, FILES).program.name == "Mine"


def test_what_follows_from_a_broken_line_has_no_level():
    assert levels(cursor_in("grad / ‸scale", SPEC.replace("rms(grad, axis=-1)", "rms(grad, axis="))) == ""


@pytest.mark.parametrize(
    ("spec", "marked", "file", "line"),
    [
        (SPEC, "from ‸parts", "parts", '"""Parts'),
        (SPEC, "import ‸adam", "parts", "def adam("),
        (SPEC, "as ‸slow", "parts", "def average("),
        (SPEC, "+ ‸slow", "parts", "def average("),
        (SPEC, "‸debias=", "parts", "def adam("),
        (SPEC, "debias=False => ‸eps=1", "parts", "option eps"),
        (SPEC, "* ‸exp_avg", "parts", "state exp_avg ="),
        (SPEC, "option ‸weight_decay", "parts", "option weight_decay"),
        (SPEC, "size / ‸limit", "rule", "def limited("),
        (SPEC, "grad / ‸scale", "rule", "scale = rms("),
        (SPEC, "grad * ‸scale", "rule", "scale = lr"),
        (SPEC, "‸largest = zero", "rule", "state largest"),
        (WRAPPER, "= ‸Inner()", "rule", "optimizer Half"),
        (WRAPPER, "‸Inner.lr", "rule", "optimizer Half"),
        (DERIVED, "(‸Cautious", "cautious", "optimizer Cautious"),
        (DERIVED, "[‸Base", "adamw", "optimizer AdamW"),
        (DERIVED, "option ‸eps", "adam", "option eps"),
        (DERIVED, "‸beta1", "parts", "option betas"),
    ],
    ids=lambda each: each[:16],
)
def test_a_name_leads_to_its_declaration(spec, marked, file, line):
    place = symbol_at(cursor_in(marked, spec), FILES).places[-1]
    assert Path(place.source.path).stem == file
    assert place.source.text.split("\n")[place.line - 1].strip().startswith(line)


@pytest.mark.parametrize(
    ("spec", "marked", "offered", "absent"),
    [
        (SPEC, "decay(lr) => lr * (‸", "lr kind scale is_wide slow_exp_avg grad limited rms if", "size zero beta1 x="),
        (SPEC, "size = rms(x) => size = rms(x) + ‸", "x limit step sqrt adam", "grad lr largest"),
        (SPEC, "zero = 0 => ‸", "largest param if", "scale option return"),
        (SPEC, "zero = 0\n        largest = zero => ‸", "largest param if", "option"),
        (SPEC, "state largest = 0 => sta‸", "state option update method as_matrices", "grad def"),
        (SPEC, "state largest = 0 => state a = zeros(param) ‸", "wide precise per", "grad"),
        (SPEC, "option weight_decay = 0.1 => option ‸", "weight_decay betas", "largest"),
        (SPEC, "option weight_decay = 0.1 => option a: ‸", "float int bool", "lr"),
        (SPEC, "param.ndim >= 2 => param.‸", "ndim numel shape own_shape T", "lr"),
        (SPEC, "axis=-1) => ‸", "axis= per= lr", "limit="),
        (SPEC, "axis=-1) => per=‸", "neuron tensor group optimizer", "lr"),
        (SPEC, "limit=2, => ‸", "limit= scale", "axis="),
        (SPEC, "debias=False), => debias=max(1, 2), ‸", "betas= eps= exp_avg= lr", "debias="),
        (SPEC, "stacks import as_matrices => ‸", "adamw common parts", "lr"),
        (SPEC, "stacks import as_matrices => common ‸", "import", "lr"),
        (SPEC, "stacks import as_matrices => parts import (adam,\n    ‸", "largest decay", "adam_step lr"),
        (SPEC, "\n\n\noptimizer => \n‸\noptimizer", "from def optimizer", "lr return"),
        (SPEC, "limited(x, limit=1): => limited(x, ‸", "", "lr x="),
        (WRAPPER, "keep, move = Inner() => In‸", "Inner param", "lr"),
        (WRAPPER, "Inner.lr => Inner.‸", "lr", "T param"),
        (WRAPPER, "Inner.lr => Inner.beta1 * Inner.be‸", "lr beta1", "be"),
        (SPEC, "method reset:\n        zero = 0 => idle:\n        zero = ‸", "param largest", "grad"),
        (DERIVED, "Base]): => ‸", "Base Cautious", "rms"),
        (DERIVED, "option eps = 1e-6 => pin ‸", "lr betas amsgrad", "exp_avg"),
    ],
    ids=lambda each: each[:24],
)
def test_completion_offers_what_can_stand_there(spec, marked, offered, absent):
    found = completions_at(cursor_in(marked, spec), FILES).keys()
    assert (set(offered.split()) - found, set(absent.split()) & found) == (set(), set())


@pytest.mark.parametrize("marked", ["# Step ‸size", "No ‸larger", "1e-‸2", "0.99) => 0.‸"])
def test_text_and_numbers_have_no_answers(marked):
    assert cursor_in(marked) is None


def test_a_text_that_is_no_spec_is_not_mended_line_by_line():
    assert mended(Source("pasted.opt", "x = = 1\n" * 60)).text == ""


def test_a_linked_spec_is_offered_the_modules_beside_the_link(tmp_path):
    (tmp_path / "beside.opt").touch()
    (tmp_path / "link.opt").symlink_to(ROOT / "specs" / "adam.opt")
    assert {"beside", "adam", "link"} & set(FILES.modules(read_source(tmp_path / "link.opt"))) == {"beside", "adam"}


BUNDLED = sorted(path.stem for path in (ROOT / "specs").glob("*.opt"))


@pytest.mark.quick(name=["adamw", "lookahead", "stacks"])
@pytest.mark.parametrize("name", BUNDLED)
def test_each_name_that_the_checker_resolves_has_a_meaning_and_is_offered(name):
    source = read_source(ROOT / "specs" / f"{name}.opt")
    read = {each for names in draft(source, find_on_disk, Log()).resolution.reads.values() for each in names}
    nodes = list(tree.walk(parse(source)))
    names = [each.callee for each in nodes if isinstance(each, tree.Call) and isinstance(each.callee, tree.Name)]
    names += (each for each in nodes if isinstance(each, tree.Base) or (type(each) is tree.Name and each.text in read))
    names += (each.name for each in nodes if isinstance(each, tree.Function | tree.Optimizer))
    for span in {each.text: each.span for each in names}.values():
        cursor = cursor_at(source, span.line, span.column)
        if cursor.texts not in (["alias"], ["report"]) and cursor.texts[:1] != ["replaces"]:
            assert symbol_at(cursor, FILES), span
        if len(cursor.before) > 2 and cursor.following != "=" and cursor.texts[0] not in ("def", "option", "replaces"):
            assert cursor.word.text in completions_at(cursor, FILES), span


@pytest.mark.quick(seed=[0, 1, 15, 30, 43])
@pytest.mark.parametrize("seed", range(120))
def test_a_line_that_is_cut_short_leaves_the_others_readable(seed):
    draw = random.Random(seed)
    whole = read_source(ROOT / "specs" / f"{draw.choice(BUNDLED)}.opt")
    statement = draw.choice([each for each in statements_of(whole) if each[0].kind != "STRING"])
    word = draw.choice(statement).span
    lines, column = whole.text.split("\n"), draw.randint(word.column + 1, word.end_column)
    lines[word.line - 1] = lines[word.line - 1][: column - 1]
    source = Source(whole.path, "\n".join(lines))
    pairs = enumerate(zip(lines, mended(source).text.split("\n"), strict=True), 1)
    # An `elif` or an `else` is lost with its `if`.
    changed = {at for at, (old, new) in pairs if old != new and not old.strip().startswith(("elif", "else"))}
    assert changed <= set(range(statement[0].span.line, statement[-1].span.end_line + 1))
    if (cursor := cursor_at(source, word.line, column)) and (symbol := symbol_at(cursor, FILES)):
        assert described(symbol)
    assert cursor is None or all(completions_at(cursor, FILES))
    problems = CHECKER.check(source.path, source.text, FILES).problems
    assert all(each.span.source.path == source.path and "checker failed" not in each.message for each in problems)

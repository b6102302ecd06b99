"""Spec files as people save them, and the files that they import."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import optdsl
from optdsl.common import resources
from optdsl.diagnostics import SpecError
from optdsl.frontend import analyse, read_source, source_from_text
from optdsl.loading.classes import program_from
from optdsl.loading.wrappers import program_of
from optdsl.syntax import tables
from tests.frontend.support import bundled, checked, failure, run, spec

SPECS = resources.folder("specs")
TEXT = (SPECS / "adafactor.opt").read_text(encoding="utf-8")


def indented_with(unit):
    return re.sub(r"(?m)^(    )+", lambda found: unit * (len(found[0]) // 4), TEXT)


SAVED = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": f"\ufeff{TEXT}".encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "tabs": indented_with("\t").encode(),
    "one space": indented_with(" ").encode(),
    "no last newline": TEXT.rstrip().encode(),
    "trailing blanks": TEXT.replace("\n", " \t\n").encode(),
    "loose comments": TEXT.replace("\n\n", "\n\n# Left.\n\t   # Deep.\n\n").encode() + b"  # Last.",
    "form feed": TEXT.replace("\n\n", "\n\f\n").encode(),
    "continued lines": TEXT.replace("size = min", "size = \\\n  min").replace("(row_var,", "(\nrow_var,").encode(),
    "other letters": TEXT.replace("weight)", "𝑤eight)").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_program(form, tmp_path):
    path = tmp_path / "mes modèles" / "é a.opt"
    path.parent.mkdir()
    path.write_bytes(SAVED[form])
    assert analyse(read_source(path)).program == bundled("adafactor")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            "\r\n# café".encode("cp1252"),
            "a.opt:2:6: error: this file is not UTF-8: it has the byte 0xE9 here",
        ),
        (TEXT.encode("utf-16-le"), "UTF-16 with no byte order mark"),
        (TEXT.encode("utf-16")[:-1], "this file is not UTF-16"),
        (None, "a.opt: error: can't read this file"),
    ],
    ids=["cp1252", "utf-16-le", "cut short", "missing"],
)
def test_a_file_that_cannot_be_read_names_the_cause(data, message, tmp_path):
    if data:
        (tmp_path / "a.opt").write_bytes(data)
    with pytest.raises(SpecError, match=re.escape(message)):
        read_source(tmp_path / "a.opt")


def test_documentation_stays_text():
    declarations = 'r"""Uses \\beta, "*/" and {{ x }}.\n\n    More.\n"""\noption a: float = 0  # a@b """ \\'
    program = checked(spec("param = a", declarations).replace("@", "\u2028"))
    assert program.doc == 'Uses \\beta, "*/" and {{ x }}.\n\nMore.'
    assert program.options[0].doc == 'a b """ \\'


@pytest.mark.parametrize("literal", [r'"a\"b"', r"'a\'b'", r'"a\\"', r"'a\\'", '"""a\\""""', "'''a'b'''", '"#"'])
def test_a_string_ends_where_it_does_in_python(literal):
    program = checked(spec("pass", f"option a: {literal} = {literal}"))
    assert program.options[0].default == eval(literal)


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.opt").write_text(text, encoding="utf-8")
    return read_source(folder / f"{next(iter(files))}.opt")


def test_a_file_of_functions_has_no_program():
    assert analyse(read_source(SPECS / "common.opt")).program is None


def test_a_bundled_spec_builds_when_copied_alone(tmp_path):
    program = analyse(read_source(shutil.copy(SPECS / "adamw.opt", tmp_path))).program
    assert program == bundled("adamw")
    paths = [tmp_path / "adamw.opt", SPECS / "adam.opt", SPECS / "common.opt", SPECS / "parts.opt"]
    assert [source.path for source in program.sources] == list(map(str, paths))


def test_a_program_builds_again_from_its_own_sources():
    program = bundled("adamw")
    files = {
        name: replace(s, path=f"{name}.opt")
        for name, s in zip(("adamw", "adam", "common", "parts"), program.sources, strict=True)
    }
    assert analyse(files["adamw"], lambda name, _: files.get(name)).program == program


def test_a_file_beside_the_spec_comes_before_a_bundled_one(tmp_path):
    mine = spec("param = decayed(grad)", "", "from common import decayed")
    source = write(tmp_path, mine=mine, common="def half(x): return x / 2\ndef decayed(x): return half(x)")
    assert run(analyse(source).program, 0.0, [3])[0] == 1.5


def test_a_file_may_have_the_name_of_one_that_a_bundled_spec_imports(tmp_path):
    mine = "from common import bias_correction\nfrom adam import Adam\n"
    mine += "optimizer Mine(Adam):\n    require bias_correction(lr)"
    program = analyse(write(tmp_path, mine=mine, common="def bias_correction(x): return x")).program
    assert [each.module for each in program.sources] == ["mine", "common", "adam", "common_2", "parts"]
    assert all(Path(each.path).is_file() for each in program.sources)
    assert run(program, 1.0, [1, -3]) == run(bundled("adam"), 1.0, [1, -3])
    assert program_from(program.sources) == program


def test_a_wrapper_and_its_inner_rule_keep_their_own_files_of_one_name(tmp_path):
    text = "from parts import decay\noptimizer Halved[Inner]:\n    update:\n        Inner()\n        param *= decay()"
    wrapper = optdsl.load(write(tmp_path, halved=text, parts="def decay(): return 0.5").path)
    program = program_of(wrapper[optdsl.optim.AdamW])
    assert run(program, 1.0, [1])[0] == run(bundled("adamw"), 1.0, [1])[0] / 2


def test_imports_cannot_form_a_cycle(tmp_path):
    source = write(tmp_path, a="from b import g\ndef f(x): return x", b="from a import f\ndef g(x): return x")
    with pytest.raises(SpecError, match=r"b\.opt:1:6: error: a\.opt imports itself"):
        analyse(source)


def test_an_optimizer_derived_twice_pins_tuples_and_drops_dead_state():
    program = checked(
        "from adamw import AdamW\n"
        "optimizer Mine(AdamW):\n"
        "    pin betas = (0.5, 0.75)\n    pin amsgrad = False\n    option lr = 0.1\n    require lr < 1\n"
    )
    assert [state.name for state in program.variants[0].states] == ["exp_avg", "exp_avg_sq"]
    assert [rule.text for rule in program.requirements] == [
        "lr >= 0",
        "eps >= 0",
        "weight_decay >= 0",
        "lr < 1",
    ]
    assert program.doc == bundled("adamw").doc
    assert run(program, 1.0, [1, -3]) == run(bundled("adamw"), 1.0, [1, -3], betas=(0.5, 0.75), lr=0.1)


def test_a_pinned_value_must_meet_the_requirements():
    assert "can never hold" in str(failure("from adam import Adam\noptimizer Mine(Adam):\n    pin eps = -1"))


def test_pinning_none_drops_the_sides_that_need_a_number():
    base = "from hf_adafactor import HFAdafactor\noptimizer Mine(HFAdafactor):\n    pin lr = None\n"
    assert "'lr' is pinned to None" in str(failure(base))
    program = checked(f"{base}    pin relative_step = True\n    pin beta1 = None\n")
    assert "exp_avg" not in run(program, 1.0, [1])[1]


def test_checking_runs_nothing(tmp_path):
    witness = tmp_path / "witness"
    with pytest.raises(SpecError):
        analyse(source_from_text(spec(f"param = open({str(witness)!r}, 'w')"), "mine.opt"))
    assert not witness.exists()


def test_damaged_or_unwritable_parser_tables_are_built_again(tmp_path, monkeypatch):
    tables.load_or_build(tmp_path)
    (saved,) = tmp_path.iterdir()
    saved.write_bytes(saved.read_bytes()[:1000])
    assert tables.load_or_build(tmp_path).rules
    assert saved.stat().st_size > 1000
    monkeypatch.setenv("OPTDSL_CACHE_DIR", str(saved / "not a folder"))
    assert tables.lark_parser.__wrapped__().rules

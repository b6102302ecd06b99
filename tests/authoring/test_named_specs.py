"""The commands, given a spec's name in place of its path, and `optdsl new --from`."""

import shlex
from pathlib import Path

import pytest

from optdsl.cli import main
from optdsl.frontend import analyse, read_source
from tests.support.catalogue import ROOT

PLAIN = "optimizer Plain:\n    option lr: float = 1\n    update:\n        param -= lr * grad\n"
WITH_OPTIMIZER = sorted(each.stem for each in ROOT.glob("specs/*.opt") if "\noptimizer " in f"\n{each.read_text()}")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        found, printed = main(shlex.split(line)), capsys.readouterr()
        assert found == status, printed
        return printed.err if status else printed.out

    return run


def program_in(path):
    analysis = analyse(read_source(path))
    return analysis.program or analysis.wrapper


@pytest.mark.parametrize("name", ["stable_adamw", "StableAdamW", "stable-adamw"])
def test_a_name_stands_for_the_bundled_spec(run, name):
    assert run(f"explain {name}") == run(f"explain {shlex.quote(str(ROOT))}/specs/stable_adamw.opt")


def test_a_spec_in_the_current_folder_comes_first_and_a_folder_does_not(run):
    Path("lion").mkdir()
    assert run("explain lion").startswith("Lion ")
    Path("lion.opt").write_text(PLAIN)
    assert run("explain lion").startswith("Plain ")
    assert run("explain 'ema[ cautious[lion.opt] ]'").startswith("EMACautiousPlain ")


def test_a_package_that_was_built_by_name_says_how_to_build_it_again(run):
    run("build lion Lion 'cautious[sgd]'")
    assert sorted(each.name for each in Path("generated").iterdir() if each.is_dir()) == ["cautious_sgd", "lion"]
    assert "# Rebuild: optdsl build lion\n" in Path("generated/lion/rule.py").read_text()
    assert "# Rebuild: optdsl build 'cautious[sgd]'\n" in Path("generated/cautious_sgd/rule.py").read_text()
    run("build --check lion 'cautious[sgd]'")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("check adamww", 1, "Did you mean 'adamw'"),
        ("check adamw.opt", 1, "adamw.opt: error: can't read this file"),
        ("check own", 1, "name its specs, as in own/*.opt"),
        ("check 'ema[adamw'", 1, "check its brackets"),
        ("check 'ema[]'", 1, "check its brackets"),
        ("check 'ema[own/plain]'", 1, "a path can't go with brackets"),
        ("check 'ema[my-rule]'", 1, "an import can't name 'my-rule'"),
        ("check 'ema[parts]'", 1, "parts.opt: error: this file defines no optimizer"),
        ("check 'ema[ema[sgd]]'", 1, "ema[ema[sgd]]: error: 'EMA' already wraps this rule"),
        ("new Mine --from 'lion[sgd]'", 1, "lion[sgd]: error: 'Lion' is not a wrapper"),
        ("explain ema", 1, "as in 'ema[adamw]'"),
        ("new Mine --from lino", 1, "Did you mean 'lion'"),
        ("new Mine --from parts", 1, "defines no optimizer"),
        ("new Mine --from own/faulty.opt", 1, "faulty.opt:4:23: error: unknown name 'gard'"),
        ("new Parts --from lion", 2, "parts.opt would hide the parts.opt that it imports"),
        ("new decay --from lion", 2, "'decay' can't name an optimizer"),
        ("new Mine --from own/wrapped.opt", 1, "own/wrapped.opt imports own/plain.opt, and mine.opt would not find it"),
        ("new Mine --from lion -o own", 1, "own/mine.opt would import own/parts.opt instead"),
    ],
)
def test_a_name_or_a_copy_that_cannot_work_is_refused_and_nothing_is_written(run, line, status, message):
    files = {
        "my-rule.opt": PLAIN,
        "own/plain.opt": PLAIN,
        "own/faulty.opt": PLAIN.replace("grad", "gard"),
        "own/parts.opt": "def decay(lr):\n    return 1 - lr\n",
        "own/wrapped.opt": "from ema import EMA\nfrom plain import Plain\noptimizer Both(EMA[Plain]):\n    pass\n",
    }
    Path("own").mkdir()
    for path, text in files.items():
        Path(path).write_text(text)
    assert message in run(line, status)
    assert {str(each) for each in Path().rglob("*.opt")} == files.keys()


@pytest.mark.quick(stem=["adagrad", "cautious", "lion"])
@pytest.mark.parametrize("stem", [each for each in WITH_OPTIMIZER if each != "adamw"])
def test_a_copy_is_the_same_rule_under_its_own_name(run, stem):
    run(f"new Mine --from {stem}")
    copy, original = program_in("mine.opt"), program_in(ROOT / f"specs/{stem}.opt")
    assert (copy.name, copy.peer) == ("Mine", None)
    assert (copy.options, copy.requirements) == (original.options, original.requirements)
    assert repr(copy.variants).replace("Mine", original.name) == repr(original.variants)  # Notices name it.


def test_a_copy_of_a_derived_spec_has_its_bases_update_and_its_own_defaults(run):
    run("new Mine --from adamw")
    copy, adam, adamw = map(program_in, ("mine.opt", ROOT / "specs/adam.opt", ROOT / "specs/adamw.opt"))
    assert "update:" in Path("mine.opt").read_text()
    assert copy.variants == adam.variants
    assert {each.name: each.default for each in copy.options} == {each.name: each.default for each in adamw.options}


def test_a_derived_spec_that_does_more_than_set_options_is_copied_as_it_is(run):
    text = "from adam import Adam\n\n\noptimizer Strict(Adam):\n    option lr = 0.5\n    require lr < 1\n"
    Path("strict.opt").write_text(text)
    run("new Mine --from strict")
    assert Path("mine.opt").read_text() == text.replace("Strict", "Mine")


def test_the_advice_after_a_copy_of_a_wrapper_names_something_to_wrap(run):
    assert run("new Mine --from cautious").endswith("optdsl verify 'mine[adamw]'\n")
    assert run("check 'mine[adamw]'") == "checked 1 spec: no problems\n"

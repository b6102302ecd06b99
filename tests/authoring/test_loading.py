"""`optdsl.load` and `optdsl.loads`."""

import copy
import inspect
import pickle
import subprocess
import sys
import traceback

import pytest
import torch

import optdsl
from optdsl.loading import texts
from tests.support.oracle import assert_identical, make_params, params_of, snapshot, train

SPEC = """
from helpers import scaled

optimizer Mine:
    '''Mine alone.'''
    option lr: float = 0.5
    state total = zeros(param)
    update:
        total += grad
        param -= lr * scaled(total)
"""
PLAIN = "optimizer Plain:\n    option lr: float = 1\n    update:\n        param -= lr * grad\n"


class Subclass(optdsl.loads(PLAIN)):
    pass


@pytest.fixture
def path(tmp_path):
    (tmp_path / "helpers.opt").write_text("def scaled(x):\n    return 2 * x\n")
    (tmp_path / "mine.opt").write_text(SPEC)
    return tmp_path / "mine.opt"


def after_one_step(cls):
    param = torch.zeros(3)
    param.grad = torch.ones(3)
    cls([param]).step()
    return param.unique().item()


def test_the_class_is_an_ordinary_optimizer(path):
    cls = optdsl.load(path)
    assert issubclass(cls, torch.optim.Optimizer)
    assert (cls.__name__, inspect.getdoc(cls).splitlines()[0]) == ("Mine", "Mine alone.")
    assert inspect.signature(cls).parameters["lr"].default == 0.5
    assert optdsl.load(str(path)) is cls
    assert sorted(each.name for each in path.parent.iterdir()) == ["helpers.opt", "mine.opt"]


def test_an_edit_gives_the_edited_rule_and_leaves_the_old_class(path):
    old = optdsl.load(path)
    path.write_text(SPEC.replace("-=", "+="))
    edited = optdsl.load(path)
    path.with_name("helpers.opt").write_text("def scaled(x):\n    return 6 * x\n")
    assert [after_one_step(cls) for cls in (old, edited, optdsl.load(path))] == [-1, 1, 3]


def test_text_may_be_indented_and_imports_from_the_current_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert after_one_step(optdsl.loads(SPEC.replace("\n", "\n    "))) == -1


@pytest.fixture
def notebook(monkeypatch, path):
    """A process in which no text has a name yet, in a folder that holds helpers.opt."""
    monkeypatch.setattr(texts, "_named", {})
    monkeypatch.chdir(path.parent)


def test_cells_share_functions_and_the_last_good_run_of_a_cell_counts(notebook):
    assert optdsl.loads("    def scaled(x):\n        return 4 * x", name="helpers") is None
    first = optdsl.loads(SPEC)
    optdsl.loads("def scaled(x):\n    return 8 * x", name="helpers")
    with pytest.raises(optdsl.SpecError, match=r"<spec>/helpers\.opt:2:12: error: unknown name 'y'"):
        optdsl.loads("def scaled(x):\n    return y", name="helpers")
    assert [after_one_step(cls) for cls in (first, optdsl.loads(SPEC))] == [-2, -4]
    assert after_one_step(pickle.loads(pickle.dumps(first))) == -2


def test_a_cell_imports_files_and_other_cells_but_no_file_imports_a_cell(notebook, path):
    optdsl.loads("from helpers import scaled as twice\ndef scaled(x):\n    return twice(twice(x))", name="common")
    optdsl.loads(SPEC.replace("helpers", "common"), name="base")
    derived = optdsl.loads("from base import Mine\noptimizer Slow(Mine):\n    option lr = 0.25")
    assert after_one_step(derived) == after_one_step(optdsl.wrappers.Cautious[derived]) == -1
    # Adam imports the bundled common.opt, and mine.opt the helpers.opt beside it.
    assert optdsl.loads("from adam import Adam\noptimizer Other(Adam):\n    pass").__name__ == "Other"
    optdsl.loads("def scaled(x):\n    return 8 * x", name="helpers")
    assert after_one_step(optdsl.load(path)) == -1


def test_a_name_must_be_one_that_an_import_can_use(notebook):
    with pytest.raises(ValueError, match=r"can't spell the name 'helpers\.opt'"):
        optdsl.loads(PLAIN, name="helpers.opt")
    # It fails on the first run as it would on the second, when it found itself.
    with pytest.raises(optdsl.SpecError, match=r"helpers\.opt imports itself"):
        optdsl.loads(SPEC, name="helpers")


def test_dir_lists_the_public_names_and_the_interpreter_runs_without_torch():
    code = """if True:
        import sys, optdsl
        modules = {"checkpoint", "frameworks", "interpret", "optim", "tracing", "wrappers"}
        assert {*optdsl.__all__, *modules} == set(dir(optdsl))
        assert optdsl.interpret.step and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(hasattr(module, name) for module in (optdsl, optdsl.wrappers) for name in dir(module))
    param, _ = optdsl.interpret.step(optdsl.program_of(optdsl.optim.SGD), [1.0], [2.0], {}, {"lr": 0.25})
    assert param == [0.5]


def test_errors_and_warnings_name_their_place(tmp_path):
    with pytest.raises(optdsl.SpecError, match=r"<spec>:4:23: error: unknown name 'gard'"):
        optdsl.loads(PLAIN.replace("grad", "gard"))
    with pytest.raises(optdsl.SpecError, match=r"defines no optimizer\n.*loads\(text, name="):
        optdsl.loads("def f(x):\n    return x\n")
    with pytest.raises(optdsl.SpecError, match="can't read this file"):
        optdsl.load(tmp_path / "missing.opt")
    with pytest.warns(UserWarning, match="<spec>:2:12: warning: .*'lr'") as caught:
        optdsl.loads(PLAIN.replace("lr *", ""))
    assert caught[0].filename == __file__


def test_a_traceback_shows_the_generated_line(path, monkeypatch):
    optimizer = optdsl.load(path)(make_params([(3,)]), backend="single")
    monkeypatch.setattr(torch.Tensor, "add_", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        train(optimizer, 1)
    frame = traceback.extract_tb(caught.tb)[-2]
    assert frame.filename.endswith("single.py")
    assert frame.line == "total.add_(grad)"


def test_an_instance_and_its_class_go_on_in_a_process_that_lacks_the_spec(path, tmp_path):
    optimizer = train(optdsl.load(path)(make_params([(3, 4)]), lr=0.1), 2)
    data = pickle.dumps((optimizer, type(optimizer)))
    for each in tmp_path.iterdir():
        each.unlink()
    code = """if True:
        import pickle, sys, torch
        optimizer, cls = pickle.load(sys.stdin.buffer)
        assert type(optimizer) is cls
        optimizer.param_groups[0]["params"][0].grad = torch.ones(3, 4).double()
        optimizer.step()
        pickle.dump(optimizer, sys.stdout.buffer)
    """
    returned = pickle.loads(subprocess.check_output([sys.executable, "-c", code], input=data, cwd=tmp_path))
    params_of(optimizer)[0].grad = torch.ones(3, 4).double()
    optimizer.step()
    assert type(returned) is type(optimizer)
    assert_identical(snapshot(returned), snapshot(optimizer))


@pytest.mark.parametrize("cls", [Subclass, Subclass.__base__], ids=["a subclass", "the class"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_keeps_its_class(cls, clone):
    original = train(cls(make_params([(3,)])), 1)
    twin = clone(original)
    assert type(twin) is cls
    assert_identical(snapshot(train(twin, 1)), snapshot(train(original, 1)))

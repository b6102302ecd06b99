"""The table of settings, and the rule that a spec's own key hides the setting of its name."""

import ast
import copy
import inspect
import io
import re
from functools import cache

import pytest
import torch

import optdsl
from optdsl import optim, wrappers
from optdsl.cli import main
from optdsl.common.settings import SETTINGS
from optdsl.diagnostics import SpecError
from optdsl.runtime.model.settings import Settings
from tests.support.catalogue import ROOT

HIDEABLE = tuple(name for name, setting in SETTINGS.items() if not setting.reserved)
RESERVED = tuple(name for name, setting in SETTINGS.items() if setting.reserved)
IN_GROUPS = tuple(name for name, setting in SETTINGS.items() if setting.kept != "argument")
KINDS = ("option", "shared")


def text_of(names, kind):
    """A spec with a total and a method, in which each of `names` is a number that changes the result."""
    line = "option {}: float = {}" if kind == "option" else "state {} = {} per group"
    lines = [
        "optimizer Own:",
        *(f"    {line.format(name, 0.25 + at / 8)}" for at, name in enumerate(names)),
        "    state m = zeros(param)",
        "    update:",
        *(f"        {name} = {name} * 0.875" for name in names if kind == "shared"),
        "        m = 0.5 * m + grad / (1 + sum(abs(grad), per=optimizer))",
        f"        param -= ({' + '.join(names)}) * m",
        "    method shrink:",
        f"        param = param * 0.9 - {names[0]} * m",
    ]
    return "\n".join(lines) + "\n"


@cache
def class_with(names, kind):
    return optdsl.loads(text_of(names, kind))


class Run:
    """An optimizer over 16- and 32-bit parameters, in two groups, with the same gradients in every run."""

    def __init__(self, cls, **arguments):
        self.random = torch.Generator().manual_seed(0)
        dtypes = torch.bfloat16, torch.float32
        self.params = [torch.randn(8, 5, generator=self.random).to(each).requires_grad_() for each in dtypes]
        self.optimizer = cls([{"params": [param]} for param in self.params], **arguments)

    def train(self, step=None, steps=2):
        for _ in range(steps):
            for param in self.params:
                param.grad = torch.randn(param.shape, generator=self.random).to(param.dtype)
            (step or self.optimizer.step)()
        return self


def twins(names, kind, wrap=lambda cls: cls, **arguments):
    """Runs of a spec that hides `names`, and of the same spec with names that hide nothing."""
    plain = tuple(f"own_{at}" for at in range(len(names)))
    return [(Run(wrap(class_with(each, kind)), **arguments), each) for each in (names, plain)]


def assert_alike(runs):
    (first, first_names), (second, second_names) = runs
    torch.testing.assert_close(first.params, second.params, rtol=0, atol=0)
    for ours, theirs in zip(first.optimizer.param_groups, second.optimizer.param_groups, strict=True):
        assert [float(ours[name]) for name in first_names] == [float(theirs[name]) for name in second_names]


def reschedule(run, names):
    for at, name in enumerate(names):
        run.optimizer.param_groups[1][name] = 0.5 + at / 4


def live_through(runs):
    """Steps, changed values, a method and a copy, after each of which the twins must agree."""
    for run, names in runs:
        reschedule(run.train(), names)
        run.train().optimizer.shrink()
    assert_alike(runs)
    copied = copy.deepcopy(runs[0][0]).train(), runs[0][1]
    assert_alike([(run.train(), names) for run, names in runs])
    assert_alike([copied, runs[1]])


@pytest.mark.quick(kind=["option"], backend=["single", "foreach", "c"])
@pytest.mark.quick(kind=["shared"], backend=["foreach"])
@pytest.mark.parametrize("backend", ["single", "foreach", "c"])
@pytest.mark.parametrize("kind", KINDS)
def test_hidden_settings_keep_their_default_behaviour_on_each_back_end(kind, backend):
    runs = twins(tuple(name for name in HIDEABLE if name != "backend"), kind, backend=backend)
    assert {each.backend for each in runs[0][0].optimizer.plan()} == {backend}
    live_through(runs)


@pytest.mark.quick(name=["backend"], kind=["option"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", HIDEABLE)
def test_the_other_settings_work_beside_a_hidden_one(name, kind):
    others = {"maximize": True, "foreach": True, "state_dtype": "float64", "rounding_seed": 7, "max_grad_norm": 0.5}
    others.pop(name, None)
    live_through(twins((name,), kind, **others, **({"backend": "foreach"} if name == "foreach" else {})))


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_holds_the_keys_that_hide_settings(kind):
    names = tuple(name for name in HIDEABLE if name != "backend")
    first, second = (Run(class_with(names, kind), backend="foreach") for _ in range(2))
    reschedule(first.train(), names)
    torch.save(first.train().optimizer.state_dict(), file := io.BytesIO())
    second.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    second.random.set_state(first.random.get_state())
    for ours, theirs in zip(second.params, first.params, strict=True):
        ours.detach().copy_(theirs)
    assert_alike([(first.train(), names), (second.train(), names)])


@pytest.mark.quick(kind=["option"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_wrapper_leaves_settings_hidden(kind):
    names = tuple(name for name in HIDEABLE if name != "foreach")
    live_through(runs := twins(names, kind, wrappers.EMA.__getitem__, foreach=True))
    for run, _ in runs:
        run.optimizer.eval()
    assert_alike(runs)


def test_a_wrapper_hides_settings_from_the_rule_inside():
    text = "optimizer Shrink[Inner]:\n    option {0}: float = 0.5\n    update:\n        Inner()\n        param *= {0}\n"
    runs = [(Run(optdsl.loads(text.format(name))[optim.SGD], foreach=True), [name]) for name in ("maximize", "own")]
    assert_alike([(run.train(), names) for run, names in runs])


@pytest.mark.quick(kind=["option"], alone=[False])
@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_step_takes_hidden_settings_as_the_spec_s_own(kind, alone):
    torch.compiler.reset()
    runs = twins(tuple(name for name in HIDEABLE if name != "backend"), kind, backend="foreach")
    optimizer, param = runs[0][0].optimizer, runs[0][0].params[0]

    def step_among_other_work():
        optimizer.step()
        return param + 1

    compiled = torch.compile(optimizer.step if alone else step_among_other_work, fullgraph=True, backend="aot_eager")
    for (run, names), step in zip(runs, (compiled, None), strict=True):
        reschedule(run.train(step), names)
        run.train(step)
    assert_alike(runs)


@pytest.mark.quick(kind=["option"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_interpreter_agrees_on_hidden_settings(kind, tmp_path, capsys):
    (path := tmp_path / "own.opt").write_text(text_of(tuple(name for name in HIDEABLE if name != "foreach"), kind))
    assert main(["verify", str(path), "--backend", "foreach", "--steps", "2"]) == 0, capsys.readouterr().out


def test_a_hidden_fused_does_not_take_unscaling_from_grad_scaler():
    cls = class_with(tuple(name for name in HIDEABLE if name != "backend"), "option")
    assert not Run(cls, fused=1.0).optimizer._step_supports_amp_scaling


def test_a_hidden_setting_is_neither_an_argument_nor_documented():
    cls = class_with(tuple(name for name in HIDEABLE if name != "backend"), "shared")
    assert list(inspect.signature(cls).parameters) == ["params", *RESERVED, "backend"]
    assert [name for name in SETTINGS if f" {name}: " in cls.__doc__] == [*RESERVED, "backend"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", RESERVED)
def test_a_setting_that_torch_acts_on_cannot_be_hidden(name, kind):
    with pytest.raises(SpecError, match=f":2:\\d+: error: '{name}' is a setting that no spec can hide") as caught:
        class_with((name,), kind)
    assert SETTINGS[name].reserved in str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pin maximize = True", "a spec can't pin"),
        ("pin max_grad_norm = 1.0", "a spec can't pin"),
        ("alias max_grad_norm = lr", "an alias can't hide"),
        ("option pair: (maximize: float, other: float) = (1, 2)", "only an option or a shared state can hide"),
    ],
)
def test_a_line_that_would_seem_to_set_a_setting_is_refused(line, message):
    with pytest.raises(SpecError, match=f":3:\\d+: error: .*{message}"):
        optdsl.loads(f"optimizer Own:\n    option lr: float = 1\n    {line}\n    update:\n        param -= lr * grad\n")


def test_a_constructor_takes_the_table_in_order():
    arguments = list(inspect.signature(optim.Lion).parameters.values())
    found = [(each.name, each.default) for each in arguments if each.name in SETTINGS]
    assert found == [(setting.name, setting.default) for setting in SETTINGS.values()]


@pytest.mark.parametrize("name", SETTINGS)
def test_a_value_that_a_setting_does_not_take_is_refused(name):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        optim.SGD([torch.zeros(1)], **{name: "no"})


@pytest.mark.parametrize("name", IN_GROUPS)
def test_a_near_miss_of_a_setting_is_pointed_out(name):
    with pytest.warns(UserWarning, match=f"did you mean '{name}'"):
        optim.SGD([{"params": [torch.zeros(1)], f"{name}s": None}])


def test_a_setting_that_only_the_constructor_takes_is_pointed_out_in_a_group():
    group = {"params": [torch.zeros(2, requires_grad=True)], "process_group": object()}
    with pytest.warns(UserWarning, match="ignores a group's 'process_group': pass it to the constructor"):
        optim.SGD([group])


def test_a_new_limit_on_the_norm_leaves_the_settings_as_they_are():
    assert Settings.of(optim.SGD.rule, {"max_grad_norm": 1.0}) is Settings.of(optim.SGD.rule, {"max_grad_norm": 2.0})


def test_the_docs_give_the_table():
    page = (ROOT / "docs" / "optimizers.md").read_text(encoding="utf-8")
    rows = page.partition("| Argument | Default |")[2].partition("\n\n")[0].splitlines()[2:]
    cells = [row.split(" | ") for row in rows]
    documented = {name: ast.literal_eval(row[1].strip("`")) for row in cells for name in re.findall(r"`(\w+)`", row[0])}
    assert documented == {name: setting.default for name, setting in SETTINGS.items()}
    [row] = (line for line in page.splitlines() if "Keeps your optimizer's values" in line)
    assert set(re.findall(r"`(\w+)`", row)) == {name for name, setting in SETTINGS.items() if setting.kept == "live"}

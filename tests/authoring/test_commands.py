"""The commands, as an author meets them."""

import os
import pty
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from optdsl.cli import main
from optdsl.tools import inputs, new, workloads
from optdsl.tools.trials import trials
from tests.support.catalogue import BY_STEM, ONE_OF_EACH, ROOT, SPECS

COMMANDS = ("new", "check", "fmt", "verify", "explain", "bench", "build")
MOMENTUM = """optimizer Momentum:
    option lr: float = 0.1
    option beta: float = 0.5
    state velocity = zeros(param)
    update:
        velocity = beta * velocity + grad
        param -= lr * velocity
"""
PEERS = """import torch

class Right(torch.optim.Optimizer):
    key = "velocity"

    def __init__(self, params, lr=1, beta=0):
        super().__init__(params, {"lr": lr, "beta": beta})
        self.count = 0

    def decay(self, beta):
        return beta

    @torch.no_grad()
    def step(self):
        self.count += 1
        [group] = self.param_groups
        for param in group["params"]:
            state = self.state[param]
            state[self.key] = self.decay(group["beta"]) * state.get(self.key, 0) + param.grad
            param -= group["lr"] * state[self.key]

class Late(Right):
    def decay(self, beta):
        return beta + 1e-6 * (self.count >= 4)

class Renamed(Late):
    key = "buffer"

class Poisoned(Right):
    def decay(self, beta):
        return float("nan")

class Adapting(Right):
    # Its rate grows once the gradients keep their direction.
    def step(self):
        [group] = self.param_groups
        param = group["params"][-1]
        if self.count and torch.cosine_similarity(param.grad.flatten(), self.last.flatten(), 0) > 0.5:
            group["lr"] *= 2
        self.last = param.grad
        super().step()

class Flat(Right):
    def train(self):
        self.training = True

    def step(self):
        assert self.training
        for param, state in self.state.items():
            state[self.key] = state[self.key].view_as(param)
        super().step()
        for state in self.state.values():
            state[self.key] = state[self.key].flatten()

class Broken(Right):
    def step(self):
        raise RuntimeError("out of order")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    Path("momentum.opt").write_text(MOMENTUM)
    Path("momentum_peers.py").write_text(PEERS)
    Path("faulty.opt").write_text(MOMENTUM.replace("grad", "gard").replace("lr *", "rl *"))
    Path("idle.opt").write_text(MOMENTUM.replace("beta *", ""))


@pytest.fixture
def run(capsys):
    """Runs a command, checks its exit status, and gives what it printed."""

    def run(line, status=0):
        try:
            found = main(shlex.split(line.replace("specs/", f"{shlex.quote(str(ROOT))}/specs/")))
        except SystemExit as stop:
            found = stop.code
        printed = capsys.readouterr()
        assert found == status, printed
        return printed

    return run


def test_help_and_version(run):
    assert all(name in run("--help").out for name in COMMANDS)
    assert all(run(f"{name} --help").out.startswith(f"usage: optdsl {name}") for name in COMMANDS)
    assert run("--version").out == f"optdsl {version('optdsl')}\n"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "usage: optdsl"),
        ("compile a.opt", 2, "invalid choice"),
        ("new my-rule", 2, "'my-rule' can't name a class"),
        ("new lambda", 2, "'lambda' can't name an optimizer"),
        ("new Momentum", 1, "momentum.opt exists already"),
        ("explain momentum.opt --set rl=1", 2, "no option 'rl': it has lr and beta"),
        ("explain momentum.opt --set lr", 2, "write NAME=VALUE"),
        ("explain momentum.opt --set lr=fast", 2, "lr can't be 'fast'"),
        ("explain specs/adam.opt --set betas=0.9", 2, "betas can't be 0.9"),
        ("explain specs/adam.opt --set lr=-1", 2, "Adam requires lr >= 0"),
        ("explain specs/common.opt", 1, "defines no optimizer"),
        ("explain missing.opt", 1, "missing.opt: error: can't read"),
        ("verify faulty.opt", 1, "faulty.opt:6:38: error"),
        ("verify momentum.opt --steps 0", 2, "0 is not a positive number"),
        ("verify momentum.opt --shape 3,4", 2, "invalid shape"),
        ("verify momentum.opt --device abacus", 2, "the device 'abacus' can't be used"),
        ("verify momentum.opt --against torch.optim.SGD", 2, "write MODULE:CLASS"),
        ("verify momentum.opt --against torch.optim:Nothing", 1, "can't import torch.optim:Nothing"),
        ("verify momentum.opt --against torch.optim:SGD --set beta=0.1", 2, "no argument named beta"),
        ("bench momentum.opt --device cpu --backend triton", 1, "it needs a GPU"),
    ],
)
def test_a_mistake_gets_a_message(run, line, status, message):
    assert message in run(line, status).err
    assert Path("momentum.opt").read_text() == MOMENTUM


def test_a_new_spec_is_sound_and_builds(run):
    assert "wrote rules/my_adamw.opt" in run("new MyAdamW -o rules").out
    assert run("check --strict rules/my_adamw.opt").out == "checked 1 spec: no problems\n"
    assert run("build rules/my_adamw.opt").out == "built generated/my_adamw\n"
    out = run("verify rules/my_adamw.opt --steps 1 --shape 3x4 --set lr=0.1 --set weight_decay=0.1").out
    assert re.findall(r"ok +(\w+)", out) == list(inputs.BACKENDS)


@pytest.mark.parametrize(("name", "stem"), [("SignSGD", "sign_sgd"), ("Lambda", "lambda_"), ("Éclair", "éclair")])
def test_a_new_spec_is_named_for_its_package(run, name, stem):
    run(f"new {name}")
    assert f"optimizer {name}:" in Path(f"{stem}.opt").read_text(encoding="utf-8")


def test_check_reports_on_every_spec(run):
    out, err = run("check faulty.opt idle.opt momentum.opt", 1)
    assert out == "checked 3 specs: 2 errors, 1 warning\n"
    assert re.findall(r"^(\S+) (\w+):", err, re.MULTILINE) == [
        ("faulty.opt:6:38:", "error"),
        ("faulty.opt:7:18:", "error"),
        ("idle.opt:3:12:", "warning"),
    ]


def test_a_warning_fails_only_a_strict_check(run):
    assert run("check idle.opt").err == run("check --strict idle.opt", 1).err == run("build idle.opt").err != ""


@pytest.mark.parametrize(
    ("line", "moved", "state"),
    [
        ("adamw.opt", [28], [8]),
        ("adamw.opt --set amsgrad=True", [36], [12]),
        ("adamw.opt --dtype bfloat16", [14], [4]),
        ("adamw.opt --dtype float16", [22], [8]),
        ("sgd.opt", [12], [0]),
        ("sgd.opt --set momentum=0.9", [20], [4]),
        ("adafactor.opt", [32, 24], [4, 0]),
        ("muon.opt", [28, 36], [8, 4]),
        ("muon.opt --set algorithm=adamw", [28, 28], [8, 8]),
    ],
)
def test_explain_counts_bytes(run, line, moved, state):
    out = run(f"explain specs/{line}").out
    assert list(map(int, re.findall(r"move (\d+) bytes", out))) == moved
    assert list(map(int, re.findall(r"State: (\d+) bytes", out))) == state


@pytest.mark.quick(spec=ONE_OF_EACH)
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_explain_lists_the_state_that_a_step_creates(run, spec):
    out = run(f"explain specs/{spec.stem}.opt --schedule").out
    param = torch.ones(3, 4)
    param.grad = param.clone()
    optimizer = spec.cls([param], backend="single")
    optimizer.step()
    assert optimizer.state[param].keys() <= set(re.findall(r"(\w+) +\d bytes per", out))
    assert "for each element" in out


def test_explain_gives_the_alternatives_of_a_size_that_a_condition_chooses(run):
    assert "4 bytes per value, of shape[-2] by (1 or shape[-2]) for each matrix" in run("explain specs/kron.opt").out


def test_trials_take_each_branch_alone_and_together():
    found = trials(BY_STEM["adam"].program, {"lr": 1})
    assert [sorted(options.keys() - {"lr"}) for options in found] == [
        [],
        ["weight_decay"],
        ["amsgrad"],
        ["decoupled_weight_decay"],
        ["amsgrad", "decoupled_weight_decay", "weight_decay"],
    ]
    assert {options["lr"] for options in found} == {1}
    assert {"lr": 0.05, "momentum": 0.3, "nesterov": True} in trials(BY_STEM["sgd"].program, {})


@pytest.mark.parametrize("peer", ["momentum_peers:Right", "momentum_peers:Flat", "momentum_peers.py:Right"])
def test_verify_passes_a_faithful_peer(run, peer):
    out, err = run(f"verify momentum.opt --backend single --against {peer}")
    assert (out.count(f"ok      {peer}"), err) == (6, "")


@pytest.mark.parametrize(
    ("peer", "verdict"),
    [
        ("Late", "step 4, state 'velocity', for a parameter of shape (3, 1031): "),
        ("Renamed", "step 4, the parameter itself"),
        ("Adapting", "on a real loss, step 2, the group's 'lr': it is 0.2, and the spec gives 0.1"),
        ("Poisoned", "it is nan"),
        ("Broken", "RuntimeError: out of order"),
    ],
)
def test_verify_names_the_first_step_and_state_that_differ(run, peer, verdict):
    out = run(f"verify momentum.opt --backend single --against momentum_peers:{peer}", 1).out
    assert verdict in out
    assert "of 8 trials failed" in out
    assert "FAILED  single" not in out


def test_verify_holds_a_matrix_routine_to_its_peer(run):
    line = "verify specs/muon.opt --backend single --shape 6x9 --steps 2 --against torch.optim:Muon"
    assert "ok      torch.optim:Muon" in run(line).out
    for file in ("muon.opt", "muons.opt"):
        Path(file).write_text((ROOT / "specs" / file).read_text().replace("0.2 * sqrt", "0.3 * sqrt"))
    assert "FAILED  torch.optim:Muon: step 1, the parameter itself" in run(line.replace("specs/", ""), 1).out


def test_verify_takes_a_tolerance_for_the_peer(run):
    assert "passed" in run("verify momentum.opt --backend single --against momentum_peers:Late --tolerance 1e-4").out


def test_verify_catches_a_wrong_back_end(run, monkeypatch):
    add = torch._foreach_add_
    monkeypatch.setattr(torch, "_foreach_add_", lambda *args, **kwargs: [add(*args, **kwargs) for _ in range(2)])
    out = run("verify momentum.opt --backend single --backend foreach", 1).out
    assert "ok      single" in out
    assert "FAILED  foreach: in float64, step 1, state 'velocity'" in out


def test_verify_fails_if_it_could_try_nothing(run):
    Path("deep.opt").write_text("optimizer Deep:\n    require param.ndim == 5\n    update:\n        param -= grad\n")
    assert "could not be tried" in run("verify deep.opt --backend single --shape 3x4", 1).err
    assert "1 trial passed" in run("verify deep.opt --backend single").out


def test_verify_says_which_back_end_it_skips(run, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert (
        "skipped c: the C compiler 'no-such-compiler'"
        in run("verify momentum.opt --steps 1 --shape 3 --device cpu").out
    )


def test_bench_times_each_contestant(run, monkeypatch):
    monkeypatch.setitem(workloads.WORKLOADS, "two", [(4, 5), (3,)])
    out = run("bench specs/sgd.opt --workload two --seconds 0.01 --device cpu --against torch.optim:SGD").out
    assert "2 tensors, 23 elements" in out
    speeds = dict(re.findall(r"^(\S.*?) +[\d.]+ +([\d.]+)x$", out, re.MULTILINE))
    assert list(speeds) == ["single", "foreach", "c", "torch.optim:SGD", "param -= lr * grad"]
    assert speeds["torch.optim:SGD"] == "1.00"


def test_the_quick_commands_leave_torch_alone():
    lines = ["new Quick", "check quick.opt", "build quick.opt", "explain quick.opt", "fmt .", "verify faulty.opt"]
    code = f"import sys, optdsl.cli\nprint([optdsl.cli.main(x.split()) for x in {lines}], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("[0, 0, 0, 0, 0, 1] False\n")


@pytest.mark.parametrize(
    ("environment", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_colour_is_for_terminals(run, monkeypatch, environment, coloured):
    assert "\x1b" not in run("build faulty.opt", 1).err
    for name, value in {"TERM": "xterm", **environment}.items():
        monkeypatch.setenv(name, value)
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "w") as writer, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", writer)
        assert main(["build", "faulty.opt"]) == 1
        assert (b"\x1b[" in reader.read(4096)) == coloured


def test_an_interrupt_is_quiet(run, monkeypatch):
    def interrupted(arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(new, "run", interrupted)
    assert run("new Mine", 130) == ("", "")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "optdsl", "explain", "momentum.opt"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")

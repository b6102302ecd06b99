"""Wrong rules and wrong peers that `optdsl verify` must not pass, and what it says of branches that it can't reach."""

import re
import sys
import textwrap
import threading
from pathlib import Path
from random import Random

import pytest
import torch

from optdsl import interpret
from optdsl.cli import main
from optdsl.frontend import analyse, source_from_text
from optdsl.tools import console
from optdsl.tools.planner import Planner, Request
from optdsl.tools.rehearsal import Rehearsals
from tests.support.catalogue import BY_STEM, ROOT, SPECS

PLAIN = """optimizer Rule:
    option lr: float = 0.1
{declarations}
    update:
{update}
"""
PEER = """import torch

class Peer(torch.optim.Optimizer):
    def __init__(self, params, {options}):
        super().__init__(params, dict({keywords}))

    @torch.no_grad()
    def step(self):
        pairs = [(group, param) for group in self.param_groups for param in group["params"]]
        for group, param in pairs:
            [{options}] = [group[name] for name in {names}]
            grad, state = param.grad, self.state[param]
            step = state["count"] = state.get("count", 0) + 1
{update}
"""
DESCENT = "param -= lr * grad"


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    """Runs the command on a rule, and on a peer that takes `takes`. It gives the exit status and the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("NO_COLOR", "1")

    def verify(update, declarations="", peer=None, takes="lr", flags="--backend single", head=""):
        Path("rule.opt").write_text(head + rule(update, declarations))
        if peer:
            names = takes.split(", ")
            keywords, body = ", ".join(f"{x}={x}" for x in names), textwrap.indent(peer, " " * 12)
            Path("rule_peer.py").write_text(PEER.format(options=takes, keywords=keywords, names=names, update=body))
        status = main(["verify", "rule.opt", *flags.split(), *["--against", "rule_peer:Peer"] * bool(peer)])
        sys.modules.pop("rule_peer", None)
        return status, "".join(capsys.readouterr())

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return verify


def rule(update, declarations=""):
    return PLAIN.format(declarations=textwrap.indent(declarations, " " * 4), update=textwrap.indent(update, " " * 8))


def planner_for(program):
    return Planner(program, Request({}), rehearsals := Rehearsals(program, 10, torch.device("cpu"))), rehearsals


def missed_by_plan(program):
    planner, rehearsals = planner_for(program)
    trials = [*(first := planner.of_options()), *planner.of_branches(first)]
    assert [rehearsals.of(each).fault for each in trials] == [None] * len(trials)
    taken = {branch.as_written for each in trials for branch in rehearsals.of(each).taken}
    return sorted({(each.condition, each.holds) for each in planner.routes if each.as_written not in taken})


BIG = "param.ndim >= 2 and min(param.shape[-2], param.shape[-1]) >= 128"
CONDITIONS = {
    "sides": (BIG, "", "shapes 128x128 "),
    "rank": ("param.ndim == 6", "", "shape 2x2x2x2x3x4"),
    "tuple": ("b1 > b2", "option betas: (b1: float, b2: float) = (0.5, 0.9)", "betas="),
    "option and size": ("param.ndim == 2 and param.shape[0] > 4 * k", "option k: int = 4096", "shapes 16385x3 "),
    "pair": ('mode == "b" and k == 7', 'option mode: "a" | "b" = "a"\noption k: int = 2', "mode='b', k=7"),
    "step": ("step > 100", "", "103 steps"),
    "warm-up": ("step > k", "option k: int = 1000", "k=1:"),
    "value": ("norm(grad) > 1000", "", "gradients near 1e4"),
}


@pytest.mark.quick(case=["sides"])
@pytest.mark.parametrize("case", CONDITIONS)
def test_a_wrong_sign_under_a_condition_is_found(verify, case):
    condition, declarations, trial = CONDITIONS[case]
    takes = ", ".join(["lr", *(line.split()[1].rstrip(":") for line in declarations.splitlines())])
    status, text = verify(f"param -= lr * (-grad if {condition} else grad)", declarations, DESCENT, takes)
    failed = [each for each in text.split("With ") if "FAILED  rule_peer:Peer" in each]
    assert status == 1
    assert any(trial in each for each in failed), text
    assert "FAILED  single" not in text


@pytest.mark.slow
@pytest.mark.parametrize("bound", [">", ">= 0.5 *", ">="])
def test_a_bound_is_tried_on_both_sides(verify, bound):
    update = "param -= lr * (-grad if param.ndim and param.shape[-1] {} 64 else grad)"
    spec = update.format(">=").replace("ndim and", "ndim >= 1 and")
    assert verify(spec, peer=update.format(bound))[0] == (bound != ">=")


WRONG_PEERS = {
    "a number for an option": ("param -= lr * k * grad", "param -= lr * 0.5 * grad"),
    "a misplaced epsilon": (
        "param -= lr * k * grad / (abs(grad) + 1e-13)",
        "param -= lr * k * grad / (abs(grad) + 2e-13 * 5)",
    ),
    "a limit": ("param -= lr * k * grad", "param -= lr * k * grad.clamp(-100, 100)"),
    "a floor under the weights' size": (
        "param -= lr * k * grad * max(norm(param), 1e-3)",
        "param -= lr * k * grad * max(param.norm(), 1e-4)",
    ),
    "lr inside the momentum": (
        "m = k * m + grad\nparam -= lr * m",
        "state['v'] = k * state.get('v', 0) + lr * grad\nparam -= state['v']",
    ),
}


@pytest.mark.quick(case=["lr inside the momentum"])
@pytest.mark.parametrize("case", WRONG_PEERS)
def test_a_difference_that_the_defaults_hide_is_found(verify, case):
    update, peer = WRONG_PEERS[case]
    declarations = "option k: float = 0.5" + "\nstate m = zeros(param)" * ("m = " in update)
    status, text = verify(update, declarations, peer, "lr, k", "--backend single --shape 3x4")
    assert status == 1
    assert text.count("With the default options:\n  ok ") == 2


DECAY = "option wd: float = 0"
# Each has declarations, a factor of the step, and what a wrong peer has in place of a part of that.
UNWRITTEN = {
    "tall": ("require param.ndim == 2", "max(1, param.shape[0] / param.shape[1])", "max(1,", "max(1, 0 *"),
    "a limit on the step": ("", "min(1, step / 30)", "min(1", "min(2"),
    "a limit on a size": ("require param.ndim == 1", "min(param.shape[0], 5000) / 5000", "5000)", "6000)"),
    "a period": ("option k: int = 100\nrequire k >= 1", "0.5 ** (step // k)", "0.5", "0.1"),
    "a truth value": ("", "1 + (step > 30)", "+", "-"),
    "one side of 'or'": ("", "2 if step == 1 or step % 30 == 0 else 1", "== 0", "== 1"),
    "one side of 'and'": ("", "2 if step > 3 and step < 30 else 1", "30", "300"),
    "a late term that is off": (DECAY, "1 + wd if step > 30 else 1", "+", "-"),
    "a choice's term that is off": (DECAY + '\noption k: "a" | "b" | "c" = "a"', '1 + wd if k == "c" else 1', "+", "-"),
    "a late flag": ("option on: bool = False", "1 + on if step > 30 else 1", "+", "-"),
    "a rank in an 'or'": ("", "1 + (param.ndim > 4 or step > 9)", "4", "5"),
    "a late step and a rank": ("", "2 if param.ndim >= 3 and step > 30 else 1", ">=", "=="),
    "a count of 1": ("option k: int = 1", "2 * k", "*", "/"),
}


@pytest.mark.quick(case=["a limit on the step", "a late term that is off"])
@pytest.mark.parametrize("case", UNWRITTEN)
def test_a_difference_that_no_one_branch_shows_is_found(verify, case):
    declarations, factor, *change = UNWRITTEN[case]
    takes = ", ".join(["lr", *re.findall(r"option (\w+)", declarations)])
    spec, wrong = (f"param -= lr * grad * ({each})" for each in (factor, factor.replace(*change)))
    status, text = verify(spec, declarations, spec, takes)
    assert (status, "untried" in text) == (0, False), text
    assert verify(spec, declarations, wrong, takes)[0] == 1


def test_a_limit_that_is_out_of_reach_is_named_unless_nothing_reaches_it(verify):
    update = "rate = lr * min(1, step / 1e5)\nparam -= rate * grad / max(step, 0.5)"
    status, text = verify(update, peer=update, flags="--backend single --shape 3")
    assert status == 0
    assert "rule.opt:5: a limit here has a side that no trial of rule_peer:Peer took: try --steps 100002\n" in text
    assert "but 1 branch went untried" in text


@pytest.mark.parametrize("limit", [1, 2])
def test_a_limit_on_a_counter_is_passed(verify, limit):
    update, peer = "k += 1\nparam -= lr * grad * min(1, k / 30)", f"param -= lr * grad * min({limit}, step / 30)"
    assert verify(update, "state k = 0", peer, flags="--backend single --shape 3")[0] == (limit != 1)


@pytest.mark.parametrize(("per", "status"), [("optimizer", 0), ("group", 1)])
def test_a_total_is_tried_on_two_groups(verify, per, status):
    peer = "param -= lr * grad / torch.cat([each.grad for _, each in pairs]).norm()"
    update = f"param -= lr * grad / norm(grad, per={per})"
    assert verify(update, peer=peer, flags="--backend single --shape 3")[0] == status


def test_what_the_command_line_rules_out_is_named(verify):
    update = f"if {BIG}:\n    grad = -grad\nif step > 50:\n    grad *= 2\nif k > 1:\n    grad *= 3\n{DESCENT}"
    status, text = verify(update, "option k: int = 1", flags="--backend single --shape 3x4 --steps 4 --set k=1")
    assert status == 0
    assert f"rule.opt:5: '{BIG}' was true in no trial: try --shape 128x128\n" in text
    assert "rule.opt:7: 'step > 50' was true in no trial: try --steps 52\n" in text
    assert "rule.opt:9: 'k > 1' was true in no trial: try --set k=2\n" in text
    assert "2 trials passed, but 3 branches went untried" in text


def test_an_absurd_size_is_named_and_not_made(verify):
    status, text = verify("param -= lr * (grad if param.numel < 1e12 else -grad)")
    assert status == 0
    assert "'param.numel < 1e12' was false in no trial: try --shape " in text


def test_a_branch_that_only_the_peer_misses_is_named(verify):
    status, text = verify("param -= lr * (-grad if up else grad)", "option up: bool = False", DESCENT)
    assert status == 0
    assert "rule.opt:5: 'up' was true in no trial of rule_peer:Peer: the peer can't be given up" in text


@pytest.mark.quick(backend=["single"])
@pytest.mark.parametrize("backend", ["single", "foreach", "c", "triton"])
def test_a_back_end_skips_to_a_late_step(verify, backend):
    status, text = verify("param -= lr * (grad if step <= 100000 else -grad)", flags=f"--backend {backend} --shape 5")
    assert status == 0
    assert f"steps 1 to 3 and 99,997 to 100,003:\n  ok      {backend}" in text
    assert "untried" not in text


def test_branches_are_reached_wherever_they_are_written():
    text = """
def iterated(x, rounds):
    for round in range(rounds):
        x = x @ (x.T @ x) / 100 if round == 1 and x.shape[-1] > 20 else x / 2
    return x

optimizer Rule:
    option lr: float = 0.1
    option parts: int = 1
    mode resting = False
    require param.ndim >= 2
    if parts > 2:
        view (parts, -1, param.shape[-1])
    state count = 0
    update:
        count += 1
        if count > 25:
            grad = where(abs(grad) > 500, 0, grad)
        param -= lr * iterated(grad, 2)
    method rest:
        if not resting:
            param *= 0.5
        resting = True
"""
    assert missed_by_plan(analyse(source_from_text(text, "rule.opt")).program) == [("abs(grad) > 500", True)]


@pytest.mark.quick(seed=[0, 1, 2])
@pytest.mark.parametrize("seed", range(25))
def test_the_search_reaches_conditions_that_some_case_meets(seed):
    random = Random(seed)
    case = {"param.shape[0]": random.randint(2, 300), "param.shape[1]": random.randint(2, 300)}
    case |= {"k": random.randint(1, 50), "step": random.randint(1, 5000), "x": random.randint(1, 99) / 100}
    case["param.numel"] = case["param.shape[0]"] * case["param.shape[1]"]
    tests = [f"{name} {random.choice(['>=', '<=', '=='])} {case[name]}" for name in random.sample(sorted(case), 3)]
    condition = " and ".join(each.replace("numel ==", "numel >=") for each in tests)
    declarations = "option k: int = 0\noption x: float = 0\nrequire param.ndim == 2\nrequire 0 <= x < 1"
    text = rule(f"param -= lr * (-k * x * grad if {condition} else grad)", declarations)
    planner, _ = planner_for(program := analyse(source_from_text(text, "rule.opt")).program)
    [routes] = [routes for branch, routes in planner.routes.items() if branch.holds]
    options, shape, step = planner.search.find(routes)
    names = {"k": 0, "x": 0, **options, "step": step, "param": torch.empty(shape, device="meta")}
    assert eval(condition.replace("numel", "numel()"), names), (condition, options, shape, step)
    assert interpret.seen_as(program, interpret.settings_of(program, options), shape).shape == shape


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_a_bundled_spec_stays_finite_in_every_trial(spec):
    missed_by_plan(spec.program)


AVERAGE = "state m = zeros(param)"


def test_nan_on_ordinary_values_fails(verify):
    status, text = verify("m = lerp(m, grad, 0.1)\nroot = sqrt(m)\nparam -= lr * root", AVERAGE)
    assert status == 1
    assert "FAILED  the rule: step 1, 'root' is NaN on line 6 of rule.opt, from sqrt(-0.122)," in text
    assert "which spoils the parameter" in text


def test_a_state_that_is_not_finite_fails(verify):
    status, text = verify("m += log(grad)\nparam -= lr * where(m > 0, grad, 0)", AVERAGE)
    assert status == 1
    assert "'m' is NaN on line 5 of rule.opt, from log(-1.22), which spoils state 'm'" in text


def test_nan_that_only_a_method_makes_names_the_method(verify):
    status, text = verify(DESCENT, "method eval:\n    param = sqrt(param)")
    assert status == 1
    assert "FAILED  the rule: eval() at step 9, 'param' is NaN on line 4 of rule.opt" in text


def test_nan_on_zeros_is_a_warning(verify):
    status, text = verify("unit = grad / norm(grad)\nparam -= lr * unit")
    assert status == 0
    assert "warning: on a gradient of zeros, step 1, 'unit' is NaN on line 5 of rule.opt" in text


def test_an_infinity_that_the_spec_asks_for_is_no_fault(verify):
    update = "least = min(least, norm(grad)) if step > 1 else least\nparam -= lr * grad / least"
    assert verify(update, "state least = inf", flags="--backend single --shape 4")[0] == 0


def test_a_rule_that_climbs_gets_a_warning_without_a_peer(verify):
    status, text = verify("param -= lr * (grad - 2 * grad * (param.numel > 50))", flags="--backend single --shape 8x8")
    assert status == 0
    assert "warning: a parameter of shape (8, 8) moves up a real loss" in text


def test_only_a_rule_that_squares_a_side_gets_short_rows():
    def longest(trials):
        return max(max(shape, default=0) for trial in trials for shape in trial.shapes)

    soap, adamw = (planner_for(BY_STEM[stem].program)[0] for stem in ("soap", "adamw"))
    assert longest(soap.of_options()) < 64
    assert longest([soap.of_long_rows()]) == longest(adamw.of_options()) > 1024
    assert adamw.of_long_rows() is None


def test_a_costly_trial_is_shortened_only_if_it_keeps_its_branches():
    def steps(condition, request=None):
        program = analyse(source_from_text(rule(f"if {condition}:\n    {DESCENT}"), "rule.opt")).program
        planner = Planner(program, request or Request({}), Rehearsals(program, 10, torch.device("cpu")))
        return planner.shortened(planner.usual).steps

    assert [steps("step > 1"), steps("step > 2"), steps("step > 1", Request({}, steps=10))] == [3, 10, 10]


def test_a_difference_that_the_rule_magnifies_is_a_warning(verify):
    status, output = verify("param -= lr * grad * sin(1e4 * rms(grad) * grad)", flags="--backend single --steps 1")
    assert status == 0
    assert output.count("the rule magnifies rounding errors") == 1


@pytest.mark.parametrize("calls", [1, 1000])
def test_a_back_end_that_is_wrong_only_in_float32_fails(verify, monkeypatch, calls):
    """Even if it is wrong just once, as in a race, and by a few times the tolerance."""
    tanh, factors = torch.Tensor.tanh, iter([1.0001] * calls)
    monkeypatch.setattr(torch.Tensor, "tanh", lambda x: tanh(x) * (next(factors, 1) if x.dtype == torch.float32 else 1))
    status, output = verify("size = tanh(grad)\nparam -= lr * (size + grad)", "state size = zeros(param)")
    assert status == 1
    assert "FAILED  single: in float32, step 1, state 'size'" in output
    assert "magnifies" not in output


def test_a_peer_that_decomposes_otherwise_gets_advice_that_works(capsys):
    pytest.importorskip("pytorch_optimizer")
    command = ["verify", "soap", "--against", "pytorch_optimizer:SOAP", "--backend", "single", "--steps", "2"]
    assert main([*command, "--shape", "3x8"]) == 1
    assert "try --shape 8x8, and --tolerance 1e-3" in capsys.readouterr().err
    assert main([*command, "--shape", "8x8", "--tolerance", "1e-3"]) == 0


def test_a_long_wait_shows_in_a_log(monkeypatch):
    lines, shown = [], threading.Event()
    monkeypatch.setattr(console, "REMINDER_SECONDS", 0.001)
    monkeypatch.setattr(console, "print", lambda line, **_: (lines.append(line), shown.set()), raising=False)
    with console.progress("waiting"):
        assert shown.wait(60)
    assert lines[0] == "waiting ... 0.001 s"


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "RAdam", "RMSprop", "Rprop", "SGD"])
def test_a_bundled_spec_passes_against_torch(peer, capsys):
    spec = str(ROOT / "specs" / f"{peer.lower()}.opt")
    flags = f"--backend single --shape 5x7 --shape 9 --against torch.optim:{peer}".split()
    assert main(["verify", spec, *flags]) == 0, capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_a_bundled_spec_passes(spec, capsys):
    assert main(["verify", spec.stem, "--backend", "c"]) == 0, capsys.readouterr().out

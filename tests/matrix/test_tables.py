"""Tables of numbers: in any spec, and as the coefficients of the Muons."""

import copy
import json
from collections import UserList
from random import Random

import numpy as np
import pytest
import pytorch_optimizer
import torch

from optdsl.optim import AdaMuon, Muon, NorMuon, Scion
from optdsl.runtime.plan import groups
from optdsl.wrappers import EMA
from tests.frontend.support import checked, run, spec
from tests.matrix.test_newton_schulz import orthogonalized, polar_express
from tests.support.catalogue import spec_from_text
from tests.support.device import BACKENDS, DEVICE
from tests.support.oracle import Oracle, assert_identical, make_params, params_of, resume, set_grads, snapshot, train
from tests.support.replay import Recorder

TABLE = ((3.5, -4.75, 2.0), (2.5, -2.0, 0.5), (1.875, -1.25, 0.375))
SHAPES = [(4, 6), (6, 3)]
FORMS = {
    "lists": lambda: json.loads(json.dumps(TABLE)),
    "a config's lists": lambda: UserList(map(UserList, TABLE)),
    "an array": lambda: np.array(TABLE),
    "rows of an array": lambda: list(np.array(TABLE, np.float32)),
    "a tensor": lambda: torch.tensor(TABLE),
    "rows of a tensor": lambda: tuple(torch.tensor(TABLE)),
    "numbers in tensors": lambda: [[torch.tensor([each]) for each in row] for row in TABLE],
}


def new(cls=Muon, **options):
    return cls(make_params(SHAPES), ns_bfloat16=False, foreach=True, **options)


def assert_same_steps(first, second, start=0):
    assert_identical(snapshot(train(first, 2, start)), snapshot(train(second, 2, start)))


@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("seed", range(8))
def test_each_round_takes_its_row_and_the_last_row_repeats(seed, method):
    rng = Random(seed)
    table = [[rng.uniform(1.5, 2), rng.uniform(-1.3, -1), rng.uniform(0.2, 0.4)] for _ in range(rng.randint(1, 6))]
    values, rounds = torch.logspace(-2, 0, 5, dtype=torch.float64), seed
    found = orthogonalized(values.diag(), ns_coefficients=table, ns_steps=rounds, ns_method=method, ns_bfloat16=False)
    values = values / values.norm()
    for a, b, c in (table + table[-1:] * rounds)[:rounds]:
        values = a * values + b * values**3 + c * values**5
    torch.testing.assert_close(found, values.diag())


@pytest.mark.parametrize("cls", [Muon, NorMuon, AdaMuon, Scion])
def test_every_muon_takes_a_triple_a_table_and_the_preset(cls):
    def weights(**options):
        return params_of(train(new(cls, lr=0.1, **options), 2))

    preset = weights(ns_coefficients="polar_express")
    torch.testing.assert_close(weights(ns_coefficients=list(polar_express(8))), preset, rtol=1e-5, atol=1e-6)
    assert_identical(weights(ns_coefficients=[(3.4445, -4.775, 2.0315)]), usual := weights())
    assert not torch.allclose(preset[0], usual[0], atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_a_table_may_be_written_in_any_form_and_is_saved(form):
    given = new(ns_coefficients=FORMS[form]())
    assert_same_steps(given, plain := new(ns_coefficients=TABLE))
    assert_same_steps(resume(new(), given), copy.deepcopy(plain), start=2)
    assert_same_steps(resume(given, train(other := new(ns_coefficients=TABLE[::-1]), 1)), other, start=1)


@pytest.mark.parametrize("saved", [TABLE[0], TABLE[:2], TABLE[::-1], "polar_express"], ids=str)
@pytest.mark.parametrize("live", [TABLE[1], TABLE], ids=["row", "table"])
def test_a_checkpoint_replaces_a_tensor_of_another_form(live, saved):
    source = train(new(ns_coefficients=saved), 1)
    assert_same_steps(resume(new(ns_coefficients=torch.tensor(live)), source), source, start=1)


@pytest.mark.parametrize("form", ["lists", "a tensor", "rows of a tensor"])
def test_a_table_that_is_changed_in_place_is_followed(form):
    changed, replaced = (train(new(ns_coefficients=each), 1) for each in (FORMS[form](), TABLE))
    changed.param_groups[0]["ns_coefficients"][1][0] = 2.25
    replaced.param_groups[0]["ns_coefficients"] = (TABLE[0], (2.25, *TABLE[1][1:]), TABLE[2])
    assert_same_steps(changed, replaced, start=1)


@pytest.mark.parametrize("method", ["standard", "gram"])
def test_a_captured_step_follows_a_table_in_a_tensor(method):
    table = torch.tensor(TABLE, device=DEVICE)
    captured, eager = (
        train(new(ns_coefficients=x, ns_method=method, capturable=x is table), 1) for x in (table, TABLE)
    )
    with Recorder() as graph:
        captured.step()
    eager.step()
    table[1, 0], eager.param_groups[0]["ns_coefficients"] = 2.25, (TABLE[0], (2.25, *TABLE[1][1:]), TABLE[2])
    graph.replay()
    eager.step()
    torch.testing.assert_close(params_of(captured), params_of(eager))


@pytest.mark.parametrize("coefficients", [TABLE, "polar_express"], ids=["table", "preset"])
def test_a_table_that_cannot_change_is_read_once(coefficients, monkeypatch):
    optimizer = train(new(ns_coefficients=coefficients), 1)
    monkeypatch.setattr(groups.Groups, "_update", lambda *_: pytest.fail("the groups were read again"))
    train(optimizer, 1, start=1)


@pytest.mark.parametrize(
    ("table", "fault"),
    [
        ([], r"not \[\]"),
        ((1, 2), r"not \(1, 2\)"),
        (3.0, "not 3.0"),
        (None, "not None"),
        ({"a": 1, "b": 2, "c": 3}, "not {"),
        ([(1, 2, 3), (1, 2)], r"its row 1 is \(1, 2\)"),
        ([(1, 2, 3), 4, 5], "its row 1 is 4"),
        ([(1, "2", 3)], "b in row 0 of ns_coefficients must be a number"),
        ([(1, 2, 3), (1, 2, float("nan"))], "c in its row 1 is nan"),
        (torch.ones(3, 5), "its row 0 is tensor"),
        (torch.ones(2, 3, 3), "a in row 0 of ns_coefficients must be a number"),
        (torch.ones(0, 3), "not tensor"),
    ],
)
def test_a_bad_table_is_refused_by_name_and_nothing_is_written(table, fault):
    with pytest.raises(ValueError, match=fault) as refusal:
        new(NorMuon, ns_coefficients=table)
    assert "ns_coefficients" in str(refusal.value)
    before = snapshot(optimizer := train(new(NorMuon), 1))
    optimizer.param_groups[0]["ns_coefficients"] = table
    with pytest.raises(ValueError, match=fault):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("cls", [NorMuon, AdaMuon, Scion])
def test_a_checkpoint_from_before_the_option_resumes_with_the_usual_triple(cls):
    source, target = train(new(cls), 1), new(cls, ns_coefficients=TABLE)
    del (saved := copy.deepcopy(source.state_dict()))["param_groups"][0]["ns_coefficients"]
    resume(target, source).param_groups[0]["ns_coefficients"] = TABLE
    target.load_state_dict(saved)
    assert_same_steps(target, source, start=1)


@pytest.mark.parametrize("name", ["NorMuon", "AdaMuon"])
def test_a_checkpoint_of_pytorch_optimizer_brings_its_table(name):
    group = {"params": make_params(SHAPES, torch.float32), "use_muon": True}
    theirs = train(getattr(pytorch_optimizer, name)([group], ns_coeffs=list(TABLE)), 1)
    ours = resume(globals()[name](make_params(SHAPES, torch.float32), foreach=True), theirs)
    before = [each.detach().clone() for each in params_of(ours)]
    moves = ([x - old for x, old in zip(params_of(train(each, 2, 1)), before, strict=True)] for each in (ours, theirs))
    for found, expected in zip(*moves, strict=True):
        assert (found - expected).norm() < 0.05 * expected.norm()
    assert tuple(ours.param_groups[0]["ns_coefficients"]) == TABLE


@pytest.mark.parametrize("form", ["lists", "rows of a tensor"])
def test_a_compiled_step_follows_a_table_that_its_graph_sets(form):
    def stepped(compiler):
        torch.compiler.reset()
        optimizer, table = new(EMA[NorMuon]), FORMS[form]()

        def step():
            optimizer.param_groups[0]["ns_coefficients"] = table
            optimizer.step()

        set_grads(params_of(optimizer), 0)
        compiler(step)()
        return snapshot(optimizer)

    assert_identical(stepped(lambda x: torch.compile(x, fullgraph=True, backend="aot_eager")), stepped(lambda x: x))


def test_autograd_reaches_a_table():
    def stepped(grad, table):
        (param := torch.ones_like(grad, requires_grad=True).clone()).retain_grad()
        param.grad = grad
        optimizer = Muon([param], lr=0.1, ns_coefficients=table, ns_steps=4, ns_bfloat16=False, differentiable=True)
        optimizer.step()
        optimizer.step()
        return param

    table = torch.tensor(TABLE, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(stepped, (*make_params([(3, 2)], device="cpu"), table), fast_mode=True)


OUTSIDE_A_LOOP = """
optimizer Staged:
    option stage: int = 1
    option rates: table(rate) = (0.1, 0.2, 0.3)
    option pairs: table(scale, shift) | "none" = (2, 0.5)

    update:
        by_rank = ((1, 0.1), (0.5, 0.2), (0.25, 0.3))
        a, b = by_rank[param.ndim]
        if pairs != "none":
            scale, shift = pairs[stage - 1]
            grad = scale * grad + shift
        param -= rates[stage] * (a * grad + b * (1, 2, 3)[param.numel // 4])
"""


@pytest.mark.quick(backend=["foreach", "c"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_kernels_take_numbers_from_tables(backend):
    staged = spec_from_text(OUTSIDE_A_LOOP)
    choices = [{}, {"stage": 7, "pairs": [[1, 2], [3, 4]]}, {"stage": 0, "rates": [[0.5], [0.6]]}, {"rates": 0.4}]
    optimizer = staged.cls([{"params": make_params([(5,), (3, 4)]), **each} for each in choices], backend=backend)
    Oracle(staged, optimizer).follow(2)


@pytest.mark.parametrize(("stage", "rate"), [(-1, 1), (0, 1), (1, 2), (2, 4), (9, 4)])
def test_an_index_beyond_either_end_gives_the_nearest_row(stage, rate):
    program = checked(spec("param -= rates[stage] * grad", "option stage: int = 0\noption rates: table(x) = (1, 2, 4)"))
    assert run(program, np.zeros(1), [1.0], stage=stage)[0] == -rate


@pytest.mark.parametrize("value", [TABLE, TABLE[0], "polar_express"], ids=["table", "row", "preset"])
def test_a_derived_optimizer_may_pin_a_table(value):
    text = f"from muon import Muon\n\noptimizer Pinned(Muon):\n    pin ns_coefficients = {value!r}\n"
    pinned = new(cls := spec_from_text(text).cls)
    assert_same_steps(pinned, free := new(ns_coefficients=value))
    assert_same_steps(resume(new(cls), pinned), free, start=2)


WITH_PARTS = """
from newton_schulz import orthogonalized, orthogonalized as second

optimizer Twice:
    option own: table(a, b, c) = (1, 0, 0)
    require param.ndim == 2

    update:
        first = orthogonalized(grad, ns_coefficients={bound}, ns_bfloat16=False)
        param -= first + 0.5 * second(grad, ns_bfloat16=False)
"""


@pytest.mark.parametrize("bound", ["own", TABLE, TABLE[0], '"polar_express"'], ids=["option", "table", "row", "preset"])
def test_a_parts_table_may_be_bound_or_prefixed(bound):
    program, grad = checked(WITH_PARTS.format(bound=bound)), make_params(SHAPES)[0].detach().cpu()
    found, _ = run(program, np.zeros(grad.shape), [grad.numpy()], own=TABLE[1:], second_ns_coefficients=TABLE[::-1])
    first = {"own": TABLE[1:], '"polar_express"': "polar_express"}.get(bound, bound)
    first, second = (orthogonalized(grad, ns_coefficients=x, ns_bfloat16=False) for x in (first, TABLE[::-1]))
    torch.testing.assert_close(torch.from_numpy(-found), first + 0.5 * second)

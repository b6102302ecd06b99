"""`keep, move = Inner()` and `Inner.lr`, as a spec's author meets them."""

import warnings
from contextlib import nullcontext
from random import Random

import numpy as np
import pytest
import torch

import optdsl
from optdsl import interpret
from optdsl.frontend import analyse, read_source
from optdsl.ir.verify import verify
from optdsl.optim import ASGD, SGD, AdamW, AdamWScheduleFree, CautiousAdamW, HFAdafactor, Muon
from optdsl.wrappers import EMA, Cautious, CautiousDecay, Lookahead
from tests.frontend.support import spec
from tests.search import random_descents, random_specs
from tests.support.catalogue import ROOT, SPECS
from tests.support.oracle import assert_identical, make_params, params_of, random, set_grads, snapshot, train

# It puts the step together again, so it changes nothing.
WHOLE = "keep, move = Inner()\nparam *= keep\nparam -= move"
SHAPES = [(3, 4), (5,)]

pytestmark = pytest.mark.filterwarnings("ignore:.*state .* is never used")


def wrapper_text(update, declarations="", name="Outer"):
    return spec(update, declarations).replace("Mine:", f"{name}[Inner]:")


def wrapper(*arguments, **options):
    return optdsl.loads(wrapper_text(*arguments, **options))


def rule(update, declarations=""):
    return optdsl.loads(spec(update, declarations))


def wrapped_program(folder, text, inner_file, inner):
    (folder / "outer.opt").write_text(text)
    imports = f"from outer import Outer\nfrom {inner_file} import {inner}\n"
    (folder / "both.opt").write_text(f"{imports}optimizer Both(Outer[{inner}]):\n    pass\n")
    verify(program := analyse(read_source(folder / "both.opt")).program)
    return program


def interpreted(program, options, shapes):
    params = [interpret.Parameter(random(shape, at).numpy(), None, {}) for at, shape in enumerate(shapes)]
    group = interpret.Group(params, dict(options))
    for step in range(3):
        for at, param in enumerate(params):
            param.grad = random(np.shape(param.value), 10 * step + at + 5).numpy()
        interpret.run(program, [group])
    return [{"param": param.value, **param.state} for param in params]


def assert_same_results(first, second, options, shapes):
    for ours, theirs in zip(*(interpreted(each, options, shapes) for each in (first, second)), strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in ours.items():
            np.testing.assert_allclose(value, theirs[key], rtol=1e-9, atol=1e-12, err_msg=key)


def parts_of_step(inner, param, grad, **options):
    """The `keep` and the `move` of a first step."""
    spy = wrapper("kept, moved = Inner()", "state kept = zeros(param)\nstate moved = zeros(param)")
    optimizer = spy[inner]([weights := torch.tensor(param, dtype=torch.float64)], backend="single", **options)
    weights.grad = torch.tensor(grad, dtype=torch.float64)
    optimizer.step()
    assert weights.tolist() == param
    return optimizer.state[weights]["kept"].tolist(), optimizer.state[weights]["moved"].tolist()


@pytest.mark.parametrize(
    ("update", "keep", "move"),
    [
        ("param -= grad", [1, 1], [1, -2]),
        ("param += grad", [1, 1], [-1, 2]),
        ("param *= 0.5\nparam -= grad\nparam += 3", [0.5, 0.5], [-2, -5]),
        ("param -= grad\nparam *= 0.5\nparam *= 0.5", [0.25, 0.25], [0.25, -0.5]),
        ("param *= grad", [1, -2], [0, 0]),
        ("param *= 0.5\nparam -= param * grad", [0.5, 0.5], [2, -8]),
        ("if grad > 0:\n    param *= 0.5\nelse:\n    param -= grad", [0.5, 1], [0, -2]),
        ("param -= grad\nif step > 1:\n    param *= 0.5", [1, 1], [1, -2]),
        ("param -= sum(grad, per=optimizer)", [1, 1], [-1, -1]),
        ("param -= 1e-30 * grad", [1, 1], [1e-30, -2e-30]),  # A difference of weights would be 0.
    ],
)
def test_the_parts_of_a_step(update, keep, move):
    assert parts_of_step(rule(update), [4.0, 8.0], [1.0, -2.0]) == (keep, move)


def test_a_move_has_the_shape_of_the_parameter():
    optimizer = wrapper("_, move = Inner()\nparam -= sum(move)")[rule("param -= 1")](
        [param := torch.zeros(5)], backend="single"
    )
    assert train(optimizer, 1) and param.tolist() == [-5] * 5


def test_wrappers_that_descend_nest():
    halved = wrapper("keep, move = Inner()\nparam *= keep\nparam -= 0.5 * move", name="Halved")
    around = wrapper("param *= 0.5\ngrad = 2 * grad\nInner()\nparam -= 1", name="Around")
    inner = rule("param *= 0.25\nparam -= grad")
    assert parts_of_step(halved[around[inner]], [4.0], [3.0]) == ([0.125], [3.5])
    assert parts_of_step(around[halved[inner]], [4.0], [3.0]) == ([0.125], [4.0])


@pytest.mark.quick(bundled=[x for x in SPECS if x.stem in ("adan", "asgd", "nadam", "galore", "prodigy", "nor_muon")])
@pytest.mark.parametrize("bundled", SPECS, ids=repr)
def test_a_bundled_rule_is_the_sum_of_its_parts(bundled, tmp_path):
    arguments = tmp_path, wrapper_text(WHOLE), bundled.stem, bundled.program.name
    if "schedule_free" in bundled.stem:  # Its weights follow from its state.
        with pytest.raises(optdsl.SpecError, match="takes the step of a descent"):
            wrapped_program(*arguments)
    else:
        shapes = bundled.shapes([(4, 4), (5,), (2, 3, 3)])
        assert_same_results(wrapped_program(*arguments), bundled.program, bundled.busy_options, shapes)


@pytest.mark.quick(seed=list(range(12)))
@pytest.mark.parametrize("seed", range(300))
def test_a_random_descent_is_the_sum_of_its_parts(seed, tmp_path):
    rng = Random(seed)
    drawn = random_specs.spec(rng, is_sharing=seed % 3 == 1, has_matrices=seed % 4 == 2)
    (tmp_path / "base.opt").write_text(text := random_descents.as_descent(drawn.text))
    print(text)
    programs = (
        wrapped_program(tmp_path, wrapper_text(WHOLE), "base", "Random"),
        analyse(read_source(tmp_path / "base.opt")).program,
    )
    assert_same_results(*programs, random_specs.options(rng), [(4, 3), (2, 2, 3)])


def test_the_last_lines_of_a_rule_see_the_weights_that_the_wrapper_leaves():
    optimizer = train(Cautious[ASGD](make_params(SHAPES), lr=0.1, weight_decay=1, backend="single"), 3)
    assert_identical([each["ax"] for each in snapshot(optimizer)], [each["param"] for each in snapshot(optimizer)])
    inside, outside = (
        train(cls(make_params(SHAPES), lr=0.1, ema_decay=0.5, backend="single"), 3)
        for cls in (Cautious[EMA[AdamW]], EMA[Cautious[AdamW]])
    )
    assert_identical(snapshot(inside), snapshot(outside))


def test_the_last_lines_of_a_rule_keep_its_own_gradient():
    inner = rule("grad = 2 * grad\nparam -= grad\nlast = grad", "state last = zeros(param)")
    optimizer = train(wrapper(f"{WHOLE}\ngrad = 0")[inner](make_params(SHAPES), backend="single"), 1)
    assert all(torch.equal(optimizer.state[param]["last"], 2 * param.grad) for param in params_of(optimizer))


@pytest.mark.parametrize(
    "update",
    [
        "if step > 1:\n    param -= grad\n    seen = param",
        "param -= grad\nnew = param\nif step > 1:\n    param *= 0.5\nseen = new",
        "if step > 1:\n    param -= grad\n    seen = norm(param, per=optimizer)",
    ],
)
def test_a_state_that_would_record_weights_that_are_never_taken_is_refused(update):
    with pytest.raises(optdsl.SpecError, match="state 'seen' records new weights that Cautious goes on to replace"):
        Cautious[rule(update, "state seen = zeros(param)")]


def test_the_error_shows_the_line_that_assigns_the_parameter():
    with pytest.raises(optdsl.SpecError) as caught:
        Cautious[Lookahead[AdamW]]
    assert "Cautious takes the step of a descent, but this line assigns 'param'" in str(caught.value)
    assert "param = slow_param" in str(caught.value)
    with pytest.raises(optdsl.SpecError) as caught:
        Cautious[AdamWScheduleFree]
    assert all((ROOT / each.span.source.path).exists() for each in caught.value.diagnostics)


def test_the_sign_of_a_move_leaves_out_divisors_that_cant_be_negative():
    signs = wrapper("_, move = Inner()\nparam = sign(move)")[
        rule("param -= 2 * grad / (abs(param) + eps)", "option eps: float = 0")
    ]
    for eps, expected in ((1, [1, -1, 1]), (-2, [-1, 1, 0])):
        param = torch.tensor([1, 1, torch.inf])
        param.grad = torch.tensor([1.0, -1, 1])
        signs([param], eps=eps, backend="single").step()
        assert param.tolist() == expected


def test_agreement_is_exact_for_any_two_numbers():
    values = torch.tensor([0, -0.0, 1e-44, -1e-44, 1e-30, -2, 3e38, torch.inf, -torch.inf, torch.nan])
    param, grad = (each.flatten().clone() for each in torch.meshgrid(values, values, indexing="ij"))
    product, param.grad = param.sign() * grad.sign(), grad
    rule("param = (sign(param) * sign(grad) > 0) - (sign(param) * sign(grad) < 0)")([param], backend="single").step()
    assert torch.equal(param, product)


def test_a_wrapper_follows_the_options_of_its_rule_through_other_wrappers():
    cls = wrapper('_, _move = Inner()\nparam -= Inner.lr if Inner.algorithm == "muon" else 7')[CautiousDecay[Muon]]
    groups = [{"params": [torch.zeros(2, 2)], "algorithm": each} for each in ("muon", "adamw")]
    optimizer = train(cls(groups, lr=0.5, backend="single"), 1)
    optimizer.param_groups[0]["lr"] = 0.25
    assert [param[0, 0].item() for param in params_of(train(optimizer, 1))] == [-0.75, -14]


@pytest.mark.parametrize(
    ("name", "inner", "message"),
    [
        ("lr", HFAdafactor, "'lr' of HFAdafactor can be None"),
        ("rho", SGD, "SGD has no option 'rho'"),
        ("exp_avg", AdamW, "a wrapper can read only options"),
        ("betas", AdamW, "is a tuple"),
    ],
)
def test_an_option_that_cant_be_read(name, inner, message):
    with pytest.raises(optdsl.SpecError, match=message):
        wrapper(f"Inner()\nparam *= Inner.{name}")[inner]


@pytest.mark.parametrize(
    ("update", "warns"), [("param *= 1 if grad > 0 else keep", True), ("param *= 0.5 * keep", False)]
)
def test_any_wrapper_that_only_changes_the_decay_warns_without_one(update, warns):
    cls = wrapper(f"keep, move = Inner()\n{update}\nparam -= move")[AdamW]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cls(make_params(SHAPES))
        with pytest.warns(UserWarning, match="Outer has no effect") if warns else nullcontext():
            cls(make_params(SHAPES), weight_decay=0)


@pytest.mark.parametrize("backend", ["single", "c"])
def test_cautious_adamw_is_cautious_around_adamw(backend):
    ours, theirs = (
        cls(make_params(SHAPES), lr=0.1, weight_decay=0.2, backend=backend) for cls in (Cautious[AdamW], CautiousAdamW)
    )
    for step in range(4):
        for optimizer in (ours, theirs):
            set_grads(params_of(optimizer), step)
            optimizer.step()
    torch.testing.assert_close(snapshot(ours), snapshot(theirs), rtol=1e-12, atol=1e-14)

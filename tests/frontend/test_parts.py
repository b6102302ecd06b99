"""A function that has declarations means what its lines would mean if they stood in the optimizer."""

from itertools import product
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import torch

import optdsl
from optdsl import interpret
from optdsl.compiler import generate
from optdsl.frontend import analyse, read_source
from optdsl.ir.verify import verify
from tests.frontend.support import bundled, checked, failure, run, spec

RECIPE = Path(__file__).parent / "specs" / "recipe.opt"
SHAPES = [(), (3,), (3, 4), (4, 3), (2, 3, 4)]

LIBRARY = '''
def summed(x, factor=1):
    option decay: float = 0.5       # What is kept.
    require 0 <= decay < 1
    state total = zeros(x)

    total = decay * total + factor * x
    return total


def blended(x):
    option betas: (beta1: float, beta2: float) = (0.5, 0.25)
    option mix: bool = False
    require beta1 > beta2

    return beta2 * summed(x, decay=beta1) if mix else beta2 * x


def doubled(x):
    return 2 * summed(x)


def anchored(weights):
    option pull: float = 0.25
    prefer exact_weights
    mode is_home = False
    require not is_home, "call leave()"
    state calls = 0 per group
    state start = weights

    method home:
        """Goes part of the way back."""
        moved = lerp(param, start, pull)
        param = moved
        is_home = True

    method leave:
        is_home = False

    calls += 1
    return pull * (weights - start) / calls


def as_matrices(parts):
    option algorithm: "own" | "other" = "own"
    option other_lr: float = 0.5
    pin legacy = False
    is_matrix = param.ndim >= 2 and algorithm == "own"

    require param.ndim != 3
    if algorithm == "other":
        alias second = other_lr
        default other_lr = 2 * other_lr
    if is_matrix and parts > 1:
        view (parts, -1, param.shape[-1])
'''


@pytest.fixture
def written(tmp_path):
    """Writes a spec beside the library, and gives its path."""
    (tmp_path / "library.opt").write_text(LIBRARY)

    def write(text, name="mine"):
        (tmp_path / f"{name}.opt").write_text(dedent(text))
        return tmp_path / f"{name}.opt"

    return write


@pytest.fixture
def program(written):
    def checked_beside_library(update, declarations="", imports="summed"):
        analysis = analyse(read_source(written(spec(update, declarations, f"from library import {imports}"))))
        assert not analysis.warnings
        verify(analysis.program)
        return analysis.program

    return checked_beside_library


def assert_alike(ours, plain, shapes=SHAPES, **options):
    for shape in shapes:
        param, *grads = np.random.default_rng(0).normal(size=(5, *shape))
        (ours_param, ours_state), (param, state) = (run(each, param, grads, **options) for each in (ours, plain))
        np.testing.assert_array_equal(ours_param, param)
        assert list(ours_state) == list(state)
        np.testing.assert_equal(ours_state, state)


def defaults(program):
    return [(each.name, each.default) for each in program.options]


# An update with parts, what it declares itself, and the declarations and the update that it stands for.
SUM = "total = 0.5 * total + grad"
WRITTEN_OUT = {
    "plain": ("param -= summed(grad)", "state total = zeros(param)", f"{SUM}\nparam -= total"),
    "default argument": (
        "param -= summed(grad, 3)",
        "state total = zeros(param)",
        "total = 0.5 * total + 3 * grad\nparam -= total",
    ),
    "shape of a number": (
        "param -= summed(mean(grad))",
        "state total = 0",
        "total = 0.5 * total + mean(grad)\nparam -= total",
    ),
    "shape of a product": (
        "if param.ndim >= 2:\n    param -= summed(grad @ grad.T) @ grad\nelse:\n    param -= grad",
        "if param.ndim >= 2:\n    state total = zeros(param @ param.T)",
        "if param.ndim >= 2:\n    total = 0.5 * total + 1 * (grad @ grad.T)\n    param -= total @ grad\n"
        "else:\n    param -= grad",
    ),
    "a call for each rank": (
        "param -= summed(mean(grad, axis=-1)) if param.ndim >= 2 else summed(grad)",
        "if param.ndim >= 2:\n    state total = zeros(mean(param, axis=-1))\nelse:\n    state total = zeros(param)",
        "total = 0.5 * total + (mean(grad, axis=-1) if param.ndim >= 2 else grad)\nparam -= total",
    ),
    "under an option": (
        "if on:\n    grad = summed(grad)\nparam -= grad",
        "if on:\n    state total = zeros(param)",
        f"if on:\n    {SUM}\n    grad = total\nparam -= grad",
    ),
    "under a name": (
        "wanted = on and param.numel > 3\nparam -= grad if not wanted else summed(grad)",
        "if on and param.numel > 3:\n    state total = zeros(param)",
        f"if on and param.numel > 3:\n    {SUM}\n    grad = total\nparam -= grad",
    ),
    "right of 'and'": (
        "param -= on and summed(grad)",
        "if on:\n    state total = zeros(param)",
        f"if on:\n    {SUM}\n    param -= total",
    ),
    "under step, and an option inside": (
        "if step > 2:\n    if on:\n        grad = summed(grad)\nparam -= grad",
        "if on:\n    state total = zeros(param)",
        f"if step > 2:\n    if on:\n        {SUM}\n        grad = total\nparam -= grad",
    ),
    "where by step": (
        "param -= where(step % 2 == 0, summed(grad), grad)",
        "state total = zeros(param)",
        f"if step % 2 == 0:\n    {SUM}\n    grad = total\nparam -= grad",
    ),
    "under each element's sign": (
        "if grad > 0:\n    param -= summed(grad)",
        "state total = zeros(param)",
        f"if grad > 0:\n    {SUM}\n    param -= total",
    ),
    "bound to a value of the update": (
        "param -= summed(grad, decay=step)",
        "state total = zeros(param)",
        "total = step * total + grad\nparam -= total",
    ),
    "read before and after": (
        "old = total\nparam -= summed(grad) + old * total",
        "state total = zeros(param)",
        f"old = total\n{SUM}\nparam -= total + old * total",
    ),
    "a place among the optimizer's states": (
        "last += summed(grad)\nparam -= last",
        "state total = zeros(param)\nstate last = zeros(param)",
        f"{SUM}\nlast += total\nparam -= last",
    ),
    "another key": (
        'param -= summed(grad, total="first") - summed(grad ** 2, total="second")',
        "state first = zeros(param)\nstate second = zeros(param)",
        "first = 0.5 * first + grad\nsecond = 0.5 * second + grad ** 2\nparam -= first - second",
    ),
}


@pytest.mark.parametrize("case", WRITTEN_OUT)
def test_a_call_means_its_lines(case, program):
    update, declarations, lines = WRITTEN_OUT[case]
    option = "option on: bool = False\n" * (" on" in update)
    own = "state total\nstate last = zeros(param)" * ("last" in update)
    ours, plain = program(update, option + own), checked(spec(lines, option + declarations))
    for options in [{"on": False}, {"on": True}] if option else [{}]:
        assert_alike(ours, plain, **options)


@pytest.mark.parametrize(("first", "second"), [(a, b) for a in (False, True) for b in (False, True)])
def test_a_call_after_an_early_return_has_state_only_if_it_is_reached(first, second):
    functions = """
        def summed(x):
            state total = zeros(x)
            total += x
            return total

        def maybe(x, first, second):
            if first:
                if second:
                    return x
            return summed(x)
    """
    options = "option first: bool = False\noption second: bool = False"
    ours = checked(spec("param -= maybe(grad, first, second)", options, functions))
    param, state = run(ours, 0.0, [1.0, 1.0], first=first, second=second)
    assert (param, state.get("total")) == ((-2, None) if first and second else (-3, 2))


def test_first_values_read_options_and_sizes_and_a_function_can_ask_what_is_new():
    functions = """
        def odd(x, first=-2):
            option start: float = 3
            state filled = full(x, start * first)
            state basis = eye(x.shape[-2])
            state seen = zeros(x)

            if is_new(seen):
                seen = x
            return basis @ filled + seen
    """
    ours = checked(
        spec("param -= odd(grad.T, start=2 * own).T", "option own: float = 5\nrequire param.ndim == 2", functions)
    )
    param, state = run(ours, np.zeros((2, 3)), [1.0, 7.0])
    assert (param == 38).all()
    assert {name: np.shape(value) for name, value in state.items()} == {
        "step": (),
        "filled": (3, 2),
        "basis": (3, 3),
        "seen": (3, 2),
    }


def test_options_follow_the_optimizers_own_in_the_order_of_the_calls():
    assert defaults(analyse(read_source(RECIPE)).program) == [
        *{"lr": 1e-3, "weight_decay": 0, "adam_eps": 1e-8}.items(),
        *{"momentum": 0.95, "beta2": 0.95, "eps": 1e-10, "betas": (0.9, 0.999)}.items(),
    ]


@pytest.mark.parametrize(
    ("declaration", "default", "doc"),
    [
        ("option decay", 0.5, "What is kept."),
        ("option decay = 0.75", 0.75, "What is kept."),
        ("option decay: float = 0.25  # Mine.", 0.25, "Mine."),
        ("pin decay = 0.75", 0.75, "What is kept."),
    ],
)
def test_the_optimizer_gives_an_option_its_place_and_default(declaration, default, doc, program):
    ours = program("param -= last * summed(grad)", f"{declaration}\noption last: float = 1")
    assert defaults(ours) == [("decay", default), ("last", 1)]
    assert (ours.options[0].doc, ours.options[0].pinned) == (doc, declaration.startswith("pin"))
    assert run(ours, 0.0, [1.0, 1.0])[0] == -2 - default


@pytest.mark.parametrize(
    ("declarations", "keywords", "options", "texts"),
    [
        ("", "", ["betas", "mix"], ["beta1 > beta2", "0 <= beta1 < 1"]),
        ("", ", betas=(0.5, 0.25), mix=True", [], []),
        ("option a: float = 0.5", ", betas=(a, a / 2), mix=True", ["a"], ["a > a / 2", "0 <= a < 1, when True"]),
        (
            "option own: (a: float, b: float) = (0.5, 0.25)",
            ", betas=own",
            ["own", "mix"],
            ["a > b", "0 <= a < 1, when mix"],
        ),
        ("option betas: (a: float, b: float) = (0.5, 0.25)", "", ["betas", "mix"], ["a > b", "0 <= a < 1"]),
    ],
)
def test_a_bound_option_is_not_added_and_its_requirements_pass_to_its_value(
    declarations, keywords, options, texts, program
):
    ours = program(f"param -= blended(grad{keywords})", declarations, "blended")
    assert [each.name for each in ours.options] == options
    assert [each.text for each in ours.requirements] == texts
    assert run(ours, 0.0, [1.0, 1.0], **{"mix": True} if "mix" in options else {})[0] == -0.625


def test_members_are_the_functions_alone(program):
    ours = program("beta1 = 8\nparam -= beta1 * beta2 * blended(grad)", "option beta2: float = 3", "blended")
    assert run(ours, 0.0, [1.0])[0] == -6
    assert run(ours, 0.0, [1.0], betas=(2, 1))[0] == -24


def test_the_optimizer_sees_the_members_of_a_tuple_that_it_places(program):
    ours = program("param -= beta1 * blended(grad)", "option betas = (0.75, 0.5)", "blended")
    assert run(ours, 0.0, [1.0])[0] == -0.375


def test_a_caller_binds_what_the_functions_own_calls_declare(program):
    ours = program('param -= doubled(grad, decay=own, total="mine")', "option own: float = 0.25", "doubled")
    assert defaults(ours) == [("own", 0.25)]
    assert [each.text for each in ours.requirements] == ["0 <= own < 1"]
    assert run(ours, 0.0, [1.0, 1.0]) == (-4.5, {"step": 2, "mine": 1.25})


def test_as_gives_a_copy_its_own_names(program):
    ours = program("param -= summed(grad) + slow(grad)", imports="summed, doubled as slow")
    assert defaults(ours) == [("decay", 0.5), ("slow_decay", 0.5)]
    assert run(ours, 0.0, [1.0, 1.0], slow_decay=0.75)[1] == {"step": 2, "total": 1.5, "slow_total": 1.75}


def test_a_requirement_on_rank_holds_only_where_the_call_is():
    functions = "def rows(x):\n    require param.ndim == 2\n    return x / rms(x, axis=-1)"
    ours = checked(spec("param -= rows(grad) if param.ndim >= 2 else grad", functions=functions))
    [requirement] = ours.requirements
    assert [interpret.evaluate(ours, requirement.holds, {}, rank=rank) for rank in (1, 2, 3)] == [True, True, False]


@pytest.mark.parametrize(
    ("condition", "refused"),
    [
        ("param.ndim >= 2 and param.numel > 4", [(3, False), (3, True)]),
        ("is_large and on", [(3, True)]),
        ("not (param.ndim < 2 or param.numel <= 4 or not on)", [(3, True)]),
        ("on or param.numel > 4", [(1, False), (1, True), (3, False), (3, True)]),
    ],
)
def test_a_requirement_keeps_the_clauses_that_it_can_of_a_condition_on_sizes(condition, refused):
    functions = "def rows(x):\n    require param.ndim == 2\n    return x / rms(x, axis=-1)"
    declarations = "option on: bool = True\nis_large = param.ndim >= 2 and param.numel > 4"
    ours = checked(spec(f"param -= rows(grad) if {condition} else grad", declarations, functions))
    [rule], cases = ours.requirements, product((1, 2, 3), (False, True))
    assert [(n, on) for n, on in cases if not interpret.evaluate(ours, rule.holds, {"on": on}, rank=n)] == refused


def test_an_argument_called_per_is_a_value_like_any_other():
    functions = """
        def times(x, per):
            return x * per

        def started(x, lr):
            state rate = times(1, per=lr)
            return times(x, per=rate)
    """
    assert run(checked(spec("param -= lr * started(grad, 8)", "option lr: float = 0.5", functions)), 0.0, [1])[0] == -4


def test_a_choice_that_a_part_lacks_can_be_bound_under_a_test_of_it():
    functions = 'def scaled(x):\n    option by: "one" | "two" = "one"\n    return x if by == "one" else 2 * x'
    option = 'option how: "one" | "two" | "three" = "one"'
    ours = checked(spec('param -= 3 * grad if how == "three" else scaled(grad, by=how)', option, functions))
    assert [run(ours, 0.0, [1.0], how=how)[0] for how in ("one", "two", "three")] == [-1, -2, -3]


def test_a_wrapper_reads_the_members_and_options_of_a_rule_made_of_parts(written):
    written(spec("param -= lr * blended(grad)", "option lr: float = 1", "from library import blended"), "inner")
    outer = """
        def when_fast(x, rate):
            is_fast = rate > 2
            option gain: float = 10
            return gain * x if is_fast else x

        optimizer Outer[Inner]:
            is_slow = Inner.lr < 1

            update:
                keep, move = Inner()
                beta1 = 0 if is_slow else Inner.beta1
                param *= keep
                param -= when_fast(move, Inner.lr) * beta1 * Inner.beta2
    """
    written(outer, "outer")
    both = written("from inner import Mine\nfrom outer import Outer\noptimizer Both(Outer[Mine]):\n    pass\n")
    ours = analyse(read_source(both)).program
    assert [run(ours, 0.0, [1.0], lr=lr, betas=(3, 0.5))[0] for lr in (0.5, 1, 4)] == [0, -0.75, -30]


def test_a_part_in_both_a_wrapper_and_its_rule_is_blamed_on_the_calls(written):
    written(spec("param -= doubled(grad)", functions="from library import doubled"), "inner")
    outer = spec("grad = summed(grad)\nInner()", functions="from library import summed")
    written(outer.replace("Mine", "Outer[Inner]"), "outer")
    both = written("from inner import Mine\nfrom outer import Outer\noptimizer Both(Outer[Mine]):\n    pass\n")
    with pytest.raises(optdsl.SpecError, match="import this function 'as' a prefix") as caught:
        analyse(read_source(both))
    [fault] = caught.value.diagnostics
    assert [Path(each.source.path).stem for each in (fault.span, fault.note[0])] == ["outer", "inner"]


def test_a_named_condition_is_its_expression():
    lines = "if {0}:\n    view param.T\nif {0}:\n    state total = zeros(mean(param, axis=-1))\nrequire {0} or lr < 1"
    update = "on = False\nif {0}:\n    total += mean(grad, axis=-1)\n    param -= lr * total + on"
    options, condition = "option on: bool = True\noption lr: float = 0.5\n", "param.ndim >= 2 and on"
    ours = checked(spec(update.format("is_on"), f"{options}is_on = {condition}\n" + lines.format("is_on")))
    plain = checked(
        spec(
            update.format(condition).replace("on = False\n", "").replace(" + on", ""), options + lines.format(condition)
        )
    )
    assert_alike(ours, plain)
    assert_alike(ours, plain, on=False)
    assert [each.text for each in ours.requirements] == [each.text for each in plain.requirements]


def test_a_function_that_only_declares_lays_out_the_groups(written):
    text = spec(
        "param -= grad / (norm(grad, axis=(-2, -1)) if is_matrix else 1 / other_lr)",
        "option parts: int = 2\nas_matrices(parts)",
        "from library import as_matrices",
    )
    cls, (matrix, other) = optdsl.load(written(text)), torch.zeros(2, 4, 2, dtype=torch.float64)
    optimizer = cls([{"params": [matrix]}, {"params": [other], "algorithm": "other"}], backend="single")
    matrix.grad, other.grad = torch.ones(2, 4, 2, dtype=torch.float64)
    optimizer.step()
    assert (matrix == -0.5).all() and (other == -1).all()
    assert cls([{"params": [other], "algorithm": "other", "second": 3}]).param_groups[0]["other_lr"] == 3
    for params, options, match in [([matrix], {"legacy": True}, "legacy"), ([torch.zeros(2, 2, 2)], {}, "ndim")]:
        with pytest.raises(ValueError, match=match):
            cls(params, **options)


WRAPPER = """
    from library import anchored, blended as outer

    optimizer Anchored[Inner]:
        option strength: float = 0.5
        option moved: float = 1

        update:
            grad = outer(grad, betas=(0.5, 0.25), mix=False) * 4 + anchored(param, pull=strength * moved)
            Inner()
"""


def test_a_part_brings_modes_and_methods_to_a_wrapper(written):
    cls = optdsl.load(written(WRAPPER, "anchored"))[optdsl.optim.SGD]
    param = torch.ones(2, dtype=torch.float64)
    optimizer, param.grad = cls([param], lr=1, backend="single"), torch.ones_like(param)
    optimizer.step()
    optimizer.step()
    assert param.tolist() == [-0.75] * 2
    assert optimizer.param_groups[0]["calls"] == 2
    optimizer.home()
    assert param.tolist() == [0.125] * 2
    with pytest.raises(RuntimeError, match=r"call leave\(\)"):
        optimizer.step()
    optimizer.leave()
    optimizer.step()
    assert "Goes part of the way back." in cls.home.__doc__


def test_the_optimizer_gives_a_parts_mode_another_first_value(written):
    text = spec("param -= grad + anchored(param)", "mode is_home = True", "from library import anchored")
    optimizer = optdsl.load(written(text))([param := torch.ones(2)], backend="single")
    param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match=r"call leave\(\)"):
        optimizer.step()
    optimizer.leave()
    optimizer.step()
    assert param.tolist() == [0, 0]


def test_a_derived_optimizer_changes_the_options_of_its_bases_parts(written):
    written(spec("param -= doubled(grad)", functions="from library import doubled"))
    text = "from mine import Mine as Base\noptimizer Derived(Base):\n    option decay = 0.75\n    require decay > 0.5"
    derived = analyse(read_source(written(text, "derived"))).program
    assert run(derived, 0.0, [1.0, 1.0])[0] == -5.5
    assert [each.text for each in derived.requirements] == ["0 <= decay < 1", "decay > 0.5"]


def test_a_function_with_only_options_can_be_called_anywhere_and_often():
    functions = "def rate():\n    option lr: float = 0.5\n    require lr > 0\n    return lr"
    declarations = "state last = rate()\nreport rate = rate() * last\nmethod nudge:\n    param += rate()"
    ours = checked(spec("param -= rate() * last * grad\nlast = rate()", declarations, functions))
    assert (defaults(ours), len(ours.requirements)) == ([("lr", 0.5)], 1)
    assert run(ours, 0.0, [1.0], lr=3)[0] == -9


def recipe_by_hand(param, state, step, lr, weight_decay):
    grad = param.grad
    if param.ndim >= 2:
        average = state.setdefault("momentum_buffer", torch.zeros_like(grad)).lerp_(grad, 0.05)
        x = grad.lerp(average, 0.95)
        square = x.square().mean(tuple(range(1, x.ndim)), keepdim=True)
        move = x / (state.setdefault("neuron_square", torch.zeros_like(square)).lerp_(square, 0.1).sqrt() + 1e-10)
    else:
        average = state.setdefault("exp_avg", torch.zeros_like(grad)).lerp_(grad, 0.1)
        square = state.setdefault("exp_avg_sq", torch.zeros_like(grad)).lerp_(grad.square(), 0.001)
        move = average / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-3)
    return param * (1 - lr * weight_decay) - lr * move


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", ["single", "foreach", "c"])
def test_the_recipe_matches_plain_torch(backend):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in SHAPES]
    optimizer = optdsl.load(RECIPE)(params, 0.1, 0.2, 1e-3, beta2=0.9, backend=backend)
    states = [{} for _ in params]
    for step in range(1, 5):
        for param in params:
            param.grad = torch.randn(param.shape, dtype=torch.float64, generator=generator)
        expected = [recipe_by_hand(param, state, step, 0.1, 0.2) for param, state in zip(params, states, strict=True)]
        optimizer.step()
        torch.testing.assert_close(params, expected)
    for param, state in zip(params, states, strict=True):
        torch.testing.assert_close({key: x for key, x in optimizer.state[param].items() if key != "step"}, state)


def test_a_name_in_a_parts_method_is_not_the_state_of_a_later_part():
    functions = """
        def nudged(x):
            method nudge:
                total = 5
                param += total
            return x

        def summed(x):
            state total = zeros(x)
            total += x
            return total
    """
    ours = checked(spec("param -= summed(nudged(grad))", functions=functions))
    groups = [interpret.Group([param := interpret.Parameter(np.zeros(()), np.ones(()))])]
    interpret.run(ours, groups)
    interpret.run(ours, groups, "nudge")
    assert (param.value, param.state["total"]) == (4, 1)


def test_two_copies_start_from_different_noise(tmp_path):
    (tmp_path / "noise.opt").write_text("def noisy():\n    state start = randn(param)\n    return start")
    (tmp_path / "mine.opt").write_text(
        spec("param -= noisy() - other()", functions="from noise import noisy, noisy as other")
    )
    assert run(analyse(read_source(tmp_path / "mine.opt")).program, np.zeros(3), [0.0])[0].all()


@pytest.mark.parametrize("line", ["return f{}(x)", "return f{0}(x) + f{0}(x)"], ids=["deep", "wide"])
def test_parts_beyond_the_limits_are_refused(line):
    count = 30 if "+" in line else 300
    functions = "".join(f"def f{at}(x):\n    {line.format(at + 1)}\n" for at in range(count))
    functions += f"def f{count}(x):\n    option a: float = 1\n    return a * x"
    assert "once its functions are inlined" in str(failure(spec("param -= f0(grad)", functions=functions)))


def test_a_call_may_depend_on_its_own_state():
    functions = "def counted():\n    state count = 0\n    count += 1\n    return count"
    ours = checked(spec("is_early = count < 2\nif is_early:\n    param -= counted()", functions=functions))
    assert run(ours, 0.0, [1.0] * 4) == (-3, {"step": 4, "count": 2})


@pytest.mark.parametrize("stem", ["adamw", "lion"])
def test_a_factor_of_one_costs_no_pass(stem):
    source = generate(bundled(stem), f"{stem}.opt")["foreach.py"]
    assert "if group.has_weight_decay:\n        torch._foreach_mul_(param, " in source
    assert source.count("torch._foreach_mul_(param, ") == source.count("if group.has_weight_decay:")

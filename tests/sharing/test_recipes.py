"""The bundled wrappers that change a rule's step: with every rule, on every back end and in every format."""

import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import optdsl
from optdsl.compiler import generate, units_of
from optdsl.frontend import analyse, source_from_text
from optdsl.optim import APOLLO, SGD, AdamMini, AdamW, NorMuon
from optdsl.tools.costs import Costs
from optdsl.wrappers import EMA, Accumulate, Cautious, CorrectedDecay, Hyperball, Monitor, ScheduleFree
from tests.support.catalogue import BY_STEM, SPECS
from tests.support.device import BACKENDS, NATIVE
from tests.support.lives import RECIPES, WHOLE_RECIPE, rule_named
from tests.support.oracle import (
    Oracle,
    assert_identical,
    backends_of,
    make_params,
    params_of,
    resume,
    set_grads,
    snapshot,
    train,
)

STEMS = {
    "Accumulate": "accumulate",
    "Cautious": "cautious",
    "CautiousDecay": "cautious_decay",
    "CorrectedDecay": "corrected_decay",
    "Hyperball": "hyperball",
    "Monitor": "monitor",
    "ScheduleFree": "schedule_free",
}
ALONE = [f"{name}[AdamW]" for name in STEMS]
NESTED = "Monitor[ScheduleFree[Accumulate[Hyperball[Cautious[CorrectedDecay[CautiousDecay[AdamW]]]]]]]"
SHAPES = [(3, 4), (5,)]
FORMATS = {
    "float64": (torch.float64, {}),
    "float32, bfloat16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "bfloat16": (torch.bfloat16, {"exact_weights": False}),
    "float16": (torch.float16, {"exact_weights": False}),
    "exact, 8-bit, clipped": (torch.bfloat16, {"exact_weights": True, "state_dtype": torch.int8, "max_grad_norm": 1}),
}


def started(name, shapes=SHAPES, dtype=torch.float64, **options):
    often = {"accumulate_steps": 2} if "Accumulate" in name else {}
    return rule_named(name).cls(make_params(shapes, dtype), lr=0.05, weight_decay=0.3, **often, **options)


def weights(optimizer):
    return [param.detach().clone() for param in params_of(optimizer)]


@pytest.mark.quick(spec=[BY_STEM[stem] for stem in ("hf_adafactor", "sgd_schedule_free", "prodigy")])
@pytest.mark.quick(spec=[BY_STEM["nor_muon"]], name=["CautiousDecay"])
@pytest.mark.parametrize("name", STEMS)
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_every_wrapper_takes_every_rule_that_suits_it(spec, name):
    imports = f"from {STEMS[name]} import {name}\nfrom {spec.stem} import {spec.program.name}\n"
    source = source_from_text(f"{imports}optimizer Both({name}[{spec.program.name}]):\n    pass\n", "both.opt")
    reasons = []
    if "schedule_free" in spec.stem and name != "Monitor":
        reasons.append("both .* declare" if name == "ScheduleFree" else "takes the step of a descent")
    if spec.stem == "hf_adafactor" and name in ("CorrectedDecay", "Hyperball", "ScheduleFree"):
        reasons.append("can be None")
    with pytest.raises(optdsl.SpecError, match=reasons[0]) if reasons else nullcontext() as caught:
        assert "kernels.c" in generate(analyse(source).program, "both.opt")
    assert not reasons or all(each.span.line for each in caught.value.diagnostics)


@pytest.mark.slow
def test_the_largest_rule_takes_many_wrappers():
    options = {"rank": 2, "lr": 0.05, "weight_decay": 0.3, "backend": "single"}
    cls = rule_named("Monitor[EMA[SAM[Accumulate[CorrectedDecay[AdaptiveClip[APOLLO]]]]]]").cls
    wrapped = cls(params := make_params(SHAPES), sam_rho=0, accumulate_steps=1, clip_factor=float("inf"), **options)
    for step in range(2):
        wrapped.step(partial(set_grads, params, step))
    torch.testing.assert_close(weights(wrapped), weights(train(APOLLO(make_params(SHAPES), **options), 2)))


@pytest.mark.quick(name=[*ALONE, NESTED], backend=["foreach"], storage=["float64"])
@pytest.mark.quick(name=[NESTED], backend=[NATIVE], storage=["exact, 8-bit, clipped"])
@pytest.mark.quick(name=[NESTED], backend=["triton"], storage=["float64"])
@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [*RECIPES, NESTED, WHOLE_RECIPE])
def test_every_back_end_follows_the_interpreter(name, backend, storage):
    dtype, options = FORMATS[storage]
    shapes = [(64, 64)] if options.get("state_dtype") == torch.int8 else SHAPES
    optimizer = started(name, shapes, dtype, backend=backend, **options)
    Oracle(rule_named(name), optimizer).follow(2)
    assert backends_of(optimizer) == {backend}


@pytest.mark.quick(name=["CautiousDecay[NorMuon]"])
@pytest.mark.parametrize("name", ["CautiousDecay[NorMuon]", "Hyperball[Muon]", "Cautious[Muon]"])
def test_around_a_matrix_stage_and_a_view(name):
    optimizer = started(name, [(8, 6), (4, 2, 3, 3)], flatten=True, ns_bfloat16=False)
    Oracle(rule_named(name), optimizer).follow(2)


@pytest.mark.quick(name=[NESTED], backend=["foreach"])
@pytest.mark.parametrize("backend", ["foreach", NATIVE])
@pytest.mark.parametrize("name", [*RECIPES, NESTED, WHOLE_RECIPE])
def test_a_compiled_step_is_one_graph(name, backend):
    torch.compiler.reset()
    compiled, eager = (started(name, backend=backend) for _ in range(2))
    step = torch.compile(compiled.step, fullgraph=True, backend="aot_eager")
    for seed in range(2):
        set_grads(params_of(compiled), seed)
        step()
    assert_identical(snapshot(compiled), snapshot(train(eager, 2)))


@pytest.mark.parametrize("name", [*ALONE, NESTED])
def test_a_checkpoint_between_two_moves_resumes_exactly(name):
    source = train(started(name, backend="single"), 3)
    target = resume(started(name, backend="single"), source)
    assert_identical(snapshot(train(target, 2, 3)), snapshot(train(source, 2, 3)))


@pytest.mark.parametrize("name", ALONE)
def test_a_wrapper_can_be_added_to_a_run(name):
    source = train(AdamW(make_params(SHAPES), lr=0.05, backend="single"), 3)
    target = resume(started(name, backend="single"), source)
    getattr(target, "train", list)()
    ours, theirs = (snapshot(train(each, 1, 3)) for each in (target, source))
    assert_identical([each["exp_avg"] for each in ours], [each["exp_avg"] for each in theirs])
    assert all(0 < (a["param"] - b).abs().max() < 0.5 for a, b in zip(ours, weights(started(name)), strict=True))


@pytest.mark.parametrize(
    ("name", "groups", "options", "message"),
    [
        ("CautiousDecay[SGD]", [{}], {"weight_decay": 0.1}, "no effect: .* SGD has none"),
        ("CautiousDecay[Adam]", [{}], {"weight_decay": 0.1}, "no effect: .* Adam has none"),
        ("CautiousDecay[Adam]", [{}], {"weight_decay": 0.1, "decoupled_weight_decay": True}, None),
        ("CautiousDecay[AdamW]", [{"weight_decay": 0}, {}], {}, None),
        ("CautiousDecay[AdamW]", [{}], {"lr": 0}, None),
        ("CorrectedDecay[AdamW]", [{}, {}], {"weight_decay": 0}, "CorrectedDecay has no effect"),
        ("CautiousDecay[StableAdamW]", [{}], {"weight_decay": 0}, "no effect"),
        ("Hyperball[AdamW]", [{}], {}, "Hyperball has no effect on parameters of these ranks"),
        ("Hyperball[AdamW]", [{}, {}], {}, None),
        ("Centralized[AdamW]", [{}], {}, "Centralized has no effect on parameters of these ranks"),
        ("Accumulate[SGD]", [{}], {}, "Accumulate drops the gradients"),
        ("Accumulate[SGD]", [{}], {"momentum": 0.9}, None),
    ],
)
def test_a_wrapper_says_so_where_it_has_no_effect(name, groups, options, message):
    groups = [{"params": [param], **own} for own, param in zip(groups, make_params([(5,), (3, 4)]), strict=False)]
    cls = rule_named(name).cls
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.warns(UserWarning, match=message) if message else nullcontext():
            cls(groups, **options)


@pytest.mark.parametrize(("name", "twin"), [("CautiousDecay[AdamW]", "adamw"), ("Cautious[AdamW]", "cautious_adamw")])
def test_a_wrapper_adds_no_traffic(name, twin):
    def traffic(program):
        [unit] = units_of(program)
        return [(each.reads, each.writes) for each in Costs(program, unit, {}, "float32").sweeps]

    assert traffic(rule_named(name).program) == traffic(rule_named(twin).program)


def test_each_group_starts_at_its_own_max_lr():
    def peaks(cls, own, **options):
        groups = [{"params": [torch.ones(2, 2)]}, {"params": [torch.ones(2, 2)], **own}]
        optimizer = CorrectedDecay[cls](groups, weight_decay=0.1, **options)
        if isinstance(rate := options["lr"], torch.Tensor):
            rate.zero_()
        return [group["max_lr"] for group in optimizer.param_groups]

    assert peaks(AdamW, {"lr": 0.25}, lr=0.5) == [0.5, 0.25]
    assert peaks(AdamW, {"max_lr": 2}, lr=0.5, max_lr=1) == [1, 2]
    assert peaks(AdamW, {}, lr=torch.tensor(0.5)) == [0.5, 0.5]
    assert peaks(NorMuon, {"use_muon": False}, lr=0.5, adamw_lr=0.125) == [0.5, 0.125]


@pytest.mark.parametrize(("first", "now", "kept"), [(0.5, 0.25, 0.875), (0.25, 0.5, 0.5), (0, 0.5, 0.5), (0, 0, 1)])
def test_the_decay_is_never_scaled_up(first, now, kept):
    optimizer = CorrectedDecay[AdamW]([param := torch.ones(1)], lr=first, weight_decay=1, backend="single")
    param.grad, optimizer.param_groups[0]["lr"] = torch.zeros(1), now
    optimizer.step()
    assert param.item() == kept


def test_a_matrix_keeps_its_norm_unless_that_is_zero():
    params = [*make_params([(3, 4)]), torch.zeros(3, 4, dtype=torch.float64)]
    first, plain = params[0].norm().item(), AdamW([each.detach().clone() for each in params], lr=0.1, backend="single")
    train(Hyperball[AdamW](params, lr=0.1, backend="single"), 3)
    assert params[0].norm().item() == pytest.approx(first, rel=1e-14)
    torch.testing.assert_close(params[1], params_of(train(plain, 3))[1], rtol=1e-12, atol=0)


@pytest.mark.parametrize("block", ["tensor", "head"])
@pytest.mark.parametrize("backend", ["single", NATIVE])
def test_only_a_matrix_keeps_its_norm_however_the_rule_views_it(block, backend):
    """As one block, the rule sees a matrix as a vector. By heads, it sees a vector as a matrix."""
    options, shapes = {"lr": 0.1, "block": block, "dim": 2, "n_heads": 1, "backend": backend}, [(3, 4), (8,)]
    matrix, vector = weights(train(Hyperball[AdamMini](make_params(shapes), **options), 3))
    assert matrix.norm().item() == pytest.approx(make_params(shapes)[0].norm().item(), rel=1e-14)
    torch.testing.assert_close(vector, weights(train(AdamMini(make_params(shapes), **options), 3))[1])


def test_a_parameter_moves_at_every_second_gradient_of_its_own():
    optimizer, moves = Accumulate[AdamW](make_params(SHAPES), accumulate_steps=2, backend="single"), []
    for step in range(4):
        before, params = weights(optimizer), params_of(optimizer)
        set_grads(params, step)
        params[1].grad = None if step == 1 else params[1].grad
        optimizer.step()
        moves.append([not torch.equal(*pair) for pair in zip(before, params, strict=True)])
    assert moves == [[False, False], [True, False], [False, True], [True, False]]


@pytest.mark.parametrize("backend", ["foreach", NATIVE])
def test_16_bit_weights_rest_between_two_moves(backend):
    optimizer = Accumulate[AdamW](make_params(SHAPES, torch.bfloat16), lr=0.1, backend=backend)
    before = weights(optimizer)
    assert_identical(weights(train(optimizer, 3)), before)


@pytest.mark.parametrize("cls", [Monitor[Cautious[AdamW]], Cautious[Monitor[AdamW]]], ids=["outside", "inside"])
def test_the_monitor_reports_the_step_that_was_taken(cls):
    optimizer = train(cls(make_params(SHAPES), lr=0.1, backend="single"), 2)
    before = weights(optimizer)
    train(optimizer, 1, 2)
    for old, param in zip(before, params_of(optimizer), strict=True):
        arrays = {"grad_rms": param.grad, "update_rms": param - old, "weight_rms": param}
        assert optimizer.report()[param] == pytest.approx(
            {k: x.square().mean().sqrt().item() for k, x in arrays.items()}
        )
    plain = train(Cautious[AdamW](make_params(SHAPES), lr=0.1, backend="single"), 3)
    assert_identical(weights(optimizer), weights(plain))


def test_schedule_free_refuses_another_average_inside():
    with pytest.raises(optdsl.SpecError, match=r"both ScheduleFree and EMA set the weights in \w+\(\)"):
        ScheduleFree[EMA[SGD]]

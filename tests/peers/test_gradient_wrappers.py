"""Centralized and AdaptiveClip, beside the same rule on gradients that pytorch_optimizer and timm have changed."""

import pytest
import torch
from pytorch_optimizer import centralize_gradient

import optdsl
from optdsl.loading.wrappers import program_of
from optdsl.optim import SGD, SOAP, Adafactor, AdamW, GaLore, Muon, Scion, Shampoo
from optdsl.wrappers import EMA, AdaptiveClip, Cautious, Centralized
from tests.support.catalogue import SPECS, spec_of
from tests.support.device import BACKENDS
from tests.support.oracle import Oracle, assert_identical, backends_of, make_params, params_of, set_grads, snapshot
from tests.support.timm import from_timm

SHAPES = [(), (7,), (6, 8), (4, 3, 5), (6, 2, 3, 3), (4, 4, 1, 1)]
# Of gradients and weights that are both standard normal, this clips about half of the neurons.
FACTOR = 1.0


def centralize(params):
    for param in params:
        centralize_gradient(param.grad)


def clip(params):
    from_timm("utils.agc").adaptive_clip_grad(params, clip_factor=FACTOR)


def both(params):
    clip(params)
    centralize(params)


def assert_follows(ours, theirs, change, steps=3):
    for optimizer in (ours, theirs):
        getattr(optimizer, "train", list)()
    for step in range(steps):
        for optimizer in (ours, theirs):
            set_grads(params_of(optimizer), step)
        given = [param.grad.clone() for param in params_of(ours)]
        change(params_of(theirs))
        ours.step()
        theirs.step()
        torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=1e-6, atol=1e-7)
        assert_identical([param.grad for param in params_of(ours)], given)


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("wrapper", "options", "change"),
    [(Centralized, {}, centralize), (AdaptiveClip, {"clip_factor": FACTOR}, clip)],
    ids=["Centralized", "AdaptiveClip"],
)
def test_each_matches_its_peer(wrapper, options, change, backend):
    ours = wrapper[SGD](make_params(SHAPES), lr=0.1, **options, backend=backend)
    assert_follows(ours, torch.optim.SGD(make_params(SHAPES), lr=0.1), change)


def test_zeros_and_tiny_gradients_are_clipped_as_in_timm():
    ours, theirs = ([torch.zeros(4, 3, dtype=torch.float64), torch.zeros(3, dtype=torch.float64)] for _ in range(2))
    scales = torch.tensor([0, 1e-8, 3e-7, 1], dtype=torch.float64)
    for matrix, vector in (ours, theirs):
        matrix.grad, vector.grad = scales[:, None].repeat(1, 3), scales[1:].clone()
    AdaptiveClip[SGD](ours, lr=1, clip_factor=1e-4, foreach=True).step()
    from_timm("utils.agc").adaptive_clip_grad(theirs, clip_factor=1e-4)
    torch.testing.assert_close(ours, [-each.grad for each in theirs], rtol=1e-12, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_they_nest_around_every_rule(spec):
    options = spec.with_lr | {"foreach": True}
    options |= {"ns_bfloat16": False} if "ns_bfloat16" in spec.program.own_keys else {}
    shapes = [(7,), (6, 8), (6, 2, 3, 3)]
    ours, theirs = (make_params(spec.shapes(shapes)) for _ in range(2))
    rule = getattr(optdsl.optim, spec.program.name)
    ours = Centralized[AdaptiveClip[rule]](ours, clip_factor=FACTOR, **options)
    assert_follows(ours, rule(theirs, **options), lambda params: (centralize(params), clip(params)), steps=2)


@pytest.mark.quick(rule=[Muon, SOAP])
@pytest.mark.parametrize(
    ("rule", "shapes", "options"),
    [
        (Muon, [(12, 5)], {"parts": 3, "ns_bfloat16": False}),
        (Muon, [(5, 12)], {"parts": 3, "transposed": True, "ns_bfloat16": False}),
        (Muon, [(6, 2, 3, 3)], {"flatten": True, "ns_bfloat16": False}),
        (Muon, [(2, 4, 6)], {"batched": True, "ns_bfloat16": False}),
        (SOAP, [(7,)], {"precondition_1d": True}),
        (SOAP, [(7,), (6, 8), (6, 2, 3, 3)], {"algorithm": "adamw"}),
        (Shampoo, [(8, 12)], {"max_preconditioner_dim": 4}),
        (GaLore, [(9, 4), (4, 9)], {"rank": 2}),
        (Scion, [(7,), (6, 2, 3, 3)], {"norm_type": 6}),
    ],
    ids=lambda each: getattr(each, "__name__", "" if isinstance(each, list) else str(each)),
)
def test_a_neuron_is_the_same_whatever_views_the_inner_rule_has(rule, shapes, options):
    ours = Centralized[rule](make_params(shapes), lr=0.1, foreach=True, **options)
    assert_follows(ours, rule(make_params(shapes), lr=0.1, foreach=True, **options), centralize)


@pytest.mark.quick(backend=["single", "c"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_around_a_rule_with_rows_and_columns_the_kernels_do_all_the_work(backend):
    cls, shapes = AdaptiveClip[Centralized[Adafactor]], [(6, 2, 3, 3), (6, 2, 3, 3), (3, 4, 2, 2)]
    ours = cls(make_params(shapes), lr=0.1, clip_factor=FACTOR, backend=backend)
    assert_follows(ours, torch.optim.Adafactor(make_params(shapes), lr=0.1), both)
    assert backends_of(ours) == {backend}
    assert all(variant.stage.is_relay for variant in cls.rule.variants if variant.stage)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "formats", [{}, {"exact_weights": True, "state_dtype": torch.int8, "max_grad_norm": 5.0}], ids=["plain", "coded"]
)
def test_beside_other_wrappers_in_16_bits(formats, backend):
    cls = EMA[Cautious[Centralized[AdaptiveClip[AdamW]]]]
    params = make_params([(7,), (30, 16, 3, 3)], torch.bfloat16)
    optimizer = cls(params, lr=0.05, clip_factor=FACTOR, backend=backend, **formats)
    Oracle(spec_of(cls, program_of(cls)), optimizer).follow(2)
    assert backends_of(optimizer) == {backend}


@pytest.mark.slow
def test_a_compiled_step_is_the_same():
    eager, compiled = (AdaptiveClip[Centralized[Adafactor]](make_params(SHAPES), foreach=True) for _ in range(2))
    step = torch.compile(compiled.step, backend="eager", fullgraph=True)
    for number in range(2):
        for optimizer in (eager, compiled):
            set_grads(params_of(optimizer), number)
        eager.step()
        step()
    assert_identical(snapshot(compiled), snapshot(eager))


def test_a_step_during_the_backward_pass_is_the_same():
    def trained(in_backward):
        optimizer = Centralized[SGD](params := make_params(SHAPES), lr=0.1, foreach=True)
        loss = sum(param.pow(3).sum() for param in params)
        if in_backward:
            with optdsl.step_in_backward(optimizer):
                loss.backward()
        else:
            loss.backward()
            optimizer.step()
        return params

    assert_identical(trained(in_backward=True), trained(in_backward=False))


def test_centralizing_only_vectors_warns():
    with pytest.warns(UserWarning, match="Centralized has no effect") as caught:
        Centralized[SGD](make_params([(5,)]))
    assert caught[0].filename == __file__

"""SOAP, Shampoo, GaLore and Muon's relatives, against their peers, and on gradients that trouble a decomposition."""

import warnings
from itertools import islice

import pytest
import pytorch_optimizer
import torch
from galore_torch import GaLoreAdamW

from examples.tiny_lm import seeded_model, training
from optdsl import optim, wrappers
from optdsl.tools.timing import peak_bytes
from tests.support.oracle import assert_identical, make_params, params_of, random, resume, set_grads, snapshot, train

RULES = {
    optim.SOAP: {"precondition_frequency": 2},
    optim.Shampoo: {},
    optim.GaLore: {"rank": 3, "update_proj_gap": 2},
    optim.NorMuon: {},
    optim.AdaMuon: {},
    optim.Scion: {},
}


def assert_moves_alike(ours, theirs, shapes, share):
    starts = make_params(shapes, params_of(ours)[0].dtype)
    for mine, peer, start in zip(params_of(ours), params_of(theirs), starts, strict=True):
        assert (mine - peer).norm() <= share * (peer - start).norm(), tuple(mine.shape)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.slow),
        {"precondition_frequency": 3, "shampoo_beta": 0.8, "weight_decay": 0.3, "correct_bias": False},
        pytest.param(
            {"precondition_frequency": 2, "normalize_gradient": True, "betas": (0.8, 0.9), "maximize": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_soap_where_the_basis_is_unique(options):
    """The peer's QR is in float32."""
    shapes, options = [(7,), (6, 6), (4, 30), (30, 4), (30, 30)], {"max_precondition_dim": 10, **options}
    ours, theirs = (train(cls(make_params(shapes), **options), 25) for cls in (optim.SOAP, pytorch_optimizer.SOAP))
    assert_moves_alike(ours, theirs, shapes, 1e-4)


def test_soap_elsewhere_by_the_loss():
    losses = []
    for cls in (optim.SOAP, pytorch_optimizer.SOAP):
        model = seeded_model(32, 1)
        steps = training(model, cls(model.parameters(), lr=1e-2, precondition_1d=True))
        losses.append([loss for loss, _ in islice(steps, 40)])
    assert losses[0][-1] < losses[0][0] - 2
    torch.testing.assert_close(*map(torch.tensor, losses), rtol=0.02, atol=0)


def shampoo_of_the_paper(param, grads, sides, lr, betas, epsilon, weight_decay, precondition_frequency):
    """Algorithm 2 of Shi and others (2023), with Adam grafting and without momentum, on one block."""
    (beta1, beta2), average, squares = betas, 0, 0
    statistics, roots = dict.fromkeys(sides, 0), {}
    for step, grad in enumerate(grads, 1):
        average, squares = beta1 * average + (1 - beta1) * grad, 0.999 * squares + 0.001 * grad**2
        direction = filtered = average / (1 - beta1**step)
        grafted = filtered / ((squares / (1 - 0.999**step)).sqrt() + 1e-10)
        for side in sides:
            gram = grad @ grad.T if side == 0 else grad.T @ grad
            statistics[side] = beta2 * statistics[side] + (1 - beta2 if beta2 < 1 else 1) * gram
            if step % precondition_frequency == 0:
                values, vectors = torch.linalg.eigh(statistics[side] / (1 - beta2**step if beta2 < 1 else 1))
                roots[side] = vectors @ torch.diag((values + epsilon) ** (-1 / (2 * len(sides)))) @ vectors.T
            if side in roots:
                direction = roots[side] @ direction if side == 0 else direction @ roots[side]
        direction = direction * grafted.norm() / direction.norm() if roots else grafted
        param = param - lr * (direction + weight_decay * param)
    return param


@pytest.mark.parametrize(("betas", "frequency"), [((0.9, 1.0), 1), ((0.5, 0.9), 3)])
@pytest.mark.parametrize(
    ("shape", "sides", "block"),
    [
        ((5, 7), (0, 1), (5, 7)),
        ((4, 2, 3), (0, 1), (4, 6)),
        ((16, 18), (0, 1), (8, 6)),
        ((11, 4), (1,), (11, 4)),
        ((11, 13), (), (11, 13)),
    ],
    ids=["matrix", "filters", "blocks", "one side", "no side"],
)
def test_shampoo_follows_the_paper(shape, sides, block, betas, frequency):
    options = {"lr": 0.1, "betas": betas, "epsilon": 1e-6, "weight_decay": 0.1, "precondition_frequency": frequency}
    [param], [start] = (make_params([shape]) for _ in range(2))
    train(optim.Shampoo([param], **options, max_preconditioner_dim=8), 7)

    def blocks(x):
        return [each for rows in x.detach().flatten(1).split(block[0]) for each in rows.split(block[1], 1)]

    grads = zip(*(blocks(random(shape, 1000 * step)) for step in range(1, 8)), strict=True)
    expected = [shampoo_of_the_paper(*each, sides, **options) for each in zip(blocks(start), grads, strict=True)]
    torch.testing.assert_close(blocks(param), expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    ("proj_type", "rank"), [("std", 2), ("reverse_std", 2), ("left", 100), ("right", 100), ("full", 3)]
)
def test_galore_up_to_the_signs_of_its_vectors(proj_type, rank):
    shapes, pair = [(6, 9), (9, 6), (7,), (4, 5)], []
    for cls in (optim.GaLore, GaLoreAdamW):
        params = make_params(shapes, torch.float32)
        projected = {"params": params[:2], "rank": rank, "update_proj_gap": 3, "scale": 0.25, "proj_type": proj_type}
        with warnings.catch_warnings(action="ignore"):
            pair.append(cls([projected, {"params": params[2:]}], lr=0.1, weight_decay=0.1))
    ours, theirs = pair
    real = torch.linalg.svd

    def svd(x, **options):
        u, values, vh = real(x, **options)
        takes_right = {"std": x.shape[0] >= x.shape[1], "reverse_std": x.shape[0] < x.shape[1]}.get(
            proj_type, proj_type == "right"
        )
        vectors = vh.T if takes_right else u
        signs = vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
        return u * signs, values, vh * signs.T

    train(ours, 8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.linalg, "svd", svd)
        train(theirs, 8)
    assert_moves_alike(ours, theirs, shapes, 1e-3)


@pytest.mark.quick(options=[{}])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("NorMuon", {}),
        ("NorMuon", {"nesterov": False, "use_adjusted_lr": True, "weight_decay": 0.1, "beta2": 0.8}),
        ("NorMuon", {"update_scale": "match_rms", "momentum": 0.5, "ns_steps": 3}),
        ("AdaMuon", {}),
        ("AdaMuon", {"use_adjusted_lr": False, "betas": (0.5, 0.8), "weight_decay": 0.1}),
    ],
    ids=str,
)
def test_muons_relatives_follow_their_peers_and_resume_from_them(name, options):
    """Both iterate in bfloat16."""
    shapes = [(12, 20), (20, 12), (8, 3, 2, 2), (7,), (5, 3)]

    def made(library):
        params = make_params(shapes, torch.float32)
        others = {"params": params[3:], "use_muon": False, "lr": 0.01, "weight_decay": 0.0}
        return getattr(library, name)([{"params": params[:3], "use_muon": True}, others], **options)

    theirs = train(made(pytorch_optimizer), 4)
    resumed = train(resume(made(optim), theirs), 4, start=4)
    assert_moves_alike(train(made(optim), 8), train(theirs, 4, start=4), shapes, 0.03)
    assert_moves_alike(resumed, theirs, shapes, 0.03)


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({}, [(), (7,), (12, 20), (20, 12), (8, 3, 5), (8, 3, 2, 2)]),
        ({"constraint": True, "scale": 3.0, "momentum": 0.5}, [(7,), (12, 20)]),
        ({"weight_decay": 0.1, "norm_type": pytorch_optimizer.optimizer.scion.LMONorm.SPECTRAL}, [(12, 20)]),
        ({"weight_decay": 0.1, "weight_decouple": False, "norm_type": 0}, [(7,), (12, 20)]),
        *(({"norm_type": kind}, [(12, 20), (20, 12)]) for kind in (4, 5, 6, 7)),
    ],
    ids=str,
)
def test_scion(options, shapes):
    ours, theirs = (train(cls(make_params(shapes), **options), 5) for cls in (optim.Scion, pytorch_optimizer.SCION))
    assert_moves_alike(ours, theirs, shapes, 0.03 if options.get("norm_type", 1) in (1, 2) else 1e-9)


@pytest.mark.quick(dtype=[torch.float32], cls=[optim.SOAP, optim.GaLore, optim.Muon])
@pytest.mark.parametrize("cls", [*RULES, optim.Muon])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_degenerate_gradients_spoil_no_other_parameter(cls, dtype):
    ones, options = torch.ones(6, 9), RULES.get(cls, {"ns_method": "gram"})
    finite = [0 * ones, ones, ones[:1], ones[:, :1], ones[:0], ones[:, :0], 1e-30 * ones, torch.eye(6, 9)]
    grads = [*finite, torch.nan * ones, torch.inf * torch.eye(6, 9), 1e30 * ones]
    params = make_params([(6, 9), *(each.shape for each in grads)], dtype)
    # A product's last bits may depend on the size of its batch, and where eigenvalues repeat they choose the basis.
    # So the run to compare with has the same parameters, with ordinary gradients.
    together, ordinary = cls(params, **options), train(cls(make_params([x.shape for x in params], dtype), **options), 5)
    for step in range(5):
        set_grads(params, step)
        for param, grad in zip(params[1:], grads, strict=True):
            param.grad = grad.to(param)
        together.step()
    assert all(param.isfinite().all() for param in params[: 1 + len(finite)])
    assert torch.equal(params[0], params_of(ordinary)[0])


@pytest.mark.quick(cls=[optim.SOAP])
@pytest.mark.parametrize("cls", RULES)
def test_a_very_long_side_takes_no_square_of_it(cls):
    optimizer = cls(params := make_params([(50257, 4), (4, 50257)], torch.float32), **RULES[cls])
    assert peak_bytes(lambda: train(optimizer, 3), params[0].device) < 40 * sum(param.nbytes for param in params)


@pytest.mark.quick(cls=[optim.SOAP])
@pytest.mark.parametrize("cls", RULES)
def test_formats_clipping_and_a_wrapper_together_resume_bit_for_bit(cls):
    def made():
        params = make_params([(64, 96), (96,)], torch.bfloat16)
        return wrappers.EMA[cls](params, **RULES[cls], state_dtype=torch.int8, exact_weights=True, max_grad_norm=1.0)

    unbroken = train(made(), 3)
    unbroken.eval()
    unbroken.train()
    resumed = resume(made(), unbroken)
    assert_identical(snapshot(train(resumed, 3, start=3)), snapshot(train(unbroken, 3, start=3)))
    assert all(param.isfinite().all() for param in params_of(resumed))

"""The bundled Muon against torch's Muon and AdamW."""

import copy
import inspect

import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db

from optdsl.optim import Muon
from tests.support.catalogue import BY_STEM
from tests.support.device import BACKENDS, QUICK_BACKENDS
from tests.support.oracle import Oracle, assert_identical, backends_of, make_params, params_of, snapshot, train

SHAPES = [(12, 20), (20, 12), (12, 20), (8, 8), (1, 9)]
TABLE = next(info for info in optim_db if info.optim_cls is torch.optim.Muon)
CONFIGURATIONS = [case.kwargs for case in TABLE.optim_inputs_func(device="cpu")] + [
    {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
    {"ns_steps": 0, "eps": 100.0, "adjust_lr_fn": "original"},
]


def assert_follows(ours, theirs, start):
    """A sum taken in another order can move a bfloat16 value, so parameters are held to a share of their movement."""
    for mine, peer, first in zip(snapshot(ours), snapshot(theirs), start, strict=True):
        assert mine.keys() == {"step", *peer}
        torch.testing.assert_close(mine["momentum_buffer"], peer["momentum_buffer"], rtol=1e-12, atol=1e-14)
        assert (mine["param"] - peer["param"]).norm() <= 0.02 * (peer["param"] - first).norm()


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_follows_torch(backend):
    for options in CONFIGURATIONS[-2:] if backend == "triton" else CONFIGURATIONS:
        ours = train(Muon(make_params(SHAPES), **options, backend=backend), 3)
        assert_follows(ours, train(torch.optim.Muon(make_params(SHAPES), **options), 3), make_params(SHAPES))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("capturable", [False, True])
def test_without_bfloat16_it_is_as_exact_as_any_rule(backend, capturable):
    options = {"lr": 0.1, "ns_bfloat16": False, "maximize": True}
    optimizer = Muon(make_params(SHAPES), **options, backend=backend, capturable=capturable)
    Oracle(BY_STEM["muon"], optimizer).follow(2)


def test_the_step_is_near_the_orthogonal_factor():
    (param,) = make_params([(30, 8)])
    param.data.zero_()
    train(Muon([param], lr=1.0, ns_bfloat16=False, ns_coefficients=(1.5, -0.5, 0.0), ns_steps=30), 1)
    left, _, right = torch.linalg.svd(param.grad, full_matrices=False)
    torch.testing.assert_close(param.data, -((30 / 8) ** 0.5) * left @ right)


def test_arguments_and_defaults_are_torchs():
    ours, theirs = (inspect.signature(cls).parameters for cls in (Muon, torch.optim.Muon))
    assert [(key, each.default) for key, each in ours.items()][: len(theirs)] == [
        (key, each.default) for key, each in theirs.items()
    ]


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "kind"),
    [
        ((2, 2), torch.float32, {"lr": -1.0}, ValueError),
        ((2, 2), torch.float32, {"lr": torch.ones(2)}, ValueError),
        ((2, 2), torch.float32, {"momentum": -1.0}, ValueError),
        ((2, 2), torch.float32, {"weight_decay": -1.0}, ValueError),
        ((2, 2), torch.float32, {"adjust_lr_fn": "other"}, ValueError),
        ((2, 2), torch.float32, {"ns_steps": 100}, ValueError),
        ((2, 2), torch.float32, {"ns_coefficients": (1.0, 2.0)}, ValueError),
        ((2,), torch.float32, {}, ValueError),
        ((2, 2, 2), torch.float32, {}, ValueError),
        ((2, 2), torch.complex64, {}, RuntimeError),
    ],
)
def test_it_refuses_what_torch_refuses(shape, dtype, options, kind):
    for cls in (Muon, torch.optim.Muon):
        with pytest.raises(kind):
            train(cls(make_params([shape], dtype), **options), 1)


def test_checkpoints_go_both_ways():
    ours, theirs = Muon(make_params(SHAPES)), torch.optim.Muon(make_params(SHAPES), momentum=0.8)
    for start, (source, target) in zip((0, 2), [(theirs, ours), (ours, theirs)], strict=True):
        train(source, 2, start)
        for param, saved in zip(params_of(target), params_of(source), strict=True):
            param.data.copy_(saved.data)
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert ours.state[params_of(ours)[0]]["step"] == 3
    unbroken = train(torch.optim.Muon(make_params(SHAPES), momentum=0.8), 6)
    assert_follows(train(theirs, 2, start=4), unbroken, make_params(SHAPES))


@pytest.mark.parametrize("backend", BACKENDS)
def test_momentum_is_not_used_as_scratch(backend):
    param = torch.nn.Parameter(torch.ones(4, 4, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    optimizer = Muon([param], nesterov=False, backend=backend)
    optimizer.step()
    torch.testing.assert_close(optimizer.state[param]["momentum_buffer"], torch.full_like(param, 0.05))


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_instance_serves_a_whole_model(backend):
    shapes = [(12, 20), (7, 3), (7,), (), (2, 3, 3, 3)]
    params, twins = make_params(shapes), make_params(shapes)
    group = {"params": params[1:], "algorithm": "adamw", "lr": 0.01, "adamw_betas": (0.8, 0.9)}
    ours = train(Muon([{"params": params[:1]}, group], backend=backend), 3)
    assert backends_of(ours) == {backend}
    # The first has no rate here, and only keeps the others' gradients in step.
    groups = [{"params": twins[:1], "lr": 0.0}, {"params": twins[1:]}]
    adamw = train(torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1), 3)
    torch.testing.assert_close(snapshot(ours)[1:], snapshot(adamw)[1:], rtol=1e-12, atol=1e-13, check_dtype=False)
    assert_identical(snapshot(ours)[:1], snapshot(train(Muon(make_params(shapes[:1]), backend=backend), 3)))


def test_rank_is_checked_for_each_group():
    optimizer = Muon(make_params([(2, 2)]))
    with pytest.raises(ValueError, match=r"algorithm is 'muon' and .* a parameter has shape \(3,\)"):
        optimizer.add_param_group({"params": make_params([(3,)])})
    optimizer.add_param_group({"params": make_params([(3,)]), "algorithm": "adamw"})
    assert len(optimizer.param_groups) == 2


def test_a_scheduler_cycles_the_momentum():
    optimizer = Muon(make_params([(2, 2)]), momentum=0.5)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, max_momentum=0.9)
    assert optimizer.param_groups[0]["momentum"] == 0.9


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_autocast_has_no_effect(backend):
    plain, cast = (Muon(make_params(SHAPES, torch.float32), ns_bfloat16=False, backend=backend) for _ in range(2))
    with torch.autocast("cpu"):
        train(cast, 1)
    assert_identical(snapshot(cast), snapshot(train(plain, 1)))


def test_autograd_passes_through_the_iteration():
    def stepped(first, second, lr, a):
        params = [torch.ones_like(first, requires_grad=True).clone() for _ in range(2)]
        params[0].grad, params[1].grad = first, second
        for param in params:
            param.retain_grad()
        options = {"ns_coefficients": (a, -4.775, 2.0315), "ns_steps": 2, "ns_bfloat16": False}
        optimizer = Muon(params, lr=lr, **options, differentiable=True)
        optimizer.step()
        optimizer.step()
        return tuple(params)

    scalars = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (0.1, 3.4))
    assert torch.autograd.gradcheck(stepped, (*make_params([(3, 2), (3, 2)]), *scalars))


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize(("size", "eps"), [(1.0, 1e-7), (1e21, 1e-7), (1e-25, 1e-30), (0.0, 0.0)])
def test_the_norm_neither_overflows_nor_underflows(size, eps, backend):
    param = torch.zeros(4, 4)
    param.grad = size * torch.eye(4)
    Muon([param], lr=1, weight_decay=0, eps=eps, backend=backend).step()
    torch.testing.assert_close(param, -0.8 * bool(size) * torch.eye(4), rtol=0.06, atol=0)


def test_the_unclamped_spectral_rate():
    moves = []
    for name in ("original", "spectral_unclamped"):
        param = torch.zeros(2, 8)
        moves.append(params_of(train(Muon([param], adjust_lr_fn=name), 1))[0])
    torch.testing.assert_close(moves[1], moves[0] * (2 / 8) ** 0.5)

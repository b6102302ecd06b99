"""Muon and the other rules with matrix work on a GPU, where its libraries multiply and decompose the matrices."""

import pytest
import torch
from torch import nn

import optdsl
from optdsl.optim import Muon
from tests.gpu.support import capturable, load_step, rehearsed
from tests.support.catalogue import BY_STEM, SPECS
from tests.support.oracle import Oracle, backends_of, params_of, random, snapshot, train
from tests.triton.support import params_on


def matrices_on(gpu, dtype=torch.float32):
    """A stack of two, a wide one and a square."""
    return params_on(gpu.device, gpu.shapes([(768, 256)] * 2 + [(200, 515), (256, 256)], [(6, 4)] * 2), dtype)


@rehearsed(is_quick=True)
def test_it_follows_torchs_muon(gpu):
    """Both multiply in bfloat16, and round in other places, so a weight is held to a share of its move."""
    ours, theirs = train(Muon(matrices_on(gpu), backend="triton"), 2), train(torch.optim.Muon(matrices_on(gpu)), 2)
    for mine, peer, start in zip(params_of(ours), params_of(theirs), matrices_on(gpu), strict=True):
        assert (mine - peer).norm() <= 0.05 * (peer - start).norm()


@rehearsed()
@pytest.mark.parametrize("backend", ["triton", "foreach"])
@pytest.mark.parametrize(
    "options",
    [{}, {"ns_bfloat16": False}, {"ns_method": "gram"}, {"max_grad_norm": 0.5, "ns_bfloat16": False}],
    ids=["default", "float32", "gram", "clipped"],
)
def test_muon_follows_the_interpreter(options, backend, gpu):
    optimizer = Muon(matrices_on(gpu), lr=0.05, **options, backend=backend)
    assert backends_of(optimizer) == {backend}
    Oracle(BY_STEM["muon"], optimizer).follow(2, resync=True)


@rehearsed()
@pytest.mark.parametrize("spec", [spec for spec in SPECS if spec.has_matrix_stage], ids=repr)
def test_each_matrix_rule_follows_the_interpreter(spec, gpu):
    params = params_on(gpu.device, gpu.shapes([(96, 96), (96, 96), (40, 130)], [(4, 4)]))
    Oracle(spec, spec.cls(params, **spec.with_lr, backend="triton")).follow(12 if gpu.is_real else 2, resync=True)


@rehearsed()
@pytest.mark.parametrize("stem", ["muon", "nor_muon"])
def test_a_clipped_step_never_waits_and_is_replayed(stem, gpu):
    shapes = gpu.shapes([(768, 256), (768, 256)], [(6, 4)])
    captured, eager = (
        capturable(BY_STEM[stem], "triton", gpu.device, torch.float32, shapes, algorithm="muon", max_grad_norm=0.5)
        for _ in range(2)
    )
    eager.step()
    replay = gpu.capture(captured.step)
    for step in range(1, 3):
        load_step(eager, step)
        load_step(captured, step)
        with gpu.never_waits():
            eager.step()
        replay()
    torch.testing.assert_close(snapshot(captured), snapshot(eager))


@rehearsed("cpu")
def test_a_model_trains_under_autocast(gpu):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)).to(gpu.device)
    optimizer, inputs, losses = Muon(optdsl.muon_groups(model), lr=0.01), random((128, 16), 0, torch.float32), []
    for _ in range(40):
        optimizer.zero_grad()
        with torch.autocast(gpu.device, torch.bfloat16):
            losses.append(nn.functional.mse_loss(model(inputs), inputs[:, :4].tanh()))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 5

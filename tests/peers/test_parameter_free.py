"""Prodigy, D-Adaptation and Schedule-Free follow their authors' code on a real loss, and resume its runs."""

import dadaptation
import prodigyopt
import pytest
import schedulefree
import torch

from optdsl import optim
from tests.support.device import QUICK_BACKENDS, TORCH_BACKENDS
from tests.support.oracle import params_of, random, resume

PEERS = {"Prodigy": prodigyopt.Prodigy, "DAdaptAdam": dadaptation.DAdaptAdam} | {
    name: getattr(schedulefree, name) for name in ("AdamWScheduleFree", "RAdamScheduleFree", "SGDScheduleFree")
}
CASES = [
    ("Prodigy", {}),
    ("Prodigy", {"weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True, "d_coef": 2, "d0": 1e-4}),
    ("Prodigy", {"weight_decay": 0.1, "decouple": False, "growth_rate": 1.5, "beta3": 0.9, "slice_p": 3, "lr": 0.5}),
    ("Prodigy", {"betas": (0.0, 0.99), "lr": 0.1}),
    ("DAdaptAdam", {}),
    ("DAdaptAdam", {"weight_decay": 0.1, "decouple": True, "use_bias_correction": True, "growth_rate": 2, "d0": 1e-3}),
    ("AdamWScheduleFree", {"lr": 0.05}),
    ("AdamWScheduleFree", {"lr": 0.05, "weight_decay": 0.1, "warmup_steps": 5, "r": 0.5, "weight_lr_power": 1}),
    ("RAdamScheduleFree", {"lr": 0.05}),
    ("RAdamScheduleFree", {"lr": 0.05, "silent_sgd_phase": False, "weight_decay": 0.1}),
    ("SGDScheduleFree", {"lr": 0.1, "weight_decay": 0.1, "warmup_steps": 3}),
]
each_case = pytest.mark.parametrize(("name", "options"), CASES, ids=str)


def build(cls, options):
    params = [torch.nn.Parameter(each) for each in (random((6, 5), 1), torch.zeros(6).double(), random((2, 6), 2))]
    optimizer = cls([{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}], **options)
    getattr(optimizer, "train", list)()
    return optimizer


def fit(optimizer, steps):
    first, bias, second = params_of(optimizer)
    for step in steps:
        inputs = random((16, 5), step)
        optimizer.zero_grad()
        (torch.tanh(inputs @ first.T + bias) @ second.T - inputs[:, :2]).square().mean().backward()
        optimizer.step()
    return optimizer


def assert_same(ours, theirs):
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=1e-8, atol=1e-10)
    for mine, peer in zip(ours.param_groups, theirs.param_groups, strict=True):
        logged = [key for key in peer if key not in ("params", "foreach", "betas", "beta3")]
        assert [float(mine[key]) for key in logged] == pytest.approx([float(peer[key]) for key in logged], rel=1e-8)


@pytest.mark.quick(backend=TORCH_BACKENDS)
@each_case
@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_each_step_follows_the_peer(name, options, backend):
    ours, theirs = build(getattr(optim, name), options | {"backend": backend}), build(PEERS[name], options)
    for step in range(25):
        assert_same(fit(ours, [step]), fit(theirs, [step]))
    assert "d" not in ours.param_groups[0] or ours.param_groups[0]["d"] > 5 * options.get("d0", 1e-6)
    if hasattr(theirs, "eval"):
        ours.eval(), theirs.eval()
        assert_same(ours, theirs)


@each_case
def test_it_resumes_from_the_peer(name, options):
    theirs = fit(build(PEERS[name], options), range(8))
    getattr(theirs, "eval", list)()
    ours = resume(build(getattr(optim, name), {"foreach": True}), theirs)
    for optimizer in (ours, theirs):
        getattr(optimizer, "train", list)()
    assert_same(fit(ours, range(8, 12)), fit(theirs, range(8, 12)))
    assert {type(ours.state_dict()["param_groups"][0][each.name]) for each in ours.rule.shared} == {float}


def test_d_grows_on_bfloat16_weights_near_one():
    def final_d(cls):
        param = torch.nn.Parameter(torch.ones(20000, dtype=torch.bfloat16))
        optimizer = cls([param])
        for _ in range(60):
            param.grad = param.detach() - 3
            optimizer.step()
        return float(optimizer.param_groups[0]["d"])

    assert final_d(prodigyopt.Prodigy) == 1e-6 < 1e-2 < final_d(optim.Prodigy)


def test_a_frozen_group_stays_and_other_options_must_agree():
    optimizer = build(optim.Prodigy, {"foreach": True, "weight_decay": 0.1})
    optimizer.param_groups[0]["lr"], before = 0.0, params_of(optimizer)[0].clone()
    assert torch.equal(params_of(fit(optimizer, range(4)))[0], before)
    optimizer.param_groups[1]["d_coef"] = 2.0
    with pytest.raises(ValueError, match="depends on d_coef"):
        fit(optimizer, [4])
    assert optimizer.param_groups[1]["k"] == 4

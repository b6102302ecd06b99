"""The bundled optimizers that torch lacks, against independent implementations, in float64."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import adabelief_pytorch
import came_pytorch
import lion_pytorch
import madgrad
import pytest
import pytorch_optimizer
import torch

from optdsl import optim
from tests.support.device import QUICK_BACKENDS, TORCH_BACKENDS
from tests.support.oracle import make_params, params_of, random, train

SHAPES = [(), (7,), (5, 19), (3, 4, 5), (2, 3, 3, 3)]
STEPS = 20


class OnTorchAdam(torch.optim.Adam):
    """Takes the direction from torch's Adam, for the forms that no installed package has."""

    def __init__(self, params, lr, finish, **options):
        super().__init__(params, lr=1, **options)
        self.finish = partial(finish, lr=lr)

    @torch.no_grad()
    def step(self):
        before = [param.clone() for param in params_of(self)]
        for param in params_of(self):
            param.zero_()
        super().step()
        for param, old in zip(params_of(self), before, strict=True):
            param.copy_(self.finish(old, -param, param.grad))


def lamb_of_the_paper(param, direction, grad, lr):
    direction = direction + 0.01 * param
    return param - lr * (param.norm() / direction.norm() if param.any() and direction.any() else 1) * direction


def cautious_by_share(param, direction, grad, lr):
    mask = (direction * grad > 0).double()
    return param * (1 - lr * 0.01) - lr * direction * mask / mask.mean().clamp(min=1e-3)


@dataclass
class Case:
    """Both classes get `shared`, and each the options that the other lacks."""

    cls: type
    peer: Callable
    shared: dict
    ours: dict = field(default_factory=dict)
    theirs: dict = field(default_factory=dict)

    def __repr__(self):
        return "-".join([self.cls.__name__, *self.shared, *self.ours])


_AdaBelief = partial(adabelief_pytorch.AdaBelief, print_change_log=False, rectify=False)
_ADOPT = pytorch_optimizer.ADOPT
# Its foreach path has float32 scalars.
_LaProp = partial(pytorch_optimizer.LaProp, foreach=False)
_AdEMAMix = partial(pytorch_optimizer.AdEMAMix, weight_decouple=True)
DECAY = {"lr": 0.05, "weight_decay": 0.1}
ROOT = {"eps_root": 1e-15}  # A constant in the peer's code.

CASES = [
    Case(optim.Lion, lion_pytorch.Lion, {}),
    Case(optim.Lion, lion_pytorch.Lion, {**DECAY, "betas": (0.5, 0.8)}),
    Case(optim.LAMB, partial(OnTorchAdam, finish=lamb_of_the_paper, eps=1e-6), {"lr": 0.05}),
    # This peer adds eps to the direction's norm too, so eps is too small to matter.
    Case(
        optim.LAMB,
        pytorch_optimizer.Lamb,
        {**DECAY, "eps": 1e-30},
        {"debias": False, "max_param_norm": 10},
        {"adam_debias": True, "weight_decouple": False},
    ),
    Case(optim.LARS, pytorch_optimizer.LARS, {}),
    Case(optim.LARS, pytorch_optimizer.LARS, {**DECAY, "nesterov": True, "trust_coefficient": 0.5}),
    Case(optim.LARS, pytorch_optimizer.LARS, {**DECAY, "dampening": 0.3}),
    Case(optim.LARS, pytorch_optimizer.LARS, {**DECAY, "momentum": 0}),
    Case(optim.CAME, came_pytorch.CAME, {"lr": 2e-4}),
    Case(optim.CAME, came_pytorch.CAME, {**DECAY, "eps": (0.1, 0.2), "clip_threshold": 3, "betas": (0.5, 0.6, 0.7)}),
    Case(optim.AdEMAMix, pytorch_optimizer.AdEMAMix, {**DECAY, "weight_decouple": False, "t_alpha_beta3": 7}),
    Case(optim.AdEMAMix, _AdEMAMix, DECAY, {"alpha_warmup": 12, "beta3_warmup": 12}, {"t_alpha_beta3": 12}),
    Case(optim.ADOPT, _ADOPT, {}, {}, {"clip_lambda": lambda step: (step - 1) ** 0.25}),
    Case(optim.ADOPT, _ADOPT, {**DECAY, "betas": (0.8, 0.9)}, {"clip_delay": 0}),
    Case(optim.ADOPT, _ADOPT, {**DECAY, "weight_decouple": True}, {"clip_delay": 0}),
    Case(optim.ADOPT, _ADOPT, {"eps": 0.5}, {"clip_exponent": None}, {"clip_lambda": None}),
    Case(optim.AdaBelief, _AdaBelief, {}),
    Case(optim.AdaBelief, _AdaBelief, {**DECAY, "rectify": True, "eps": 1e-3}),
    Case(optim.AdaBelief, _AdaBelief, {"amsgrad": True, "rectify": False, "betas": (0.5, 0.6)}),
    Case(optim.AdaBelief, _AdaBelief, {**DECAY, "weight_decouple": False, "rectify": False}),
    Case(optim.Adan, pytorch_optimizer.Adan, {}),
    Case(optim.Adan, pytorch_optimizer.Adan, DECAY),
    Case(optim.Adan, pytorch_optimizer.Adan, {**DECAY, "weight_decouple": True}),
    Case(optim.StableAdamW, pytorch_optimizer.StableAdamW, {"eps": 1e-6}),
    Case(optim.StableAdamW, pytorch_optimizer.StableAdamW, {**DECAY, "eps": 0.5, "betas": (0.5, 0.6)}),
    Case(optim.Grams, pytorch_optimizer.Grams, {}),
    Case(optim.Grams, pytorch_optimizer.Grams, {**DECAY, "betas": (0.5, 0.6), "eps": 0.1}),
    Case(optim.LaProp, _LaProp, {}, ROOT),
    Case(optim.LaProp, _LaProp, {**DECAY, "betas": (0.5, 0.6), "eps": 0.1}, ROOT),
    Case(optim.MADGRAD, madgrad.MADGRAD, {}),
    Case(optim.MADGRAD, madgrad.MADGRAD, {**DECAY, "momentum": 0, "eps": 1e-3}),
    Case(optim.MADGRAD, madgrad.MADGRAD, {**DECAY, "decouple_decay": True}),
    Case(optim.MARS, pytorch_optimizer.MARS, {}, ROOT),
    Case(optim.MARS, pytorch_optimizer.MARS, {**DECAY, "gamma": 0.5, "lr_1d": 0.1}, ROOT),
    Case(optim.MARS, pytorch_optimizer.MARS, {"optimize_1d": True}, ROOT),
    Case(optim.CautiousAdamW, partial(OnTorchAdam, finish=cautious_by_share), {"lr": 0.05}),
    # With no weight on its slow average, AdEMAMix is AdamW.
    Case(optim.CautiousAdamW, _AdEMAMix, DECAY, {"rescale": "count"}, {"alpha": 0, "cautious": True}),
]


def awkward_params():
    """Besides the usual ones: a matrix that starts at zero, and one whose norm is large."""
    return [*make_params(SHAPES), *map(torch.nn.Parameter, (torch.zeros(3, 4).double(), 20 * random((4, 4), 9)))]


@pytest.mark.quick(backend=TORCH_BACKENDS)
@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_each_step_follows_the_peer(case, backend):
    ours = case.cls(awkward_params(), **case.shared, **case.ours, backend=backend)
    theirs = case.peer(awkward_params(), **case.shared, **case.theirs)
    for step in range(STEPS):
        train(ours, 1, step)
        train(theirs, 1, step)
        torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=1e-11, atol=1e-12)
    for mine, peer in zip(params_of(ours), params_of(theirs), strict=True):
        # A key that both have means the same in both, so a checkpoint of one can't mislead the other.
        for key in (ours.state[mine].keys() & theirs.state[peer].keys()) - {"step"}:
            torch.testing.assert_close(
                ours.state[mine][key],
                torch.as_tensor(theirs.state[peer][key], dtype=torch.float64),
                rtol=1e-10,
                atol=1e-12,
            )


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_caution_sees_the_signs_of_gradients_whose_product_underflows(backend):
    param = torch.zeros(2)
    param.grad = torch.tensor([1e-25, -1e-25])
    optim.CautiousAdamW([param], lr=1, backend=backend).step()
    torch.testing.assert_close(param, torch.tensor([-1e-17, 1e-17]), rtol=1e-5, atol=0)


def test_a_warm_up_may_start_from_no_averaging():
    optimizer = train(optim.AdEMAMix(make_params([(3,)]), betas=(0, 0.9, 0.99), beta3_warmup=2), 1)
    [param] = params_of(optimizer)
    # Half the way there, the half-life is half as long.
    torch.testing.assert_close(optimizer.state[param]["exp_avg_slow"], (1 - 0.99**2) * param.grad)


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_sophia_follows_the_paper(backend):
    optimizer = optim.Sophia(make_params([(50,)]), lr=0.1, bs=8, update_period=2, backend=backend)
    [param] = params_of(optimizer)
    expected, average, hessian = param.detach().clone(), 0, 0
    for step in range(6):
        if step >= 4:
            param.grad = sample = random((50,), step)
            optimizer.update_hessian()
        train(optimizer, 1, step)
        if step in (0, 2, 4, 5):
            hessian = 0.99 * hessian + 0.01 * (sample if step >= 4 else param.grad) ** 2
        average = 0.965 * average + 0.035 * param.grad
        expected = 0.99 * expected - 0.1 * average.sign() * (average.abs() / (0.32 * hessian + 1e-15)).clamp(max=1)
    torch.testing.assert_close(param, expected, rtol=1e-11, atol=1e-12)

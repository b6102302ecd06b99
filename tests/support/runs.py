"""A small model and its training, for the tests of `optdsl.checkpoint`."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from tests.support.oracle import assert_identical, random


class Net(nn.Module):
    """It has tied weights, buffers, a vector that is large enough for 8 bits and for shards, and an unused layer."""

    def __init__(self, seed=0, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm = nn.Linear(64, 70), nn.BatchNorm1d(70)
        self.second, self.tied = nn.Linear(70, 70), nn.Linear(70, 70, bias=False)
        self.last, self.unused = nn.Linear(70, 1), nn.Linear(3, 3)
        self.tied.weight, self.long = self.second.weight, nn.Parameter(torch.randn(4200))
        self.norm.running_mean.normal_()
        self.to(dtype)

    def forward(self):
        return self.long.sum()


def freeze(model, *words):
    """Freezes the parameters whose names have one of these words."""
    for name, param in model.named_parameters():
        if any(word in name for word in words):
            param.requires_grad_(False)
    return model


def set_grads(model, step):
    """Gives the weights that train gradients that don't depend on how they are sharded."""
    for at, (name, param) in enumerate(model.named_parameters()):
        grad = (
            random(param.shape, 100 * step + at, param.dtype) if param.requires_grad and "unused" not in name else None
        )
        if grad is not None and isinstance(param, DTensor):
            grad = distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
        param.grad = grad


def train(model, optimizer, steps, start=0, scheduler=None):
    getattr(optimizer, "train", lambda: None)()
    for step in range(start, start + steps):
        set_grads(model, step)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return model, optimizer


def weights_of(model):
    return [(x.full_tensor() if isinstance(x, DTensor) else x).clone() for x in model.state_dict().values()]


def assert_go_on_alike(resumed, original, tolerance=0):
    """Each is a model and its optimizer. They have the same weights now, after two steps, and after `eval()`."""
    assert_identical(weights_of(resumed[0]), weights_of(original[0]))
    for call in (lambda run: train(*run, 2, start=10), lambda run: getattr(run[1], "eval", lambda: None)()):
        call(resumed), call(original)
        torch.testing.assert_close(weights_of(resumed[0]), weights_of(original[0]), rtol=tolerance, atol=tolerance)

"""Makes the same parts twice: to combine, and to step apart as the reference."""

import torch

import optdsl
from optdsl.optim import AdamW, Muon
from tests.support.oracle import make_params, params_of, set_grads

SHAPES = [(4, 6), (6, 4), (5,), (3, 4)]


def parts_of(first=Muon, second=AdamW, dtype=torch.float64, shapes=SHAPES, device="cpu", **options):
    """The first part has one group of two matrices, and the second a group for each of the other parameters."""
    params, options = make_params(shapes, dtype, device), {"backend": "foreach", "lr": 0.05} | options
    return first(params[:2], **options), second([{"params": [each]} for each in params[2:]], **options)


def combined(*classes, max_grad_norm=None, **options):
    return optdsl.combine(*parts_of(*classes, **options), max_grad_norm=max_grad_norm)


class Apart:
    """Separate optimizers, behind just enough of one optimizer's interface for `train` and `snapshot`."""

    def __init__(self, *classes, max_grad_norm=None, **options):
        self.parts, self._limit = parts_of(*classes, **options), max_grad_norm

    @property
    def param_groups(self):
        return [group for part in self.parts for group in part.param_groups]

    @property
    def state(self):
        return {param: state for part in self.parts for param, state in part.state.items()}

    def step(self):
        if self._limit:
            self.grad_norm = torch.nn.utils.clip_grad_norm_(params_of(self), self._limit)
        for part in self.parts:
            part.step()


def with_grads(optimizer, seed=0):
    set_grads(params_of(optimizer), seed)
    return optimizer


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)

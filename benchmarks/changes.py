"""What happens to an optimizer between two timed steps. Each function prepares a change, and returns it."""

import random
from collections.abc import Callable, Sequence
from itertools import cycle

import torch

from optdsl.tools.timing import Step

Params = Sequence[torch.nn.Parameter]
Optimizers = Sequence[torch.optim.Optimizer]
Change = Callable[[Params, Optimizers], Step]

ROWS_TOUCHED = 4096


def nothing(params: Params, optimizers: Optimizers) -> Step:
    return lambda: None


def new_rates(params: Params, optimizers: Optimizers) -> Step:
    """As a scheduler gives."""

    def change() -> None:
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] *= 0.99999

    return change


def new_rates_and_gradients(params: Params, optimizers: Optimizers) -> Step:
    """Every gradient is another tensor at another address, as after `zero_grad()`."""
    spares, schedule = [param.grad.clone() for param in params if param.grad is not None], new_rates(params, optimizers)

    def change() -> None:
        for at, param in enumerate(params):
            assert param.grad is not None
            spares[at], param.grad = param.grad.detach(), spares[at]
        schedule()

    return change


def one_gradient_comes_and_goes(params: Params, optimizers: Optimizers) -> Step:
    grads = cycle([None, params[0].grad])
    return lambda: setattr(params[0], "grad", next(grads))


def random_half_of_the_gradients(params: Params, optimizers: Optimizers) -> Step:
    grads, generator = [param.grad for param in params], random.Random(0)

    def change() -> None:
        chosen = set(generator.sample(range(len(params)), len(params) // 2))
        for at, param in enumerate(params):
            param.grad = grads[at] if at in chosen else None

    return change


def _rows_of(table: torch.Tensor, seed: int) -> torch.Tensor:
    return torch.tensor([random.Random(seed).sample(range(len(table)), ROWS_TOUCHED)], device=table.device)


def sparse_gradient(table: torch.Tensor) -> torch.Tensor:
    """A gradient for `ROWS_TOUCHED` different rows, out of order and not marked as coalesced, as an embedding's is."""
    values = torch.rand(ROWS_TOUCHED, *table.shape[1:], dtype=table.dtype, device=table.device)
    return torch.sparse_coo_tensor(_rows_of(table, 0), values, table.shape, check_invariants=True)


def other_rows(params: Params, optimizers: Optimizers) -> Step:
    """Each step touches other rows of each optimizer's table, which in a large one are not in the cache.

    The indices are drawn ahead. Drawing takes long enough for torch's threads to fall asleep, and waking them would
    add the same time to every table's step.
    """
    tables = [optimizer.param_groups[0]["params"][0] for optimizer in optimizers]
    turns = cycle([[_rows_of(table, seed) for table in tables] for seed in range(256)])

    def change() -> None:
        for table, rows in zip(tables, next(turns), strict=True):
            table.grad = torch.sparse_coo_tensor(rows, table.grad._values(), table.shape, check_invariants=False)

    return change

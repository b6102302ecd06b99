"""One rule in three spellings: on the rows of a matrix, per neuron, and on the rows of a view."""

from typing import Any

import torch

import optdsl

_RULE = """
optimizer {name}:
    {view}
    if param.ndim >= 2:
        state square = zeros(mean(param, {along}))

    update:
        if param.ndim >= 2:
            square = lerp(square, mean(grad ** 2, {along}), 0.05)
            grad /= sqrt(square) + 1e-8
        param -= 1e-3 * grad
"""
_SPELLINGS = {
    "Rows": {"view": "", "along": "axis=-1"},
    "PerNeuron": {"view": "", "along": "per=neuron"},
    "ViewedRows": {"view": "if param.ndim > 2:\n        view (param.shape[0], -1)", "along": "axis=-1"},
}


def rule_named(name: str) -> Any:
    return optdsl.loads(_RULE.format(name=name, **_SPELLINGS[name]))


def on_matrices(params: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    """The same work, on parameters that are stored as `(shape[0], -1)`."""
    matrices = [torch.nn.Parameter(each.detach().flatten(1)) if each.ndim > 2 else each for each in params]
    for matrix, param in zip(matrices, params, strict=True):
        assert param.grad is not None
        matrix.grad = param.grad.view_as(matrix)
    optimizer: torch.optim.Optimizer = rule_named("Rows")(matrices)
    return optimizer

"""A rule whose time goes to `exp`, `tanh` and `atan2`, each called once for an element."""

from typing import Any

import optdsl

_RULE = """
optimizer Functions:
    option lr: float = 1e-3
    state average = zeros(param)
    state square = zeros(param)

    update:
        average = lerp(average, tanh(grad), 0.1)
        square = lerp(square, grad ** 2, 0.01)
        param -= lr * exp(-square) * atan2(average, sqrt(square))
"""


def rule() -> Any:
    return optdsl.loads(_RULE)

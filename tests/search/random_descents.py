"""Turns a random spec into a descent, for a wrapper that takes its step."""

import re

TAKING = """\
optimizer Taking[Inner]:
    update:
        keep, move = Inner()
        param *= lerp(1, keep, Inner.lr)
        param -= move / (1 + rms(move))
"""
DERIVED = """\
from taking import Taking
from base import Random

optimizer Derived(Taking[Random]):
    pass
"""
# The lines of an update that assign `param`, and what takes their place.
_CHANGES = {
    r"param = param - (.*)": r"param -= \1",
    r"param = (tanh\(param - .*)": r"param -= lr * \1",
    r"param = (.*)": r"param *= 1 - 0.4 * tanh(\1)",
    r"(?:param, \w+|\w+, param) = \w+, (.*)": r"param += lr * tanh(\1)",
}


def as_descent(text):
    def changed(update):
        lines = update[0]
        for old, new in _CHANGES.items():
            lines = re.sub(rf"(?m)(?<=  ){old}$", new, lines)
        return lines

    return re.sub(r"(?m)^    update:\n(?:        .*\n)+", changed, text)

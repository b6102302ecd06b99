"""Specs that work on other rows than the parameter's last two axes: on neurons, and on the rows of views."""

import functools

from tests.support.catalogue import spec_from_text

_TEMPLATE = """
optimizer Neurons:
    option lr: float = 0.1
    option wide: bool = True
{declarations}
    state square = zeros(mean(param, per=neuron))
    state first = norm(param, per=neuron)
    state average = zeros(param)
    state seen = 0
    if wide:
        state trace = full(param, amin(param, per=neuron))

    update:
        average = lerp(average, grad - 0.5 * mean(grad, per=neuron), 0.5)
        square = lerp(square, rms(average, per=neuron) ** 2, 0.5)
        change = average / (sqrt(square) + 1) + 0.1 * randn(square)
        if amax(grad, per=neuron) > first:
            change *= 2
        if wide:
            trace = 0.5 * trace + sum(grad, per=neuron) / param.numel
            change += trace
        seen += mean(square) + 0.01 * sum(first)
{more}
        param -= lr * (change + 0.1 * seen)
"""
_ROWS = """
    require param.ndim >= 2
    state columns = zeros(mean(param, axis=-2))
    state peaks = squeeze(zeros(mean(param, per=neuron)))
"""
_BESIDE_ROWS = """
        columns = lerp(columns, mean(change ** 2, axis=-2) * mean(square, axis=-2), 0.5)
        peaks = amax(columns, per=neuron) + mean(norm(change, axis=-1), per=neuron) + sum(square, axis=-1)
        change = change / (1 + peaks) + columns * param.shape[0] / param.shape[-1]
"""
_VIEWS = """
    option parts: int = 2
    require param.ndim >= 2
    view (param.shape[0], -1)
    view param.T
    view (-1, param.shape[0] / parts, param.shape[1])
    state columns = zeros(mean(param, axis=-2))
    state peaks = squeeze(zeros(mean(param, per=neuron)))
"""
_UNDER_VIEWS = """
        columns = lerp(columns, mean(change ** 2, axis=-2), 0.5)
        peaks = amax(change * columns, per=neuron)
        change = change / (1 + abs(peaks)) + mean(change * square, axis=-1)
"""
_TEXTS = {"alone": ("", ""), "beside_rows": (_ROWS, _BESIDE_ROWS), "under_views": (_VIEWS, _UNDER_VIEWS)}
KINDS = list(_TEXTS)


@functools.cache
def neuron_spec(kind):
    declarations, more = _TEXTS[kind]
    return spec_from_text(_TEMPLATE.format(declarations=declarations, more=more))


_VIEWING = """
optimizer Viewing:
    option parts: int = 1
    option transposed: bool = False
    option scrambled: bool = False
    option regrouped: bool = False

    require param.ndim >= 2
    view (param.shape[0], -1)
    if regrouped:
        view (-1, 3, 3)
        view param.T
    if scrambled:
        view param.T
        view (param.shape[1], -1)
        view param.T
    if transposed:
        view param.T
    if parts > 1:
        view (-1, param.shape[-2] / parts, param.shape[-1])

    state average = zeros(param)
{states}
    update:
        average = lerp(average, grad + 0.1 * randn(param), 0.5)
        rows {assign} mean(average ** 2, axis=-1)
        columns {assign} amax(abs(grad), axis=-2)
        direction = average / (sqrt(rows) + columns) * norm(grad, axis=(-2, -1)) / mean(rows) / param.shape[-1]
        param -= 0.1 * direction / max(1, rms(direction))
"""
_STATES = """
    state rows = squeeze(zeros(mean(param, axis=-1)))
    state columns = rms(param, axis=-2)
"""


@functools.cache
def viewing_spec(has_state):
    return spec_from_text(_VIEWING.format(states=_STATES * has_state, assign="+=" if has_state else "="))

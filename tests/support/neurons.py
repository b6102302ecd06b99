"""Specs that do all kinds of work on neurons: alone, beside rows and columns, and under views."""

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

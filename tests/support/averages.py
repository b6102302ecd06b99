"""Holds `eval_weights()` to `eval()`."""

import torch

from optdsl.runtime.placements import local
from tests.support.oracle import assert_identical, params_of

# Its `eval()` does all that a method can: it reads gradients and so rounds at random, draws noise, sums over a tensor
# and over the model, and writes a state, a new state and a shared one.
ODD_EVAL = """
optimizer OddEval:
    option lr: float = 0.1
    option width: float = 0.25
    alias spread = width

    mode is_shaken = False

    state shakes = 0 per optimizer
    state trail = param
    state momentum = zeros(param)

    update:
        momentum = 0.5 * momentum + grad
        param -= lr * momentum
        trail = lerp(trail, param, 0.3)

    method eval:
        require lr < 1, "the rate is too high"
        if not is_shaken:
            shakes += 1
            size = sqrt(sum(param * param, per=optimizer))
            trail = lerp(trail, param, 1 / (2 + shakes)) + width * randn(param) + momentum / (1 + norm(grad) + size)
            param = 0.9 * trail
        is_shaken = True

    method train:
        is_shaken = False
"""


def _trace(value):
    if not isinstance(value, torch.Tensor):
        return value
    held = local(value).detach()
    return id(value), value._version, held._version, repr((held.to_dense() if held.is_sparse else held).cpu().tolist())


def traces_of(optimizer):
    """All that a call could change: the identity, version and values of every tensor, the groups and the plans."""
    traces = [torch.get_rng_state().tolist(), [[_trace(x), _trace(x.grad)] for x in params_of(optimizer)]]
    for part in optimizer._optdsl_parts:
        groups = ({**group, "params": len(group["params"])} for group in part.param_groups)
        holders = (*groups, *part.state.values(), *part._optdsl.hidden.values())
        traces.append([{key: _trace(value) for key, value in each.items()} for each in holders])
        traces.append(
            [part._optdsl.version, {key: id(x) for key, x in part._optdsl.plans.items() if type(key) is not tuple}]
        )
    return traces


def assert_foretells_eval(optimizer):
    """Checks that `eval_weights()` changes nothing, and gives what `eval()` then does. Returns those values."""
    before = traces_of(optimizer)
    values, again = optimizer.eval_weights(), optimizer.eval_weights()  # The second may reuse the first's plan.
    assert_identical(list(map(local, again.values())), list(map(local, values.values())))
    for spoiled in again.values():  # This would show in anything that shares its memory.
        assert not spoiled.requires_grad
        local(spoiled).fill_(7)
    assert traces_of(optimizer) == before
    optimizer.eval()
    assert list(map(id, values)) == list(dict.fromkeys(map(id, params_of(optimizer))))
    for param, value in values.items():
        assert getattr(value, "placements", None) == getattr(param, "placements", None)
        assert value.shape == param.shape
        assert_identical(local(value), local(param).detach())
    return values

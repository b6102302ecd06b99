"""A state that holds weights is stored well enough for them, and starts from those that its rule was passed."""

import pytest
import torch

import optdsl
from optdsl import optim
from optdsl.passes.states import described
from optdsl.runtime.formats.blocks.tensor import Quantized
from tests.frontend.support import checked, spec
from tests.support.catalogue import spec_of
from tests.support.oracle import Oracle, assert_identical, make_params, params_of, resume, set_grads, snapshot, train

slow = pytest.mark.slow
BACKENDS = ["foreach", *(pytest.param(each, marks=slow) for each in ("single", "c", "triton"))]
DECLARED = "option c: float = 0.1\nstate s = zeros(param)\nstate t = zeros(param)\n"
BACKUP = spec("backup = param\nparam -= grad", "state backup = zeros(param)\nmethod undo:\n    param = backup")


def words_of(update, methods=""):
    return described(checked(spec(update, DECLARED + methods))).variants[0].states[0].words


@pytest.mark.parametrize(
    ("update", "methods"),
    [
        ("s = param", ""),
        ("s = lerp(s, param, c)", ""),
        ("param = (1 - c) * param - c * grad\ns = c * s + (1 - c) * param", ""),
        ("s += (param - s) / step", ""),
        ("s += param", ""),
        ("s = param - c * grad", ""),
        ("s = where(grad > 0, param, s)", ""),
        ("s = lerp(s, param ** 2, c)", ""),
        ("s = param if is_new(s) else s - c * grad", ""),
        ("s = t\nt = clamp(param, -1, 1)", ""),
        ("s += grad\nparam = -c * s", ""),
        ("s -= c * grad\nparam = lerp(param, s, c)", ""),
        ("param -= grad", "method keep:\n    s = 0.5 * param"),
        ("s -= grad", "method put:\n    t = s\nmethod get:\n    param = t"),
        ("param -= grad", "idle:\n    s = lerp(s, param, c)"),
    ],
)
def test_a_state_that_holds_weights_is_never_in_8_bits(update, methods):
    assert "precise" in words_of(update, methods)


@pytest.mark.parametrize(
    "update",
    [
        "grad += c * param\ns = lerp(s, grad, c)\nparam -= c * s",
        "grad = grad + c * param if c != 0 else grad\ns = c * s + (1 - c) * grad ** 2\nparam -= grad / sqrt(s)",
        "s = c * s + c * param + grad\nparam = (1 - c) * param - s",
        "s = lerp(s, abs(param * grad), c)\nparam -= s",
        "s = c * s + grad * norm(param)\nparam += s",
        "s = lerp(s, param - t, c)\nt = param\nparam += s - grad",
    ],
)
def test_a_moment_keeps_its_8_bits(update):
    assert words_of(update) == frozenset()


def test_adams_moments_are_in_8_bits_under_an_l2_penalty():
    optimizer = train(optim.Adam(make_params([(64, 64)]), weight_decay=0.1, state_dtype=torch.int8, foreach=True), 1)
    [state] = optimizer.state.values()
    assert type(state["exp_avg"]) is type(state["exp_avg_sq"]) is Quantized


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("state_dtype", [torch.int8, torch.bfloat16, torch.float16])
def test_weights_that_are_copied_back_come_back_whole(state_dtype, backend):
    [param] = make_params([(64, 64)], torch.float32)
    optimizer, before = optdsl.loads(BACKUP)([param], state_dtype=state_dtype, backend=backend), param.detach().clone()
    train(optimizer, 1).undo()
    assert torch.equal(param, before)


def test_an_average_on_the_side_does_not_stall_in_bfloat16():
    [param] = make_params([(256,)], torch.bfloat16)
    optimizer, iterates = optim.ASGD([param], lr=1e-3, t0=0, foreach=False, exact_weights=False), []
    for step in range(100):
        iterates.append(params_of(train(optimizer, 1, step))[0].detach().double())
    error = optimizer.state[param]["ax"] - torch.stack(iterates[1:]).mean(0)
    assert error.square().mean().sqrt() < 1e-3


def test_a_checkpoint_that_holds_weights_in_8_bits_loads():
    source, target = (
        optdsl.loads(BACKUP)(make_params([(64, 64)], torch.float32), state_dtype=torch.int8, foreach=True)
        for _ in range(2)
    )
    saved = train(source, 1).state_dict()
    (coded := Quantized.empty(params_of(source)[0])).copy_(saved["state"][0]["backup"])
    saved["state"][0]["backup"] = {"codes": coded.codes, "scales": coded.scales}
    target.load_state_dict(saved)
    target.undo()
    assert torch.equal(params_of(target)[0], coded.dequantize())


def wrapper(before, declarations=""):
    return optdsl.loads(spec(f"{before}\nInner()", declarations).replace("Mine:", "Outer[Inner]:"))


def anchored(first="param", use="z", declarations=""):
    return optdsl.loads(spec(f"param -= 0.1 * grad + 0.01 * ({use})", f"state z = {first}\n{declarations}"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_inner_state_starts_at_what_the_wrapper_passed(backend):
    [param], cls = make_params([(3, 4)]), wrapper("param = param / 2")[anchored()]
    optimizer, before = cls([param], backend=backend), param.detach().clone()
    Oracle(spec_of(cls), optimizer).follow(3)
    assert torch.equal(optimizer.state[param]["z"], before / 2)


INNER_RULES = {
    "a guard": "option on: bool = True\nif on:\n    state z = param\nupdate:\n    if on:\n        param -= z * grad",
    "rows": "require param.ndim == 2\nstate z = squeeze(rms(param, axis=-1))\nupdate:\n    param -= z * grad",
    "a number": "state z = full(param, rms(param))\nupdate:\n    z *= 0.9\n    param -= z * grad",
    "a matrix": "require param.ndim == 2\nstate z = param @ param.T\nupdate:\n    param -= 0.1 * (z @ grad)",
    "a total": "state z = param\nupdate:\n    param -= grad * norm(z, per=optimizer)",
    "noise": "state z = param + randn(param)\nupdate:\n    param -= grad * z",
}
CHANGES = {
    "halved": ("param = param / 2", lambda param: param / 2),
    "a total": ("param = param / norm(param, per=optimizer)", lambda param: param / param.norm()),
    "the gradient": ("param = param + grad", lambda param: param + param.grad),
    "own state": ("w += 1\nparam = param * w", lambda param: param * 3),
}
QUICK = {("a guard", "the gradient"), ("a total", "a total")}


@pytest.mark.parametrize("backend", BACKENDS[:3])
@pytest.mark.parametrize(
    ("rule", "change"),
    [pytest.param(a, b, marks=() if (a, b) in QUICK else slow) for a in INNER_RULES for b in CHANGES],
)
@pytest.mark.filterwarnings("ignore:.*never")
def test_the_first_update_is_the_inner_rules_own_on_what_it_was_passed(rule, change, backend):
    inner = optdsl.loads("optimizer Mine:\n    " + INNER_RULES[rule].replace("\n", "\n    "))
    cls = wrapper(CHANGES[change][0], "state w = 2")[inner]
    wrapped, alone = cls(make_params([(3, 4)]), backend=backend), inner(make_params([(3, 4)]), foreach=True)
    [param], [own] = params_of(wrapped), params_of(alone)
    set_grads([own], 0)
    own.data = CHANGES[change][1](own).detach()
    alone.step()
    (oracle := Oracle(spec_of(cls), wrapped)).follow(1)
    torch.testing.assert_close((param, wrapped.state[param]["z"]), (own, alone.state[own]["z"]))
    resumed = resume(cls(make_params([(3, 4)]), backend=backend), wrapped)
    oracle.follow(2)
    assert_identical(snapshot(train(resumed, 2)), snapshot(wrapped))


def test_a_number_that_is_passed_fills_the_inner_state():
    optimizer = train(wrapper("param = 2")[anchored("sum(param)")](make_params([(3, 4)]), foreach=True), 1)
    assert [state["z"] for state in optimizer.state.values()] == [24]


def test_a_method_reads_the_first_value_from_what_it_was_passed():
    inner = anchored(declarations="method shift:\n    param += z")
    cls = wrapper("pass", "method shift:\n    param *= 2")[inner]
    optimizer = cls([torch.ones(2)], foreach=True)
    (oracle := Oracle(spec_of(cls), optimizer)).call("shift")
    oracle.check()
    assert params_of(optimizer)[0].tolist() == [4, 4] and not any("z" in each for each in optimizer.state.values())

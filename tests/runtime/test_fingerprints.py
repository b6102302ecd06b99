"""Both readers of fingerprints tell apart all that a kernel relies on."""

from itertools import combinations

import pytest
import torch

from optdsl.optim import SGD, Adam
from optdsl.runtime.plan import fingerprint
from tests.support.oracle import assert_identical, make_params, params_of, set_grads, snapshot, train


@pytest.fixture(params=["c", "python"])
def reader(request, monkeypatch):
    chosen = fingerprint.reader() if request.param == "c" else fingerprint.in_python
    assert (chosen is fingerprint.in_python) == (request.param == "python")
    monkeypatch.setattr(fingerprint, "reader", lambda is_addressed: chosen)
    return chosen


def unlike_tensors():
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.complex64)
    return [
        *(torch.zeros(shape) for shape in ((), (1,), (0,), (4,), (2, 2), (4, 1), (1,) * 9, (*(1,) * 8, 2))),
        *(torch.zeros(2, 2, dtype=dtype) for dtype in dtypes),
        torch.zeros(2, 2).t(),
        torch.zeros(2).expand(2, 2),
        torch.zeros(8)[::2],
        torch.nn.Parameter(torch.zeros(2, 2)),
    ]


def test_fingerprints_differ_exactly_where_tensors_do(reader):
    facts = [reader([tensor])[1, 0] for tensor in unlike_tensors()]
    assert facts == [reader([tensor])[1, 0] for tensor in unlike_tensors()]
    assert not any(first == second for first, second in combinations(facts, 2))


def test_addresses(reader):
    tensors = [*unlike_tensors(), torch.zeros(9)[3:], torch.nn.Parameter(torch.zeros(2))]
    assert reader(tensors)[0].tolist() == [tensor.data_ptr() for tensor in tensors]


@pytest.mark.parametrize("other", [None, 3.0, torch.eye(2).to_sparse()], ids=["None", "number", "sparse"])
def test_what_has_no_strides_has_no_address_or_fingerprint(reader, other):
    assert reader([torch.zeros(2), other])[:, 1].tolist() == [0, 0]


def transposed(tensor):
    return tensor.t().contiguous().t()


CHANGES = {
    "gradient transposed": lambda param, state: setattr(param.grad, "data", transposed(param.grad)),
    "gradient negated lazily": lambda param, state: setattr(param, "grad", (-1j * param.grad).conj().imag),
    "parameter transposed": lambda param, state: setattr(param, "data", transposed(param.data)),
    "state moved": lambda param, state: setattr(state["exp_avg"], "data", state["exp_avg"].clone()),
    "state transposed": lambda param, state: setattr(state["exp_avg"], "data", transposed(state["exp_avg"])),
    "state cast": lambda param, state: setattr(state["exp_avg"], "data", state["exp_avg"].double()),
    "step made a number": lambda param, state: state.update(step=1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_seen(reader, change):
    def run(change):
        optimizer = train(Adam(make_params([(3, 3), (4, 4)], torch.float32), backend="c"), 1)
        set_grads(params := params_of(optimizer), 1)
        change(params[1], optimizer.state[params[1]])
        optimizer.step()
        return snapshot(optimizer)

    torch.testing.assert_close(run(CHANGES[change]), run(lambda param, state: None))


def test_state_that_shrinks_in_place_is_refused(reader):
    optimizer = train(Adam(make_params([(3, 3), (4, 4)]), backend="c"), 1)
    optimizer.state[params_of(optimizer)[1]]["exp_avg"].resize_(2, 4)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="'exp_avg' of parameter 1 has shape"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("freed", ["gradient", "exp_avg"])
def test_a_view_of_a_freed_buffer_is_refused(reader, freed):
    param, buffers = torch.ones(4), {"gradient": torch.ones(8), "exp_avg": torch.ones(8)}
    param.grad = buffers["gradient"][4:]
    optimizer = Adam([param], backend="c")
    optimizer.preinitialize()
    optimizer.state[param]["exp_avg"] = buffers["exp_avg"][4:]
    optimizer.step()
    buffers[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"the {freed} of a parameter of shape .* has no memory"):
        optimizer.step()
    assert optimizer.state[param]["step"] == 1


def test_state_that_is_conjugated_lazily_is_seen(reader):
    def run(conjugate):
        optimizer = train(Adam(make_params([(3,)], torch.complex128), backend="c"), 1)
        (state,) = optimizer.state.values()
        state["exp_avg"] = conjugate(state["exp_avg"])
        return snapshot(train(optimizer, 1, start=1))

    assert_identical(run(torch.conj), run(torch.conj_physical))


@pytest.mark.parametrize("differentiable", [False, True])
def test_a_step_inside_torch_func_follows_torch(differentiable):
    def after_a_step(start, cls):
        param = start * 1 if differentiable else start.detach().clone()
        param.grad = start * 2 if differentiable else start.detach() * 2
        cls([param], lr=0.1, weight_decay=0.5, differentiable=differentiable).step()
        return (param * start).sum()

    start = torch.tensor([1.0, -2.0], dtype=torch.float64)
    ours, theirs = (torch.func.grad(after_a_step)(start, cls) for cls in (SGD, torch.optim.SGD))
    torch.testing.assert_close(ours, theirs)

"""Both ways of surveying tensors tell apart all that a kernel relies on."""

from itertools import combinations

import pytest
import torch

from optdsl.optim import Adam
from optdsl.runtime import survey
from optdsl.runtime.launch import work
from tests.support.oracle import assert_identical, make_params, params_of, set_grads, snapshot, train


@pytest.fixture(params=["c", "python"])
def surveyor(request, monkeypatch):
    chosen = survey.surveyor() if request.param == "c" else survey.in_python
    assert (chosen is survey.in_python) == (request.param == "python")
    monkeypatch.setattr(work, "surveyor", lambda: chosen)
    return chosen


def unlike_tensors():
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.complex64)
    return [
        *(torch.zeros(shape) for shape in ((), (1,), (0,), (4,), (2, 2), (4, 1), (1,) * 9, (*(1,) * 8, 2))),
        *(torch.zeros(2, 2, dtype=dtype) for dtype in dtypes),
        torch.zeros(2, 2).t(),
        torch.zeros(2).expand(2, 2),
        torch.zeros(8)[::2],
    ]


def test_facts_differ_exactly_where_tensors_do(surveyor):
    facts = [surveyor([tensor]).facts for tensor in unlike_tensors()]
    assert facts == [surveyor([tensor]).facts for tensor in unlike_tensors()]
    assert not any(first == second for first, second in combinations(facts, 2))


def test_addresses(surveyor):
    tensors = [*unlike_tensors(), torch.zeros(9)[3:], torch.nn.Parameter(torch.zeros(2))]
    assert surveyor(tensors).addresses.tolist() == [tensor.data_ptr() for tensor in tensors]


@pytest.mark.parametrize("other", [None, 3.0, torch.eye(2).to_sparse()], ids=["None", "number", "sparse"])
def test_what_has_no_strides_is_refused(surveyor, other):
    with pytest.raises((RuntimeError, TypeError)):
        surveyor([torch.zeros(2), other])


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
def test_a_change_between_steps_is_seen(surveyor, change):
    def run(change):
        optimizer = train(Adam(make_params([(3, 3), (4, 4)], torch.float32), backend="c"), 1)
        set_grads(params := params_of(optimizer), 1)
        change(params[1], optimizer.state[params[1]])
        optimizer.step()
        return snapshot(optimizer)

    torch.testing.assert_close(run(CHANGES[change]), run(lambda param, state: None))


def test_state_that_shrinks_in_place_is_refused(surveyor):
    optimizer = train(Adam(make_params([(3, 3), (4, 4)]), backend="c"), 1)
    optimizer.state[params_of(optimizer)[1]]["exp_avg"].resize_(2, 4)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="'exp_avg' of parameter 1 has shape"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)

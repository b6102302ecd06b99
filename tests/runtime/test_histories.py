"""Orders of events that could lose or invent state."""

import copy
import weakref
from collections import UserList

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import optdsl
from optdsl.optim import SGD, Adagrad, Adam, Muon
from tests.support.device import QUICK_BACKENDS


def ones(*shape):
    param = torch.nn.Parameter(torch.ones(shape))
    param.grad = torch.ones(shape)
    return param


def test_momentum_that_torch_built_on_an_unused_checkpoint_is_kept():
    param = ones(2)
    ours, theirs = SGD([param], momentum=0.5), torch.optim.SGD([param])
    ours.preinitialize()
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    ours.step()
    assert ours.state[param]["momentum_buffer"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_state_installed_after_preinitialize_is_used(backend):
    param = ones(2)
    optimizer = SGD([param], momentum=0.5, backend=backend)
    optimizer.preinitialize()
    optimizer.state[param]["momentum_buffer"].fill_(5)
    optimizer.step()
    assert optimizer.state[param]["momentum_buffer"].tolist() == [3.5, 3.5]


def test_unused_state_moves_to_a_new_parameter_and_frees_the_old():
    optimizer = SGD([ones(2)], momentum=0.5, dampening=0.5)
    optimizer.preinitialize()
    old, new = weakref.ref(optimizer.param_groups[0]["params"][0]), ones(2)
    optimizer.state[new] = optimizer.state.pop(old())
    optimizer.param_groups[0]["params"] = [new]
    optimizer.step()
    assert optimizer.state[new]["momentum_buffer"].tolist() == [1, 1]
    assert old() is None


@pytest.mark.parametrize(("dampening", "is_saved"), [(0, True), (0.5, False)])
def test_unused_state_is_saved_unless_it_would_mislead_a_peer(dampening, is_saved):
    optimizer = SGD([ones(2, 2)], momentum=0.5, dampening=dampening)
    optimizer.preinitialize()
    assert (optimizer.state_dict()["state"][0]["momentum_buffer"] is not None) == is_saved


@pytest.mark.parametrize("asker", ["torch", "a trainer"])
def test_state_that_was_asked_for_can_be_loaded_into(asker):
    model = torch.nn.Linear(2, 2, bias=False)
    optimizer = SGD(model.parameters(), lr=0, momentum=0.5, dampening=0.5)
    if asker == "torch":
        get_optimizer_state_dict(model, optimizer)
    else:
        model.weight.grad = torch.zeros(2, 2)
        optimizer.step()
    assert optimizer.state_dict()["state"][0]["momentum_buffer"].shape == (2, 2)


def test_asking_for_state_spoils_nothing_when_the_rate_has_another_name():
    cls = optdsl.loads("optimizer A:\n    option η: float = 0.5\n    update:\n        param -= η * (grad + param)\n")
    model = torch.nn.ParameterList([torch.ones(2)])
    optimizer = cls(model.parameters())
    assert get_optimizer_state_dict(model, optimizer)["state"]["0"]["step"] == 0
    model[0].grad = torch.zeros(2)
    optimizer.step()
    assert model[0].tolist() == [0.5, 0.5]


def test_a_sparse_gradient_leaves_sizes_their_meaning():
    cls = optdsl.loads("optimizer A:\n    accept sparse\n    update:\n        param -= grad / param.numel\n")
    param = ones(4, 2)
    param.grad = (param.grad * torch.tensor([[0], [1], [0], [0]])).to_sparse(1)
    cls([param]).step()
    assert param[:, 0].tolist() == [1, 0.875, 1, 1]


def test_an_integer_tensor_does_not_truncate_a_loaded_rate():
    optimizer = Adam([ones(2)], lr=torch.tensor(0))
    optimizer.load_state_dict(Adam([ones(2)], lr=0.25).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("kind", [np.array, torch.tensor, UserList])
def test_a_tuple_option_may_be_any_sequence(kind):
    param = ones(2)
    optimizer = Adam([param], betas=kind([0.5, 0.75]))
    optimizer.step()
    assert optimizer.state[param]["exp_avg_sq"].tolist() == [0.25, 0.25]


def test_lazy_and_frozen_integer_parameters():
    model, frozen = torch.nn.LazyLinear(2), torch.nn.Parameter(torch.ones(2, dtype=torch.int8), requires_grad=False)
    optimizer = Adagrad([*model.parameters(), frozen])
    model(torch.ones(3)).sum().backward()
    optimizer.load_state_dict(torch.optim.Adagrad([*model.parameters(), frozen]).state_dict())
    optimizer.step()
    assert [each.names for each in optimizer.plan()] == [(0, 1)]
    assert optimizer.state[model.bias]["step"] == 1


@pytest.mark.parametrize("fault", ["conjugated", "freed"])
def test_a_parameter_that_cannot_be_written_is_refused_first(fault):
    first, base = ones(2), torch.ones(8, dtype=torch.complex64)
    second = base[4:].conj() if fault == "conjugated" else base[4:]
    second.grad = torch.ones_like(second)
    if fault == "freed":
        base.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"parameter 1 .*{fault}"):
        SGD([first, second]).step()
    assert first.tolist() == [1, 1]


def test_a_group_key_that_looks_like_an_option_is_pointed_out():
    with pytest.warns(UserWarning, match="did you mean 'adamw_betas'"):
        Muon([{"params": [ones(2, 2)], "betas": (0.9, 0.95)}])

"""What `optdsl.runtime.state.peers` says of torch's checkpoints is true of the installed torch."""

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

from optdsl.runtime.state import peers

SWITCHES = {"momentum": 0.5, "amsgrad": True, "centered": True}


def test_every_class_is_listed():
    classes = {name for name in torch.optim.__all__ if isinstance(getattr(torch.optim, name), type)}
    assert classes - {"Optimizer", "LBFGS"} == peers.STATES.keys()


@pytest.mark.parametrize("name", peers.STATES)
def test_the_keys_of_a_class(name):
    cls, param = getattr(torch.optim, name), torch.ones(2, 2)
    param.grad, defaults = param.to_sparse() if name == "SparseAdam" else param.clone(), cls([param]).defaults
    assert peers.defaults_of(name) == defaults or (name, peers.defaults_of(name).keys()) == ("AdamW", defaults.keys())
    optimizer = cls([("w", param)], **{key: value for key, value in SWITCHES.items() if key in defaults})
    optimizer.step()
    assert optimizer.state[param].keys() == set(peers.STATES[name])
    assert name in peers.classes_that_saved(optimizer.state_dict()["param_groups"][0])


def test_the_keys_of_schedulers():
    optimizer = torch.optim.SGD([torch.ones(1)], momentum=0.5)
    before = set(optimizer.param_groups[0])
    lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=10)
    lr_scheduler.CyclicLR(optimizer, 0.1, 1.0)
    swa_utils.SWALR(optimizer, 0.1)
    assert optimizer.param_groups[0].keys() - before == set(peers.SCHEDULER_KEYS)

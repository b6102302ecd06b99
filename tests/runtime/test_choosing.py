"""Which back end serves a parameter."""

import sys

import pytest
import torch

import optdsl
from optdsl.optim import SGD, Adafactor, Adam
from optdsl.runtime.backends.c.backend import CBackend
from optdsl.runtime.backends.torch.foreach import ForeachBackend
from optdsl.runtime.backends.torch.single import SingleBackend
from optdsl.runtime.backends.triton.backend import TritonBackend
from optdsl.runtime.plan import routing
from tests.support.oracle import backends_of, make_params, set_grads, snapshot, train


@pytest.fixture
def ran(monkeypatch):
    """For each back end, the parameters that it really updated."""
    served = {}
    for backend in (SingleBackend, ForeachBackend, CBackend):

        def bind(self, batch, original=backend.bind):
            for partials in original(self, batch):
                served.setdefault(self.name, set()).update(map(id, batch.tensors["param"]))
                yield partials

        def commands(self, batch, original=backend.commands):
            ids = list(map(id, batch.tensors["param"]))
            return [*original(self, batch), lambda: served.setdefault(self.name, set()).update(ids)]

        monkeypatch.setattr(backend, "bind", bind)
        monkeypatch.setattr(backend, "commands", commands)
    return served


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        ({}, "c"),
        ({"foreach": True}, "foreach"),
        ({"fused": True}, "c"),
        ({"foreach": False}, "single"),
        ({"fused": False}, "single"),
        ({"foreach": False, "fused": True}, "c"),
        ({"foreach": True, "fused": False}, "foreach"),
        ({"foreach": True, "backend": "foreach"}, "foreach"),
        ({"fused": True, "backend": "c"}, "c"),
        ({"backend": "c", "capturable": True}, "c"),
    ],
)
def test_flags_spell_a_back_end(ran, flags, backend):
    assert backends_of(train(Adam(make_params([(3,)]), **flags), 1)) == set(ran) == {backend}


@pytest.mark.parametrize(
    "flags",
    [
        {"foreach": True, "fused": True},
        {"foreach": True, "backend": "c"},
        {"foreach": False, "backend": "foreach"},
        {"fused": True, "backend": "single"},
        {"fused": True, "differentiable": True},
    ],
)
def test_flags_that_disagree_are_refused(flags):
    for kind in (ValueError, RuntimeError):
        with pytest.raises(kind):
            Adam(make_params([(3,)]), **flags)


@pytest.mark.parametrize("given", [{"backend": "cuda"}, {"rounding": "up"}, {"state_dtype": torch.int32}])
def test_a_bad_setting_is_named(given):
    with pytest.raises(ValueError, match=f"{next(iter(given))} must be one of"):
        Adam(make_params([(3,)]), **given)


def test_each_group_has_its_own_choice(ran):
    first, second, third = make_params([(3,)] * 3)
    groups = [{"params": [first]}, {"params": [second], "backend": "single"}, {"params": [third], "fused": True}]
    train(Adam(groups, foreach=True), 1)
    assert ran == {"foreach": {id(first)}, "single": {id(second)}, "c": {id(third)}}


def test_the_default_for_each_kind_of_tensor(ran):
    class Unknown(torch.Tensor):
        pass

    @optdsl.register_tensor_type
    class Known(torch.Tensor):
        pass

    fast = [*make_params([(2, 3)]), torch.ones(2, 3, dtype=torch.bfloat16), torch.ones(2, 3).as_subclass(Known)]
    unknown = torch.ones(2, 3).as_subclass(Unknown)
    optimizer = train(Adafactor([*fast, unknown]), 1)
    assert ran == {"c": set(map(id, fast)), "single": {id(unknown)}}
    assert "Unknown is a tensor subclass that has not been registered" in str(optimizer.plan())

    optdsl.register_tensor_type(Unknown)
    train(optimizer, 1)
    assert id(unknown) in ran["c"]


def test_the_plan_names_parameters_and_changes_nothing():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3))
    model[0].weight.data = torch.ones(2, 2, 3, 4)[..., :3]
    optimizer = Adafactor(model.named_parameters())
    assert str(optimizer.plan()).splitlines() == [
        "group 0: single for 1 parameter (0.weight), because the parameter has gaps in memory",
        "group 0: c for 1 parameter (0.bias), because it is the fastest on a CPU",
    ]
    assert not optimizer.state


def test_other_devices_take_foreach():
    param = torch.ones(3, device="meta")
    assert backends_of(Adam([param])) == {"foreach"}
    with pytest.raises(RuntimeError, match="parameter 0 is on meta, and backend='c' takes CPU tensors"):
        Adam([param], backend="c").plan()


@pytest.mark.parametrize(
    ("capability", "hip", "interpret", "backend"),
    [
        ((8, 0), None, "0", "triton"),
        ((7, 5), None, "0", "foreach"),
        ((9, 4), "7.0", "0", "foreach"),
        ((9, 0), None, "1", "foreach"),
    ],
)
def test_the_default_for_each_kind_of_gpu(monkeypatch, capability, hip, interpret, backend):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    # A real import now would leave the kernels outside the interpreter for every later test.
    monkeypatch.setattr(TritonBackend, "check_tools", lambda: None)
    assert routing.fastest(torch.device("cuda")).backend.name == backend


def test_a_triton_that_cannot_be_imported(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    routing.warn_once.cache_clear()
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setitem(sys.modules, "optdsl.runtime.backends.triton.launcher", None)
    with pytest.warns(UserWarning, match="Triton can't be imported") as caught:
        assert {routing.fastest(torch.device("cuda")).backend.name for _ in range(2)} == {"foreach"}
    assert len(caught) == 1


@pytest.mark.parametrize("backend", ["foreach", "c"])
def test_a_lazily_negated_parameter(backend):
    param = torch.full((3,), -1j).conj().imag
    param.grad = torch.ones(3)
    SGD([param], lr=0.25, backend=backend).step()
    assert param.tolist() == [0.75] * 3


def test_parameters_that_share_memory_are_stepped_in_turn(ran):
    def run(cls, **flags):
        base = torch.arange(6.0)
        with pytest.warns(UserWarning, match="duplicate"):
            optimizer = cls([base, base[2:], base], lr=0.1, weight_decay=0.5, **flags)
        set_grads(optimizer.param_groups[0]["params"], 0)
        optimizer.step()
        return base

    torch.testing.assert_close(run(SGD), run(torch.optim.SGD, foreach=False))
    assert set(ran) == {"single"}


def test_a_parameter_that_is_listed_twice_follows_torch():
    def run(cls):
        param = torch.zeros(1)
        param.grad = torch.ones(1)
        with pytest.warns(UserWarning, match="duplicate"):
            optimizer = cls([param, param], lr=1, momentum=0.9, foreach=False)
        return [(optimizer.step(), param.item()) for _ in range(3)]

    assert run(SGD) == run(torch.optim.SGD)


def test_an_overlap_counts_only_while_both_have_a_gradient(ran):
    base = torch.zeros(6)
    optimizer = SGD([base, part := base[:2]])
    for both in (True, False, True):
        base.grad, part.grad = torch.ones(6), torch.ones(2) if both else None
        ran.clear()
        optimizer.step()
        assert set(ran) == {"single" if both else "c"}


@pytest.mark.parametrize("backend", ["single", "foreach", "c"])
def test_a_freed_gradient_is_refused(backend):
    optimizer = train(Adam(make_params([(3,), (4,)]), backend=backend), 1)
    before = snapshot(optimizer)
    optimizer.param_groups[0]["params"][1].grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        optimizer.step()
    torch.testing.assert_close(snapshot(optimizer), before)

"""Every generated class behaves as a torch.optim.Optimizer should."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.catalogue import ONE_OF_EACH, SPECS
from tests.support.device import BACKENDS, DEVICE, QUICK_BACKENDS
from tests.support.oracle import Oracle, assert_identical, make_params, params_of, set_grads, snapshot, train

pytestmark = [pytest.mark.parametrize("spec", SPECS, ids=repr), pytest.mark.quick(spec=ONE_OF_EACH)]
quick_backends = pytest.mark.parametrize("backend", QUICK_BACKENDS)


def build(spec, dtype=torch.float64, **options):
    """With the options of test_meaning, so that the kernels are already built."""
    usual = {**spec.busy_options, "maximize": True} if dtype == torch.float64 else spec.with_lr
    return spec.cls(make_params(spec.shapes([(3, 4), (5,), (4, 2)]), dtype), **usual | options)


def test_closures_and_hooks(spec):
    optimizer, calls = build(spec), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        loss = sum(param.square().sum() for param in params_of(optimizer))
        loss.backward()
        calls.append(loss)
        return loss

    with torch.no_grad():
        loss = optimizer.step(closure)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert calls == ["before", loss, "after"]
    assert all(optimizer.state[param]["step"] == 1 for param in params_of(optimizer))


@quick_backends
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["copy", "pickle"]
)
def test_a_copy_goes_on_alone(spec, backend, clone):
    optimizer = train(build(spec, backend=backend), 2)
    twin, before = clone(optimizer), snapshot(optimizer)
    train(twin, 2, start=2)
    assert_identical(snapshot(optimizer), before)
    assert_identical(snapshot(twin), snapshot(train(optimizer, 2, start=2)))


@quick_backends
def test_preinitialize_changes_no_result(spec, backend):
    early, plain = build(spec, backend=backend), build(spec, backend=backend)
    early.preinitialize()
    addresses = [{key: value.data_ptr() for key, value in early.state[each].items()} for each in params_of(early)]
    for optimizer in (early, plain):
        # First values are taken at the first update, not when the state is allocated.
        optimizer.param_groups[0]["lr"] = 0.02
    assert_identical(snapshot(train(early, 3)), snapshot(train(plain, 3)))
    assert addresses == [
        {key: value.data_ptr() for key, value in early.state[each].items()} for each in params_of(early)
    ]


@quick_backends
def test_a_request_for_state_changes_no_result(spec, backend):
    asked, plain = build(spec, backend=backend), build(spec, backend=backend)
    group = asked.param_groups[0]
    rate, group["lr"] = group["lr"], 0.0
    for param in group["params"]:
        param.grad = torch.zeros_like(param)
    asked.step()
    group["lr"] = rate
    allocated = [set(asked.state[param]) for param in group["params"]]
    assert_identical(snapshot(train(asked, 3)), snapshot(train(plain, 3)))
    assert allocated == [set(asked.state[param]) for param in group["params"]]


@quick_backends
def test_tensors_are_looked_up_at_every_step(spec, backend):
    moved, plain = train(build(spec, backend=backend), 1), train(build(spec, backend=backend), 3)
    group, left_behind = moved.param_groups[0], []
    for param in group["params"]:
        left_behind += [(each, each.clone()) for each in (param.data, *moved.state[param].values())]
        param.data = param.data.clone()
        moved.state[param] = {key: value.clone() for key, value in moved.state[param].items()}
    train(moved, 1, start=1)
    group["params"], old = [torch.nn.Parameter(param.detach().clone()) for param in group["params"]], group["params"]
    for param, new in zip(old, group["params"], strict=True):
        moved.state[new] = moved.state.pop(param)
    assert_identical(snapshot(train(moved, 1, start=2)), snapshot(plain))
    assert all(torch.equal(*pair) for pair in left_behind)


@quick_backends
def test_a_step_touches_nothing_else(spec, backend):
    optimizer = build(spec, torch.bfloat16, backend=backend)
    params = params_of(optimizer)
    generator, loss = torch.get_rng_state(), params[0].square().sum()
    for step in range(2):
        set_grads(params, step)
        grads = [param.grad.clone() for param in params]
        optimizer.step()
        assert_identical([param.grad for param in params], grads)
    assert torch.equal(generator, torch.get_rng_state())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@quick_backends
def test_the_gradient_is_never_scratch(spec, backend):
    optimizer = build(spec, backend=backend, maximize=False, weight_decay=0.0) if _decays(spec) else build(spec)
    for step in range(2):
        set_grads(params_of(optimizer), step)
        grads = [param.grad.clone() for param in params_of(optimizer)]
        optimizer.step()
        assert_identical([param.grad for param in params_of(optimizer)], grads)
        state = [value for each in optimizer.state.values() for value in each.values()]
        assert {each.data_ptr() for each in state}.isdisjoint(param.grad.data_ptr() for param in params_of(optimizer))


def _decays(spec):
    return any(option.name == "weight_decay" for option in spec.program.options)


@quick_backends
def test_the_users_modes_have_no_effect(spec, backend):
    optimizer, plain = (build(spec, torch.float32, backend=backend) for _ in range(2))
    for step in range(2):
        set_grads(params_of(optimizer), step)
        torch.set_default_dtype(torch.bfloat16)
        try:
            with torch.device("meta"), torch.autocast(DEVICE), torch.inference_mode(step == 0):
                optimizer.step()
        finally:
            torch.set_default_dtype(torch.float32)
    assert_identical(snapshot(optimizer), snapshot(train(plain, 2)))


@quick_backends
@pytest.mark.parametrize("fault", ["option", "gradient", "state"])
def test_a_refused_step_writes_nothing(spec, backend, fault):
    optimizer = build(spec, backend=backend)
    last = make_params([(3, 4)])[0]
    optimizer.add_param_group({"params": [last]})
    train(optimizer, 1 if fault == "state" else 0)
    set_grads(params_of(optimizer), 1)
    if fault == "option":
        optimizer.param_groups[1]["lr"] = "fast"
    elif fault == "gradient":
        last.grad.data = last.new_zeros(2)
    else:
        optimizer.state[last][max(optimizer.state[last], key=lambda key: optimizer.state[last][key].numel())].resize_(2)
    before = snapshot(optimizer)
    with pytest.raises((TypeError, RuntimeError), match="lr must be" if fault == "option" else "parameter [1-3]"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_tensors_only_count_steps(spec, backend):
    params = make_params(spec.shapes([(0,), (3, 2), (0, 4), (4, 0), (2, 0, 3)]))
    Oracle(spec, spec.cls(params, backend=backend)).follow(1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_step_count_is_exact(spec, backend):
    optimizer = spec.cls(make_params([(2, 2)]), backend=backend)
    optimizer.preinitialize()
    step = optimizer.state[params_of(optimizer)[0]]["step"].fill_(2**24)
    train(optimizer, 1)
    assert (step.item(), step.dtype, step.shape) == (2**24 + 1, torch.float64, ())


@quick_backends
def test_float_options_may_be_tensors(spec, backend):
    optimizer = build(spec, backend=backend)
    group = optimizer.param_groups[0]
    for option in (each for each in spec.program.options if not isinstance(group[each.name], str)):
        if option.fields[0].kind == "table":
            group[option.name] = torch.tensor(group[option.name], dtype=torch.float64)
            continue
        values = group[option.name] if option.is_tuple else [group[option.name]]
        tensors = [
            torch.tensor([value], dtype=torch.float64) if field.kind == "float" and value is not None else value
            for field, value in zip(option.fields, values, strict=True)
        ]
        group[option.name] = tuple(tensors) if option.is_tuple else tensors[0]
    assert_identical(snapshot(train(optimizer, 2)), snapshot(train(build(spec, backend=backend), 2)))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "aten":
            self.names.add(function.__name__)
        return function(*args, **(kwargs or {}))


@quick_backends
def test_the_chosen_back_end_is_the_one_that_runs(spec, backend):
    optimizer = train(build(spec, backend=backend), 1)
    with Operators() as operators:
        optimizer.step()
    assert any("foreach" in name for name in operators.names) == (backend == "foreach")
    if backend == "c" and spec.is_elementwise:
        assert operators.names <= (
            {"_local_scalar_dense.default", "scalar_tensor.default"} if spec.program.shared else set()
        )

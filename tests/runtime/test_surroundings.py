"""Steps among other processes, on fake tensors, on other devices, and on flat partitions."""

import pytest
import torch
import torch.multiprocessing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optdsl import optim
from tests.support.catalogue import ONE_OF_EACH, SPECS
from tests.support.device import QUICK_BACKENDS
from tests.support.oracle import assert_identical, backends_of, make_params, params_of, resume, train

SHAPES = [(4, 6), (3, 4)]


def with_grads(params):
    for param in params:
        param.grad = torch.ones_like(param)
    return params


@pytest.mark.parametrize("how", ["new optimizer", "cleared"])
def test_rounding_does_not_repeat_when_the_count_starts_again(how):
    [param], [replica] = (with_grads([torch.ones(4096, dtype=torch.bfloat16)]) for _ in range(2))
    for each in (param, replica):
        optimizer, noise = optim.SGD([each], lr=1e-4), torch.Generator().manual_seed(0)
        for _ in range(100):
            optimizer.state.clear()
            optimizer = optimizer if how == "cleared" else optim.SGD([each], lr=1e-4)
            for _ in range(10):
                each.grad = (1 + 0.2 * torch.randn(4096, generator=noise)).bfloat16()
                optimizer.step()
    assert param.float().mean().item() == pytest.approx(0.9, abs=0.002)
    assert param.float().std().item() == pytest.approx(0.02, abs=0.002)
    assert_identical(param, replica)
    resumed = resume(optim.SGD(with_grads([torch.ones_like(param)])), optimizer)
    assert_identical(params_of(train(resumed, 3)), params_of(train(optimizer, 3)))


@pytest.mark.parametrize("backend", [*QUICK_BACKENDS, "triton"])
def test_float16_state_does_not_lose_squares(backend):
    param = torch.ones(1)
    optimizer = optim.AdamW([param], state_dtype=torch.float16, backend=backend)
    for grad in (1e-3, 0.0):
        param.grad = torch.full((1,), grad)
        optimizer.step()
    assert param.item() == pytest.approx(0.99831, abs=2e-5)


def hogwild_worker(optimizer):
    with_grads(params_of(optimizer))
    optimizer.step()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("shared_by", ["the user", "the optimizer"])
def test_workers_share_one_count(shared_by):
    param = torch.ones(1).share_memory_()
    optimizer = optim.Adam([param], lr=0.1)
    if shared_by == "the user":
        state = {"step": torch.zeros(()), "exp_avg": torch.zeros(1), "exp_avg_sq": torch.zeros(1)}
        optimizer.state[param] = {key: value.share_memory_() for key, value in state.items()}
    else:
        optimizer.share_memory()
    for _ in range(2):
        worker = torch.multiprocessing.get_context("fork").Process(target=hogwild_worker, args=(optimizer,))
        worker.start()
        worker.join(120)
    assert (param.item(), optimizer.state[param]["step"]) == (pytest.approx(0.8), 2)


@pytest.mark.quick(spec=ONE_OF_EACH)
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_fake_tensors(spec):
    with FakeTensorMode():
        optimizer = spec.cls(with_grads([torch.ones(shape, dtype=torch.bfloat16) for shape in SHAPES]))
        optimizer.step()
        optimizer.step()
    assert len(optimizer.state) == 2


class WithoutFloat64(TorchDispatchMode):
    """Makes of the meta device one that has no kernels of ours, and no float64, as MPS is."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        made = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.is_meta]
        assert all(each.dtype != torch.float64 for each in made), function
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spec", [each for each in SPECS if each.is_elementwise or each.stem == "muon"], ids=repr)
def test_fused_on_a_device_without_kernels_or_float64(spec, dtype):
    optimizer = spec.cls(with_grads(make_params(SHAPES, dtype, "meta")), **spec.busy_options, fused=True)
    with WithoutFloat64():
        optimizer.step()
        optimizer.step()
    assert backends_of(optimizer) == {"foreach"}


def flatten(optimizer):
    """What DeepSpeed's ZeRO does to a group."""
    [group] = optimizer.param_groups
    group["params"] = with_grads([torch.cat([each.detach().flatten() for each in group["params"]])])


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_a_flat_partition_is_for_elementwise_rules_only(spec, stepped):
    optimizer = train(spec.cls(make_params(SHAPES), foreach=True), int(stepped))
    flatten(optimizer)
    if spec.is_elementwise:
        optimizer.step()
        assert optimizer.state[params_of(optimizer)[0]]["step"] == 1
        return
    before = params_of(optimizer)[0].clone()
    with pytest.raises(RuntimeError, match=r"depends on each parameter's shape or totals.*FSDP2"):
        optimizer.step()
    assert_identical(params_of(optimizer)[0], before)


@pytest.mark.parametrize("cls", [optim.Muon, optim.Adafactor, optim.LAMB])
def test_master_copies_of_the_same_shape_are_stepped(cls):
    optimizer = cls(make_params(SHAPES, torch.bfloat16))
    optimizer.param_groups[0]["params"] = make_params(SHAPES)
    assert_identical(params_of(train(optimizer, 2)), params_of(train(cls(make_params(SHAPES)), 2)))

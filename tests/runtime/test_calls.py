"""A whole call is one plan: all of it is checked before any of it is written."""

import copy
import gc
import random

import pytest
import torch

import optdsl
from optdsl.optim import SGD, Adam, AdamW, AdamWScheduleFree, RMSprop
from optdsl.runtime.plan import apply, fingerprint
from optdsl.runtime.plan.checksums import Checksums
from optdsl.wrappers import EMA, SAM
from tests.runtime.test_plans import arrangement_of, lines_run_by, with_groups
from tests.support.interrupts import interrupted
from tests.support.oracle import assert_identical, make_params, params_of, set_grads, snapshot, train

SHAPES = [(3, 4), (5,), (2, 3, 3)]


@pytest.mark.parametrize("count", [400, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["EMA", "EMA with frozen parameters", "Schedule-Free", "SAM", "clipping"])
def test_methods_and_measures_run_no_python_for_each_tensor(name, count):
    def lines(count):
        cls = {"Schedule-Free": AdamWScheduleFree, "SAM": SAM[SGD], "clipping": AdamW}.get(name, EMA[Adam])
        optimizer = with_groups(cls, count, groups=2, max_grad_norm=1.0 if name == "clipping" else None)
        for param in params_of(optimizer)[::2] if "frozen" in name else ():
            param.grad = None
        calls = {"SAM": ["first_step", "step"], "clipping": ["step"]}.get(name, ["train", "step", "eval", "train"])

        def cycle():
            for call in calls:
                getattr(optimizer, call)()

        cycle(), cycle()
        # Addresses that the allocator happens to repeat spare a few lines.
        return lines_run_by(cycle)

    assert lines(count) < lines(8) + 100


def test_a_refusal_in_the_idle_block_comes_before_the_update_writes():
    optimizer = train(EMA[SGD](make_params(SHAPES), lr=0.1), 2)
    idle = params_of(optimizer)[1]
    idle.grad, optimizer.state[idle]["ema"] = None, torch.zeros(7, dtype=idle.dtype)
    before = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match="'ema' of parameter 1 has shape"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before[0])
    assert optimizer.state_dict()["param_groups"] == before[1]


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}])
def test_a_step_of_several_kernels_is_whole_without_deferring_signals(options):
    def made():
        return train(AdamW(make_params(SHAPES) + make_params([(2,)], torch.float32), backend="c", **options), 2)

    def steps_of(optimizer):
        return optimizer.state[params_of(optimizer)[0]]["step"]

    ours, whole, outcomes = made(), made(), set()
    moments, _ = interrupted(ours.step)
    whole.step()
    for moment in range(1, moments, 3):
        interrupted(ours.step, moment)
        outcomes.add(has_stepped := bool(steps_of(ours) > steps_of(whole)))
        if has_stepped:
            whole.step()
        assert_identical(snapshot(ours), snapshot(whole))
    assert outcomes == {False, True}


@pytest.mark.parametrize("seed", range(20))
def test_checksums_are_the_same_in_c_and_in_torch(seed, monkeypatch):
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64, torch.complex128]
    layouts = [lambda x: x, lambda x: x.transpose(0, -1), lambda x: x[::2], lambda x: x[1:], lambda x: x[0, 0]]
    shapes = [[chance.randint(2, 9) for _ in range(chance.randint(2, 4))] for _ in range(6)]
    tensors = [chance.choice(layouts)(torch.randn(x, dtype=chance.choice(dtypes), generator=generator)) for x in shapes]

    def words(tensor):
        return tensor.contiguous().flatten().view(torch.int16 if tensor.element_size() == 2 else torch.int32).tolist()

    expected = [sum(words(tensor)) for tensor in tensors]
    assert Checksums()(tensors)() == expected
    monkeypatch.setattr(fingerprint, "_compiled", lambda built: None)
    monkeypatch.setattr("optdsl.runtime.plan.checksums._CHUNK", 7)
    assert Checksums()(tensors)() == expected


def test_a_tensor_without_memory_has_no_checksum():
    view = (buffer := torch.ones(8))[4:]
    buffer.untyped_storage().resize_(0)
    assert Checksums()([view])() == [fingerprint.UNKNOWN]
    assert Checksums()([torch.empty(3, device="meta"), torch.zeros(3)])() == [fingerprint.UNKNOWN, 0]


CHANGES = {
    "nothing": (True, SHAPES, {}),
    "the rate": (True, SHAPES, {"lr": 0.5}),
    "a flag": (False, SHAPES, {"amsgrad": True}),
    "a setting": (False, SHAPES, {"rounding_seed": 1}),
    "a shape": (False, [(4, 3), *SHAPES[1:]], {}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_new_optimizer_takes_over_only_buckets_that_are_like_its_own(change):
    def run():
        optimizer = train(Adam(make_params(shapes, torch.float32), **options), 3)
        return snapshot(optimizer), arrangement_of(optimizer).tasks[0]

    is_taken, shapes, options = CHANGES[change]
    gc.collect()
    apply.SPARES.clear()
    expected, _ = run()
    earlier = train(Adam(left := make_params(SHAPES, torch.float32)), 1)
    job, weights = arrangement_of(earlier).tasks[0], [param.clone() for param in left]
    del earlier
    found, own_job = run()
    assert (own_job is job) == is_taken
    assert_identical(found, expected)
    assert_identical(left, weights)


def test_a_kind_that_is_known_does_not_hide_a_storage_that_has_shrunk():
    train(SGD(make_params([(8,)], torch.float32)), 1)
    optimizer = SGD(params := make_params([(8,)], torch.float32))
    set_grads(params, 0)
    params[0].grad.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="has no memory"):
        optimizer.step()


@pytest.mark.parametrize("name", ["EMA", "SAM"])
def test_an_interrupt_does_not_part_a_write_from_what_follows_it(name):
    """After eval() that is the note of the weights, and after the restore() that opens SAM's step it is the update."""
    cls = EMA[Adam] if name == "EMA" else SAM[SGD]
    optimizer = cls([param := torch.ones(3)], lr=0.1, backend="c")
    param.grad = torch.ones(3)
    before, call, after = ("step", "eval", "train") if name == "EMA" else ("first_step", "step", "restore")

    def attempt(moment):
        getattr(optimizer, before)()
        saved, held = copy.deepcopy(optimizer.state_dict()), param.clone()
        count = float(optimizer.state[param]["step"])
        moments, _ = interrupted(getattr(optimizer, call), moment)
        if name == "EMA":
            optimizer.load_state_dict(saved) if moment else None
            assert torch.equal(param, held) or not moment
        else:
            assert torch.equal(param, held) == (optimizer.state[param]["step"] == count)
        getattr(optimizer, after)()
        return moments

    for moment in range(1, min(attempt(None) for _ in range(3)), 3):
        attempt(None), attempt(None), attempt(moment)


def test_a_tensor_that_stands_for_a_tuple_is_followed():
    def gradient(as_given):
        param, betas = torch.ones(2, requires_grad=True).double(), torch.tensor([0.9, 0.99]).double().requires_grad_()
        optimizer = Adam([param], lr=0.1, betas=as_given(betas), differentiable=True)
        for grad in ([1.0, 2.0], [-3.0, 0.5]):
            param.grad = torch.tensor(grad).double()
            optimizer.step()
        return torch.autograd.grad(param.sum(), betas)[0]

    assert gradient(tuple).all()
    assert_identical(gradient(lambda betas: betas), gradient(tuple))

    ours, plain = (train(Adam(make_params(SHAPES), betas=x), 1) for x in (torch.tensor([0.5, 0.75]), (0.5, 0.75)))
    ours.param_groups[0]["betas"].data, plain.param_groups[0]["betas"] = torch.tensor([0.25, 0.5]), (0.25, 0.5)
    assert_identical(*(snapshot(train(each, 1, start=1)) for each in (ours, plain)))


SWITCHING = """
optimizer Switching:
    option lr: float = 0.1
    mode is_fine = False

    update:
        param -= (lr if is_fine else 1) * grad

    method choose:
        if lr < 0.05:
            is_fine = True
"""


def test_a_mode_follows_a_tensor_option_that_is_written_in_place():
    optimizer = optdsl.loads(SWITCHING)([torch.ones(2)], lr=(rate := torch.tensor(0.1)), backend="single")
    found = []
    for value in (0.1, 0.1, 0.01):
        rate.fill_(value)
        optimizer.choose()
        found.append(optimizer.param_groups[0]["is_fine"])
    assert found == [False, False, True]


def test_an_empty_parameter_leaves_the_others_their_checksums():
    buffer = torch.ones(6)
    optimizer = train(EMA[SGD]([buffer[:3], buffer[3:], torch.empty(0)], backend="foreach"), 2)
    optimizer.eval()
    buffer.data[4] = 7
    with pytest.warns(UserWarning, match="1 parameter was written after eval"):
        optimizer.train()


def test_an_option_that_makes_a_state_precise_takes_it_out_of_8_bits():
    optimizer = train(RMSprop(make_params([(64, 64)], torch.float32), state_dtype=torch.int8, backend="foreach"), 1)
    [state] = optimizer.state.values()
    assert state["square_avg"].nbytes < 2 * 64 * 64
    optimizer.param_groups[0]["centered"] = True
    train(optimizer, 1, start=1)
    assert state["square_avg"].nbytes == 4 * 64 * 64

"""On shards, every spec and back end gives what it gives on whole tensors."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from optdsl.optim import Adafactor, AdamW
from optdsl.runtime.backends.c.backend import Library
from tests.distributed.support import BACKENDS, Placed, Twins, first_on_rank_zero, held, is_in, on, spec_named
from tests.distributed.world import on_ranks
from tests.support.catalogue import SPECS, spec_from_text
from tests.support.device import TORCH_BACKENDS
from tests.support.oracle import backends_of

LAYOUTS = [
    # Even, uneven, and with the last shard empty, along each axis.
    on("line", (8, 6), Shard(0)),
    on("line", (7, 5), Shard(0)),
    on("line", (5, 7), Shard(0)),
    on("line", (6, 5), Shard(1)),
    on("line", (5,), Shard(0)),
    on("line", (5, 2, 3), Shard(0)),
    on("line", (2, 3, 5), Shard(1)),
    on("line", (2, 3, 2, 3), Shard(-1)),
    on("line", (3, 6, 1, 1), Shard(1)),
    on("line", (4, 3), Replicate()),
    on("line", (), Replicate()),
    on("line", (0, 3), Shard(0)),
    # HSDP; FSDP2 over tensor parallelism by rows and by columns; and one axis that is split twice.
    on("grid", (5, 4), Replicate(), Shard(0)),
    on("grid", (5, 3), Shard(0), Shard(1)),
    on("grid", (8, 3), _StridedShard(0, split_factor=2), Shard(0)),
    on("grid", (5, 3), Shard(0), Shard(0)),
    on("grid", (1, 1), Shard(1), Shard(0)),
    on("grid", (3, 2, 3), Shard(2), Shard(0)),
    Placed((4, 5)),
    Placed((3,)),
]


def layouts_for(spec, layouts=LAYOUTS):
    return [each for each in layouts if spec.shapes([each.shape])]


def follow(twins, steps):
    twins.set_grads(0)
    first_on_rank_zero(twins.whole.step)
    twins.sharded.step()
    twins.train(steps - 1, start=1)


@pytest.mark.quick(stem=["every_reduction"])
@pytest.mark.quick(stem=["adamw", "adafactor", "muon"], backend=["foreach", "c"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stem", ["every_reduction", *(spec.stem for spec in SPECS)])
@on_ranks
def test_shards_follow_the_whole(stem, backend):
    spec = spec_named(stem)
    layouts = layouts_for(spec, LAYOUTS[2:5] if spec.is_elementwise else LAYOUTS)
    # With that option, the whole tensors would count as each rank's own.
    options = {key: value for key, value in spec.busy_options.items() if key != "fsdp_in_use"}
    twins = Twins(spec.cls, layouts, **options, maximize=True, backend=backend)
    follow(twins, 2)
    assert backends_of(twins.sharded) == {backend}
    twins.check()


ANCHORED = """
optimizer Anchored:
    state start = param
    state pull = param
    update:
        param -= 0.1 * (grad / (1 + norm(param - start)) + pull)
"""


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks
def test_a_state_that_is_written_once_keeps_its_first_value(backend):
    twins = Twins(spec_from_text(ANCHORED).cls, LAYOUTS[:4], backend=backend)
    twins.whole.param_groups[0]["backend"] = "single"
    twins.train(3).check()


@pytest.mark.gpu
@pytest.mark.parametrize("stem", ["every_reduction", "adafactor", "adamw", "lamb"])
@on_ranks
def test_shards_on_a_gpu(stem):
    spec = spec_named(stem)
    twins = Twins(spec.cls, layouts_for(spec, [*LAYOUTS, on("line", (1030, 520), Shard(0))]), **spec.busy_options)
    follow(twins, 3)
    assert backends_of(twins.sharded) == {"triton"}
    twins.check()


@pytest.mark.quick(stem=["every_reduction"])
@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stem", ["every_reduction", "hf_adafactor"])
@on_ranks
def test_with_guarded_state_left_out(stem, backend):
    spec = spec_named(stem)
    twins = Twins(spec.cls, layouts_for(spec, LAYOUTS[2:5]), backend=backend)
    follow(twins, 2)
    twins.check()


@on_ranks
def test_shards_in_the_specializations_of_the_c_kernels():
    """Wide rows, and many matrices of one size. The last two shapes leave a shard empty, in another specialization."""
    shapes = {(5, 1100): 1, (7, 300): 0, (3, 7300, 3, 3): 0, (3, 66000, 1, 1): 0}
    layouts = [on("line", shape, Shard(axis)) for shape, axis in shapes.items()]
    twins = Twins(spec_named("every_reduction").cls, layouts, backend="c")
    follow(twins, 2)
    twins.check()


@pytest.mark.quick(stem=["adafactor"])
@pytest.mark.parametrize("stem", ["adafactor", "every_reduction", "nadam"])
@on_ranks
def test_triton_on_shards(stem):
    """Its interpreter is slow, so it takes few tensors, and the whole ones take torch operations."""
    spec = spec_named(stem)
    layouts = layouts_for(spec, [*LAYOUTS[2:6], on("grid", (5, 3), Shard(0), Shard(1))])
    twins = Twins(spec.cls, layouts, **spec.busy_options, backend="triton")
    twins.whole.param_groups[0]["backend"] = "single"
    twins.train(2).check()
    assert backends_of(twins.sharded) == {"triton"}


@pytest.mark.parametrize("backend", [*BACKENDS, "triton"])
@on_ranks
def test_a_shard_is_not_taken_for_the_whole(backend):
    if not is_in("pair"):
        return
    layout = on("pair", (4,), Shard(0))
    param = torch.nn.Parameter(layout.place(torch.tensor([1.0, 1.0, 3.0, 3.0])))
    param.grad = layout.place(torch.ones(4))
    Adafactor([param], backend=backend).step()
    assert param.full_tensor().tolist() == pytest.approx([0.9776, 0.9776, 2.9776, 2.9776], abs=5e-5)


@pytest.mark.parametrize("backend", ["foreach", "c"])
@on_ranks
def test_shards_of_many_tiles_on_a_changing_number_of_threads(backend):
    if not is_in("pair"):
        return
    layouts = [on("pair", (600, 300), Shard(0)), on("pair", (20, 8300), Shard(1)), on("pair", (140001,), Shard(0))]
    twins = Twins(Adafactor, layouts, torch.float32, backend=backend).train(1)
    torch.set_num_threads(2)
    try:
        twins.train(1, start=1).check(1e-5)
    finally:
        torch.set_num_threads(1)


@on_ranks
def test_ranks_may_take_different_back_ends():
    backend = ("triton", "foreach", "auto", "c")[dist.get_rank()]
    twins = Twins(Adafactor, LAYOUTS[:6], groups=2, maximize=True, backend=backend)
    for group in twins.whole.param_groups:
        group["backend"] = "single"
    for step in range(2):
        twins.set_grads(step)
        if backend == "auto":
            # The kernels leave a lazily negated gradient to torch operations.
            grad = twins.params[0].grad
            twins.params[0].grad = DTensor.from_local(torch._neg_view(-held(grad)), grad.device_mesh, grad.placements)
            assert backends_of(twins.sharded) == {"c", "single"}
        twins.step()
    twins.check()


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks
def test_nan_in_one_shard_reaches_the_maxima_and_minima_of_all(backend):
    for row in (0, 7):
        twins = Twins(spec_named("every_reduction").cls, [on("line", (8, 3), Shard(0))], backend=backend)
        twins.set_grads(
            0, lambda grad, row=row: grad.index_put((torch.tensor(row), torch.tensor(1)), grad.new_tensor(torch.nan))
        )
        twins.step()
        assert held(twins.sharded.state[twins.params[0]]["lows"]).isnan().tolist() == [[False, True, False]]
        twins.check()


@pytest.mark.parametrize("backend", [*BACKENDS, "triton"])
@on_ranks
def test_random_bits_follow_the_index_in_the_whole_tensor(backend):
    """Gradients that are powers of two make every back end's arithmetic exact, so only the rounding can differ."""
    sgd = spec_named("sgd").cls
    layouts = [*LAYOUTS[2:8], *LAYOUTS[13:18], on("line", (9, 700), Shard(0)), on("line", (70, 90), Shard(1))]
    twins = Twins(sgd, layouts, torch.bfloat16, lr=2**-9, momentum=0.5, backend=backend)
    twins.whole.param_groups[0]["backend"] = "single"
    for step in range(2):
        twins.set_grads(step, torch.sign)
        twins.step()
    twins.check(0)


@pytest.mark.quick(backend=TORCH_BACKENDS)
@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks
def test_random_bits_in_a_rule_with_reductions(backend):
    layouts = [on("line", (41, 50), Shard(0)), on("line", (50, 41), Shard(1)), on("grid", (41, 50), Shard(0), Shard(1))]
    twins = Twins(Adafactor, layouts, torch.bfloat16, backend=backend)
    follow(twins, 1)
    for param, twin in zip(twins.params, twins.whole_params, strict=True):
        # Other bits would change about a third of the values. Sums in another order change hardly any.
        assert (param.full_tensor() != twin).float().mean() < 0.005


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks
def test_complex_parameters(backend):
    Twins(AdamW, LAYOUTS[1:5], torch.complex128, backend=backend).train(2).check()


@on_ranks
def test_capturable_with_a_tensor_rate():
    Twins(Adafactor, LAYOUTS[1:5], lr=torch.tensor(0.01), foreach=True, capturable=True).train(2).check()


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks
def test_gradients_that_come_and_go(backend):
    twins = Twins(Adafactor, LAYOUTS[:5], maximize=True, backend=backend)
    for step, missing in enumerate([1, 0, 4]):
        twins.set_grads(step)
        twins.params[missing].grad = twins.whole_params[missing].grad = None
        twins.step()
    twins.check()


@pytest.mark.parametrize("cls", [Adafactor, AdamW])
@on_ranks
def test_a_scaled_step_and_a_skipped_one(cls):
    twins = Twins(cls, LAYOUTS[1:5], fused=True)
    for step, found_inf in enumerate([0.0, 1.0, 0.0]):
        for optimizer in (twins.sharded, twins.whole):
            optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor(found_inf)
        twins.train(1, start=step)
    assert twins.sharded.state[twins.params[0]]["step"] == 2
    twins.check()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cls", [Adafactor, AdamW])
@on_ranks
def test_autograd_sees_that_a_parameter_changed(cls, backend):
    twins = Twins(cls, LAYOUTS[:1], backend=backend)
    losses = [twins.params[0].square().sum(), twins.params[0].to_local().square().sum()]
    twins.train(1)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified"):
            loss.backward()


@pytest.mark.parametrize(("axis", "passes"), [(0, 4), (2, 9)])
@on_ranks
def test_small_matrices_take_their_own_kernel_unless_they_are_split(axis, passes):
    twins = Twins(Adafactor, [on("line", (300, 40, 4, 3), Shard(axis))], maximize=True, backend="c")
    with mock.patch.object(Library, "run", autospec=True, side_effect=Library.run) as run:
        twins.train(1)
    assert run.call_args.args[0]._code.optdsl_passes() == passes
    twins.check()

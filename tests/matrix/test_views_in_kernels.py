"""Work on the rows and columns of a view runs in the kernels wherever strides can follow the view."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optdsl.common.views import Reshape, Transpose, see
from optdsl.runtime.model.rule import Part
from optdsl.runtime.model.view import View
from optdsl.runtime.plan.stacks import Stack
from tests.support.device import BACKENDS, NATIVE
from tests.support.neurons import viewing_spec
from tests.support.oracle import Oracle, backends_of, make_params, resume, set_grads, snapshot, train

FORMS = [Transpose(), Reshape((0, None), "rows"), Reshape((None, -1, -2), "turned"), Reshape((None, -1), "merged")]
SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=2, max_size=4).map(tuple)
VIEWS = st.lists(st.sampled_from(FORMS), max_size=4)


def seen_by(views, shape):
    return see(views, shape, lambda axis, seen: seen.shape[axis])


@pytest.fixture
def stages(monkeypatch):
    """The matrix stages that have run."""
    found, compute = [], Stack.compute
    monkeypatch.setattr(Stack, "compute", lambda stack, *more: found.append(stack) or compute(stack, *more))
    return found


def offsets(axes, count):
    rest, found = torch.arange(count), torch.zeros(count, dtype=torch.int64)
    for size, stride in axes or [(count, 1)]:
        rest, found = rest // size, found + rest % size * stride
    return found


@given(SHAPES, VIEWS, st.randoms(), st.booleans())
def test_a_walk_visits_the_elements_as_the_views_order_them(shape, views, random, keeps_columns):
    def memory():
        order = random.sample(range(len(shape)), len(shape))
        return torch.arange(count).view([shape[at] for at in order]).permute([order.index(at) for at in sorted(order)])

    count, seen, part = (
        math.prod(shape),
        seen_by(views, shape),
        Part("", (), frame="views", keeps_columns=keeps_columns),
    )
    arrays = memory(), memory(), torch.arange(count).view(shape)
    walk = View.of_whole(shape).laid_out(*arrays[:2]).for_part(part, seen).walk(part, reads_index=True, block=1)
    if walk is None:
        assert any(seen.transposes)
        return
    found = torch.stack([offsets(axes, count).view(walk.sizes) for axes in (walk.param, walk.grad, walk.row_major)])
    found = found.mT if walk.transposed else found
    expected = torch.stack(list(map(seen.of, arrays))).reshape(found.shape)
    if not keeps_columns:  # The columns may come in another order, which is the same in every row.
        found, expected = (each[..., each[2, 0, 0].argsort()] for each in (found, expected))
    assert torch.equal(found, expected)


@given(SHAPES, VIEWS, st.data())
def test_a_box_that_is_a_box_in_the_views_is_seen_as_part_of_the_whole(shape, views, data):
    seen, axis = seen_by(views, shape), data.draw(st.integers(0, len(shape) - 1))
    whole = torch.arange(math.prod(shape)).view(shape)
    box = whole.narrow(axis, 0, data.draw(st.integers(1, shape[axis])))
    if held := seen.of_box(tuple(box.shape), [axis]):
        along, viewed = seen.axes_along(axis)[-1], seen.of(whole)
        kept = (
            torch.isin(viewed.contiguous(), box.flatten().contiguous())
            .movedim(along, 0)
            .reshape(viewed.shape[along], -1)
            .all(1)
            .nonzero()[:, 0]
        )
        assert torch.equal(held.of(box), viewed.index_select(along, kept))


@pytest.mark.quick(backend=["single", "foreach"])
@pytest.mark.quick(backend=[NATIVE], options=[{"transposed": True, "parts": 2}])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{}, {"transposed": True}, {"parts": 2}, {"transposed": True, "parts": 2}], ids=str)
def test_a_view_that_copies_nothing_needs_no_matrix_stage(options, backend, stages):
    params = make_params([(40, 8, 3, 3), (40, 8, 3, 3), (4, 6, 1, 1)])
    for param in params[1:]:
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    optimizer = (spec := viewing_spec(has_state=True)).cls(params, **options, backend=backend)
    Oracle(spec, optimizer).follow(2)
    assert backends_of(optimizer) == {backend}
    assert not stages


@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("transposed", [False, True])
def test_8_bit_state_takes_the_stage_only_if_the_views_cut_its_blocks(transposed, backend, stages):
    formats = {"state_dtype": torch.int8, "exact_weights": True}
    params = make_params([(30, 16, 3, 3)], torch.bfloat16)
    optimizer = (spec := viewing_spec(has_state=True)).cls(params, transposed=transposed, backend=backend, **formats)
    Oracle(spec, optimizer).follow(2)
    assert (backends_of(optimizer), bool(stages)) == ({backend}, transposed)


def test_a_view_that_needs_a_copy_takes_the_stage(stages):
    optimizer = (spec := viewing_spec(has_state=True)).cls(make_params([(4, 6)]), scrambled=True, foreach=True)
    Oracle(spec, optimizer).follow(2)
    assert stages


def test_a_layout_that_needs_a_copy_takes_torchs_operations():
    [param] = make_params([(4, 3, 2, 3)])
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    optimizer = (spec := viewing_spec(has_state=True)).cls([param], regrouped=True, backend=NATIVE)
    Oracle(spec, optimizer).follow(2)
    assert "would need a copy" in str(optimizer.plan())


def test_both_forms_keep_the_same_state(monkeypatch, stages):
    def made():
        return viewing_spec(has_state=True).cls(make_params([(4, 2, 3, 3)]), parts=2, transposed=True, foreach=True)

    viewed = train(made(), 2)
    monkeypatch.setattr("optdsl.runtime.plan.viewed.suits", lambda *_: False)
    staged = resume(made(), viewed)
    for optimizer in (viewed, staged):
        set_grads(optimizer.param_groups[0]["params"], 2)
        optimizer.step()
    assert len(stages) == 1
    torch.testing.assert_close(snapshot(staged), snapshot(viewed), rtol=1e-12, atol=1e-12)

"""Views, and conditions on sizes."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optdsl.common.views import Reshape, Transpose, see
from optdsl.optim import Muon
from tests.support.catalogue import spec_from_text
from tests.support.device import BACKENDS, QUICK_BACKENDS
from tests.support.oracle import Oracle, assert_identical, make_params, resume, set_grads, snapshot, train

FACTORED = """
optimizer Factored:
    option parts: int = 1
    option transposed: bool = False
    option least: int = 12

    if param.ndim > 2:
        view (param.shape[0], -1)
    if transposed:
        view param.T
    if parts > 1 and param.ndim == 2:
        view (parts, -1, param.shape[1])

    state average = zeros(param)
    if param.ndim >= 2 and param.numel >= least:
        state rows = squeeze(zeros(mean(param, axis=-1)))
        state columns = full(mean(param, axis=-2), 0.5)

    update:
        average = lerp(average, grad + 0.1 * randn(param), 0.5)
        direction = average / param.shape[-1] if param.ndim > 0 else average
        if param.ndim >= 2 and param.numel >= least:
            rows = lerp(rows, mean(grad ** 2, axis=-1), 1 / step)
            columns = lerp(columns, amax(abs(grad), axis=-2), 0.5)
            if rows > mean(rows):
                direction *= 2
            direction *= rsqrt(rows) / columns / norm(grad, axis=(-2, -1)) * param.own_shape[1]
        param -= 0.1 * direction / max(1, rms(direction))
"""
SHAPES = [(4, 6), (4, 6), (2, 4), (4, 2, 3), (2, 2, 1, 3), (0, 4)]


@pytest.fixture(scope="module")
def factored():
    return spec_from_text(FACTORED)


@pytest.mark.parametrize(
    "options",
    [
        *({"parts": 2, "transposed": True, "backend": backend} for backend in BACKENDS),
        {"foreach": True, "capturable": True},
        {"differentiable": True, "parts": 2},
    ],
    ids=str,
)
def test_every_form_follows_the_interpreter(factored, options):
    shapes = SHAPES[2:4] if options.get("backend") == "triton" else SHAPES + [(), (5,)] * ("parts" not in options)
    Oracle(factored, factored.cls([param.detach() for param in make_params(shapes)], **options)).follow(2)


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_full_size_state_has_the_own_shape_and_the_rest_that_of_the_view(factored, backend):
    def made():
        large, small = make_params([(4, 2, 3, 3), (2, 4)])
        large.data = large.data.contiguous(memory_format=torch.channels_last)
        return factored.cls([large, small], parts=2, backend=backend)

    optimizer = train(made(), 2)
    large, small = ({key: tuple(value.shape) for key, value in each.items()} for each in optimizer.state.values())
    assert large == {"step": (), "average": (4, 2, 3, 3), "rows": (2, 2), "columns": (2, 1, 18)}
    assert small == {"step": (), "average": (2, 4)}
    resumed = resume(made(), optimizer)
    assert_identical(snapshot(train(resumed, 1, start=2)), snapshot(train(optimizer, 1, start=2)))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5, 3), {"parts": 2}, r"has shape \(5, 3\), which doesn't divide into \(2, -1, 3\)"),
        ((5,), {"transposed": True}, r"has shape \(5,\), and 'view param.T' needs two axes"),
    ],
)
def test_a_view_that_does_not_fit_is_refused_at_construction(factored, shape, options, message):
    with pytest.raises(ValueError, match=f"parameter 'odd' {message}"):
        factored.cls([("odd", torch.zeros(shape))], **options)


def test_a_view_follows_its_options_unless_the_state_no_longer_fits(factored):
    optimizer = train(factored.cls(make_params([(4, 6)])), 1)
    optimizer.param_groups[0]["parts"], before = 2, snapshot(optimizer)
    with pytest.raises(ValueError, match="change of parts from 1 to 2 would give the state of parameter 0 another"):
        train(optimizer, 1)
    assert_identical(snapshot(optimizer), before)
    changed, fresh = (Muon(make_params([(4, 6)]), parts=parts, momentum=0) for parts in (1, 2))
    resume(fresh, train(changed, 1)).param_groups[0]["parts"] = changed.param_groups[0]["parts"] = 2
    assert_identical(snapshot(train(changed, 1, start=1)), snapshot(train(fresh, 1, start=1)))


def test_a_comparison_of_sizes_guards_state_in_a_rule_without_views():
    text = """
optimizer Large:
    option least: int = 6
    if param.numel >= least:
        state total = zeros(param)
    update:
        count = param.numel
        if count >= least:
            total += grad ** 2
            grad /= sqrt(total)
        param -= grad
"""
    spec = spec_from_text(text)
    optimizer = spec.cls(make_params([(5,), (2, 3), (7,)]))
    Oracle(spec, optimizer).follow(2)
    assert ["total" in optimizer.state[param] for param in optimizer.param_groups[0]["params"]] == [False, True, True]


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.lists(st.sampled_from([0, 1, 2]), max_size=4))
def test_views_are_undone_and_keep_slices_whole_where_they_claim_to(shape, kinds):
    forms = [Transpose(), Reshape((0, None), "rows"), Reshape((None, -1, -2), "turned")]
    seen = see([forms[kind] for kind in kinds], tuple(shape), lambda axis, seen: seen.shape[axis])
    array = torch.arange(math.prod(shape)).view(shape)
    assert seen.of(array).shape == seen.shape
    assert torch.equal(seen.undo(seen.of(array)), array)
    if seen.keeps_first_axis:
        assert torch.equal(torch.cat([seen.of_slices(1).of(each[None]) for each in array]), seen.of(array))


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
@pytest.mark.parametrize(
    ("shape", "options", "cut"),
    [
        ((6, 2, 3, 3), {"flatten": True}, lambda x: [x.flatten(1)]),
        ((2, 2, 9, 4), {"batched": True}, lambda x: list(x.flatten(0, 1))),
        ((18, 4), {"parts": 3}, lambda x: x.chunk(3)),
        ((4, 9), {"transposed": True}, lambda x: [x.T]),
        ((4, 18), {"transposed": True, "parts": 3}, lambda x: x.T.chunk(3)),
        ((2, 4, 12), {"batched": True, "transposed": True, "parts": 2}, lambda x: [y for z in x for y in z.T.chunk(2)]),
    ],
    ids=lambda each: str(each) if isinstance(each, dict) else "",
)
def test_each_of_muons_views_is_torchs_muon_on_the_matrices(shape, options, cut, adjust, backend):
    [param] = make_params([shape])
    start, matrices = torch.stack(cut(param.detach())), [each.clone() for each in cut(param.detach())]
    ours = Muon([param], lr=0.1, adjust_lr_fn=adjust, **options, backend=backend)
    theirs = torch.optim.Muon(matrices, lr=0.1, adjust_lr_fn=adjust)
    for step in range(3):
        set_grads([param], step)
        for matrix, grad in zip(matrices, cut(param.grad), strict=True):
            matrix.grad = grad.clone()
        ours.step()
        theirs.step()
    expected = torch.stack(matrices)
    assert (torch.stack(cut(param.detach())) - expected).norm() <= 0.02 * (expected - start).norm()

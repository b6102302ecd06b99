"""How SOAP, Shampoo and GaLore read a parameter as matrices, and what happens if that changes in mid-run."""

import copy
import pickle

import pytest
import torch
from torch import nn

import optdsl
from optdsl import optim, wrappers
from tests.support.oracle import assert_identical, make_params, params_of, random, resume, snapshot, train

RULES = {
    optim.SOAP: {"precondition_frequency": 2, "normalize_gradient": True},
    optim.Shampoo: {"epsilon": 1e-6},
    optim.GaLore: {"rank": 3, "update_proj_gap": 2},
}
each_rule = pytest.mark.parametrize("cls", RULES)


def built(cls, params, **options):
    return cls(params, **RULES.get(cls, {}) | options, backend="single")


def state_size(optimizer):
    return sum(each.numel() for state in optimizer.state.values() for each in state.values())


@each_rule
@pytest.mark.parametrize(
    ("shape", "options", "split"),
    [
        ((3, 5, 5), {"batched": True}, list),
        ((3, 5, 5), {}, list),
        ((2, 2, 5, 5), {}, lambda x: list(x.flatten(0, 1))),
        ((30, 2, 2), {"batched": True}, list),
        ((8, 2, 2, 2), {}, lambda x: [x.flatten(1)]),
        ((4, 1, 4), {"flatten": True}, lambda x: [x.flatten(1)]),
        ((2, 5, 10), {"batched": True, "parts": 2, "transposed": True}, lambda x: list(x.mT.reshape(4, 5, 5))),
        ((3, 5, 5), {"algorithm": "adamw"}, lambda x: [x.flatten()]),
    ],
    ids=["batched", "a stack", "stacks", "many", "filters", "flatten", "fused experts", "adamw"],
)
def test_each_matrix_moves_as_a_parameter_of_its_own_would(cls, shape, options, split):
    [whole] = make_params([shape])
    pieces = [each.clone() for each in split(whole.detach())]
    optimizers = built(cls, [whole], **options), built(cls, pieces)
    for step in range(4):
        whole.grad = random(shape, step)
        for piece, grad in zip(pieces, split(whole.grad), strict=True):
            piece.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(split(whole.detach()), pieces, rtol=1e-6, atol=1e-6)


@each_rule
@pytest.mark.parametrize("shape", [(4, 32, 64), (64, 16, 32), (2, 2, 32, 64), (1, 10, 32), (16, 16, 3), (2, 64, 3, 3)])
def test_by_default_the_state_is_a_few_times_the_parameter(cls, shape):
    [param] = make_params([shape], torch.float32)
    assert state_size(train(built(cls, [param]), 1)) < 10 * param.numel()


@each_rule
def test_the_groups_of_muon_groups_are_understood(cls):
    model = nn.ModuleDict({"embed": nn.Embedding(40, 8), "conv": nn.Conv1d(8, 8, 5), "head": nn.Linear(8, 40)})
    model["attention"] = nn.MultiheadAttention(8, 2)
    state = train(built(cls, optdsl.muon_groups(model)), 2).state
    left = "projector" if cls is optim.GaLore else "left"
    assert left not in state[model["embed"].weight] and left not in state[model["head"].weight]
    assert state[model["attention"].in_proj_weight][left].shape[:2] == (3, 8)
    assert state[model["conv"].weight][left].ndim == 2


def test_scion_refuses_what_it_would_misread():
    with pytest.raises(ValueError, match="batched"):
        optim.Scion([{"params": make_params([(3, 5, 5)]), "batched": True}])


@each_rule
def test_a_checkpoint_from_before_these_options_stays_flattened(cls):
    """Its groups may hold some of their names, which had no effect."""
    source = train(built(cls, make_params([(3, 5, 5)]), flatten=True), 2)
    saved, target = copy.deepcopy(source.state_dict()), resume(built(cls, make_params([(3, 5, 5)])), source)
    [group] = saved["param_groups"]
    del group["flatten"], group["algorithm"]
    group.update(batched=True, parts=5)
    target.load_state_dict(saved)
    assert_identical(snapshot(train(target, 2, start=2)), snapshot(train(source, 2, start=2)))


@pytest.mark.parametrize(
    ("cls", "start", "change"),
    [
        (optim.GaLore, {}, {"rank": 2}),
        (optim.GaLore, {}, {"rank": None}),
        (optim.GaLore, {"rank": None}, {"rank": 2}),
        (optim.GaLore, {}, {"proj_type": "left"}),
        (optim.GaLore, {"proj_type": "left"}, {"proj_type": "full"}),
        (optim.SOAP, {}, {"max_precondition_dim": 4}),
        (optim.SOAP, {"max_precondition_dim": 4}, {"max_precondition_dim": 6}),
        (optim.SOAP, {}, {"precondition_1d": True}),
        (optim.SOAP, {}, {"transposed": True}),
        (optim.SOAP, {}, {"algorithm": "adamw"}),
        (optim.Shampoo, {}, {"max_preconditioner_dim": 3}),
        (optim.NorMuon, {}, {"transposed": True}),
    ],
    ids=str,
)
def test_a_change_of_shape_or_basis_is_refused_until_it_is_undone(cls, start, change):
    optimizer, unbroken = (train(built(cls, make_params([(6, 6), (6,)]), **start), 2) for _ in range(2))
    [group], [(name, value)] = optimizer.param_groups, change.items()
    old, group[name], before = group[name], value, snapshot(optimizer)
    for call in (optimizer.step, optimizer.step, optimizer.state_dict, lambda: pickle.dumps(optimizer)):
        with pytest.raises(ValueError, match=f"change of {name} from {old!r} to {value!r}"):
            call()
    assert_identical(snapshot(optimizer), before)
    group[name] = old
    assert_identical(snapshot(train(optimizer, 2, start=2)), snapshot(train(unbroken, 2, start=2)))


@pytest.mark.parametrize("way", ["load", "copy", "wrapper"])
def test_it_is_refused_after_loading_and_inside_a_wrapper(way):
    cls = wrappers.EMA[optim.GaLore] if way == "wrapper" else optim.GaLore
    optimizer = train(built(cls, make_params([(6, 6)]), rank=2, proj_type="left"), 1)
    if way != "wrapper":
        optimizer = resume(built(cls, make_params([(6, 6)])), optimizer) if way == "load" else copy.deepcopy(optimizer)
    optimizer.param_groups[0]["proj_type"] = "right"
    with pytest.raises(ValueError, match="change of proj_type from 'left' to 'right'"):
        train(optimizer, 1)


def test_a_change_is_taken_if_no_state_depends_on_it():
    optimizer = train(built(optim.GaLore, make_params([(4, 6)])), 1)
    optimizer.param_groups[0]["proj_type"] = "left"  # Which is the side that "std" took.
    assert_identical(
        snapshot(train(optimizer, 1, start=1)), snapshot(train(built(optim.GaLore, make_params([(4, 6)])), 2))
    )
    [param], optimizer.param_groups[0]["rank"] = params_of(optimizer), 2
    del optimizer.state[param]
    assert train(optimizer, 1).state[param]["projector"].shape == (4, 2)


def errors_on_rare_rows(cls, steps, **options):
    """A noisy quadratic, in which most rows get a gradient once in 50 steps."""
    generator = torch.Generator().manual_seed(0)
    target, param = torch.randn(64, 64, generator=generator), torch.zeros(64, 64)
    optimizer, chances = cls([param], lr=0.03, weight_decay=0, **options), torch.tensor([1.0] * 8 + [0.02] * 56)
    for _ in range(steps):
        rows = torch.rand(64, generator=generator) < chances
        param.grad = (param - target + 0.1 * torch.randn(64, 64, generator=generator)) * rows[:, None]
        optimizer.step()
    return (param - target).abs()


@pytest.mark.parametrize("steps", [110, pytest.param(2000, marks=pytest.mark.slow)])
def test_soap_with_narrow_state_keeps_up_on_rarely_updated_rows(steps):
    exact, *narrow = (
        errors_on_rare_rows(optim.SOAP, steps, precondition_frequency=50, state_dtype=dtype, backend="single")
        for dtype in (None, torch.int8, torch.bfloat16)
    )
    for errors in narrow:
        assert errors.max() < 1.5 * exact.max() and errors.norm() < 1.2 * exact.norm()


def test_shampoo_with_narrow_state_keeps_up_on_gradients_of_low_rank():
    def loss(**options):
        inputs, targets, param = random((4, 64), 0).float(), 3 * random((4, 64), 1).float(), torch.zeros(64, 64)
        optimizer = optim.Shampoo([param], lr=0.01, precondition_frequency=10, backend="single", **options)
        for step in range(50):
            param.grad = (inputs @ param.T - targets + 0.1 * random((4, 64), 2 + step).float()).T @ inputs
            optimizer.step()
        return (inputs @ param.T - targets).square().mean()

    assert max(loss(state_dtype=torch.int8), loss(state_dtype=torch.bfloat16)) < 2 * loss()

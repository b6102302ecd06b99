"""The branches that shapes, names and data choose, which the same arguments on the usual tensors don't reach."""

import contextlib
import copy
import io
import pickle

import adam_mini
import adamp
import prodigyplus
import pytest
import torch
from kron_torch.kron import precond_update_prob_schedule

from optdsl import optim, wrappers
from tests.peers import noise
from tests.peers.table import fit, resumed
from tests.support.device import QUICK_BACKENDS
from tests.support.oracle import assert_identical, make_params, params_of, random, snapshot, train
from tests.support.timm import from_timm

each_backend = pytest.mark.parametrize("backend", QUICK_BACKENDS)


def assert_each_step_agrees(ours, theirs, steps, tolerance, take=lambda each, step: fit(each, [step])):
    """The tolerance is a share of each tensor's move in that step."""
    for step in steps:
        starts = [[param.detach().clone() for param in params_of(each)] for each in (ours, theirs)]
        moves = (
            [param - start for param, start in zip(params_of(take(each, step)), own, strict=True)]
            for each, own in zip((ours, theirs), starts, strict=True)
        )
        for mine, peer in zip(*moves, strict=True):
            assert (mine - peer).norm() <= tolerance * peer.norm(), f"step {step}, shape {tuple(mine.shape)}"


@pytest.mark.quick(backend=["foreach"])
@each_backend
@pytest.mark.parametrize("first_axis", [1, 0], ids=["each neuron", "the layer"])
@pytest.mark.parametrize("nesterov", [False, True])
def test_adamp_projects_where_the_scale_is_free(backend, first_axis, nesterov):
    def take(optimizer, step):
        for param in params_of(optimizer):
            weights = param.detach().flatten(first_axis)
            grad = random(weights.shape, step + 10)
            along = (grad * weights).sum(-1, keepdim=True) / weights.square().sum(-1, keepdim=True)
            param.grad = (grad - along * weights).view(param.shape)
        optimizer.step()
        return optimizer

    def made(cls, **more):
        return cls(make_params([(6, 9), (4, 3, 2, 2)]), lr=0.05, weight_decay=0.2, nesterov=nesterov, **more)

    assert_each_step_agrees(made(optim.AdamP, backend=backend), made(adamp.AdamP), range(5), 1e-9, take)
    with pytest.raises(AssertionError):
        assert_each_step_agrees(made(optim.AdamP, delta=0, backend="single"), made(adamp.AdamP), range(1), 1e-3, take)


@pytest.mark.parametrize(
    "options",
    [
        {"rank": 1, "scale_type": "tensor", "scale": 128},
        {"rank": 8},
        *({"proj_type": each, "scale_type": "tensor"} for each in ("reverse_std", "left", "right")),
        # A second decomposition would show that the signs of singular vectors differ.
        {"proj": "svd", "update_proj_gap": 50},
        {"proj": "svd", "update_proj_gap": 50, "scale_type": "tensor"},
    ],
    ids=str,
)
def test_apollos_groups(options):
    usual = {"rank": 3, "update_proj_gap": 3, "scale": 1, "proj_type": "std", "proj": "random", "scale_type": "channel"}

    def made(cls, **more):
        return cls([{"params": make_params([(6, 9), (9, 6), (7, 7)]), **usual, **options}], lr=0.05, **more)

    tolerance = 1e-4 if "proj" in options else 1e-9  # The peer decomposes in float32.
    assert_each_step_agrees(made(optim.APOLLO, foreach=True), made(noise.APOLLOAdamW), range(8), tolerance)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_size_triangular": 6}, {"memory_save_mode": "one_diag"}, {"memory_save_mode": "smart_one_diag"}],
    ids=str,
)
def test_krons_factors_in_float32(options):
    def made(cls, **more):
        shapes = [(6, 9), (9, 6), (6, 6), (1, 6), (6, 1), (2, 4, 3), (6,)]
        return cls(make_params(shapes, torch.float32), lr=0.1, **options, **more)

    ours, theirs = made(optim.Kron, foreach=True), made(noise.Kron)
    assert_each_step_agrees(ours, theirs, range(10), 1e-4, lambda each, step: train(each, 1, step))


@pytest.mark.slow
def test_kron_fits_its_factors_as_often_as_the_peer():
    optimizer, schedule = optim.Kron(make_params([(2, 2)]), foreach=True), precond_update_prob_schedule()._schedule_fn
    [param], ours, theirs, waited, last = params_of(optimizer), [], [], 0, torch.eye(2).double()
    for step in range(5000):
        if not torch.equal(last, last := train(optimizer, 1, step).state[param]["left"].clone()):
            ours.append(step)
        if (waited := waited + 1) >= 1 / schedule(torch.tensor(float(step))):
            theirs.append(step)
            waited = 0
    assert [step for step in ours if step < 1194] == [step for step in theirs if step < 1194]
    assert len(ours) == pytest.approx(len(theirs), rel=0.02)
    assert ours[-1] - ours[-2] == theirs[-1] - theirs[-2]
    assert param.isfinite().all()


FACTORED = [(32, 32), (3, 40), (40, 3), (3, 3, 32), (2, 33, 4), (32, 5, 3, 3), (5, 32, 3), (33, 2, 1, 1), (31, 31)]


def prodigy_plus(cls, shapes=FACTORED, dtype=torch.float64, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        params = make_params(shapes, dtype)
        return cls([{"params": params[:1]}, {"params": params[1:]}], **{"d0": 0.05} | options)


@pytest.mark.quick(backend=["foreach"])
@each_backend
@pytest.mark.parametrize("split_groups", [True, False])
def test_prodigy_plus_factors_each_shape_as_the_peer_does(backend, split_groups):
    def made(cls, **more):
        return prodigy_plus(cls, split_groups=split_groups, **more)

    ours, theirs = made(optim.ProdigyPlusScheduleFree, backend=backend), made(prodigyplus.ProdigyPlusScheduleFree)
    assert_each_step_agrees(ours, theirs, range(15), 1e-4)
    for mine, peer in zip(ours.param_groups, theirs.param_groups, strict=True):
        assert peer["d"] > 0.05
        for key in ("d", "d_numerator", "d_denom", "effective_lr", "weight_sum", "k"):
            assert float(mine[key]) == pytest.approx(peer[key], rel=1e-4), key
    theirs.eval()
    ours = resumed(made(optim.ProdigyPlusScheduleFree, backend=backend), theirs)
    for method in ("train", "eval", "train"):
        for each in (ours, theirs):
            getattr(each, method)()
        torch.testing.assert_close(params_of(ours), params_of(theirs))
    assert_each_step_agrees(ours, theirs, range(15, 18), 1e-4)


def test_prodigy_plus_in_float32_differs_only_by_the_peers_16_bit_state():
    def made(cls, **more):
        optimizer = prodigy_plus(cls, [(40, 50), (50, 40)], torch.float32, d0=1e-3, **more)
        for param in params_of(optimizer):
            param.data.copy_(param.bfloat16())
        return optimizer

    def take(optimizer, _):
        for param in params_of(optimizer):
            param.grad = param.detach() - 1
        optimizer.step()
        return optimizer

    ours, theirs = made(optim.ProdigyPlusScheduleFree, foreach=True), made(prodigyplus.ProdigyPlusScheduleFree)
    assert_each_step_agrees(ours, theirs, range(30), 0.03, take)
    assert ours.param_groups[0]["d"] > 0.02


def test_prodigy_plus_keeps_every_square_of_a_tensor_whose_longest_axes_lie_apart():
    shapes = [(4,), (32, 1, 3, 3)]
    ours = prodigy_plus(optim.ProdigyPlusScheduleFree, shapes, foreach=True)
    assert_each_step_agrees(
        ours, prodigy_plus(prodigyplus.ProdigyPlusScheduleFree, shapes, factored=False), [0, 1], 1e-4
    )
    with pytest.raises(ValueError, match="exp_avg_sq_"):
        resumed(ours, fit(prodigy_plus(prodigyplus.ProdigyPlusScheduleFree, shapes), range(2)))


# A name for each of the peer's words, and some that hold none, or two.
NAMED = {
    **{f"layers.0.{word}.weight": (8, 8) for word in ("q_proj", "wq", "Query", "wk", "key", "v_proj", "wv", "value")},
    **{f"{word}.weight": (6, 8) for word in ("embed_tokens", "embd", "wte", "lm_head", "output", "final_layer")},
    **{f"{word}.weight": (8, 5) for word in ("o_proj", "wo", "attn.proj", "feed_forward.w1", "linear", "mlp.up")},
    "k_proj.weight": (4, 8),
    "k_proj.bias": (4,),
    "ln_f.weight": (8,),
    "Norm.weight": (8,),
    "c_attn.weight": (8, 24),
    "conv.weight": (4, 3, 2, 2),
    "temperature": (),
}
SIZES = {"lr": 0.05, "weight_decay": 0.1, "dim": 8, "n_heads": 4, "n_kv_heads": 2, "verbose": False}


def named_parameters():
    return zip(NAMED, make_params(list(NAMED.values())), strict=True)


@pytest.mark.quick(backend=["foreach"])
@each_backend
def test_adam_mini_picks_the_peers_blocks_by_name(backend):
    def made(cls, **more):
        return cls(named_parameters=named_parameters(), **SIZES, **more)

    ours, theirs = made(optim.AdamMini, backend=backend), made(adam_mini.Adam_mini)
    assert [group["name"] for group in ours.param_groups] == [group["name"] for group in theirs.param_groups]
    assert_each_step_agrees(ours, theirs, range(4), 1e-9)
    theirs.param_groups[0]["beta1"] = 0.5
    assert_each_step_agrees(resumed(made(optim.AdamMini, backend=backend), theirs), theirs, range(4, 6), 1e-9)


def test_adam_mini_keeps_its_blocks_in_a_wrapper_and_in_a_pickle():
    plain = train(optim.AdamMini(named_parameters(), **SIZES, foreach=True), 3)
    wrapped = train(wrappers.EMA[optim.AdamMini](named_parameters(), **SIZES, foreach=True), 2)
    torch.testing.assert_close(params_of(train(pickle.loads(pickle.dumps(wrapped)), 1, start=2)), params_of(plain))


def test_adam_mini_without_names_takes_a_matrix_by_neuron_and_a_vector_by_element():
    shapes = [(6, 8), (8,)]
    theirs = adam_mini.Adam_mini(zip(["mlp", "bias"], make_params(shapes), strict=True), verbose=False)
    assert_each_step_agrees(optim.AdamMini(make_params(shapes), foreach=True), theirs, range(3), 1e-9)


def test_adam_mini_names_a_parameter_that_is_not_made_of_heads():
    with pytest.raises(ValueError, match=r"'layers.0.q_proj.weight' has shape \(8, 8\).*dim \* dim / n_heads"):
        optim.AdamMini(named_parameters())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.RMSpropTF, torch.optim.RMSprop),
        (optim.RMSpropTF, optim.RMSprop),
        (optim.RMSprop, from_timm("optim.rmsprop_tf").RMSpropTF),
        (optim.AdamP, torch.optim.AdamW),
        (optim.Adam, adamp.AdamP),
        (optim.AdamMini, torch.optim.AdamW),
        (optim.APOLLO, adamp.AdamP),
        (optim.Kron, torch.optim.SGD),
    ],
)
def test_a_checkpoint_of_a_rule_that_looks_alike_is_refused(ours, theirs):
    optimizer = train(ours(make_params([(3, 4)]), foreach=True), 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="checkpoint"):
        optimizer.load_state_dict(copy.deepcopy(train(theirs(make_params([(3, 4)]), lr=0.1), 2).state_dict()))
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("lr_in_momentum", [True, False])
def test_rmsprop_tf_with_every_switch_on_under_a_schedule(lr_in_momentum):
    def made(cls, **more):
        switches = dict.fromkeys(["centered", "decoupled_decay", "corrected_weight_decay", "caution"], True)
        groups = [{"params": make_params([(6, 9)])}, {"params": make_params([(7,)]), "lr": 0.02}]
        return cls(groups, 0.05, weight_decay=0.3, momentum=0.8, lr_in_momentum=lr_in_momentum, **switches, **more)

    ours, theirs = made(optim.RMSpropTF, foreach=True), made(from_timm("optim.rmsprop_tf").RMSpropTF)
    assert_each_step_agrees(ours, theirs, range(8), 1e-9, lambda each, step: fit(each, [step], (0.5, 1.5, 0.8)))


def test_rmsprop_tf_remembers_a_rate_that_is_a_tensor():
    [group] = optim.RMSpropTF(make_params([(3,)]), lr=torch.tensor(0.5)).param_groups
    group["lr"].mul_(0.5)
    assert group["max_lr_snapshot"] == 0.5


def test_our_own_checkpoint_is_not_reshaped_as_adam_minis_is():
    saved = train(optim.AdamMini(make_params([(4, 6)]), block="tensor", foreach=True), 1).state_dict()
    with pytest.raises(ValueError, match="'m' of parameter 0 has shape"):
        optim.AdamMini(make_params([(6, 4)]), block="tensor").load_state_dict(saved)

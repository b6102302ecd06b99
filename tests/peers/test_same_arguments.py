"""Every class that names a peer gets the same arguments as the peer, and checkpoints pass as docs/peers.md says."""

import inspect
import re

import dadaptation
import pytest
import pytorch_optimizer
import torch

import optdsl
from optdsl import optim
from tests.peers.table import PAIRS, STATED, fit, resumed
from tests.support.catalogue import SPECS
from tests.support.oracle import assert_identical, make_params, snapshot, train

BY_NAME = {pair.name: pair for pair in PAIRS}
each_pair = pytest.mark.parametrize("pair", PAIRS, ids=repr)
SCHEDULE = (0.5, 1.5, 0.8)
NONE_MEANS_THEIRS = {"adamw_lr", "adamw_wd", "max_grad_norm"}
# Arguments that only choose code or messages.
NO_MEANING = {"foreach", "fused", "capturable", "differentiable", "use_triton", "fsdp_in_use", "print_change_log"}
# docs/peers.md lists the first. The second has no unique basis, so test_matrix_rules.py judges its loss.
NOT_COMPARED = {("Adan", "maximize"), ("SOAP", "precondition_1d")}

# Values for the arguments whose defaults don't suggest another.
VALUES = {
    "adjust_lr_fn": ["match_rms_adamw"],
    "beta1": [0.8],
    "beta3": [0.9],
    "clip_lambda": [None],
    "data_format": ["channels_last"],
    "d0": [0.05],
    "decay_rate": [-0.5],
    "dim": [6],
    "growth_rate": [1.2],
    "lr": [0.03],
    "mars_type": ["lion", "shampoo"],
    "max_precondition_dim": [5],
    "memory_save_mode": ["smart_one_diag", "one_diag", "all_diag"],
    "model_sharding": [True],
    "mu_dtype": [torch.bfloat16],
    "n_heads": [6],
    "n_kv_heads": [1],
    "norm_kwargs": [{"num_steps": 1}],
    "norm_type": [0, 1],
    "ns_coefficients": [(2.0, -1.5, 0.5)],
    "ns_coeffs": ["polar_express"],
    "precond_dtype": [torch.bfloat16],
    "preconditioner_update_probability": [0.4],
    "shampoo_beta": [0.8],
    "t_alpha_beta3": [5],
    "update_scale": ["match_rms"],
}
# pytorch_optimizer reads these from `**kwargs`.
UNDECLARED = [{name: True} for name in ("cautious", "stable_adamw", "use_gc", "adanorm")]


def busy(pair):
    """A rate other than the default, and weight decay."""
    options = {"lr": 0.03} | ({"weight_decay": 0.1} if "weight_decay" in pair.defaults else {})
    return options | ({"relative_step": False} if pair.name == "HFAdafactor" else {})


def other_values(name, default):
    if name in VALUES:
        return VALUES[name]
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, tuple):
        return [tuple(other_values("", each or 0.0)[0] for each in default)]
    if isinstance(default, int) and name not in ("weight_decay", "momentum", "dampening", "lr_decay"):
        return [3]
    return [0.85 * default if default > 1e-2 else 0.01]


def changes(pair):
    found = [
        {name: value}
        for name, default in pair.defaults.items()
        if name not in NO_MEANING and (pair.name, name) not in NOT_COMPARED
        for value in other_values(name, default)
    ]
    return found + UNDECLARED * pair.path.startswith("pytorch_optimizer")


def test_the_table_has_every_class_that_names_a_peer():
    named = {}
    for spec in SPECS:
        quoted = re.findall(r"`(?!optdsl|torch\.nn)(\w+\.[\w.]+)`", spec.program.doc)
        if peers := [f"torch.optim.{spec.cls.rule.peer}"] if spec.cls.rule.peer else quoted:
            named[spec.program.name] = peers[0]
        else:
            assert "match" not in spec.program.doc, f"{spec.program.name} must give its peer's full name"
    assert named == {pair.name: pair.path for pair in PAIRS}


@each_pair
def test_the_defaults_are_the_peers(pair):
    ours = inspect.signature(getattr(optim, pair.name)).parameters
    for name in ours.keys() & pair.defaults.keys() - NO_MEANING:
        if name not in STATED.get(pair.name, ()) and name not in NONE_MEANS_THEIRS:
            assert ours[name].default == pair.defaults[name], name


@each_pair
def test_the_same_arguments_give_the_same_updates(pair):
    for options, rates in (({}, ()), (busy(pair), SCHEDULE)):
        pair.assert_same_updates(pair.ours(**options), pair.theirs(**options), range(12), rates)


@each_pair
def test_a_checkpoint_of_the_peer(pair):
    theirs, ours = fit(pair.theirs(**busy(pair)), range(4), SCHEDULE), pair.to_resume()
    if pair.loads_theirs:
        pair.assert_same_updates(resumed(ours, theirs), theirs, range(4, 9), SCHEDULE)
    else:
        with pytest.raises(ValueError, match=r"checkpoint|state|ProbScheduler"):
            resumed(ours, theirs)


@each_pair
def test_our_checkpoint_in_the_peer(pair):
    ours = fit(pair.ours(**busy(pair)), range(4), SCHEDULE)

    def go_on():
        pair.assert_same_updates(theirs := resumed(pair.theirs(), ours), ours, range(4, 9), SCHEDULE)
        return theirs

    if pair.loads_ours:
        theirs = go_on()
        pair.assert_same_updates(resumed(pair.ours(), theirs), theirs, range(9, 12))
    else:
        errors = {"MADGRAD": AssertionError, "Kron": TypeError}.get(pair.name, (KeyError, RuntimeError, AttributeError))
        with pytest.raises(errors):
            go_on()


def assert_followed_or_refused(pair, change):
    options = busy(pair) | change
    try:
        theirs = fit(pair.theirs(**options), range(4))
    except (ValueError, TypeError, RuntimeError):  # The peer can't run with it.
        return
    try:
        ours = pair.ours(**options)
    except (ValueError, TypeError) as refusal:
        assert all(name in str(refusal) for name in change)
    else:
        pair.assert_same_updates(ours, pair.theirs(**options), range(8))
    try:
        # Only what the checkpoint can't tell is passed again.
        ours = resumed(pair.to_resume(**{name: options[name] for name in pair.unsaved if name in options}), theirs)
    except (ValueError, TypeError) as refusal:
        assert not pair.loads_theirs or all(name in str(refusal) for name in change)
    else:
        pair.assert_same_updates(ours, theirs, range(4, 12))


@pytest.mark.slow
@each_pair
def test_each_argument_of_the_peer_is_followed_or_refused(pair, subtests):
    for change in changes(pair):
        with subtests.test(str(change)):
            assert_followed_or_refused(pair, change)


@pytest.mark.parametrize(
    ("name", "change"),
    [("MARS", {"mars_type": "lion"}), ("LaProp", {"cautious": True}), ("Scion", {"norm_kwargs": {"num_steps": 1}})],
    ids=str,
)
def test_a_checkpoint_with_an_option_that_we_lack_is_refused(name, change):
    pair = BY_NAME[name]
    ours = fit(pair.ours(), range(1))
    before = snapshot(ours), ours.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=next(iter(change))):
        ours.load_state_dict(fit(pair.theirs(**change), range(2)).state_dict())
    assert_identical(snapshot(ours), before[0])
    assert ours.state_dict()["param_groups"] == before[1]


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (optim.Lion, pytorch_optimizer.Lion, {"weight_decouple": False, "weight_decay": 0.1}),
        (optim.Lion, pytorch_optimizer.Lion, {"use_gc": True}),
    ],
)
def test_so_is_one_of_another_librarys_version(ours, theirs, options):
    saved = train(theirs(make_params([(3, 4)]), **options), 2).state_dict()
    with pytest.raises(ValueError, match=next(iter(options))):
        ours(make_params([(3, 4)])).load_state_dict(saved)


def test_the_vectors_of_mars_start_at_lr_1d_whatever_lr_is():
    pair = BY_NAME["MARS"]
    both = pair.ours(lr=1e-4), pair.theirs(lr=1e-4)
    for optimizer in both:
        optimizer.add_param_group({"params": make_params([(3,)]), "lr": 5e-4})
    pair.assert_same_updates(*both, range(3))


def test_the_adamw_groups_of_muon_groups_share_lr_unless_adamw_lr_is_given():
    def rates(**options):
        groups = [{"params": [torch.zeros(2)], **each} for each in ({"algorithm": "adamw"}, {"use_muon": False})]
        return [group["lr"] for group in optim.NorMuon(groups, lr=0.01, **options).param_groups]

    assert (rates(), rates(adamw_lr=0.5)) == ([0.01, 3e-4], [0.5, 0.5])
    assert rates(use_muon=False) == [0.01, 0.01]


@pytest.mark.parametrize(
    ("name", "old"), [("ADOPT", "decoupled_weight_decay"), ("AdaBelief", "decoupled_weight_decay"), ("Adan", "no_prox")]
)
@pytest.mark.parametrize("value", [False, True])
def test_the_other_name_of_weight_decouple(name, old, value):
    assert BY_NAME[name].ours(**{old: value}).param_groups[0]["weight_decouple"] is value


@pytest.mark.parametrize(
    ("base", "old"), [("adopt import ADOPT", "decoupled_weight_decay"), ("adan import Adan", "no_prox")]
)
@pytest.mark.parametrize("keyword", ["option", "pin"])
def test_a_derived_spec_may_use_that_name(base, old, keyword):
    cls = optdsl.loads(f"from {base}\noptimizer Mine({base.split()[-1]}):\n    {keyword} {old} = True\n")
    assert cls([torch.zeros(1)]).param_groups[0]["weight_decouple"] is True


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (optim.Lion, dadaptation.DAdaptLion, {}),
        (optim.Lion, pytorch_optimizer.Tiger, {}),
        (optim.AdamW, pytorch_optimizer.Grams, {}),
        (optim.LAMB, pytorch_optimizer.Lamb, {}),
        (optim.MADGRAD, pytorch_optimizer.MADGRAD, {"weight_decouple": True, "weight_decay": 0.1}),
    ],
)
def test_another_librarys_checkpoint_of_another_rule_is_refused(ours, theirs, options):
    saved = train(theirs(make_params([(3, 4)]), **options), 2).state_dict()
    with pytest.raises(ValueError, match="checkpoint"):
        ours(make_params([(3, 4)])).load_state_dict(saved)


def test_pytorch_optimizers_lion_continues():
    theirs = train(pytorch_optimizer.Lion(make_params([(3, 4)]), lr=0.1, weight_decay=0.1), 2)
    ours = resumed(optim.Lion(make_params([(3, 4)])), theirs)
    torch.testing.assert_close(*(train(each, 2, start=2).param_groups[0]["params"] for each in (ours, theirs)))


@pytest.mark.parametrize("rectify", [False, True])
def test_adabeliefs_checkpoint_tells_whether_it_rectified(rectify):
    pair = BY_NAME["AdaBelief"]
    theirs = fit(pair.theirs(rectify=rectify), range(8))
    pair.assert_same_updates(resumed(pair.ours(rectify=not rectify), theirs), theirs, range(8, 12))


def test_a_count_that_only_a_condition_reads_is_needed_too():
    saved = train(optim.Sophia(make_params([(3,)])), 2).state_dict()
    del saved["state"][0]["step"]
    with pytest.raises(ValueError, match="has no 'step'"):
        optim.Sophia(make_params([(3,)])).load_state_dict(saved)

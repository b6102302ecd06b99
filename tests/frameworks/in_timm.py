"""A program that checks `optdsl.frameworks.timm` in the whole of timm. Its arguments name the checks.

timm imports torchvision, whose wheel doesn't load its operators beside a CPU build of torch, and then fails to import.
So would transformers and Lightning, if they found it. It is therefore in a folder that only this process sees.
"""

import copy
import importlib
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from optdsl import optim
from optdsl.creation import catalogue
from tests.support.oracle import assert_identical, random
from tests.support.recipes import follow

FOLDER = Path(sys.prefix, "for-timm")
assert (FOLDER / "torchvision").is_dir(), f"{FOLDER} lacks torchvision, which `make setup` puts there"
sys.path.append(str(FOLDER))
try:
    torch.ops.load_library(str(next(FOLDER.glob("torchvision/_C.*"))))
except OSError:
    # Importing torchvision registers kernels for these two operators, which its library would have declared.
    for operator in ("nms", "qnms"):
        torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
timm = importlib.import_module("timm")
importlib.import_module("timm.optim")
importlib.import_module("timm.scheduler")

IMAGES = random((8, 4, 3, 8, 8), 0)


def started(opt, opt_kwargs=None, **arguments):
    """A model, an optimizer and a scheduler, made as timm's train.py makes them."""
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, "num_classes": 3}
    model = timm.create_model("vit_tiny_patch16_224", **sizes).double()
    args = SimpleNamespace(**{"opt": opt, "lr": 0.01, "weight_decay": 0.05, "momentum": 0.9} | arguments)
    optimizer = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(cfg=args), **opt_kwargs or {})
    timing = {"num_epochs": 10, "warmup_epochs": 2, "warmup_lr": 1e-4}
    return model, optimizer, timm.scheduler.create_scheduler_v2(optimizer, "cosine", **timing)[0]


def trained(run, epochs=range(8)):
    model, optimizer, scheduler = run
    getattr(optimizer, "train", list)()
    for epoch in epochs:
        scheduler.step(epoch)
        optimizer.zero_grad()
        (model(IMAGES[epoch]) - 1).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def the_prefix_changes_the_class_and_not_the_result():
    cases = {
        "adamw": {"opt_eps": 1e-4, "opt_betas": [0.8, 0.9], "layer_decay": 0.7},
        "sgd": {"momentum": 0.8, "opt_eps": 1e-4, "opt_betas": [0.8, 0.9]},
        "rmsprop": {"opt_eps": 1e-3},
        "rmsproptf": {"opt_eps": 1e-3},
        "lion": {"opt_eps": 1e-3, "weight_decay": 0.0},
        "adam": {"opt_eps": 1e-4, "opt_kwargs": {"amsgrad": True}},
        "adopt": {"opt_eps": 1e-3},
    }
    for name, arguments in cases.items():
        ours, theirs = started(f"optdsl_{name}", opt_foreach=True, **arguments), started(name, **arguments)
        assert isinstance(ours[1], tuple(catalogue().values())) and not hasattr(theirs[1], "rule")
        torch.testing.assert_close(trained(ours), trained(theirs), rtol=1e-6, atol=1e-7, msg=lambda x, n=name: n + x)


def lookahead_follows_timms_and_resumes():
    first, second = (started("lookahead_optdsl_adamw", opt_foreach=True, opt_eps=1e-4) for _ in range(2))
    assert type(first[1]._base_optimizer) is optim.AdamW
    second[0].load_state_dict(trained(first, range(7)))
    second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    assert_identical(trained(second, [*range(6)]), last := trained(first, [*range(6)]))
    torch.testing.assert_close(last, trained(started("lookahead_adamw", opt_eps=1e-4), [*range(7), *range(6)]))


def muon_gets_its_groups_inside_timms():
    fallback = {"fallback_list": ["blocks.1.mlp.*"], "foreach": True}
    run = started("optdsl_muon", fallback, layer_decay=0.5, opt_betas=[0.8, 0.9], opt_eps=1e-5)
    groups = {name: group for group in run[1].param_groups for name in group["param_names"]}
    matrices = {"blocks.0.mlp.fc1", "blocks.0.mlp.fc2", "patch_embed.proj"}
    matrices |= {f"blocks.{block}.attn.{layer}" for block in "01" for layer in ("qkv", "proj")}
    assert {name for name, x in groups.items() if x["algorithm"] == "muon"} == {f"{x}.weight" for x in matrices}
    qkv, position = groups["blocks.0.attn.qkv.weight"], groups["pos_embed"]
    assert (qkv["parts"], qkv["lr_scale"], qkv["weight_decay"], qkv["momentum"]) == (3, 0.25, 0.05, 0.9)
    assert (position["weight_decay"], position["adamw_betas"], position["adamw_eps"]) == (0, (0.8, 0.9), 1e-5)
    assert trained(run)["head.weight"].isfinite().all()


def a_rate_means_what_it_does_in_timm():
    """These rules differ from timm's in details, but a step on a matrix has about the same size."""

    def first_move(opt, **options):
        torch.manual_seed(0)
        layer = torch.nn.Linear(256, 64, bias=False)
        before, layer.weight.grad = layer.weight.detach().clone(), torch.randn(64, 256)
        timm.optim.create_optimizer_v2([layer.weight], opt, lr=0.01, weight_decay=0.05, **options).step()
        return (layer.weight.detach() - before).norm().item()

    for name in ("muon", "lamb", "mars"):
        assert first_move(f"optdsl_{name}", foreach=True) == pytest.approx(first_move(name), rel=0.2), name
    for name, keys in {"lamb": ["max_grad_norm"], "mars": ["betas", "betas_1d", "lr_1d_factor"]}.items():
        for betas in (None, (0.8, 0.9)):
            ours, theirs = (started(each, opt_betas=betas)[1].defaults for each in (f"optdsl_{name}", name))
            assert [ours[key] for key in keys] == [theirs[key] for key in keys]
    assert started("optdsl_kron", momentum=0.8)[1].defaults["b1"] == 0.8
    assert started("optdsl_kron", {"b1": 0.7})[1].defaults["b1"] == 0.7
    assert started("optdsl_ada_muon", momentum=0.8)[1].defaults["betas"] == (0.8, 0.95)


def names_and_options():
    assert timm.optim.list_optimizers("optdsl_*") == [f"optdsl_{name}" for name in catalogue()]
    assert timm.optim.get_optimizer_class("optdsl_adamw") is optim.AdamW
    assert type(started("optdsl_cautious_adamw")[1]) is optim.CautiousAdamW
    assert type(started("OPTDSL_AdamW_Schedule_Free")[1]) is optim.AdamWScheduleFree
    assert started("optdsl_adamw", {"state_dtype": "int8"})[1].param_groups[1]["state_dtype"] is torch.int8
    assert started("optdsl_ema[sgd]", {"ema_decay": "0.5"})[1].defaults["nesterov"]
    # Scion's momentum is the new gradient's share, so timm's usual 0.9 would be wrong.
    assert started("optdsl_scion")[1].defaults["momentum"] == optim.Scion([torch.zeros(2, 2)]).defaults["momentum"]
    assert started("optdsl_scion", momentum=0.2)[1].defaults["momentum"] == 0.2
    plain = timm.optim.create_optimizer_v2(torch.nn.Linear(2, 2).parameters(), "optdsl_adamw", weight_decay=0.3)
    assert [(len(group["params"]), group["weight_decay"]) for group in plain.param_groups] == [(2, 0.3)]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "My_Rule.opt")).write_text("optimizer Mine:\n    update:\n        param -= grad\n")
        legacy = SimpleNamespace(opt=f"optdsl_{path}", lr=None, weight_decay=0.0, momentum=0.9, opt_eps=1e-8)
        assert timm.optim.create_optimizer(legacy, torch.nn.Linear(2, 2)).rule.name == "Mine"
    with pytest.raises(ValueError, match="Did you mean 'adamw'"):
        started("optdsl_adamww")
    with pytest.raises(TypeError, match="no option 'caution'"):
        started("optdsl_adamw", {"caution": True})
    with pytest.raises(ValueError, match="Rprop has no weight_decay"):
        started("optdsl_rprop")


def the_whole_catalogue_trains():
    for name, cls in catalogue().items():
        decay = 0.05 * ("weight_decay" in cls.rule.own_keys)
        run = started(f"optdsl_{name}", {}, weight_decay=decay, opt_foreach=False, layer_decay=0.9)
        before = run[0].blocks[0].mlp.fc1.weight.clone()
        after = trained(run, range(6))  # RAdamScheduleFree stands still for four.
        assert type(run[1]) is cls and not torch.equal(after["blocks.0.mlp.fc1.weight"], before), name
        assert all(each.isfinite().all() for each in after.values()), name


if __name__ == "__main__":
    warnings.filterwarnings("error", module="optdsl")
    for _ in range(2):
        follow("timm")
    for check in sys.argv[1:]:
        globals()[check]()

"""The runs that are frozen for each release. As a program, under that release, it freezes them into a folder."""

import importlib
import pickle
import sys
from pathlib import Path

import torch

import optdsl
import optdsl.optim
from optdsl.cli import main

BUNDLED = ("sgd", "adamw", "adafactor", "muon")
BOTH, HALF = (torch.float32, torch.bfloat16), (torch.bfloat16,)
# Each run's class, dtypes and options. The last bits of a long sum or a matrix product depend on the processor, so
# rules that have one train in bfloat16, which rounds those away, and keep in float32 only sums that are exact.
RUNS = {
    "sgd": ("released_folders.sgd:SGD", BOTH, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    "adamw": ("released_folders.adamw:AdamW", BOTH, {"lr": 0.1, "amsgrad": True, "rounding_seed": 7}),
    "adafactor": ("released_folders.adafactor:Adafactor", HALF, {"weight_decay": 0.1}),
    "muon": ("released_folders.muon:Muon", HALF, {"lr": 0.1, "ns_bfloat16": False}),
    "mine": ("released_folders.mine:Mine", BOTH, {}),
    "loaded": ("specs/mine.opt", BOTH, {}),
    "bundled_rprop": ("optdsl.optim:Rprop", BOTH, {}),
    "bundled_nadam": ("optdsl.optim:NAdam", BOTH, {"lr": 0.1}),
    "bundled_adan": ("optdsl.optim:Adan", BOTH, {"lr": 0.1}),
}


def values(shape, seed, dtype):
    """Made by integer arithmetic, so they are the same under any release of torch."""
    index = torch.arange(shape[0] * shape[1]).view(shape) + 31 * seed
    return ((index * index * 37 + index * 11) % 257 - 128).div(64).to(dtype)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def start(name, release):
    where, dtypes, options = RUNS[name]
    module, _, attribute = where.partition(":")
    cls = getattr(importlib.import_module(module), attribute) if attribute else optdsl.load(release / where)
    groups = [
        {"params": [torch.nn.Parameter(values(shape, seed, dtype)) for dtype in dtypes]}
        for seed, shape in enumerate([(5, 7), (9, 4), (3, 3)])
    ]
    return cls(groups, **options)


def train(optimizer, steps):
    """The last parameter gets its first gradient after the checkpoint."""
    params = params_of(optimizer)
    for step in steps:
        for seed, param in enumerate(params if step >= 3 else params[:-1]):
            param.grad = values(param.shape, 10 * step + seed + 5, param.dtype)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def tensors_of(optimizer):
    return [{"param": param.detach(), **optimizer.state[param]} for param in params_of(optimizer)]


def freeze(release):
    specs = [Path(optdsl.__file__).parents[1] / "specs" / f"{stem}.opt" for stem in BUNDLED]
    main(["build", *map(str, specs), str(release / "specs/mine.opt"), "-o", str(release / "released_folders")])
    sys.path.insert(0, str(release))
    for name in RUNS:
        optimizer = start(name, release)
        optimizer.preinitialize()
        train(optimizer, range(3))
        weights = [param.detach() for param in params_of(optimizer)]
        torch.save({"weights": weights, "optimizer": optimizer.state_dict()}, release / f"{name}.checkpoint")
        (release / f"{name}.pickle").write_bytes(pickle.dumps(optimizer))
        torch.save(tensors_of(train(optimizer, range(3, 6))), release / f"{name}.end")


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))

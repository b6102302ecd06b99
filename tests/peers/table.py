"""Each class that names a peer, read from the table in docs/peers.md, and how to run the two side by side."""

import contextlib
import copy
import importlib
import inspect
import io
import re
import warnings
from dataclasses import dataclass

import torch

from optdsl import optim
from tests.support.catalogue import ROOT
from tests.support.oracle import make_params, params_of, random
from tests.support.timm import from_timm

# The error allowed, as a share of how far the peer has moved a tensor.
TOLERANCES = (
    dict.fromkeys(["Muon", "NorMuon", "AdaMuon", "Scion"], 0.03)  # Both iterate in bfloat16.
    | dict.fromkeys(["SOAP", "GaLore"], 1e-3)  # The peer decomposes in float32.
    | dict.fromkeys(["NAdam", "ASGD", "LaProp"], 1e-5)  # The peer has float32 scalars.
    | dict.fromkeys(["Kron", "ProdigyPlusScheduleFree"], 1e-4)  # The peer computes in float32.
)
# Both sides get these: the arguments whose defaults differ, as docs/peers.md lists them.
STATED = {
    "AdaBelief": {"rectify": True},
    "AdamMini": {"verbose": False},
    "AdEMAMix": {"weight_decouple": False},
    "CAME": {"lr": 2e-4},
    "StableAdamW": {"eps": 1e-8},
}
# Both sides get these too: the sizes of the model here, and first steps that float32 can resolve.
FITTING = {"AdamMini": {"dim": 12, "n_heads": 3}, "ProdigyPlusScheduleFree": {"d0": 0.1}}
# Options of ours that are constants in the peer's code. Loading its checkpoint must set them unasked.
CONSTANTS = {"ADOPT": {"clip_delay": 0}, "LaProp": {"eps_root": 1e-15}, "MARS": {"eps_root": 1e-15}}


@dataclass(frozen=True)
class Pair:
    name: str
    path: str
    loads_theirs: bool
    loads_ours: bool
    unsaved: tuple[str, ...]

    def __repr__(self):
        return self.name

    @property
    def peer(self):
        module, _, name = self.path.rpartition(".")
        if self.name in ("APOLLO", "Kron"):
            module = "tests.peers.noise"
        return getattr(
            from_timm("optim.rmsprop_tf") if module == "timm.optim" else importlib.import_module(module), name
        )

    @property
    def defaults(self):
        """The peer's arguments."""
        found = inspect.signature(self.peer).parameters
        return {
            name: each.default for name, each in found.items() if name not in ("params", "named_parameters", "kwargs")
        }

    def ours(self, **options):
        return self.to_resume(**CONSTANTS.get(self.name, {}) | options)

    def to_resume(self, **options):
        backend = {} if options.keys() & {"foreach", "fused"} else {"backend": "single"}
        return self._built(getattr(optim, self.name), options | backend)

    def theirs(self, **options):
        return self._built(self.peer, options)

    def _built(self, cls, options):
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            optimizer = cls(self._groups(), **STATED.get(self.name, {}) | FITTING.get(self.name, {}) | options)
        getattr(optimizer, "train", list)()
        return optimizer

    def _groups(self):
        """Matrices, then vectors. Only a square matrix gives SOAP a unique basis. GaLore's peer takes no filters."""
        shapes = {"SOAP": [(6, 6)], "GaLore": [(6, 9), (9, 6)], "Muon": [(12, 20), (20, 12)]}
        shapes |= {"APOLLO": shapes["GaLore"], "AdamMini": [(12, 12), (20, 12), (8, 3, 2, 2)]}
        shapes["ProdigyPlusScheduleFree"] = [(12, 40), (40, 12), (12, 20), (8, 32, 2, 2)]
        *matrices, vector, faint = make_params([*shapes.get(self.name, [(12, 20), (20, 12), (8, 3, 2, 2)]), (7,), (5,)])
        if self.name == "AdamMini":
            names = ["q_proj.weight", "mlp.weight", "conv.weight", "norm.weight", "mlp.bias"]
            return list(zip(names, [*matrices, vector, faint], strict=True))
        groups = [{"params": matrices}, {"params": [vector, faint]}]
        if self.name in ("NorMuon", "AdaMuon"):
            groups[0]["use_muon"], groups[1]["use_muon"] = True, False
        if self.name in ("GaLore", "APOLLO"):
            groups[0] |= {"rank": 3, "update_proj_gap": 50, "scale": 0.5, "proj_type": "std"}
        if self.name == "APOLLO":
            groups[0] |= {"update_proj_gap": 5, "proj": "random", "scale_type": "channel"}
        return groups[:1] if self.name == "Muon" else groups

    def assert_same_updates(self, one, other, steps, rates=()):
        """`rates` multiply lr in turn, as a scheduler would."""
        starts = [param.detach().clone() for param in params_of(other)]
        for mine, peer, start in zip(
            *(params_of(fit(each, steps, rates)) for each in (one, other)), starts, strict=True
        ):
            error, moved = (mine - peer).norm(), (peer - start).norm()
            assert error <= TOLERANCES.get(self.name, 1e-7) * moved + 1e-14, f"{tuple(mine.shape)}: {error / moved:.2g}"


def fit(optimizer, steps, rates=()):
    """Steps on a noisy quadratic. The last vector's gradients are so small that each epsilon matters."""
    for step in steps:
        for index, param in enumerate(params_of(optimizer)):
            grad = 0.1 * param.detach() + random(param.shape, index) + random(param.shape, 100 * step + index + 100)
            param.grad = 1e-7 * grad if param.shape == (5,) else grad
            if isinstance(optimizer, torch.optim.SparseAdam):  # Each step leaves out other rows.
                param.grad = param.grad.index_fill(0, torch.arange(step % 3, len(param), 3), 0).to_sparse(1)
        optimizer.step()
        for group in optimizer.param_groups if rates else ():
            group["lr"] = group["lr"] and group["lr"] * rates[step % len(rates)]
    return optimizer


def resumed(target, source):
    for param, saved in zip(params_of(target), params_of(source), strict=True):
        param.data.copy_(saved.data)
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    return target


_ROW = re.compile(r"^\| `(\w+)` \| `([\w.]+)` \| (yes|refused) \| (yes|no) \|(.*)\|$", re.MULTILINE)
PAIRS = [
    Pair(name, path, comes == "yes", goes == "yes", tuple(re.findall(r"\w+", unsaved)))
    for name, path, comes, goes, unsaved in _ROW.findall((ROOT / "docs" / "peers.md").read_text(encoding="utf-8"))
]

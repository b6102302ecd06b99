"""Trains a small transformer on real text with nanochat's recipe, and plots it beside AdamW and plain Muon.

Only the rule for the hidden matrices differs between the three, and only its rate is searched.
"""

from collections.abc import Callable
from functools import partial

import torch

import optdsl
from examples.matrix_optimizers import compare
from examples.tiny_lm import TinyLM
from optdsl.optim import AdamW, Muon, NorMuon
from optdsl.wrappers import CautiousDecay

Rule = Callable[..., torch.optim.Optimizer]

RULES: dict[str, Rule] = {
    "AdamW": partial(AdamW, betas=(0.9, 0.95)),
    "Muon": Muon,
    # Polar Express, a step that is evened out over neurons, and decay only where it agrees with the step.
    "nanochat's recipe": partial(CautiousDecay[NorMuon], ns_coefficients="polar_express", beta2=0.9),
}
EMBEDDINGS = {"lr": 0.2, "betas": (0.8, 0.995), "weight_decay": 0.001}


def beside_adamw(rule: Rule, model: TinyLM, lr: float) -> torch.optim.Optimizer:
    """`rule` for the hidden matrices, and AdamW with nanochat's settings for the rest."""
    groups = optdsl.muon_groups(model, {"tokens.*": EMBEDDINGS, "positions.*": EMBEDDINGS})
    matrices = [group for group in groups if group.get("algorithm") != "adamw"]
    others = [group for group in groups if group.get("algorithm") == "adamw"]
    return optdsl.combine(
        rule(matrices, lr=lr, weight_decay=0.1),
        AdamW(others, lr=0.004, betas=(0.8, 0.96), eps=1e-10, weight_decay=0.01),
    )


if __name__ == "__main__":
    compare({name: partial(beside_adamw, rule) for name, rule in RULES.items()}, __doc__, "nanochat.png")

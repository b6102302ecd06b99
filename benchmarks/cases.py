"""What the step benchmark compares: for each row, optdsl's optimizer, its peers and its target."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

import optdsl.optim

Factory = Callable[..., torch.optim.Optimizer]


@dataclass(frozen=True)
class Case:
    section: str
    name: str
    workload: str
    peers: dict[str, Factory]
    target: float | None = None  # How many times as fast as the fastest peer.
    options: dict[str, object] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    peer_dtype: torch.dtype = torch.float32


def _torch_paths(name: str) -> dict[str, Factory]:
    cls = getattr(torch.optim, name, None)
    if cls is None or name == "Muon":
        return {"torch": cls} if cls else {}
    return {"torch loop": partial(cls, foreach=False), "torch foreach": partial(cls, foreach=True)}


def _hugging_face() -> dict[str, Factory]:
    from transformers.optimization import Adafactor

    return {"Hugging Face": Adafactor}


def _compiled(cls: Factory, params: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    torch.compiler.reset()
    optimizer = cls(params)
    optimizer.__dict__["step"] = torch.compile(optimizer.step)
    return optimizer


def compiling_peers(case: Case) -> dict[str, Factory]:
    """Each takes minutes to start, so only the rows with a target on gpt2 get them, and AdamW for the fused ones."""
    has_them = case.workload == "gpt2" and case.section != "changing" and case.dtype == torch.float32
    if not has_them or case.name not in ("Adafactor", "AdamW", "RAdam", "Adamax"):
        return {}
    import heavyball

    peers: dict[str, Factory] = {"torch.compile": partial(_compiled, getattr(torch.optim, case.name))}
    if hasattr(heavyball, case.name):
        peers["HeavyBall"] = partial(getattr(heavyball, case.name), consume_grad=False)
    return peers


def all_cases(on_gpu: bool) -> list[Case]:
    adafactor = {"gpt2": 5.0 if on_gpu else 6.0, "lora": 5.0, "tiny": 6.0, "resnet50": 4.0, "odd": None}
    peers = _torch_paths("Adafactor") | _hugging_face()
    cases = [Case("adafactor", "Adafactor", load, peers, target) for load, target in adafactor.items()]

    for name in ("AdamW", "Adam", "SGD", "Adagrad"):
        # torch fuses Adagrad on CPUs only, in some of the releases that optdsl supports.
        fused: dict[str, Factory] = {"torch fused": partial(getattr(torch.optim, name), fused=True)}
        peers = _torch_paths(name) if on_gpu and name == "Adagrad" else fused
        cases += [Case("fused", name, load, peers, 1.0) for load in ("gpt2", "lora", "tiny", "resnet50")]

    if on_gpu:
        # The Triton launcher uploads only what has changed since the last step, which flatters it in the other rows.
        usual = [case for case in cases if case.name in ("Adafactor", "AdamW") and case.workload in ("gpt2", "tiny")]
        # Hugging Face's Adafactor has no rate to change.
        cases += [
            replace(case, section="changing", peers={k: v for k, v in case.peers.items() if k.startswith("torch")})
            for case in usual
        ]

    targets = {"RAdam": 4.0, "Adamax": 2.5}
    covered = {case.name for case in cases} | {"Muon"}
    for name in sorted(optdsl.optim.__all__):
        if hasattr(getattr(optdsl.optim, name), "rule") and name not in covered:
            peers = _hugging_face() if name == "HFAdafactor" else _torch_paths(name)
            cases.append(Case("catalogue", name, "gpt2", peers, targets.get(name)))

    for name in ("AdamW", "Adafactor"):
        own: dict[str, Factory] = {"optdsl float32": getattr(optdsl.optim, name)}
        cases.append(Case("bfloat16", name, "gpt2", own, 1.0, dtype=torch.bfloat16))

    halves = {"dtype": torch.bfloat16, "peer_dtype": torch.bfloat16}
    nearest: dict[str, Factory] = {"torch fused": partial(torch.optim.AdamW, fused=True)}
    cases.append(Case("rounding", "AdamW", "gpt2", nearest, None, {}, **halves))
    nearest = {"optdsl nearest": partial(optdsl.optim.AdamW, backend="foreach", rounding="nearest")}
    cases.append(Case("rounding", "AdamW", "lora", nearest, None, {"backend": "foreach"}, **halves))

    for name in ("AdamW", "Adafactor"):
        for backend, (label, peer) in zip(("single", "foreach"), _torch_paths(name).items(), strict=True):
            cases += [Case("paths", name, load, {label: peer}, 1.0, {"backend": backend}) for load in ("lora", "tiny")]
    return cases

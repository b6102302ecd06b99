"""What the step benchmark compares: for each row, optdsl's optimizer, its peers and its target."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

import optdsl.optim
import optdsl.wrappers
from benchmarks import changes, functions, neurons

Factory = Callable[..., torch.optim.Optimizer]


@dataclass(frozen=True)
class Case:
    section: str
    name: str
    workload: str
    peers: dict[str, Factory]
    target: float | None = None  # How many times as fast as the fastest peer.
    options: Mapping[str, object] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    peer_dtype: torch.dtype = torch.float32
    detail: str = ""  # In words, what the fields below do.
    # Lays out each of optdsl's parameters and gradients. The peers' stay row-major.
    layout: Callable[[torch.Tensor], torch.Tensor] | None = None
    change: changes.Change = changes.nothing
    group_for_each: bool = False
    # Makes optdsl's optimizer from its class and arguments, and may put more work into its `step`.
    make: Callable[..., Any] = operator.call
    most_floors: float | None = None  # The target of a row that has no peer.

    @property
    def cls(self) -> Any:
        if self.section == "neurons":
            return neurons.rule_named(self.name)
        if self.name == "Functions":
            return functions.rule()
        *outer, inner = self.name.rstrip("]").split("[")
        cls = getattr(optdsl.optim, inner)
        return getattr(optdsl.wrappers, outer[0])[cls] if outer else cls


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.contiguous().mT if tensor.ndim == 2 else tensor


def _torch_paths(name: str) -> dict[str, Factory]:
    cls = getattr(torch.optim, name, None)
    if cls is None:
        return {}
    return {"torch loop": partial(cls, foreach=False), "torch foreach": partial(cls, foreach=True)}


def _hugging_face() -> dict[str, Factory]:
    from transformers.optimization import Adafactor

    return {"Hugging Face": Adafactor}


def installed(name: str, params: list[torch.nn.Parameter], **options: Any) -> Any:
    """A peer's library is needed only for its own rows."""
    return resolve_name(name)(params, **options)


def _compiled(cls: Factory, params: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    torch.compiler.reset()
    optimizer = cls(params)
    optimizer.__dict__["step"] = torch.compile(optimizer.step)
    return optimizer


def _clipped(cls: Factory, params: list[torch.nn.Parameter], averages: bool = False) -> torch.optim.Optimizer:
    """A usual loop's work between two passes."""
    optimizer = cls(params, fused=True)
    update, weights = optimizer.step, [param.detach() for param in params]
    average = [each.clone() for each in weights if averages]

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        update()
        if averages:
            torch._foreach_lerp_(average, weights, 1e-3)

    optimizer.__dict__["step"] = step
    return optimizer


def _evaluated(cls: Any, params: list[torch.nn.Parameter]) -> Any:
    """An optimizer whose `step` also switches to the averaged weights and back."""
    optimizer = cls(params)
    update = optimizer.step

    def step() -> None:
        update()
        optimizer.eval()
        optimizer.train()

    optimizer.__dict__["step"] = step
    return optimizer


def _read_average(cls: Any, params: list[torch.nn.Parameter], swaps: bool = False) -> Any:
    """An optimizer whose `step` also copies the averaged weights: directly, or from the model if it `swaps` them in."""
    optimizer = cls(params)
    update = optimizer.step

    def step() -> object:
        update()
        if not swaps:
            return optimizer.eval_weights()
        optimizer.eval()
        copies = {param: param.detach().clone() for param in params}
        optimizer.train()
        return copies

    optimizer.__dict__["step"] = step
    return optimizer


def _made_anew(cls: Factory, params: list[torch.nn.Parameter], **options: Any) -> torch.optim.Optimizer:
    """An optimizer whose `step` makes another like it, and takes that one's first step."""
    optimizer = cls(params, **options)
    optimizer.__dict__["step"] = lambda: cls(params, **options).step()
    return optimizer


def _two_rules(cls: Factory, params: list[torch.nn.Parameter]) -> list[torch.optim.Optimizer]:
    """Lion for the matrices, and `cls` for the rest."""
    matrices, others = ([each for each in params if (each.ndim > 1) == wanted] for wanted in (True, False))
    return [optdsl.optim.Lion(matrices), cls(others)]


def _combined(cls: Factory, params: list[torch.nn.Parameter], **options: Any) -> torch.optim.Optimizer:
    return optdsl.combine(*_two_rules(cls, params), **options)


def _one_after_the_other(params: list[torch.nn.Parameter], clips: bool = False) -> torch.optim.Optimizer:
    """An optimizer whose `step` also takes a second one's."""
    first, second = _two_rules(optdsl.optim.Adam, params)
    update = first.step

    def step() -> None:
        if clips:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        update()
        second.step()

    first.__dict__["step"] = step
    return first


def _on_rows(cls: Factory, params: list[torch.nn.Parameter], length: int | None = None, **options: Any) -> Any:
    """An optimizer of the table's first `length` rows, with a sparse gradient."""
    table = torch.nn.Parameter(params[0].detach()[:length])
    table.grad = changes.sparse_gradient(table)
    return cls([table], **options)


def _sparse() -> list[Case]:
    case = partial(Case, "sparse", workload="table", make=_on_rows)
    theirs: dict[str, Factory] = {"torch": partial(_on_rows, torch.optim.SparseAdam)}
    short: dict[str, Factory] = {"optdsl on 10,000 rows": partial(_on_rows, optdsl.optim.SparseAdam, length=10_000)}
    cases = [
        case("SparseAdam", peers=peers, target=target, detail=detail, change=change)
        for detail, change in (("the same rows", changes.nothing), ("other rows in each step", changes.other_rows))
        for peers, target in ((theirs, 2.0), (short, 1 / 2))
    ]
    case = partial(case, detail="other rows in each step", change=changes.other_rows)
    made_dense: dict[str, Factory] = {"optdsl SGD": partial(_on_rows, optdsl.optim.SGD, momentum=0.9)}
    return [
        *cases,
        case("RowWiseAdagrad", peers={"torch Adagrad": partial(_on_rows, torch.optim.Adagrad)}),
        case("SGD", peers={"torch": partial(_on_rows, torch.optim.SGD)}),
        case("Lazy[SGD]", peers=made_dense, options={"momentum": 0.9}, detail="momentum, other rows in each step"),
    ]


def _host_times() -> list[Case]:
    """On six small tensors, nearly all the time goes to what surrounds the kernel."""
    case, adam, ema = partial(Case, "host", workload="mlp"), torch.optim.Adam, optdsl.wrappers.EMA[optdsl.optim.Adam]
    clipped = partial(case, options={"max_grad_norm": 1}, detail="clipped")
    evaluated = partial(case, make=_evaluated, detail="a step, `eval()` and `train()`")
    new = partial(case, make=_made_anew, detail="a new optimizer and one step")
    joined = partial(case, "Adam", make=_combined, detail="combined with Lion")
    swapped: dict[str, Factory] = {"`eval()`, copies and `train()`": partial(_read_average, ema, swaps=True)}
    clipped_apart: dict[str, Factory] = {"two steps, clipped": partial(_one_after_the_other, clips=True)}
    return [
        case("Adam", peers={"torch fused": partial(adam, fused=True)}, target=1.2),
        clipped("Adam", peers={"torch, clipped": partial(_clipped, adam)}, target=1.2),
        case("SGD", peers={"torch fused": partial(torch.optim.SGD, fused=True)}, target=0.8),
        evaluated("EMA[Adam]", peers={"its step alone": ema}, target=1 / 4),
        case("EMA[Adam]", make=_read_average, peers=swapped, detail="a step and `eval_weights()`"),
        new("Adam", peers={"torch": partial(_made_anew, adam)}, target=1 / 2),
        new("Adam", peers={"torch fused": partial(_made_anew, adam, fused=True)}),
        joined(peers={"two steps": _one_after_the_other}),
        joined(peers=clipped_apart, options={"max_grad_norm": 1}, detail="combined with Lion, clipped"),
    ]


def _whole_updates() -> list[Case]:
    clipped = partial(_clipped, torch.optim.AdamW)
    case, clips = partial(Case, "whole", workload="gpt2"), {"max_grad_norm": 1}
    averaged: dict[str, Factory] = {"torch, clipped and averaged": partial(clipped, averages=True)}
    paths: dict[str, Factory] = {
        f"schedulefree {label}": partial(installed, "schedulefree:AdamWScheduleFree", foreach=label == "foreach")
        for label in ("loop", "foreach")
    }
    return [
        case("AdamW", peers={"torch, clipped": clipped}, target=1.25, options=clips, detail="clipped"),
        case("EMA[AdamW]", peers=averaged, target=1.4, options=clips, detail="clipped"),
        case("Prodigy", peers={"prodigyopt": partial(installed, "prodigyopt:Prodigy")}, target=3.5),
        case("AdamWScheduleFree", peers=paths, target=4.0),
    ]


def _neurons() -> list[Case]:
    case = partial(Case, "neurons", workload="resnet50", peers={"plain matrices": neurons.on_matrices}, target=0.8)
    turned = partial(case, detail="channels_last", layout=_channels_last)
    return [each(name) for name in ("PerNeuron", "ViewedRows") for each in (case, turned)]


def _wrappers() -> list[Case]:
    case = partial(Case, "wrappers", workload="gpt2")
    plain: dict[str, Factory] = {"optdsl AdamW": optdsl.optim.AdamW}
    others = ("CorrectedDecay", "Accumulate", "Hyperball", "Monitor")
    return [
        case("CautiousDecay[AdamW]", peers=plain, target=1 / 1.1),
        case("Cautious[AdamW]", peers={"optdsl CautiousAdamW": optdsl.optim.CautiousAdamW}, target=1 / 1.1),
        *(case(f"{name}[AdamW]", peers=plain) for name in others),
        case("ScheduleFree[RMSprop]", peers={"optdsl AdamWScheduleFree": optdsl.optim.AdamWScheduleFree}),
    ]


def _named(name: str, params: list[torch.nn.Parameter]) -> Any:
    """Adam-mini's peer needs names. These give it the blocks that optdsl's class picks by shape."""
    named = [(f"{'mlp' if param.ndim == 2 else 'bias'}.{at}", param) for at, param in enumerate(params)]
    return resolve_name(name)(named, verbose=False)


def _beside_their_packages() -> list[Case]:
    peers: dict[str, dict[str, Factory]] = {
        "AdamMini": {"adam_mini": partial(_named, "adam_mini:Adam_mini")},
        "AdamP": {"adamp": partial(installed, "adamp:AdamP")},
        "ProdigyPlusScheduleFree": {"prodigyplus": partial(installed, "prodigyplus:ProdigyPlusScheduleFree")},
    }
    return [Case("catalogue", name, "gpt2", each) for name, each in peers.items()]


def _by_processor(with_avx512: float, otherwise: float) -> float:
    return with_avx512 if torch.backends.cpu.get_cpu_capability() == "AVX512" else otherwise


def _functions() -> list[Case]:
    case = partial(Case, "functions", workload="gpt2", peers={})
    return [
        case("MADGRAD", most_floors=_by_processor(6, 8), detail="with cube roots"),
        case("Functions", most_floors=_by_processor(8, 14), detail="with `exp`, `tanh` and `atan2`"),
    ]


def _formats() -> list[Case]:
    case = partial(Case, "formats", "AdamW", "gpt2")
    coded = partial(case, options={"state_dtype": torch.int8}, detail="8-bit")
    own: dict[str, Factory] = {"optdsl float32": optdsl.optim.AdamW}
    exact: dict[str, object] = {"exact_weights": True}
    return [
        coded({"bitsandbytes": partial(installed, "bitsandbytes.optim:AdamW8bit")}, 10.0),
        coded({"torchao": partial(installed, "torchao.optim:AdamW8bit")}, 1.0),
        coded(own, _by_processor(0.9, 0.7)),
        replace(coded(own, _by_processor(0.7, 0.55)), workload="odd"),
        replace(coded(own, None), workload="lora"),
        case(own, _by_processor(1.0, 0.9), exact, torch.bfloat16, detail="exact bfloat16"),
        case(own, None, exact | {"state_dtype": torch.int8}, torch.bfloat16, detail="8-bit, exact bfloat16"),
    ]


def compiling_peers(case: Case) -> dict[str, Factory]:
    """Each takes minutes to start, so only the rows with a target on gpt2 get them, and AdamW for the fused ones."""
    has_them = case.workload == "gpt2" and case.section in ("adafactor", "fused", "catalogue")
    if not has_them or case.name not in ("Adafactor", "AdamW", "RAdam", "Adamax"):
        return {}
    import heavyball

    peers: dict[str, Factory] = {"torch.compile": partial(_compiled, getattr(torch.optim, case.name))}
    if hasattr(heavyball, case.name):
        peers["HeavyBall"] = partial(getattr(heavyball, case.name), consume_grad=False)
    return peers


def all_cases(on_gpu: bool) -> list[Case]:
    adafactor: dict[str, float | None] = {"gpt2": 9.0, "lora": 9.0, "tiny": 12.0, "resnet50": 7.0, "odd": 7.0}
    if on_gpu:
        adafactor = {"gpt2": 5.0, "lora": 5.0, "tiny": 6.0, "resnet50": 4.0, "odd": None}
    peers = _torch_paths("Adafactor") | _hugging_face()
    cases = [Case("adafactor", "Adafactor", load, peers, target) for load, target in adafactor.items()]

    for name in ("AdamW", "Adam", "SGD", "Adagrad"):
        # torch fuses Adagrad on CPUs only, in some of the releases that optdsl supports.
        fused: dict[str, Factory] = {"torch fused": partial(getattr(torch.optim, name), fused=True)}
        peers = _torch_paths(name) if on_gpu and name == "Adagrad" else fused
        cases += [Case("fused", name, load, peers, 1.0) for load in ("gpt2", "lora", "tiny", "resnet50")]

    # What has not changed since the last step is not worked out or uploaded again, which flatters the other rows.
    for case in [case for case in cases if case.name in ("Adafactor", "AdamW") and case.workload in ("gpt2", "tiny")]:
        # Hugging Face's Adafactor has no rate to change.
        peers = {label: peer for label, peer in case.peers.items() if label.startswith("torch")}
        cases.append(replace(case, section="changing", peers=peers, change=changes.new_rates_and_gradients))

    halves = torch.bfloat16, torch.bfloat16
    row_major: dict[str, Factory] = {"optdsl row-major": optdsl.optim.AdamW}
    cases.append(
        Case("layouts", "AdamW", "resnet50", row_major, 0.85, {}, *halves, "bfloat16, channels_last", _channels_last)
    )
    row_major = {"optdsl row-major": optdsl.optim.Adafactor}
    cases.append(Case("layouts", "Adafactor", "gpt2", row_major, 0.7, detail="transposed", layout=_transposed))

    small = partial(Case, "irregular", "AdamW", "experts", {"torch fused": partial(torch.optim.AdamW, fused=True)})
    cases += [
        small(1.5, detail="one gradient None every other step", change=changes.one_gradient_comes_and_goes),
        small(1.5, detail="a random half of the gradients None", change=changes.random_half_of_the_gradients),
        small(3.0, detail="200 groups with new rates", change=changes.new_rates, group_for_each=True),
    ]

    cases += _host_times() + _whole_updates() + _wrappers() + _formats() + _neurons() + _sparse()
    cases += _functions() + _beside_their_packages()

    targets = {"RAdam": 4.0, "Adamax": 2.5}
    covered = {case.name for case in cases}
    for name in sorted(optdsl.optim.__all__):
        rule = vars(getattr(optdsl.optim, name)).get("rule")  # bitsandbytes' classes only inherit one.
        # benchmarks/matrices.py is for the rules whose time is that of their matrix products.
        if rule and name not in covered and not any(variant.stage for variant in rule.variants):
            peers = _hugging_face() if name == "HFAdafactor" else _torch_paths(name)
            cases.append(Case("catalogue", name, "gpt2", peers, targets.get(name)))

    for name in ("AdamW", "Adafactor"):
        own: dict[str, Factory] = {"optdsl float32": getattr(optdsl.optim, name)}
        target = _by_processor(1.6, 1.3) if name == "AdamW" else 1.0
        cases.append(Case("bfloat16", name, "gpt2", own, target, dtype=torch.bfloat16))

    nearest: dict[str, Factory] = {"torch fused": partial(torch.optim.AdamW, fused=True)}
    cases.append(Case("rounding", "AdamW", "gpt2", nearest, None, {}, *halves))
    nearest = {"optdsl nearest": partial(optdsl.optim.AdamW, backend="foreach", rounding="nearest")}
    cases.append(Case("rounding", "AdamW", "lora", nearest, None, {"backend": "foreach"}, *halves))

    for name in ("AdamW", "Adafactor"):
        for backend, (label, peer) in zip(("single", "foreach"), _torch_paths(name).items(), strict=True):
            cases += [Case("paths", name, load, {label: peer}, 1.0, {"backend": backend}) for load in ("lora", "tiny")]
    return cases

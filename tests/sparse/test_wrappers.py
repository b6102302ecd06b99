"""Wrappers inside `Lazy` are lazy too. Those around a lazy rule see every row, while the rule skips the absent ones."""

import re

import pytest
import torch

from optdsl import SpecError, optim, wrappers
from optdsl.optim import ASGD, SGD, AdamW, RowWiseAdagrad, SparseAdam
from optdsl.tools.trials import calls_of
from optdsl.wrappers import EMA, CautiousDecay, Lazy, Lookahead
from tests.support.catalogue import SPECS, spec_of
from tests.support.device import KERNELS
from tests.support.oracle import (
    Oracle,
    assert_identical,
    backends_of,
    make_params,
    params_of,
    set_grads,
    set_sparse_grads,
    snapshot,
    train,
)

RULES = {each.__name__: each for each in (AdamW, ASGD, RowWiseAdagrad, SGD, SparseAdam)}
# Each nesting, from the outside, with its options and whether it can skip the absent rows.
NESTINGS = {
    "Lazy SGD": ({"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}, True),
    "Lazy EMA AdamW": ({"ema_decay": 0.5}, True),
    "Lazy Lookahead SGD": ({"lookahead_steps": 2}, True),
    "Lazy CautiousDecay AdamW": ({}, True),
    "Lazy Accumulate AdamW": ({"accumulate_steps": 2}, True),
    "Lazy AdaptiveClip Centralized AdamW": ({}, True),
    "Lazy ScheduleFree SGD": ({}, True),
    "Centralized SparseAdam": ({}, True),
    "ScheduleFree Lazy SGD": ({}, False),
    "Lazy SAM SGD": ({}, True),
    "Lazy EMA SparseAdam": ({}, True),
    "CautiousDecay Lazy AdamW": ({}, True),
    "CorrectedDecay Lazy AdamW": ({}, True),
    "EMA SparseAdam": ({"ema_decay": 0.5}, False),
    "Lookahead RowWiseAdagrad": ({"lookahead_steps": 2}, False),
    "Cautious Lazy ASGD": ({"t0": 0}, False),
    "Hyperball Lazy SGD": ({"momentum": 0.9}, False),
    "Monitor SparseAdam": ({}, False),
}


def class_of(nesting):
    name, _, inner = nesting.partition(" ")
    return getattr(wrappers, name)[class_of(inner)] if inner else RULES[name]


@pytest.mark.quick(backend=["single"], nesting=["Lazy SGD", "Lazy EMA AdamW", "EMA SparseAdam", "Cautious Lazy ASGD"])
@pytest.mark.quick(backend=["single"], nesting=["Lookahead RowWiseAdagrad", "Lazy AdaptiveClip Centralized AdamW"])
@pytest.mark.quick(backend=["c"], nesting=["CautiousDecay Lazy AdamW"])
@pytest.mark.parametrize("backend", ["single", *KERNELS])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_nestings_follow_the_interpreter(nesting, backend):
    spec, (options, in_rows) = spec_of(class_of(nesting)), NESTINGS[nesting]
    params = make_params(spec.shapes([(9, 5), (6, 2, 3)]))
    optimizer = spec.cls(params, lr=0.05, backend=backend, **options)
    oracle = Oracle(spec, optimizer)
    for step, method in calls_of(spec.program, steps=4):
        (set_grads if step == 3 else set_sparse_grads)(params, step)
        oracle.call(method) if method else oracle.step()
        oracle.check()
    assert ("made dense" not in optimizer.plan()[0].reason) == in_rows
    assert backends_of(optimizer) == {backend if in_rows else "single"}


def test_the_plan_advises_lazy_only_where_it_would_compile():
    set_sparse_grads(params := make_params([(9, 5)]), 0)
    assert "Lazy[...] around all of it" in str(EMA[SparseAdam](params, backend="single").plan())
    assert str(wrappers.Monitor[SparseAdam](params, backend="single").plan()).endswith("works on every row")


def test_an_error_in_a_nesting_names_the_inner_wrappers_own_file():
    with pytest.raises(SpecError, match=r"cautious\.opt:\d+:\d+: error: Lazy makes Adam lazy"):
        Lazy[wrappers.Cautious[AdamW]]


def run(cls, **options):
    optimizer = cls(make_params([(9, 5)]), lr=0.05, backend="single", **options)
    for step in range(4):
        set_sparse_grads(params_of(optimizer), step)
        optimizer.step()
        yield snapshot(optimizer)[0]


def test_an_average_around_a_lazy_rule_is_that_of_the_weights():
    average = make_params([(9, 5)])[0].detach()
    for wrapped, alone in zip(run(EMA[SparseAdam], ema_decay=0.5), run(SparseAdam), strict=True):
        average = average.lerp(alone["param"], 0.5)
        torch.testing.assert_close(wrapped, alone | {"ema": average})


def test_a_wrapper_that_leaves_absent_rows_alone_may_stand_on_either_side():
    outside, inside = run(CautiousDecay[Lazy[ASGD]], t0=0), run(Lazy[CautiousDecay[ASGD]], t0=0)
    torch.testing.assert_close(list(outside), list(inside))


@pytest.mark.parametrize("backend", ["single", "foreach"])
def test_with_dense_gradients_nothing_changes(backend):
    classes = Lookahead[SGD], Lookahead[Lazy[SGD]], Lazy[Lookahead[SGD]]
    plain, *lazy = (cls(make_params([(9, 5), ()]), momentum=0.9, lookahead_steps=2, backend=backend) for cls in classes)
    expected = snapshot(train(plain, 3))
    for optimizer in lazy:
        torch.testing.assert_close(snapshot(train(optimizer, 3)), expected, rtol=1e-14, atol=1e-14)


@pytest.mark.quick(spec=[each for each in SPECS if each.stem in ("lamb", "rprop", "adamw_schedule_free")])
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_every_rule_is_lazy_or_gets_a_located_error(spec):
    try:
        lazy = spec_of(Lazy[getattr(optim, spec.program.name)])
    except SpecError as error:
        assert not spec.is_elementwise
        assert all(each.span.line and re.match(r"Lazy makes \w+ lazy", each.message) for each in error.diagnostics)
        return
    oracle = Oracle(lazy, lazy.cls(params := make_params([(9, 5)]), backend="single", **spec.busy_options))
    for step, method in calls_of(lazy.program, steps=3):
        set_sparse_grads(params, step)
        before = params[0].detach().clone()
        oracle.call(method) if method else oracle.step()
        oracle.check()
        absent = ~torch.isin(torch.arange(9), params[0].grad._indices())
        if method is None:
            assert_identical(params[0].detach()[absent], before[absent])

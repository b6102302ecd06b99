"""`eval_weights()` gives what `eval()` would, and leaves no trace."""

import copy
import functools
import gc
import weakref

import pytest
import torch

import optdsl
from optdsl import optim, wrappers
from optdsl.optim import SGD, AdamW, AdamWScheduleFree
from optdsl.runtime.plan import planner
from optdsl.wrappers import EMA, SAM, ScheduleFree
from tests.support.averages import ODD_EVAL, assert_foretells_eval, traces_of
from tests.support.catalogue import SPECS
from tests.support.device import BACKENDS
from tests.support.oracle import (
    assert_identical,
    make_params,
    params_of,
    random,
    set_grads,
    set_sparse_grads,
    snapshot,
    train,
)

SHAPES = [(16, 32), (5,), (), (0, 3)]
CLASSES = {
    "EMA": lambda: EMA[AdamW],
    "free": lambda: AdamWScheduleFree,
    "nested": lambda: EMA[ScheduleFree[SGD]],
    "own": lambda: optdsl.loads(ODD_EVAL),
}
FORMATS = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {"exact_weights": False}),
    "exact and 8-bit": (torch.bfloat16, {"exact_weights": True, "state_dtype": torch.int8}),
    "float16": (torch.float16, {"exact_weights": False}),
}


@functools.cache
def class_named(name):
    return CLASSES[name]()


def started(cls, params, steps=3, **options):
    optimizer = cls(params, **{"backend": "foreach", **options})
    optimizer.train()
    return train(optimizer, steps)


@pytest.mark.quick(backend=["foreach"], format=["float32", "bfloat16", "exact and 8-bit"])
@pytest.mark.quick(backend=["c"], name=["own"], format=["bfloat16"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", CLASSES)
def test_it_gives_the_bits_of_eval_and_the_run_goes_on_as_without_it(name, format, backend):
    dtype, options = FORMATS[format]
    pair = [started(class_named(name), make_params(SHAPES, dtype), 0, lr=0.1, backend=backend, **options) for _ in "ab"]
    for step in range(3):
        pair[0].eval_weights()
        for optimizer in pair:
            train(optimizer, 1, step)
        if step == 1:
            values = assert_foretells_eval(pair[0])
            assert not torch.equal(values[params_of(pair[0])[0]], params_of(pair[1])[0])
            pair[1].eval()
            assert_identical(list(pair[0].eval_weights().values()), params_of(pair[1]))
            for optimizer in pair:
                optimizer.train()
    assert_identical(*map(snapshot, pair))


@pytest.mark.slow
@pytest.mark.parametrize("spec", [each for each in SPECS if hasattr(each.cls, "eval")], ids=repr)
def test_every_bundled_rule_with_eval(spec):
    assert_foretells_eval(started(spec.cls, make_params(SHAPES[:2], torch.float32), 8, backend="auto"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* with these options")
@pytest.mark.parametrize("name", [each for each in wrappers.__all__ if each != "EMA"])
def test_an_average_around_every_other_wrapper(name):
    optimizer = EMA[getattr(wrappers, name)[SGD]](make_params(SHAPES[:2]), lr=0.1, backend="foreach")
    optimizer.train()
    for step in range(6):
        optimizer.step(lambda step=step: (optimizer.zero_grad(), set_grads(params_of(optimizer), step)))
    assert_foretells_eval(optimizer)


@pytest.mark.parametrize("is_allocated", [False, True])
@pytest.mark.parametrize("name", CLASSES)
def test_before_the_first_step(name, is_allocated):
    optimizer = started(class_named(name), make_params(SHAPES), steps=0)
    set_grads(params_of(optimizer), 0)
    if is_allocated:
        optimizer.preinitialize()
    assert_foretells_eval(optimizer)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.quick(backend=["foreach"])
@pytest.mark.parametrize("backend", ["foreach", "auto"])
@pytest.mark.parametrize("name", ["EMA", "free"])
def test_weights_that_are_tied_frozen_unused_or_oddly_laid_out(name, backend):
    flat, wide = random((40,), 0, torch.float32), random((6, 8), 1, torch.float32)
    image = random((2, 3, 2, 2), 2, torch.float32).contiguous(memory_format=torch.channels_last)
    tied = [flat[1:9], flat[5:21].view(4, 4), flat[30:], flat[30:]]
    params = list(map(torch.nn.Parameter, [*tied, wide[:, ::2], wide.clone().T, image, wide.clone().to(torch.cfloat)]))
    optimizer = started(class_named(name), [*params, params[-2]], lr=0.1, backend=backend)
    others = [wide.clone(), wide[0].expand(3, 8), torch.arange(3)]
    others = [torch.nn.Parameter(each, requires_grad=at == 0) for at, each in enumerate(others)]
    optimizer.add_param_group({"params": others})
    values = assert_foretells_eval(optimizer)
    assert [each.stride() for each in values.values()] == [each.stride() for each in values]


def test_a_lazy_parameter_has_no_value_yet():
    lazy, params = torch.nn.LazyLinear(3), make_params(SHAPES)
    optimizer = started(EMA[AdamW], params)
    optimizer.add_param_group({"params": lazy.parameters()})
    assert list(map(id, optimizer.eval_weights())) == list(map(id, params))


def test_sparse_rows():
    optimizer = EMA[optim.SparseAdam](make_params([(9, 4)]), lr=0.1, ema_decay=0.5, backend="single")
    for step in range(3):
        set_sparse_grads(params_of(optimizer), step)
        optimizer.step()
    assert_foretells_eval(optimizer)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_target_network_between_a_forward_pass_and_its_backward_pass(in_backward):
    """Autocast's cached casts count too: without them, the two uses of a weight are added up in another precision."""

    def run(find_targets):
        torch.manual_seed(0)
        model, batch, seen = torch.nn.Linear(8, 8), torch.randn(4, 8), []
        optimizer = EMA[AdamW](model.named_parameters(), lr=0.1, ema_decay=0.5, backend="foreach")
        handle = optdsl.step_in_backward(optimizer) if in_backward else None
        for step in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                hidden = model(batch)
                seen.append(values := find_targets(optimizer, step))
                target = torch.func.functional_call(model, dict(zip(["weight", "bias"], values, strict=True)), batch)
                (model(hidden) - target).square().mean().backward()
            if handle is None:
                optimizer.step(), optimizer.zero_grad()
        return seen, snapshot(optimizer)

    seen, expected = run(lambda optimizer, step: list(optimizer.eval_weights().values()))
    assert_identical(run(lambda optimizer, step: seen[step])[1], expected)


def test_weights_that_another_wrapper_has_set_aside_are_put_back_first():
    optimizer = EMA[SAM[SGD]](make_params(SHAPES), lr=0.1, ema_decay=0.5, backend="foreach")
    optimizer.step(lambda: set_grads(params_of(optimizer), 0))
    optimizer.add_param_group({"params": make_params([(3,)])})  # It is moved uphill before it has an average.
    expected = list(optimizer.eval_weights().values())
    set_grads(params_of(optimizer), 5)
    optimizer.first_step()
    before = traces_of(optimizer)
    assert_identical(list(optimizer.eval_weights().values()), expected)
    assert traces_of(optimizer) == before


@pytest.mark.filterwarnings("ignore:.* written after train")
def test_an_eval_that_keeps_the_weights_which_the_user_has_loaded():
    cls = optdsl.loads(
        """
        optimizer AtRest:
            mode is_lifted = False
            state rest = param
            update:
                param -= grad
                rest = param
            method train:
                param += 1
                is_lifted = True
            method eval:
                param = rest
                is_lifted = False
        """
    )
    optimizer = train(cls([param := torch.ones(3)], backend="single"), 1)
    optimizer.train()
    param.fill_(5)
    assert assert_foretells_eval(optimizer)[param].tolist() == [5, 5, 5]


def test_a_refusal_of_eval_is_raised():
    optimizer = started(class_named("own"), make_params(SHAPES))
    optimizer.param_groups[0]["lr"] = 2
    with pytest.raises(RuntimeError, match="the rate is too high"):
        optimizer.eval_weights()


def test_a_write_to_an_alias_is_followed_but_not_settled():
    optimizer = started(class_named("own"), make_params(SHAPES[:2]))
    group = optimizer.param_groups[0]
    group["spread"] = group["width"]
    train(optimizer, 1)
    group["spread"] = 0.75
    assert_foretells_eval(optimizer)
    assert group["width"] == 0.75


def test_shared_state_that_a_graph_may_hold_is_not_written():
    assert_foretells_eval(started(class_named("own"), make_params(SHAPES[:2]), capturable=True))


def test_a_combined_optimizer_has_it_if_any_part_has_eval():
    first, second, third = ([each] for each in make_params([(3, 4), (5,), (2,)]))
    parts = EMA[AdamW](first, backend="foreach"), SGD(second, backend="foreach"), AdamWScheduleFree(third, foreach=True)
    optimizer = optdsl.combine(*parts)
    optimizer.train()
    assert_foretells_eval(copy.deepcopy(train(optimizer, 3)))
    assert not hasattr(optdsl.combine(parts[1]), "eval_weights")
    with pytest.raises(RuntimeError, match=r"SGD has no eval\(\)"):
        parts[1].eval_weights()


def test_a_spec_keeps_its_own_method_of_that_name():
    cls = optdsl.loads(
        "optimizer Own:\n    update:\n        param -= grad\n"
        "    method eval:\n        param *= 3\n    method eval_weights:\n        param *= 2\n"
    )
    for make in (lambda each: each, optdsl.combine):
        param = torch.ones(2)
        assert make(cls([param], backend="single")).eval_weights() is None
        assert param.tolist() == [2, 2]


def test_master_copies_are_refused():
    optimizer = started(EMA[AdamW], make_params(SHAPES))
    optimizer.param_groups[0]["params"] = [each.detach().clone() for each in params_of(optimizer)]
    with pytest.raises(RuntimeError, match="master copies"):
        optimizer.eval_weights()


def test_in_inference_mode_and_in_compiled_code():
    optimizer = started(EMA[AdamW], make_params(SHAPES), lr=0.1)
    with torch.inference_mode():
        inferred = optimizer.eval_weights()
    compiled = torch.compile(lambda: [each + 0 for each in optimizer.eval_weights().values()], backend="eager")()
    expected = list(assert_foretells_eval(optimizer).values())
    assert_identical([list(inferred.values()), compiled], [expected, expected])


@pytest.mark.parametrize("name", ["EMA", "free"])
def test_a_call_in_every_step_plans_nothing_again_unless_a_weight_has_changed(name, monkeypatch):
    optimizer, planned, assign = started(class_named(name), make_params(SHAPES), lr=0.1), [], planner.assign
    held = [optimizer.eval_weights()]
    monkeypatch.setattr(planner, "assign", lambda *arguments: planned.append(arguments[2]) or assign(*arguments))
    held.append(train(optimizer, 1).eval_weights())
    assert not planned
    first = params_of(optimizer)[0]
    first.data = first.data.T.contiguous().T
    assert_foretells_eval(optimizer)
    assert planned[0] == [0]


def test_nothing_keeps_the_values_alive():
    optimizer = started(class_named("nested"), make_params(SHAPES))
    gc.disable()
    try:
        memory = weakref.ref(optimizer.eval_weights()[params_of(optimizer)[0]].untyped_storage())
        assert memory() is None
    finally:
        gc.enable()

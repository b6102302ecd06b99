"""`optimizer.trace(param)` foretells the next step, and changes nothing."""

import copy
import importlib
import pickle
import re
import subprocess
import sys
from itertools import product

import pytest
import torch

import optdsl
from optdsl import optim, tracing, wrappers
from optdsl.cli import main
from optdsl.tools.oracle import set_sparse_grads
from optdsl.tracing import members
from tests.support.catalogue import BY_STEM, ROOT, SPECS
from tests.support.oracle import make_params, params_of, set_grads

SQUARE = [(), (5,), (4, 4), (3, 3)]  # Their decompositions have only one right result.
MINE = """
def unit(x):
    size = norm(x)
    return x / size

optimizer Mine:
    option lr: float = 0.5
    option careful: bool = False
    state m = zeros(param)
    update:
        m = m + unit(grad)
        update = unit(m + 1)
        if careful:
            root = sqrt(update)
            update = root
        update = 2 * update
        param -= lr * update
"""


def whole(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return (tensor * 1).detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def everything(optimizer):
    grads = [None if each.grad is None else each.grad.to_dense().clone() for each in params_of(optimizer)]
    saved = copy.deepcopy(optimizer.state_dict())
    numbers = [optimizer.float32_weights().values(), grads, [torch.get_rng_state()]]
    states = [{key: x for key, x in each.items() if x is not None} for each in saved["state"].values()]
    return repr([saved["param_groups"], len(optimizer.state)]), [*map(list, numbers), states]


def assert_foretells(optimizer, tolerance=1e-9, of_state=None, step=None):
    """Traces each parameter that has a gradient, takes the step, and compares what it has stored."""
    text, tensors = everything(optimizer)
    traces = {each: optimizer.trace(each) for each in params_of(optimizer) if each.grad is not None}
    assert everything(optimizer)[0] == text
    torch.testing.assert_close(everything(optimizer)[1], tensors, rtol=0, atol=0, equal_nan=True)
    (step or optimizer.step)()
    for group in optimizer.param_groups:
        for param in filter(traces.__contains__, group["params"]):
            trace, state = traces[param], optimizer.state.get(param, {})
            written = {
                "param": optimizer.float32_weights()[param],
                **{x: group[x] for x in shared_of(optimizer, group)},
            }
            written |= {key: value for key, value in state.items() if key.isidentifier() and key in trace}
            assert written.keys() >= {key for key in state if key.isidentifier()}
            if "would be skipped" in str(trace):
                del written["step"]
            for key, value in written.items():
                allowed = tolerance if key == "param" else of_state or tolerance
                error = (torch.as_tensor(trace[key], dtype=whole(value).dtype) - whole(value)).abs().max()
                assert error <= allowed * whole(value).abs().max(), key
                assert not torch.is_tensor(trace[key]) or trace[key].shape == value.shape
            assert str(trace) == repr(trace)
    return traces


def shared_of(optimizer, group):
    [part] = (x for x in getattr(optimizer, "parts", [optimizer]) if any(each is group for each in x.param_groups))
    return [each.name for each in part.rule.shared]


def assert_foretells_steps(optimizer, *tolerances, steps=3, grads=set_grads):
    getattr(optimizer, "train", lambda: None)()
    for step in range(steps):
        grads(params_of(optimizer), step)
        if hasattr(optimizer, "first_step"):
            optimizer.first_step()
            grads(params_of(optimizer), 10 + step)
        assert_foretells(optimizer, *tolerances)


def mine(**options):
    param = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    param.grad = torch.tensor([3.0, -4.0])
    return optdsl.loads(MINE)([("w", param)], backend="single", **options), param


@pytest.mark.quick(spec=[BY_STEM["prodigy"]], busy=[True])
@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_every_spec(spec, busy):
    options = {**spec.busy_options} if busy else {}
    # Last bits would decide a rounding to 16 bits, and the basis for a vector's Gram matrix.
    options |= dict.fromkeys({"ns_bfloat16", "precondition_1d"} & spec.program.own_keys, False)
    optimizer = spec.cls(make_params(spec.shapes(SQUARE)), backend="single", **options)
    assert_foretells_steps(optimizer, 1e-6, grads=set_sparse_grads if spec.program.is_lazy else set_grads)


@pytest.mark.quick(name=["SAM"], inner=["SGD"])
@pytest.mark.parametrize(
    ("name", "inner"), [*product(wrappers.__all__, ["SGD"]), *product(["SAM", "EMA", "Accumulate"], ["Prodigy"])]
)
def test_every_wrapper(name, inner):
    inner = "AdamW" if inner == "SGD" and name in ("Accumulate", "CautiousDecay", "CorrectedDecay") else inner
    cls = getattr(wrappers, name)[getattr(optim, inner)]
    optimizer = cls(make_params(SQUARE[1:]), lr=0.1, backend="single", max_grad_norm=2.0)
    assert_foretells_steps(optimizer, grads=set_sparse_grads if name == "Lazy" else set_grads)


@pytest.mark.parametrize(
    ("dtype", "options", "tolerances"),
    [
        (torch.float64, {"maximize": True, "max_grad_norm": 0.5, "amsgrad": True}, ()),
        (torch.float64, {"lr": torch.tensor(0.1), "betas": (torch.tensor(0.5), torch.tensor(0.75))}, ()),
        (torch.complex128, {"max_grad_norm": 0.5}, ()),
        (torch.bfloat16, {}, (2**-7,)),
        (torch.bfloat16, {"exact_weights": True, "lr": 1e-3}, (1e-6,)),
        (torch.float32, {"state_dtype": torch.int8, "min_8bit_size": 1}, (1e-5, 0.1)),
    ],
    ids=repr,
)
def test_settings_and_formats(dtype, options, tolerances):
    first, *others = make_params([(16, 32), (5,), ()], dtype)
    groups = [{"params": [first]}, {"params": others, "weight_decay": 0.5, "eps": 0.1}]
    assert_foretells_steps(optim.AdamW(groups, **{"lr": 0.1, **options}, backend="single"), *tolerances)


def test_a_complex_parameter_keeps_its_rank():
    cls = optdsl.loads("optimizer ByRank:\n    update:\n        param -= grad * (2 if param.ndim > 1 else 3)")
    assert_foretells_steps(cls(make_params(SQUARE, torch.complex128), backend="single"), steps=1)


@pytest.mark.quick(name=["SparseAdam"])
@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_sparse_gradients(name):
    optimizer = getattr(optim, name)(make_params([(6, 3), (4,)]), lr=0.1, backend="single", max_grad_norm=1.0)
    assert_foretells_steps(optimizer, grads=set_sparse_grads)


def test_state_that_is_allocated_ahead_still_gets_its_first_value():
    for optimizer in optim.Rprop(make_params(SQUARE)), optim.SGD(make_params(SQUARE), momentum=0.5, dampening=0.5):
        optimizer.param_groups[0]["backend"] = "single"
        optimizer.preinitialize()
        optimizer.param_groups[0]["lr"] = 0.3
        assert_foretells_steps(optimizer, steps=2)


@pytest.mark.slow
def test_a_combined_optimizer_clips_all_gradients_together():
    matrix, vector, idle = make_params([(4, 2, 2), (5,), (2,)])
    parts = (
        optim.Muon([matrix], flatten=True, ns_bfloat16=False, backend="single"),
        optim.SGD([vector, idle], backend="single"),
    )
    optimizer = optdsl.combine(*parts, max_grad_norm=0.5)
    set_grads([matrix, vector], 0)
    trace = assert_foretells(optimizer)[matrix]
    assert trace["direction"].shape == matrix.shape
    assert re.search(r"seen as \(4, 4\)\nClipping has multiplied", str(trace))


def test_a_step_that_clipping_skips():
    optimizer = optim.AdamW(params := make_params(SQUARE), max_grad_norm=1.0, backend="single")
    assert_foretells_steps(optimizer, steps=1)
    params[1].grad[0] = torch.inf
    traces = assert_foretells(optimizer)
    assert "would be skipped" in str(traces[params[2]]) and "gradient of parameter 1" in str(traces[params[2]])
    assert (traces[params[2]].first_not_finite, traces[params[1]].first_not_finite.name) == (None, "grad")


def test_in_a_hook_it_knows_the_scale_of_a_grad_scaler():
    optimizer = wrappers.SAM[optim.SGD]([param := torch.nn.Parameter(torch.ones(3))], lr=0.5, backend="single")
    scaler, traces = torch.amp.GradScaler("cpu"), []
    optimizer.register_step_pre_hook(lambda *_: traces.append(optimizer.trace(param)))
    scaler.scale(param.sum()).backward()
    optimizer.first_step()
    scaler.step(optimizer)
    assert traces[0]["grad"].tolist() == [1, 1, 1]
    assert traces[0]["param"].tolist() == param.tolist() == [0.5] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "SOAP"])
def test_offloaded_state(name):
    from tests.support.pretend import PretendDevice

    with PretendDevice("cuda") as pretend:
        params = make_params([(4, 4), (5,)], torch.float64, pretend.device)
        assert_foretells_steps(getattr(optim, name)(params, offload=True, backend="foreach"), 1e-7)


def test_subclasses_copies_and_bitsandbytes_classes():
    class Own(optim.AdamW):
        pass

    assert_foretells_steps(Own(make_params(SQUARE), backend="single"), steps=1)
    assert_foretells_steps(optim.AdamW32bit(make_params(SQUARE, torch.float32), backend="single"), 1e-6, steps=1)
    optimizer = pickle.loads(pickle.dumps(mine()[0]))
    assert_foretells_steps(optimizer, 1e-6, steps=1)


def test_only_a_total_reads_the_other_parameters_and_none_of_them_is_kept(monkeypatch):
    read, kept = [], []
    monkeypatch.setattr(members, "as_array", lambda x, real=members.as_array: read.append(x.shape) or real(x))
    monkeypatch.setattr(members.Member, "keep", lambda x, real=members.Member.keep: kept.append(x.label) or real(x))
    set_grads(params := make_params([(3,), (4, 4)]), 0)
    optim.AdamW(params, max_grad_norm=1.0, backend="single").trace(params[0])
    assert set(read) == {(3,)}
    optim.Prodigy(params, backend="single").trace(params[0])
    assert (set(read), set(kept)) == ({(3,), (4, 4)}, {"parameter 0"})


def test_what_each_name_maps_to():
    optimizer, param = mine()
    trace = optimizer.trace(param)
    direction = torch.tensor([1.6, 0.2], dtype=torch.float64) / 2.6**0.5
    torch.testing.assert_close(trace.history("update"), [direction, 2 * direction])
    torch.testing.assert_close([trace["update"], trace["unit()"]], [2 * direction, direction])
    assert trace.history("unit.size") == [5, pytest.approx(2.6**0.5)]
    assert (trace["size"], trace["unit.size"]) == (trace.history("size")[1],) * 2
    assert (trace["lr"], trace["careful"], trace["step"]) == (0.5, False, 1)
    assert set(trace) == {"param", "grad", "m", "x", "size", "unit()", "update", "lr", "careful", "step"}
    with pytest.raises(KeyError, match="'root' gets no value in this step"):
        trace["root"]
    with pytest.raises(KeyError, match="did you mean 'update'"):
        trace["updat"]


def test_the_table_marks_the_first_value_that_is_not_finite():
    optimizer, param = mine(careful=True)
    optimizer.state[param] |= {"step": torch.tensor(3.0), "m": torch.tensor([2.4, -4.2])}
    lines = str(trace := optimizer.trace(param)).splitlines()
    assert lines[0] == "Mine, step 4 of parameter 'w', of shape (2,)"
    assert lines[1].split() == ["line", "name", "shape", "rms", "range"]
    assert lines[3].split() == ["grad", "(2,)", "3.536", "-4", "to", "3", "before"]
    [marked] = (each for each in lines if "<--" in each)
    assert marked.split()[:3] == ["14", "root", "(2,)"] and marked.endswith("1 NaN")
    ending = "is 'root', on line 14 of <spec>, from sqrt(-0.707). It reaches 'param'."
    assert lines[-1] == f"The first value that is not finite {ending}"
    assert (trace.first_not_finite.name, trace.first_not_finite.line) == ("root", 14)


@pytest.mark.quick(dtype=[torch.float32], backend=["single"])
@pytest.mark.parametrize("backend", ["single", "c"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("exp(grad) / (1 + exp(grad))", 100),
        ("grad / (grad * grad) ** 0.5", 1e-30),
        pytest.param("grad @ grad.T @ grad", 1e15, marks=pytest.mark.slow),
    ],
)
def test_a_value_that_only_float32_spoils_is_marked(value, size, dtype, backend):
    text = f"optimizer Far:\n  require param.ndim == 2\n  update:\n    u = {value}\n    param -= u"
    [param] = make_params([(2, 2)], dtype)
    param.grad = torch.tensor([[size, 1], [1, 1]], dtype=dtype)
    trace = (optimizer := optdsl.loads(text)([param], backend=backend)).trace(param)
    optimizer.step()
    assert torch.equal(trace["param"].isfinite(), param.isfinite())
    assert getattr(trace.first_not_finite, "name", None) == (None if dtype == torch.float64 else "u")


def test_names_with_one_value_share_its_memory():
    optimizer, param = mine()
    trace = optimizer.trace(param)
    assert trace.history("x")[0].data_ptr() == trace["grad"].data_ptr()
    before = everything(optimizer)[1]
    for row in (each for each in trace.rows if torch.is_tensor(each.value)):
        row.value.zero_()
    torch.testing.assert_close(everything(optimizer)[1], before, rtol=0, atol=0)


@pytest.mark.slow
def test_through_accelerate():
    optimizer, param = mine()
    prepared = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(optimizer)
    trace = tracing.trace(prepared, param)
    prepared.step()
    torch.testing.assert_close(trace["param"].float(), param.detach())


def test_lines_are_those_of_the_authors_files():
    set_grads(params := make_params([(3,)]), 0)
    optimizer = wrappers.SAM[optim.SGD](params, momentum=0.5, backend="single")
    optimizer.first_step()
    rows = [row for row in optimizer.trace(params[0]).rows if row.name in ("sam_moved", "momentum_buffer")]
    assert {row.file for row in rows} == {"sam.opt", "sgd.opt"}
    assert all(row.name in (ROOT / "specs" / row.file).read_text().splitlines()[row.line - 1] for row in rows)


@pytest.mark.slow
def test_a_built_folder_is_traced_unless_it_has_been_built_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for stem in ("traced_as_built", "traced_too_late"):
        (tmp_path / f"{stem}.opt").write_text(MINE)
        main(["build", str(tmp_path / f"{stem}.opt"), "-o", str(tmp_path)])
    current, stale = (importlib.import_module(stem).Mine for stem in ("traced_as_built", "traced_too_late"))
    (tmp_path / "traced_too_late.opt").write_text(MINE.replace("2 * update", "3 * update"))
    main(["build", str(tmp_path / "traced_too_late.opt"), "-o", str(tmp_path)])
    set_grads(params := make_params([(3,)]), 0)
    last = assert_foretells(current(params, backend="single"))[params[0]].rows[-1]
    assert (last.file, last.line) == ("traced_as_built.opt", 17)
    with pytest.raises(RuntimeError, match="no longer the one that this process has imported"):
        stale(params, backend="single").trace(params[0])


def test_refusals():
    optimizer, param = mine()
    with pytest.raises(ValueError, match="not one of the optimizer's parameters"):
        optimizer.trace(param.detach())
    with pytest.raises(TypeError, match="not SGD"):
        tracing.trace(torch.optim.SGD([param]), param)
    with pytest.raises(TypeError, match="not str"):
        optimizer.trace("w")
    with pytest.raises(RuntimeError, match=r"call first_step\(\)"):
        wrappers.SAM[optim.SGD]([param]).trace(param)
    param.grad = torch.sparse_coo_tensor([[7]], [1.0], (2,), check_invariants=False)
    with pytest.raises(RuntimeError, match="the sparse gradient of parameter 0"):
        optim.SGD([param], backend="single").trace(param)
    param.grad = None
    with pytest.raises(RuntimeError, match="parameter 'w' has no gradient"):
        optimizer.trace(param)


@pytest.mark.slow
def test_a_spec_may_have_its_own_trace():
    cls = optdsl.loads(
        """
        optimizer Own:
            option trace: float = 2
            update:
                param -= trace * grad
            method trace:
                param = 0
        """
    )
    set_grads(params := make_params([(3,)]), 0)
    optimizer = optdsl.combine(cls(params, backend="single"))
    assert tracing.trace(optimizer, params[0])["trace"] == 2
    optimizer.trace()
    assert not params[0].any()


@pytest.mark.slow
def test_the_compiler_is_imported_only_by_a_trace():
    script = """
import sys, torch
from optdsl.optim import SGD
param = torch.ones(2)
param.grad = torch.ones(2)
optimizer = SGD([param], lr=0.5, backend="single")
optimizer.step()
assert "optdsl.ir" not in sys.modules
assert optimizer.trace(param)["param"].tolist() == [0, 0]
"""
    subprocess.run([sys.executable, "-c", script], check=True)

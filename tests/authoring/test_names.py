"""Any name either works in every back end, or is refused by the checker."""

import builtins
import keyword
import re
import sys
import warnings
from functools import cache

import pytest
import torch

import optdsl
from optdsl.compiler import generate
from optdsl.frontend import analyse, source_from_text
from tests.support.catalogue import ROOT, spec_from_text
from tests.support.device import BACKENDS
from tests.support.oracle import Oracle, backends_of, make_params

# How each role declares a name, and computes it. Every name then adds to the update, with its own weight.
ROLES = {
    "option": ("option {name}: float = {weight}", ""),
    "flag": ("option {name}: bool = True", ""),
    "state": ("state {name} = zeros(param)", "{name} = {name} / 2 + {weight} * grad"),
    "scalar state": ("state {name} = {weight}", "{name} = {name} / 2 + step"),
    "element": ("", "{name} = {weight} * grad"),
    "row": ("", "{name} = {weight} * zz_row"),
    "tensor": ("", "{name} = {weight} * step"),
    "group": ("", "{name} = {weight} * zz_rate"),
}
# Every function and reduction runs while the names are live, so a name that hides one shows.
FRAME = """
optimizer {optimizer}:
    option zz_rate: float = 0.01
    require param.ndim >= 2
    state zz_seen = zeros(param)
    {declarations}

    update:
        zz_row = mean(grad, axis=-1)
        zz = grad + zz_row
        {statements}
        zz = tanh(zz / 100) + exp(-abs(zz)) * log(2 + zz ** 2) + atan2(zz, param) + sign(zz) * floor(zz)
        zz = lerp(zz, min(zz, 1, param), 0.3) + rsqrt(1 + abs(zz) ** 1.5) + sqrt(max(zz, 0)) + (zz > 0 and param < 1)
        zz_seen = zz if is_new(zz_seen) else zz_seen + amax(zz, axis=-2) + amin(zz) + rms(zz, axis=-1)
        param = param - zz_rate * zz_seen / param.shape[0] + machine_eps * param.ndim / param.numel
"""
CHOSEN = """
    double tl torch self super params math like group Tensor RULE __x _ _x x_ ndim numel shape grad_scale lr
    β1 beta1 m̂ m λ lambda_ µ Δt é e 学习率 Lr LR l I O NULL NAN INFINITY M_PI isnan signbit fpclassify y0 gamma main
    num_warps num_stages grid warmup debug count index optimizer option state update rule single foreach general
"""
BATCH = 120


def text_of(names, role, optimizer="Named"):
    declaration, statement = ROLES[role]
    declarations, statements = [], []
    for index, name in enumerate(names):
        weight = (index + 1) / 64
        declarations.append(declaration.format(name=name, weight=weight))
        use = f"zz = zz + ({weight} * param if {name} else 0)" if role == "flag" else f"zz = zz + {name} * param"
        statements += [statement.format(name=name, weight=weight), use]
    return FRAME.format(
        optimizer=optimizer, declarations="\n    ".join(declarations), statements="\n        ".join(statements)
    )


def identifiers(*texts):
    return {word for text in texts for word in re.findall(r"\b[A-Za-z_]\w*", text) if not word.startswith("zz")}


def code_of(text):
    return re.sub(r'""".*?"""|/\*.*?\*/|# [^\n]*', "", text, flags=re.DOTALL)


@cache
def generated():
    files = generate(analyse(source_from_text(text_of(["x"], "flag"), "named.opt")).program, "named.opt")
    return {path: code_of(text) for path, text in files.items() if not path.endswith(".opt")}


def likely_names():
    """The chosen ones, and the keys that the runtime keeps beside options and state."""
    runtime = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "optdsl" / "runtime").rglob("*.py"))
    return {*CHOSEN.split(), *re.findall(r'(?:\[|\.get\(|\.pop\()"(\w+)"', runtime)}


def other_names():
    """Every identifier in generated code, in the C headers, and among Python's built-ins."""
    headers = (
        code_of(path.read_text(encoding="utf-8"))
        for path in (ROOT / "optdsl" / "runtime" / "backends" / "c").glob("*.h")
    )
    return identifiers(*headers, *generated().values(), *dir(builtins)) - likely_names()


def is_allowed(name, text):
    try:
        analyse(source_from_text(text, "named.opt"))
    except optdsl.SpecError as failure:
        first = failure.diagnostics[0]
        # A keyword makes a line that is not well formed, and the parser says what it expected.
        assert f"'{name}'" in first.message or "'__'" in first.message or keyword.iskeyword(name), failure
        return False
    return True


def allowed(names, role):
    declaration, statement = (part.format(name="{0}", weight=1) for part in ROLES[role])
    frame = f"optimizer A:\n    option zz_rate: float = 1\n    {declaration}\n    update:\n        zz_row = 1\n"
    frame += f"        {statement}\n        param = param + {{0}}\n"
    # `param` and `grad` can be assigned, and then are not a name of the author's.
    return [name for name in sorted(names - {"param", "grad"}) if is_allowed(name, frame.format(name))]


def assert_works(text, backends=BACKENDS):
    with warnings.catch_warnings(action="error"):
        spec = spec_from_text(text)
    for backend in backends:
        optimizer = spec.cls(make_params([(3, 5)]), backend=backend)
        assert backends_of(optimizer) == {backend}
        Oracle(spec, optimizer).follow(2)
    optimizer.load_state_dict(optimizer.state_dict())


def assert_all_work(names, role):
    # An option of this name would hide the setting that chooses the back end. tests/runtime/test_settings.py has it.
    names = allowed(names - {"backend"} if role in ("option", "flag") else names, role)
    assert len(names) > 30
    for start in range(0, len(names), BATCH):
        assert_works(text_of(names[start : start + BATCH], role))


@pytest.mark.quick(role=["option"])
@pytest.mark.parametrize("role", ROLES)
def test_likely_names(role):
    assert_all_work(likely_names(), role)


@pytest.mark.slow
@pytest.mark.parametrize("role", ROLES)
def test_other_names(role):
    assert_all_work(other_names(), role)


@pytest.mark.parametrize("role", ["function", "local"])
def test_names_in_a_matrix_routine(role):
    """Each is tried with a loop, a product and a reduction after it, which use such names themselves."""
    routine = """def {function}(zz, zz_count):
    {local} = zz / 2
    for _ in range(zz_count):
        zz = tanh(zz @ zz.T) @ zz / max(norm(zz), 1) + {local}
    return min(zz + {local}, 1 / 0)
"""
    frame = "{}\noptimizer A:\n    option zz_count: int = 2\n    require param.ndim == 2\n    update:\n{}"

    def text(names):
        pairs = [{"function": f"zz{index}", "local": "zz_half", role: name} for index, name in enumerate(names)]
        calls = (f"        param -= {each['function']}(grad, zz_count)\n" for each in pairs)
        return frame.format("".join(routine.format(**each) for each in pairs), "".join(calls))

    files = generate(analyse(source_from_text(text(["x"]), "a.opt")).program, "a.opt")
    # A function of one of these names would hide the built-in that the routine calls.
    names = (identifiers(code_of(files["routines.py"])) | {"β", "torch", "RULE"}) - {"tanh", "max", "min", "norm", "_"}
    names = [name for name in sorted(names) if (role, name) != ("function", "range") and is_allowed(name, text([name]))]
    assert len(names) > 10
    assert_works(text(names), ["single", "foreach"])


def test_the_name_of_the_optimizer():
    package = [generated()[path] for path in ("__init__.py", "optimizer.py")]
    modules = sorted({path.stem for path in (ROOT / "generated").glob("*/*/*.py")})
    frame = "optimizer {}:\n    option limit: float = 9\n    update:\n        param -= min(grad, limit, 1 / 0)\n"
    for name in sorted(identifiers(*package, *modules) | {"β", "double"}):
        if is_allowed(name, frame.format(name)):
            assert_works(frame.format(name), ["single", "foreach"])
            cls = optdsl.loads(frame.format(name))
            # The package still exports the class, once its back ends have been imported.
            assert issubclass(cls, getattr(sys.modules[cls.rule.package], name))
            assert name not in modules


def test_all_of_torch_optim_is_there():
    from optdsl import optim
    from optdsl.optim.lbfgs import LBFGS
    from optdsl.optim.sparse_adam import SparseAdam

    assert [name for name in torch.optim.__all__ if name not in optim.__all__ or not hasattr(optim, name)] == []
    assert optim.LBFGS is LBFGS is torch.optim.LBFGS
    assert optim.SparseAdam is SparseAdam and SparseAdam.rule and issubclass(SparseAdam, torch.optim.SparseAdam)

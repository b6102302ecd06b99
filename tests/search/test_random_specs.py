"""Every back end agrees with the interpreter on specs that nobody wrote, in any format and layout.

A case follows from its name, so `pytest -k "torch-123]"` runs it again, and prints its spec.
"""

import os
import re
import sys
from random import Random

import numpy as np
import pytest
import torch

from optdsl import interpret
from optdsl.check.vocabulary import BUILTINS, CONSTANTS, GIVEN
from optdsl.frontend import analyse, read_source
from optdsl.loading import classes
from optdsl.syntax.tables import lark_parser
from optdsl.wrappers import Lookahead
from tests.search import random_descents, random_specs
from tests.search.layouts import Layouts
from tests.support.catalogue import spec_of
from tests.support.device import KERNELS, NATIVE
from tests.support.oracle import Oracle, make_params, params_of, random, set_grads, set_sparse_grads

# Building a kernel takes most of a second, and so does interpreting one.
QUICK, LONG = {"torch": 25, "c": 2, "triton": 4}, {"torch": 9000, "c": 700, "triton": 300}
COUNTS = LONG if os.environ.get("OPTDSL_SEARCH") == "long" else QUICK
CASES = sorted(
    ((family, seed) for family in ("torch", *KERNELS) for seed in range(COUNTS[family])),
    key=lambda case: case[1] / COUNTS[case[0]],
)
TORCH_FORMS = [
    *({"backend": backend, "capturable": capturable} for backend in ("single", "foreach") for capturable in (0, 1)),
    {"differentiable": True},
]
VECTORS, MATRICES = [(), (1,), (9,)], [(1, 1), (5, 1), (3, 7), (3, 7), (2, 6, 3), (2, 20, 17), (3, 2, 2, 3)]
# Each gets 8-bit state: in long blocks, in short ones, and as a vector.
CODED, CODED_VECTORS = [(64, 70), (64, 70), (9, 65), (65, 8), (105, 5), (18, 31), (515, 1)], [(4096,), (4133,)]
# Only the device's own kernels are quick on these. Most need a library or a tiling of their own.
LARGE = [(600, 140), (600, 3, 2), (140, 600), (2, 4500), (66000, 1, 1), (11000, 3, 2), (3001, 7)]


def draw_spec(rng):
    return random_specs.spec(rng, is_sharing=rng.random() < 0.25, has_matrices=rng.random() < 0.25)


def draw_formats(rng):
    """A dtype, and the arguments that choose how weights and state are stored."""
    if rng.random() < 0.5:
        return torch.float64, {}
    return rng.choice([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16]), {
        "state_dtype": rng.choice([None, torch.float32, torch.bfloat16, torch.int8, torch.int8]),
        "exact_weights": rng.random() < 0.4,
        "rounding": rng.choice(["stochastic", "nearest"]),
    }


def draw_shapes(rng, drawn, family, formats):
    shapes = rng.choices(MATRICES + VECTORS * (not drawn.has_axes), k=2 if family == "triton" != NATIVE else 3)
    if formats.get("state_dtype") is torch.int8:
        shapes[-1] = rng.choice(CODED + CODED_VECTORS * (not drawn.has_axes))
    return shapes + [rng.choice(LARGE)] * (family == NATIVE and not drawn.has_matrices)


class StoredOracle(Oracle):
    """Each step starts from what is stored, and a spec that float32 can't follow is skipped."""

    def take(self, method):
        self.resync()
        nudged = self._groups()
        self.call(method) if method else self.step()
        try:
            self._check_stored()
        except AssertionError:
            if not self._is_ill_conditioned(nudged, method):
                raise
            pytest.skip("float32 can't follow this spec: the last bits of its inputs decide a condition")

    def _check_stored(self):
        if params_of(self.optimizer)[0].dtype == torch.float64:
            return self.check(1e-8, absolute=1e-9)
        return self.check(absolute=1e-4)

    def _is_ill_conditioned(self, groups, method):
        """Whether the interpreter's own result jumps when its inputs move by a few of float32's last places."""
        if params_of(self.optimizer)[0].dtype == torch.float64:
            return False
        generator = np.random.default_rng(0)

        def nudged(value):
            return None if value is None else value * (1 + generator.uniform(-4e-7, 4e-7, np.shape(value)))

        for _ in range(8):
            moved = [
                interpret.Group(
                    [
                        interpret.Parameter(
                            nudged(each.value),
                            nudged(each.grad),
                            {key: value if key == "step" else nudged(value) for key, value in each.state.items()},
                            each.machine_eps,
                            each.stream,
                            each.named,
                            each.prefers_bfloat16,
                        )
                        for each in group.params
                    ],
                    dict(group.options),
                )
                for group in groups
            ]
            interpret.run(self.program, moved, method)
            results = (each for group in moved for each in group.params)
            for param, result in zip(params_of(self.optimizer), results, strict=True):
                expected = {"param": self.values[param], **self.states.get(param, {})}
                found = {"param": result.value, **result.state}
                if not all(np.allclose(found[key], value, rtol=1e-4, atol=1e-4) for key, value in expected.items()):
                    return True
        return False


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Ten thousand classes would not fit in memory, so each is forgotten after its test."""
    monkeypatch.setattr(classes, "_classes", loaded := {})

    def load(text, is_derived, is_descent=False):
        print(text := random_descents.as_descent(text) if is_descent else text)
        (tmp_path / "base.opt").write_text(text)
        (tmp_path / "derived.opt").write_text((random_descents if is_descent else random_specs).DERIVED)
        (tmp_path / "taking.opt").write_text(random_descents.TAKING)
        program = analyse(read_source(tmp_path / ("derived.opt" if is_derived else "base.opt"))).program
        return spec_of(classes.class_of(program), program)

    yield load
    for name in [name for name in sys.modules if name.startswith(tuple(loaded))]:
        del sys.modules[name]


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_random_specs(family, seed, load):
    rng = Random(f"{family} {seed}")
    drawn, options, (dtype, formats) = draw_spec(rng), random_specs.options(rng), draw_formats(rng)
    is_descent = (roll := rng.random()) > 0.8 and not drawn.is_sparse
    spec, shapes = load(drawn.text, roll < 0.1 or is_descent, is_descent), draw_shapes(rng, drawn, family, formats)
    forms = [each for each in TORCH_FORMS if spec.can_capture or not each.get("capturable")]
    forms = [each for each in forms if not (formats and each.get("differentiable"))]
    form = rng.choice(forms) if family == "torch" else {"backend": family}
    print(shapes, dtype, options, formats, form)
    layouts = Layouts(rng)
    params = [layouts.embed(random(shape, at, dtype)) for at, shape in enumerate(shapes)]
    # A kernel is built for each set of flags, so only torch's operations see more than one.
    other = {"fast": not options["fast"]} if family == "torch" else {}
    groups = [{"params": params[:1]}, {"params": params[1:], **other}]
    limit = rng.choice([None, 3.0]) if drawn.is_sharing else None
    optimizer = spec.cls(groups, **options, **formats, **form, max_grad_norm=limit)
    oracle = StoredOracle(spec, optimizer)
    for step, method in enumerate([None, *["shake"] * drawn.is_sharing, None, None]):
        for at, param in enumerate(params):
            grad = layouts.embed(random(param.shape, 1000 * (step + 1) + at, dtype))
            is_sparse = drawn.is_sparse and form == TORCH_FORMS[0] and param.ndim
            param.grad = None if rng.random() < 0.1 else (grad * (grad > 0)).to_sparse() if is_sparse else grad
        if step == 2 and other:
            optimizer.param_groups[0].update(other, decay=0.4, cap=0.5)
        oracle.take(method)
    assert layouts.guards_stand()
    assert optimizer.report(params[0]) == {"rate": 0.3 * float(optimizer.state.get(params[0], {}).get("step", 0))}


@pytest.mark.parametrize(("family", "seed"), [case for case in CASES if case[1] % 3 == 0])
def test_random_lazy_specs(family, seed, load):
    rng = Random(f"lazy {family} {seed}")
    drawn, options, (dtype, formats) = random_specs.lazy_spec(rng), random_specs.options(rng), draw_formats(rng)
    spec, shapes = load(drawn.text, is_derived=False), draw_shapes(rng, drawn, family, formats)
    if family == "torch" and rng.random() < 0.3:
        spec, options = spec_of(Lookahead[spec.cls]), options | {"lookahead_steps": 2}
    print(shapes, dtype, options, formats)
    params = make_params(shapes, dtype)
    oracle = StoredOracle(spec, spec.cls(params, **options, **formats, backend=family.replace("torch", "single")))
    for step in range(3):
        rng.choice([set_sparse_grads] * 3 + [set_grads] * (family == "torch"))(params, step)
        if family == "torch" and rng.random() < 0.3:
            params[-1].grad = params[-1].grad.to_dense().relu().to_sparse()
        oracle.take(None)


def test_the_specs_use_all_of_the_language():
    text = random_specs.DERIVED + "".join(draw_spec(Random(f"torch {seed}")).text for seed in range(300))
    words = {each.pattern.value for each in lark_parser().terminals if each.pattern.value.isalpha()}
    words |= {name.strip("_").lower() for name in re.findall(r"\b_[A-Z]+\b", lark_parser().source_grammar)}
    assert words - {"newline", "indent", "dedent"} | {*BUILTINS, *CONSTANTS, *GIVEN} <= set(re.findall(r"\w+", text))

"""Every back end agrees with the interpreter on specs that nobody wrote."""

import warnings

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from optdsl.wrappers import Lookahead
from tests.search.random_specs import OPTIONS, specs
from tests.support.catalogue import spec_from_text, spec_of
from tests.support.device import KERNELS, NATIVE
from tests.support.oracle import Oracle, make_params, set_grads

MATRICES = [(1, 1), (5, 1), (3, 7), (2, 20, 17), (3, 2, 2, 3)]
LARGE = [(600, 140), (600, 3, 2)]
# Each of these needs a C library of its own.
SPECIAL = [[(140, 600), (2, 4500)], [(66000, 1, 1)], [(11000, 3, 2)]]
FORMS = {
    "torch": [
        *({"backend": backend, "capturable": capturable} for backend in ("single", "foreach") for capturable in (0, 1)),
        {"differentiable": True},
    ],
    **{backend: [{"backend": backend}] for backend in KERNELS},
}
# Building a kernel takes most of a second.
SHARE = {"torch": 1.6, "c": 0.5, "triton": 0.4}


@pytest.mark.parametrize("family", FORMS)
def test_random_specs(family):
    @settings(max_examples=int(SHARE[family] * settings().max_examples))
    @given(specs(), OPTIONS, st.booleans(), st.sampled_from(SPECIAL if family == "c" else [[]]))
    def check(drawn, options, flips, special):
        text, has_axes = drawn
        note(text)
        with warnings.catch_warnings(action="ignore"):
            spec = spec_from_text(text)
        shapes = (MATRICES if has_axes else [(), (9,), (3, 4)]) + LARGE * (family == NATIVE) + special
        for form in FORMS[family]:
            params = [param.detach() for param in make_params(shapes)]
            oracle = Oracle(spec, spec.cls(params, **options, **form))
            for step in range(3):
                if step == 1 and flips and family != NATIVE:
                    oracle.optimizer.param_groups[0].update(fast=not options["fast"], decay=0.4, cap=0.5)
                set_grads(params, step)
                oracle.resync()
                oracle.step()
                oracle.check(1e-8, absolute=1e-9)

    check()


@pytest.mark.parametrize("family", FORMS)
def test_random_specs_that_share(family):
    @settings(max_examples=int(SHARE[family] / 2 * settings().max_examples))
    @given(specs(is_sharing=True), OPTIONS, st.sampled_from([None, 3.0]), st.booleans())
    def check(drawn, options, limit, is_wrapped):
        text, has_axes = drawn
        note(text)
        with warnings.catch_warnings(action="ignore"):
            spec = spec_from_text(text)
        if is_wrapped:
            spec = spec_of(Lookahead[spec.cls])
            options = options | {"lookahead_steps": 2}
        for form in FORMS[family]:
            params = [param.detach() for param in make_params(MATRICES[1:] if has_axes else [(), (9,), (3, 4)])]
            groups = [{"params": params[:2]}, {"params": params[2:], "fast": not options["fast"]}]
            oracle = Oracle(spec, spec.cls(groups, **options, **form, max_grad_norm=limit))
            for step, method in enumerate([None, "shake", None]):
                set_grads(params, step)
                params[0].grad = None if step == 2 else params[0].grad
                oracle.resync()
                oracle.call(method) if method else oracle.step()
                oracle.check(1e-8, absolute=1e-9)

    check()


@pytest.mark.parametrize("family", FORMS)
def test_random_specs_with_views_and_matrices(family):
    @settings(max_examples=int(SHARE[family] / 2 * settings().max_examples))
    @given(st.booleans().flatmap(lambda shares: specs(shares, has_matrices=True)), OPTIONS, st.booleans())
    def check(drawn, options, is_transposed):
        note(drawn[0])
        with warnings.catch_warnings(action="ignore"):
            spec = spec_from_text(drawn[0])
        for form in (each for each in FORMS[family] if spec.can_capture or not each.get("capturable")):
            params = [param.detach() for param in make_params([(5, 1), (3, 7), (3, 7), (2, 6, 3)])]
            params = [param.mT.contiguous().mT if is_transposed else param for param in params]
            oracle = Oracle(spec, spec.cls(params, **options, **form))
            for step, method in enumerate([None, *(each.method for each in spec.program.methods), None, None]):
                set_grads(params, step)
                params[1].grad = None if step == 0 else params[1].grad
                oracle.resync()
                oracle.call(method) if method else oracle.step()
                oracle.check(1e-8, absolute=1e-9)

    check()

"""The Gram form of the iteration and the Polar Express coefficients, judged by the singular values that they leave."""

import numpy as np
import pytest
import torch

import optdsl
from examples.tiny_lm import seeded_model, training
from optdsl.optim import Muon
from optdsl.runtime import matrices
from tests.support.oracle import assert_identical, make_params, random, resume, snapshot, train


def orthogonalized(grad, **options):
    param = torch.zeros_like(grad)
    param.grad = grad
    Muon([param], lr=1, weight_decay=0, momentum=0, adjust_lr_fn="match_rms_adamw", **options).step()
    return -param / (0.2 * max(grad.shape) ** 0.5)


def nearest_quintic(low, high):
    """By Remez's exchange: its error from 1 alternates at both ends and at its two extremes."""
    if low / high > 1 - 5e-6:
        return np.array([15 / 8, -10 / 8, 3 / 8]) / high ** np.array([1, 3, 5])
    points = np.linspace(low, high, 4)
    for _ in range(50):
        a, b, c, _ = np.linalg.solve(np.stack([points, points**3, points**5, [1, -1, 1, -1]], 1), np.ones(4))
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return np.array([a, b, c])


def polar_express(rounds, cushion=0.02407327424182761):
    low, powers = 1e-3, np.array([1, 3, 5])
    for number in range(rounds):
        high = 2 - low if number else 1
        quintic = nearest_quintic(max(low, cushion * high), high)
        quintic *= 2 / (quintic @ low**powers + quintic @ high**powers)
        low = quintic @ low**powers
        yield quintic / 1.01**powers if number < 7 else quintic


@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("rounds", range(10))
def test_polar_express_is_the_papers_method(rounds, method):
    values = torch.logspace(-3, 0, 8, dtype=torch.float64)
    found = orthogonalized(
        values.diag(), ns_coefficients="polar_express", ns_steps=rounds, ns_method=method, ns_bfloat16=False
    )
    values = values / values.norm()
    for a, b, c in polar_express(rounds):
        values = a * values + b * values**3 + c * values**5
    torch.testing.assert_close(found, values.diag(), rtol=1e-5, atol=1e-7)


@pytest.fixture(scope="module")
def gradients():
    """Those of a transformer that has trained a little, and matrices of low rank."""
    model = seeded_model(64, 1)
    steps, found = training(model, optimizer := optdsl.optim.AdamW(model.parameters(), lr=3e-3)), []
    [next(steps) for _ in range(20)]
    optimizer.register_step_pre_hook(lambda *_: found.extend(x.grad for x in model.layers.parameters() if x.ndim == 2))
    next(steps)
    return found + [(random((64, rank), 0) @ random((rank, 256), 1)).float().cpu() for rank in (1, 4, 16)]


@pytest.mark.quick(coefficients=["polar_express"], rounds=[8])
@pytest.mark.quick(coefficients=[(3.4445, -4.775, 2.0315)], rounds=[5])
@pytest.mark.parametrize("coefficients", [(3.4445, -4.775, 2.0315), "polar_express"])
@pytest.mark.parametrize("rounds", [5, 8])
def test_the_gram_form_is_as_near_to_exact_arithmetic_as_the_standard_one(gradients, coefficients, rounds, monkeypatch):
    monkeypatch.setattr(matrices, "_native_dtypes", frozenset)  # Some processors would run the standard form twice.
    for grad in gradients:
        options = {"ns_coefficients": coefficients, "ns_steps": rounds}
        exact = torch.linalg.svdvals(orthogonalized(grad.double(), **options, ns_bfloat16=False))
        gram, standard = (
            torch.linalg.svdvals(orthogonalized(grad, **options, ns_method=x)) for x in ("gram", "standard")
        )
        assert gram.max() < 1.25
        assert (gram - exact).norm() <= (standard - exact).norm() + 0.02 * exact.norm()


def test_a_preset_is_saved_and_may_be_changed_for_numbers():
    source, target = train(Muon(make_params([(4, 6)]), ns_coefficients="polar_express"), 1), Muon(make_params([(4, 6)]))
    assert resume(target, source).param_groups[0]["ns_coefficients"] == "polar_express"
    for optimizer in (source, target):
        train(optimizer, 1, start=1).param_groups[0]["ns_coefficients"] = (1.5, -0.5, 0.0)
    assert_identical(snapshot(train(source, 1, start=2)), snapshot(train(target, 1, start=2)))
    with pytest.raises(ValueError, match=r"must be a row \(a, b, c\) or .* 'polar_express', not 'polar'"):
        Muon(make_params([(4, 6)]), ns_coefficients="polar")


@pytest.mark.parametrize(
    ("native", "in_16_bits", "is_standard"),
    [
        ({torch.bfloat16}, True, True),
        ({torch.bfloat16}, False, False),
        ({torch.bfloat16, torch.float16}, True, False),
        (set(), True, False),
    ],
)
def test_the_gram_form_gives_way_where_only_bfloat16_is_native(native, in_16_bits, is_standard, monkeypatch):
    monkeypatch.setattr(matrices, "_native_dtypes", lambda: native)
    grad = random((24, 8), 0).float().cpu()
    gram, standard = (orthogonalized(grad, ns_method=x, ns_bfloat16=in_16_bits) for x in ("gram", "standard"))
    assert torch.equal(gram, standard) == is_standard
    torch.testing.assert_close(gram, standard, rtol=0, atol=0.05)

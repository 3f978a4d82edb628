"""The evidential losses and their gradients, against the papers' formulas in mpmath."""

import numpy as np
import pytest
import torch
from executors import requires_cuda
from mpmath import mp, mpf

from uqcli import edl

DIGIT_COUNT = 120


def compute_squared_error(alpha, label):
    return mp.fsum((int(k == label) - a / mp.fsum(alpha)) ** 2 for k, a in enumerate(alpha))


def compute_squared_risk(e, label):
    alpha = [x + 1 for x in e]
    s = mp.fsum(alpha)
    return compute_squared_error(alpha, label) + mp.fsum(
        a / s * (1 - a / s) / (s + 1) for a in alpha
    )


def compute_kl(e, label):
    alpha = [mpf(1) if k == label else x + 1 for k, x in enumerate(e)]
    s = mp.fsum(alpha)
    terms = ((a - 1) * (mp.digamma(a) - mp.digamma(s)) - mp.loggamma(a) for a in alpha)
    return mp.loggamma(s) - mp.loggamma(len(e)) + mp.fsum(terms)


REFERENCES = {
    edl.type2_loss: lambda e, k: mp.log(mp.fsum(e) + len(e)) - mp.log(e[k] + 1),
    edl.cross_entropy_risk: lambda e, k: mp.digamma(mp.fsum(e) + len(e)) - mp.digamma(e[k] + 1),
    edl.squared_risk: compute_squared_risk,
    edl.re_edl_loss: lambda e, k: compute_squared_error([x + mpf(0.1) for x in e], k),
    edl.belief_loss: lambda e, k: mp.log(mp.fsum(e) + len(e)) - mp.log(e[k]),
    edl.kl_regulariser: compute_kl,
}
parametrize_losses = pytest.mark.parametrize("loss", REFERENCES, ids=lambda loss: loss.__name__)


def compute_reference(loss, row, label):
    """Return the value and the finite-difference gradient."""
    with mp.workdps(DIGIT_COUNT):
        e, reference = [mpf(x) for x in row], REFERENCES[loss]
        value = reference(e, label)
        steps = [x * mpf(10) ** -30 for x in e]
        perturbed = ([*e[:k], e[k] + step, *e[k + 1 :]] for k, step in enumerate(steps))
        gradients = [
            (reference(m, label) - value) / h for m, h in zip(perturbed, steps, strict=True)
        ]
        return float(value), [float(gradient) for gradient in gradients]


@parametrize_losses
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_values_and_gradients_are_accurate_at_every_scale(loss, dtype, device, rng):
    max_exponent = 4 if dtype == torch.float16 else 30
    scales = 10.0 ** np.r_[-6, -4, -3, -2, 0, 2, 3.7, 4, np.linspace(4.2, max_exponent, 5)]
    spread = scales[:, None] * rng.uniform(0.2, 1, (len(scales), 3))
    one_large = [np.where(np.arange(3) == k, spread, rng.uniform(0.1, 2, 3)) for k in (0, 1)]
    evidence = torch.tensor(np.concatenate([spread, *one_large]), dtype=dtype, device=device)
    evidence.requires_grad_()

    values = loss(evidence, torch.zeros(len(evidence), dtype=torch.long, device=device))
    values.sum().backward()

    expected, gradients = zip(
        *(compute_reference(loss, row, 0) for row in evidence.tolist()), strict=True
    )
    assert values.dtype == torch.float32
    np.testing.assert_allclose(values.tolist(), expected, rtol=1e-6, atol=1e-37)
    limits = torch.finfo(dtype)
    gradients = torch.tensor(gradients, dtype=torch.float64).to(dtype)
    torch.testing.assert_close(
        evidence.grad.cpu(), gradients, rtol=max(limits.eps, 1e-5), atol=limits.tiny
    )


@pytest.mark.parametrize(("wrong_evidence", "expected"), [(1e7, 123.26), (1e8, 143.98)])
def test_kl_is_accurate_for_large_evidence_under_autocast(wrong_evidence, expected):
    evidence = torch.zeros(1, 10)
    evidence[0, 1] = wrong_evidence
    evidence.requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        value = edl.kl_regulariser(evidence, torch.tensor([0]))
    value.backward()
    assert value.item() == pytest.approx(expected, abs=0.005)
    assert evidence.grad[0, 1] == pytest.approx(9 / wrong_evidence, rel=1e-4)


@pytest.mark.parametrize("class_count", [2, 10, 1000, 50_000])
def test_kl_is_zero_without_wrong_class_evidence_and_accurate_near_zero(class_count):
    evidence = torch.zeros(3, class_count, dtype=torch.float64)
    evidence[:, 0], evidence[1, 1], evidence[2, 1] = 1e9, 0.05, 3
    evidence.requires_grad_()
    values = edl.kl_regulariser(evidence, torch.zeros(3, dtype=torch.long))
    values[0].backward()
    assert values[0] == 0
    assert not evidence.grad.any()
    for actual, e in zip(values[1:].tolist(), map(mpf, (0.05, 3)), strict=True):
        log_ratio = mp.loggamma(class_count + e) - mp.loggamma(class_count) - mp.loggamma(1 + e)
        expected = log_ratio + e * (mp.digamma(1 + e) - mp.digamma(class_count + e))
        assert actual == pytest.approx(float(expected), rel=1e-6)


@parametrize_losses
def test_integer_labels_do_not_broadcast_when_rows_equal_classes(loss, rng):
    evidence, labels = torch.tensor(rng.uniform(0, 9, (2, 4, 4))), torch.tensor([[3, 0, 0, 2]] * 2)
    one_hot = torch.nn.functional.one_hot(labels, 4)
    row_losses = torch.stack([loss(e, y) for e, y in zip(evidence[0], labels[0], strict=True)])
    for encoded in (labels, labels.to(torch.uint8), one_hot, one_hot.float(), one_hot.bool()):
        torch.testing.assert_close(loss(evidence, encoded)[0], row_losses)


@parametrize_losses
@pytest.mark.parametrize(
    "labels", [[[0], [1]], [0, 1, 1], [0.0, 1.0], [[0.5, 0.5], [1, 0]], [[1, 1], [1, 0]]], ids=str
)
def test_invalid_labels_are_rejected(loss, labels):
    with pytest.raises(ValueError, match="one-hot"):
        loss(torch.ones(2, 2), torch.tensor(labels))


def test_outlier_loss_is_negative_log_vacuity():
    assert edl.outlier_loss(torch.tensor([[6.0, 0.0]])).item() == pytest.approx(-np.log(2 / 8))


def test_annealing_is_linear_and_capped():
    assert [edl.annealed_weight(epoch, 4, 2) for epoch in (0, 1, 4, 9)] == [0, 0.5, 2, 2]
    assert edl.annealed_weight(0, 0) == 1
